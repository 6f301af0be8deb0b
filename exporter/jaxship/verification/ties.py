"""Integers that rounding decides: the results of near ties, and floats that are rounded to whole numbers."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxship.assemble.compiled import Entry
from jaxship.capture.steps import Step, Value
from jaxship.capture.trace import Trace
from jaxship.core import dtypes
from jaxship.core.compare import typical
from jaxship.formats.records import Probe
from jaxship.jax_compat import jaxprs
from jaxship.verification.reference import Reference

_MOST_TIES = 0.05
# Every compiler gives the same floats for these.
_EXACT = jaxprs.MOVES | {
    *("abs", "neg", "sign", "floor", "ceil", "round", "min", "max", "clamp", "reduce_min", "reduce_max", "cummin"),
    *("cummax", "sort", "top_k", "select_n", "concatenate", "split", "pad", "rev", "iota", "convert_element_type"),
}


def after_rounding(trace: Trace) -> list[str]:
    """The outputs that depend on a float which two compilers may round differently."""
    rounded = set[Value]()
    for step in trace.expanded.steps:
        if rounded.intersection(step.inputs) or _rounds(step):
            rounded.update(step.outputs)
    return [name for name, value in zip(trace.outputs, trace.expanded.outputs) if value in rounded]


def _rounds(step: Step) -> bool:
    inner = (kind for body in jaxprs.nested(step.eqn) for kind in jaxprs.computed_dtypes(body, set()))
    kinds = (*(getattr(value.aval, "dtype", None) for value in step.outputs), *inner)
    return step.primitive.name not in _EXACT and any(isinstance(k, np.dtype) and dtypes.is_inexact(k) for k in kinds)


def moves(
    entry: Entry, reference: Reference, probes: Sequence[Probe], errors: Mapping[str, float]
) -> dict[str, tuple[float, float]]:
    """What these errors in the floats do to integer outputs: the share of ties, and how far any may move."""
    whole = [name for name in errors if not dtypes.is_inexact(entry.trace.outputs[name].dtype)]
    ties, steps = dict.fromkeys(whole, 0.0), dict.fromkeys(whole, 0.0)
    for probe in probes if whole else ():
        inputs = entry.pre.call(probe.inputs) if entry.pre else probe.inputs
        noises = {error: reference.noise(inputs, error) for error in {errors[name] for name in whole}}
        for name in whole:
            noise = noises[errors[name]][name]
            share, most = np.count_nonzero(noise) / max(1, noise.size), float(noise.max(initial=0))
            ties[name] = max(ties[name], min(float(f"{share:.1e}"), _MOST_TIES))
            # Where many move, and each a little, they are rounded floats and not the results of near ties.
            if share > _MOST_TIES and not entry.post and 10 * most <= typical(probe.outputs[name]):
                steps[name] = max(steps[name], 2 * most)
    if entry.post and whole:  # TensorFlow's ops may mix the function's outputs.
        after = (name for name, spec in entry.outputs.items() if not dtypes.is_inexact(spec.dtype))
        return dict.fromkeys(after, (max(ties.values()), 0.0))
    return {name: (ties[name], steps[name]) for name in whole}
