"""Equinox modules. A stateful one takes its `eqx.nn.State` as `params`."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox
import jax

from jaxship.capture import arguments, inference, state, trees
from jaxship.capture.frameworks import adapted
from jaxship.capture.frameworks.adapted import Adapted, Bound
from jaxship.capture.state import Watch, WatchedCall
from jaxship.core import Notify


def adapt(model: Any, notify: Notify, _native: bool = True) -> Adapted:
    if _lacks_its_flags(model):
        return Adapted(model, lambda weights, action, _watch, _at: action(weights))
    inferring = equinox.nn.inference_mode(model)
    if any(old is False and new is True for old, new in zip(jax.tree.leaves(model), jax.tree.leaves(inferring))):
        notify(adapted.TRAINING_MODE)

    def use(weights: Any, action: Callable[[Any], Any], _watch: Watch, _at: trees.Path) -> Any:
        return action(adapted.inferring(copy.copy(weights), notify))

    return Adapted(inferring, use)


def _lacks_its_flags(model: Any) -> bool:
    """Whether `partition` has left None in place of a flag. Such a half is no model until the function combines it."""
    leaves = jax.tree.leaves_with_path(model, is_leaf=lambda leaf: leaf is None)
    return any(leaf is None and path[-1:] == (jax.tree_util.GetAttrKey("inference"),) for path, leaf in leaves)


def bind(model: Any, method: str, params: Any, notify: Notify, _native: bool) -> Bound:
    inner = adapt(model, notify)
    if isinstance(params, equinox.nn.State):
        bound = Bound({"model": inner.weights, "state": params}, _stateful(inner, method, notify))
    else:
        bound = adapted.bind_method(inner, functools.partial(_method, name=method), params, notify)
    # Each example's state is judged inside the map, where its values are.
    as_given = functools.partial(state.call_without_state, bound.call)

    def mapped(weights: Any, inputs: Mapping[str, Any]) -> Any:
        def one(example: list[Any]) -> Any:
            return as_given(weights, dict(zip(inputs, example)))

        values = list(inputs.values())
        axes = jax.tree.map(lambda leaf: 0 if leaf.shape else None, values)
        return jax.vmap(one, [axes], axis_name="batch")(values)

    def call(weights: Any, inputs: Mapping[str, Any], _watch: Watch) -> Any:
        """Equinox models take one example. One that fails on a batch is mapped over it."""
        leading = {leaf.shape[0] for leaf in jax.tree.leaves(list(inputs.values())) if leaf.shape}
        # A fixed batch may happen to equal the number of features, so the trial is of another size.
        grow = any(isinstance(size, int) for size in leading)

        def resized(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((x.shape[0] + grow, *x.shape[1:]) if x.shape else (), x.dtype)

        trial = {name: jax.tree.map(resized, value) for name, value in inputs.items()}
        if len(leading) == 1 and not _works(as_given, weights, trial) and _works(mapped, weights, trial):
            notify("the Equinox model takes one example, so it is mapped over the first dimension of its inputs")
            return mapped(weights, inputs)
        return as_given(weights, inputs)

    return Bound(bound.weights, call)


def _method(model: Any, name: str) -> Any:
    """A method of a model. A wrapper such as `filter_jit`'s is called whole, since only that has its signature."""
    if name == "__call__" and hasattr(model, "__wrapped__"):
        return model
    return getattr(model, name)


def _works(call: Any, weights: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether the model accepts inputs of these shapes."""
    try:
        jax.make_jaxpr(lambda values: jax.tree.leaves(call(weights, dict(zip(inputs, values)))))(list(inputs.values()))
    except state.StatefulModel:
        return True
    except Exception:  # The real call reports it.
        return False
    return True


def _stateful(model: Adapted, method: str, notify: Notify) -> WatchedCall:
    """Call a method that takes a `State` after its inputs, or as `state`, and returns a new one after its result."""

    def call(weights: Any, inputs: Mapping[str, Any], watch: Watch) -> Any:
        _, markers = weights["state"].tree_flatten()
        before = watch.read_tree(("state",), _by_name(weights["state"]))
        given = type(weights["state"]).tree_unflatten(markers, list(before.values()))

        def action(copy: Any) -> Any:
            function = _method(copy, method)
            takes = [parameter.name for parameter in inference.parameters_of(function)]
            name = "state" if "state" in takes and "state" not in inputs else "the State"
            return arguments.call(function, [], {**inputs, name: given}, notify)

        result, after = model.use(weights["model"], action, watch, ())
        if isinstance(after, equinox.nn.State):
            watch.write_tree(("state",), before, _by_name(after))
        return result

    return call


def _by_name(held: Any) -> dict[object, Any]:
    """The entries of a `State`. `make_with_state` marks each with its path in the model."""
    values, markers = held.tree_flatten()
    return dict(zip(markers, values))
