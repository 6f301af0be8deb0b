"""Keras 3 models on the JAX backend."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from jaxship.capture.boundary import REQUIRED
from jaxship.capture.frameworks import adapted
from jaxship.capture.frameworks.adapted import Adapted, Callee
from jaxship.core import Notify, UsageError


def adapt(model: Any, notify: Notify, _native: bool = True) -> Adapted:
    if keras.backend.backend() != "jax":
        raise UsageError(f"Keras is running on {keras.backend.backend()}; set KERAS_BACKEND=jax before importing it")
    if not model.built:
        raise UsageError(f"Keras model {model.name!r} has no weights yet; build it, or call it once")
    variables: dict[str, Any] = {}
    for variable in model.variables:
        variables[f"{variable.path}_{len(variables)}" if variable.path in variables else variable.path] = variable

    def use(weights: Any, action: Callable[[Any], Any]) -> Any:
        with keras.StatelessScope([(variables[name], value) for name, value in weights.items()]) as scope:
            before = {name: scope.get_current_value(variable) for name, variable in variables.items()}
            result = action(model)
        adapted.report_changes(before, {name: scope.get_current_value(v) for name, v in variables.items()}, notify)
        return result

    return Adapted({name: variable.value for name, variable in variables.items()}, use)


def bind(model: Any, method: str, params: Any, notify: Notify, _native: bool) -> Callee:
    inner = adapt(model, notify)
    if method != "__call__" or params is not None:
        return adapted.bind_method(inner, getattr(model, method), method, params, notify)

    def call(weights: Any, inputs: Sequence[Any]) -> Any:
        if len(inputs) > 1 and isinstance(model, keras.Function):  # A functional model takes one nest of inputs.
            inputs = [dict(zip(model.input, inputs)) if isinstance(model.input, dict) else list(inputs)]
        return inner.use(weights, lambda copy: copy(*inputs, training=False))

    named = isinstance(model, keras.Function) and isinstance(model.input, dict)
    return Callee(
        inner.weights, call, dict.fromkeys(model.input, REQUIRED) if named else adapted.positional(model.call)
    )
