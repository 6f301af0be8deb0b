"""Equinox modules. A stateful one takes its `eqx.nn.State` as `params`."""

import copy
from collections.abc import Sequence
from typing import Any

import equinox
import jax

from jaxship.capture.frameworks import adapted
from jaxship.capture.frameworks.adapted import Adapted, Callee
from jaxship.core import Notify


def adapt(model: Any, notify: Notify, _native: bool = True) -> Adapted:
    inferring = equinox.nn.inference_mode(model)
    if any(old is False and new is True for old, new in zip(jax.tree.leaves(model), jax.tree.leaves(inferring))):
        notify(adapted.TRAINING_MODE)
    return Adapted(inferring, lambda weights, action: action(adapted.inferring(copy.copy(weights), notify)))


def bind(model: Any, method: str, params: Any, notify: Notify, _native: bool) -> Callee:
    if isinstance(params, equinox.nn.State):
        callee = Callee({"model": adapt(model, notify).weights, "state": params}, _stateful(method, notify))
    else:
        callee = adapted.bind_method(adapt(model, notify), getattr(model, method), method, params, notify)

    def mapped(weights: Any, inputs: Sequence[Any]) -> Any:
        axes = jax.tree.map(lambda leaf: 0 if leaf.shape else None, list(inputs))
        return jax.vmap(lambda example: callee.call(weights, example), [axes], axis_name="batch")(list(inputs))

    def call(weights: Any, inputs: Sequence[Any]) -> Any:
        """Equinox models take one example. One that fails on a batch is mapped over it."""
        leading = {leaf.shape[0] for leaf in jax.tree.leaves(inputs) if leaf.shape}
        # A fixed batch may happen to equal the number of features, so the trial is of another size.
        grow = any(isinstance(size, int) for size in leading)
        trial = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((x.shape[0] + grow, *x.shape[1:]) if x.shape else (), x.dtype), inputs
        )
        if len(leading) == 1 and not _works(callee.call, weights, trial) and _works(mapped, weights, trial):
            notify("the Equinox model takes one example, so it is mapped over the first dimension of its inputs")
            return mapped(weights, inputs)
        return callee.call(weights, inputs)

    return Callee(callee.weights, call, callee.parameters)


def _works(call: Any, weights: Any, inputs: Sequence[Any]) -> bool:
    try:
        jax.make_jaxpr(lambda arrays: jax.tree.leaves(call(weights, arrays)))(inputs)
    except Exception:  # The real call reports it.
        return False
    return True


def _stateful(method: str, notify: Notify) -> Any:
    def call(weights: Any, inputs: Sequence[Any]) -> Any:
        state = jax.tree.map(lambda leaf: leaf, weights["state"])  # A State can be used only once.
        result, after = getattr(weights["model"], method)(*inputs, state)
        adapted.report_changes(weights["state"], after, notify)
        return result

    return call
