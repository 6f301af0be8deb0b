"""Keras 3 models on the JAX backend."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import keras

from jaxship.capture import arguments, inference, trees
from jaxship.capture.frameworks import adapted, keras_inputs, keras_signature
from jaxship.capture.frameworks.adapted import Adapted, Bound
from jaxship.capture.state import Watch, Write
from jaxship.capture.weights.registry import is_key
from jaxship.core import Notify, UsageError


class WatchedScope(keras.StatelessScope):  # type: ignore[misc]
    """Keeps updates out of the user's variables, and shows them to a `Watch`. It sees the scope around it."""

    def __init__(self, watch: Watch, values: Sequence[tuple[Any, Any]] = ()) -> None:
        super().__init__(values, collect_losses=True)
        self._watch = watch
        self._updated: set[_Identity] = set()

    def get_current_value(self, variable: Any) -> Any:
        value = super().get_current_value(variable)
        if _Identity(variable) in self._updated:
            return value
        if value is None and self.original_scope is not None:
            value = self.original_scope.get_current_value(variable)
        return self._watch.read(_Identity(variable), value)

    def add_update(self, update: tuple[Any, Any]) -> None:
        super().add_update(update)
        variable, value = update
        key = _Identity(variable)
        self._updated.add(key)
        self._watch.writes[key] = Write(variable.path, jax.ShapeDtypeStruct(value.shape, value.dtype), value)


class _Identity:
    """A variable as a key. Its own `==` compares elements."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable

    def __hash__(self) -> int:
        return id(self.variable)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.variable is self.variable


def adapt(model: Any, notify: Notify, _native: bool = True) -> Adapted:
    if keras.backend.backend() != "jax":
        raise UsageError(f"Keras is running on {keras.backend.backend()}; set KERAS_BACKEND=jax before importing it")
    if not model.built:
        raise UsageError(f"Keras model {model.name!r} has no weights yet; build it, or call it once")
    variables: dict[str, Any] = {}
    for variable in model.variables:
        variables[f"{variable.path}_{len(variables)}" if variable.path in variables else variable.path] = variable

    def use(weights: Any, action: Callable[[Any], Any], watch: Watch, _at: trees.Path) -> Any:
        with WatchedScope(watch, [(variables[name], value) for name, value in weights.items()]):
            return action(model)

    return Adapted({name: variable.value for name, variable in variables.items()}, use)


def bind(model: Any, method: str, params: Any, notify: Notify, _native: bool) -> Bound:
    inner = adapt(model, notify)
    if method not in ("__call__", "call"):
        return adapted.bind_method(inner, operator.attrgetter(method), params, notify)
    adapted.refuse_params(params)

    def run(inputs: Mapping[str, Any]) -> Any:
        if isinstance(model, keras.Function):
            given = keras_inputs.place(model, inputs, notify)
        else:
            given = arguments.place(model.call, inputs, notify)
        flags = inference.unset_flags(model.call, len(given.positional), given.keywords)
        takes = [parameter.name for parameter in inference.parameters_of(model.call)]
        has_training = "training" in given.keywords or "training" in takes[: len(given.positional)]
        if method == "__call__" and not has_training:
            flags["training"] = False  # Keras hands it down to the layers, even if `call` does not take it.
        inference.announce({name: value for name, value in flags.items() if name != "training"}, notify)
        result = getattr(model, method)(*given.positional, **given.keywords, **flags)
        return keras_signature.with_output_names(model, result)

    def call(weights: Any, inputs: Mapping[str, Any], watch: Watch) -> Any:
        # Keras takes no typed PRNG key. Its seeds are the data of one.
        leaves, rebuild = trees.flatten(inputs)
        untyped = rebuild([jax.random.key_data(leaf) if is_key(leaf) else leaf for _, leaf in leaves])
        return inner.use(weights, lambda _: run(untyped), watch, ())

    return Bound(inner.weights, call)
