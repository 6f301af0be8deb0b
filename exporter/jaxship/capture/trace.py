"""Capturing the signatures of a model as regions of the IR."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxship.capture import boundary, boxes, failures, frameworks, trees, ways
from jaxship.capture.closures import Closures
from jaxship.capture.fixed_sizes import Plan
from jaxship.capture.frameworks.adapted import Callee
from jaxship.capture.tracing import Traceable
from jaxship.capture.tracing import restore as restore
from jaxship.capture.weights.registry import Weights
from jaxship.core import JaxshipError, Notify, RequestSpec, Source, TensorSpec, dtypes
from jaxship.core.buckets import Buckets
from jaxship.core.model import Signature
from jaxship.ir import builder
from jaxship.ir.records import Region
from jaxship.jax_compat import jaxprs


@dataclass(frozen=True)
class Trace:
    """One signature's program, with its inputs, its outputs, and what was learnt in tracing it."""

    name: str
    inputs: boundary.Inputs
    outputs: dict[str, TensorSpec]
    region: Region
    computed_dtypes: Mapping[str, frozenset[object]]
    """For each output, the types that it is rounded to on its way, which decide how closely compilers can agree."""
    own: Callable[[], Callee]
    """The user's function and objects, as a reference that shares nothing with the region."""
    attempt: failures.Attempt
    """Traces the function again, to see whether a constraint helps."""
    plan: Plan | None = None
    """Where the function needs concrete sizes, those that it was traced at."""
    spread: bool = False
    """Whether it was written for several devices."""
    nan_parameters: Sequence[str] = ()
    """The names of Python's floats among the parameters that are NaN. They are constants, and not weights."""

    @functools.cached_property
    def expanded(self) -> Region:
        return builder.expanded(self.region)


@dataclass(frozen=True)
class Captured:
    """A model's traces by signature, and the weights that they share."""

    traces: Mapping[str, Trace]
    weights: Weights

    @property
    def originals(self) -> dict[Source, str]:
        """What the weights that are used, closed-over ones included, are read from, with their names."""
        names = {}
        for trace in self.traces.values():
            for source in trace.region.sources():
                names[self.weights.original(source)] = self.weights.name(source)
        return names


def capture(
    signatures: Mapping[str, Signature],
    params: object,
    notify: Notify,
    *,
    half_io: bool,
    buckets: Buckets = Buckets(),  # noqa: B008
    spent: Mapping[str, int] = {},
) -> Captured:
    """Trace each signature, in the first of `ways` that works for it.

    `spent` counts, by signature, the choices of sizes that JAX has traced and then failed to lower. They are skipped.
    """
    weights = Weights()
    traces = {}
    for name, signature in signatures.items():
        declared = signature.inputs or frameworks.own_inputs(signature.fn, params, notify)
        inputs = boundary.parse_inputs(declared, signature.constraints, half_io=half_io)
        bind = functools.partial(
            Traceable, signature.fn, inputs=inputs, weights=weights, notify=notify, half_io=half_io
        )
        subject = ways.Subject(name, inputs.request, buckets, params, bind)
        result = ways.first_result(subject, spent.get(name, 0))
        traces[name] = _as_trace(name, inputs, result, Closures(signature.fn, weights))
        _judge_stored_keys(traces[name].region, signature.fn, result.function, notify)
        if result.way.without_boxes:
            boxed = boxes.first_name(params)
            notify(f"weights such as {boxed!r} were saved in Flax's boxes, so the function gets the arrays inside them")
    for trace in traces.values():
        _announce_narrowing(trace, weights, notify)
    return Captured(traces, weights)


def _as_trace(name: str, inputs: boundary.Inputs, result: ways.Result, closures: Closures) -> Trace:
    """Open a traced program into a region, and describe it."""
    plan = result.way.plan
    if plan:
        request = RequestSpec(inputs.request.inputs, (*inputs.request.constraints, *plan.limits))
        inputs = dataclasses.replace(inputs, request=request)
    closed = result.program.closed
    names = result.program.names
    return Trace(
        name=name,
        inputs=inputs,
        region=builder.from_jaxpr(closed, result.function.parameters, closures),
        outputs=dict(zip(names, map(inputs.spec_of, closed.out_avals))),
        computed_dtypes=dict(zip(names, jaxprs.dtypes_by_output(closed))),
        own=result.function.native,
        attempt=result.function.trace,
        plan=plan,
        spread=result.way.on_one_device,
        nan_parameters=result.function.nan_parameters(),
    )


def _judge_stored_keys(region: Region, fn: Any, function: Traceable, notify: Notify) -> None:
    """Refuse a random key that a model holds, and give notice of one among plain weights.

    A key that the user passes is theirs to fix. One inside a layer is there to give new numbers.
    """
    for operation in region.operations:
        if operation.primitive.name != "random_wrap":
            continue
        key = operation.inputs[0].source
        if key is None or key not in function.parameters:
            continue
        path = function.path_of(key)
        name = trees.join(path)
        if frameworks.is_held_by_a_model(fn, path):
            raise JaxshipError(
                f"the model draws from its random key {name!r}, so every request would get the same numbers",
                fix="put the layer in evaluation mode, or give it a key that is an input and export with --fresh-key; "
                "for numbers that are meant to be fixed, store them as a weight",
            )
        notify(f"random key {name!r} is a weight, so every request draws the same numbers, as in JAX")


def _announce_narrowing(trace: Trace, weights: Weights, notify: Notify) -> None:
    """Give notice of 64-bit inputs and weights that JAX computes with in 32 bits."""
    for leaf in trace.inputs.leaves:
        sent = leaf.spec.dtype
        if dtypes.is_inexact(sent) and leaf.argument_dtype != sent:
            notify(f"input {leaf.name!r} is {sent}, but is computed in {leaf.argument_dtype}; --x64 keeps 64 bits")
    for source in trace.region.sources():
        given = weights.original(source).dtype
        if dtypes.is_inexact(source.dtype) and given != source.dtype:
            notify(f"{given} weights are stored as {source.dtype}, as JAX computes with them; --x64 keeps 64 bits")
