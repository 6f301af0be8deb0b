"""Flax Linen modules, with their variables as `params`, or bound to them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from flax import linen

from jaxship.capture import trees
from jaxship.capture.frameworks import adapted
from jaxship.capture.frameworks.adapted import Callee
from jaxship.core import Notify


def bind(module: Any, method: str, params: Any, notify: Notify) -> Callee:
    if params is None and module.scope is not None:
        module, params = module.unbind()
    method = "__call__" if method == "apply" else method
    module = _for_inference(module, notify)

    def call(weights: Any, inputs: Sequence[Any]) -> Any:
        whole = isinstance(weights, Mapping) and ("params" in weights or "batch_stats" in weights)
        variables = weights if whole else {"params": weights or {}}
        flags = adapted.inference_arguments(getattr(module, method), len(inputs), notify)
        result, state = module.apply(
            variables, *inputs, method=method, mutable=list(set(variables) - {"params"}), **flags
        )
        adapted.report_changes(variables, state, notify)
        return result

    return Callee(params, call, adapted.positional(getattr(module, method)))


def _for_inference(value: Any, notify: Notify) -> Any:
    """A module, and those in its fields, with their flags set for inference. What needs no change is not copied."""
    if isinstance(value, linen.Module):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.name != "parent"}
        if flags := adapted.inference_fields(fields):
            notify(adapted.TRAINING_MODE)
        inner = {name: new for name, old in fields.items() if (new := _for_inference(old, notify)) is not old}
        changes: dict[str, Any] = {**flags, **inner}
        return value.clone(**changes) if changes else value
    if isinstance(value, list | tuple | Mapping):
        old, rebuild = trees.flatten(value)
        new = [_for_inference(leaf, notify) if isinstance(leaf, linen.Module) else leaf for _, leaf in old]
        return rebuild(new) if any(a is not b for a, (_, b) in zip(new, old)) else value
    return value
