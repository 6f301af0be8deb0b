"""Transformed Haiku functions. One with state takes `params=(params, state)`."""

import inspect
from collections.abc import Sequence
from typing import Any

import haiku

from jaxship.capture.frameworks import adapted
from jaxship.capture.frameworks.adapted import Callee
from jaxship.core import Notify, UsageError


def bind(transformed: Any, params: Any, notify: Notify) -> Callee | None:
    if not isinstance(transformed, haiku.Transformed | haiku.TransformedWithState):
        return None
    stateful = isinstance(transformed, haiku.TransformedWithState)
    if stateful and not (isinstance(params, tuple | list) and len(params) == 2):
        raise UsageError("a Haiku function with state needs params=(params, state), as its init returns them")
    apply = transformed.apply
    no_key = [None] if "rng" in inspect.signature(apply).parameters else []

    original = getattr(apply, "_original_fn", lambda: None)

    def call(weights: Any, inputs: Sequence[Any]) -> Any:
        flags = adapted.inference_arguments(original, len(inputs), notify)
        if not stateful:
            return apply(weights, *no_key, *inputs, **flags)
        result, state = apply(weights["params"], weights["state"], *no_key, *inputs, **flags)
        adapted.report_changes(weights["state"], state, notify)
        return result

    return Callee(dict(zip(("params", "state"), params)) if stateful else params, call, adapted.positional(original))
