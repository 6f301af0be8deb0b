"""Models of Flax, Equinox, Haiku and Keras as weights and a pure function. No framework is imported unless in use."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxship.capture import arguments, inference, state, trees
from jaxship.capture.frameworks.adapted import Adapted, Bound, Callee
from jaxship.capture.state import Watch
from jaxship.core import Notify

# The module that defines each framework's model class, that class, and our adapter.
_MODELS = (("flax.nnx", "Module", "flax_nnx"), ("equinox", "Module", "equinox"), ("keras", "Layer", "keras"))
_MODEL_KEY = ""  # It adds nothing to the names of the weights under it.


def bind(fn: Any, params: Any, notify: Notify, *, native: bool = False) -> Callee:
    """Separate what a signature calls into its weights, and a function of those weights and the named inputs.

    With `native`, the weights stay in the framework's own containers, and are not taken apart to be named.
    """
    bound = _bind(fn, params, notify, native)

    def watched(weights: Any, inputs: Mapping[str, Any], watch: Watch) -> Any:
        with _watching_closures(watch):
            return bound.call(weights, inputs, watch)

    return Callee(bound.weights, functools.partial(state.call_without_state, watched))


def _bind(fn: Any, params: Any, notify: Notify, native: bool) -> Bound:
    if inference.is_jitted(fn) and _is_adapted(fn.__wrapped__, params):
        fn = fn.__wrapped__
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    method = fn.__name__ if inspect.ismethod(fn) else "__call__"
    if _is_instance(owner, "flax.linen", "Module"):
        return _load("flax_linen").bind(owner, method, params, notify)  # type: ignore[no-any-return]
    if "haiku" in sys.modules and (bound := _load("haiku").bind(fn, params, notify)):
        return bound  # type: ignore[no-any-return]
    if adapter := _adapter_for(owner):
        return adapter.bind(owner, method, params, notify, native)  # type: ignore[no-any-return]
    if params is None:
        return Bound(None, lambda _weights, inputs, _watch: arguments.call(fn, [], inputs, notify))
    adapted = adapt(params, notify, native)

    def call(weights: Any, inputs: Mapping[str, Any], watch: Watch) -> Any:
        def run(values: Any) -> Any:
            return adapted.use(values, lambda tree: arguments.call(fn, [tree], inputs, notify), watch, ())

        if "flax.nnx" in sys.modules:
            return _load("flax_nnx").use_variables(weights, run, watch, lambda node: isinstance(node, _Model))
        return run(weights)

    return Bound(adapted.weights, call)


def own_inputs(fn: Any, params: Any, notify: Notify) -> Mapping[str, Any]:
    """The inputs of a signature that declares none: those that a Keras model records, and otherwise none."""
    function = fn.__wrapped__ if inference.is_jitted(fn) else fn
    model = function
    if inspect.ismethod(function) and function.__name__ in ("__call__", "call"):
        model = function.__self__
    if not _is_instance(model, "keras", "Layer"):
        return {}
    callee = bind(fn, params, lambda _: None)
    call = functools.partial(callee.call, callee.weights)
    return _load("keras_signature").inputs_of(model, call, notify)  # type: ignore[no-any-return]


def is_held_by_a_model(fn: Any, path: trees.Path) -> bool:
    """Whether the weight at this path of `bind`'s weights belongs to a model object, and not to a plain nest."""
    function = fn.__wrapped__ if inference.is_jitted(fn) else fn
    owner = function.__self__ if inspect.ismethod(function) else function
    return _adapter_for(owner) is not None or _MODEL_KEY in path


def _is_adapted(fn: Any, params: Any) -> bool:
    """Whether `fn` is a model or a method of one, with the `params` that its adapter takes."""
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    if _is_instance(owner, "flax.linen", "Module"):
        return params is not None and getattr(fn, "__name__", None) == "apply"
    return params is None and _adapter_for(owner) is not None


def _watching_closures(watch: Watch) -> contextlib.AbstractContextManager[object]:
    """Show `watch` the state of models that the function closes over.

    Only Keras lets such a model update its state inside a trace. NNX raises an error.
    """
    keras = sys.modules.get("keras")
    if keras is not None and hasattr(keras, "StatelessScope") and keras.backend.backend() == "jax":
        return _load("keras").WatchedScope(watch)  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def adapt(params: Any, notify: Notify, native: bool) -> Adapted:
    """Any nest of arrays, in which some nodes may be whole models."""
    leaves, rebuild = trees.flatten(params, lambda node: _adapter_for(node) is not None)
    models = {
        i: adapter.adapt(leaf, notify, native) for i, (_, leaf) in enumerate(leaves) if (adapter := _adapter_for(leaf))
    }
    if not models:
        return Adapted(params, lambda weights, action, _watch, _at: action(weights))
    nodes = [models[index].weights if index in models else leaf for index, (_, leaf) in enumerate(leaves)]

    def use(weights: Any, action: Callable[[Any], Any], watch: Watch, at: trees.Path) -> Any:
        values = [leaf for _, leaf in trees.flatten(weights, lambda node: isinstance(node, _Model))[0]]

        def enter(pending: Sequence[int]) -> Any:
            if not pending:
                return action(rebuild(values))
            index = pending[0]
            path = (*at, *leaves[index][0])
            return models[index].use(values[index].weights, functools.partial(entered, pending), watch, path)

        def entered(pending: Sequence[int], model: Any) -> Any:
            values[pending[0]] = model
            return enter(pending[1:])

        return enter(list(models))

    return Adapted(rebuild([_Model(node) if index in models else node for index, node in enumerate(nodes)]), use)


@jax.tree_util.register_pytree_with_keys_class
class _Model:
    """Marks where a model's weights lie in a larger nest."""

    def __init__(self, weights: Any) -> None:
        self.weights = weights

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(_MODEL_KEY), self.weights)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> "_Model":
        return cls(children[0])


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _adapter_for(value: Any) -> Any:
    return next((_load(adapter) for module, name, adapter in _MODELS if _is_instance(value, module, name)), None)


def _load(adapter: str) -> Any:
    return importlib.import_module(f"{__name__}.{adapter}")
