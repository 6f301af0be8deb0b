"""The passes, which transform the IR of all signatures together: their table, and the loop that runs it.

To add one, write a file here that defines a `base.Pass`, and give it a row in `PASSES`. `ir.rewriting` has the helpers
that most passes need, and `highest_precision.py` is a short example.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import jax

from jaxship.capture.trace import Captured, Trace
from jaxship.core import Source
from jaxship.core.notices import Notify
from jaxship.core.options import CompileOptions
from jaxship.ir import comparing, opened
from jaxship.ir.records import Program, Region
from jaxship.jax_compat import jaxprs
from jaxship.passes import (
    attention,
    bfloat16_products,
    blocks,
    closing,
    flattening,
    folding,
    highest_precision,
    hosting,
    indexing,
    joining,
    layouts,
    masking,
    merging,
    narrowing,
    opening,
    packing,
    quantizing,
    restacking,
    swapping,
    transposes,
    unsharding,
    unstacking,
    variables,
    widening,
)
from jaxship.passes.base import Context, Pass
from jaxship.passes.variables import Variable

PASSES: tuple[Pass, ...] = (
    # Passes over operations come first, so that what they do to weights is folded.
    unsharding.PASS,
    indexing.PASS,
    highest_precision.PASS,
    bfloat16_products.PASS,
    attention.PASS,
    # Between opening and closing, a pass can follow a weight into loops and branches.
    opening.PASS,
    restacking.PASS,
    blocks.PASS,
    layouts.PASS,
    folding.PASS,
    transposes.PASS,
    flattening.PASS,
    quantizing.PASS,
    merging.PASS,
    unstacking.PASS,
    swapping.PASS,
    closing.PASS,
    widening.PASS,
    # The last ones decide how the remaining weights are stored.
    packing.PASS,
    narrowing.TO_BFLOAT16,
    narrowing.TO_FLOAT16,
)

ONE_DEVICE = "gather_shards"
"""Listed with the passes, but done during capture, since a function for several devices has no IR until then."""

Observer: TypeAlias = Callable[[str, Program], None]
"""Is shown the program after capture and after each pass that runs, with the name of that stage or pass."""


@dataclass(frozen=True)
class Transformed:
    """A captured model after the passes."""

    captured: Captured
    regions: Mapping[str, Region]
    """What each signature's module computes."""
    variables: Mapping[Source, Variable]
    """How each weight of those regions is stored."""
    passes: tuple[str, ...]
    """The names of the passes that changed the program, in order."""
    approximate: bool
    """Whether its answers are meant to differ a little from the function's."""


def descriptions() -> dict[str, str]:
    """Every pass that an export can name, in order, with what it does."""
    described = {ONE_DEVICE: "Run `shard_map` and `pmap` on one device."}
    described[hosting.NAME] = hosting.DESCRIPTION
    for each in PASSES:
        if each.listed:
            described[each.name] = each.description
    described[masking.NAME] = masking.DESCRIPTION
    described[joining.NAME] = joining.DESCRIPTION
    return described


def transform(captured: Captured, options: CompileOptions, notify: Notify, observe: Observer) -> Transformed:
    """Run each pass that applies, in the order of the table."""
    program = Program({name: trace.region for name, trace in captured.traces.items()}, captured.weights.name)
    observe("capture", program)

    names = []
    if any(trace.spread for trace in captured.traces.values()):
        names.append(ONE_DEVICE)
    approximate = False
    before_regrouping = None
    context = Context(options, notify)
    for each in PASSES:
        if not each.applies(options):
            continue
        before = program
        program = each.run(program, context)
        observe(each.name, program)
        if comparing.same_program(before, program):
            continue
        if each.listed:
            names.append(each.name)
        if each.regroups_weights and before_regrouping is None:
            before_regrouping = before
        if each.approximates:
            approximate = True
        if each.sets_precision:
            traces = {name: _rounding_as(trace, program.regions[name]) for name, trace in captured.traces.items()}
            captured = dataclasses.replace(captured, traces=traces)
    stored = variables.plan(program, before_regrouping or program)
    return Transformed(captured, program.regions, stored, tuple(names), approximate)


def _rounding_as(trace: Trace, region: Region) -> Trace:
    """The trace with the types that `region` rounds each output to, which decide its tolerances."""
    region = opened.closed(region)
    sources = region.sources()

    def function(weights: list[jax.Array], inputs: list[jax.Array]) -> list[jax.Array]:
        return region.run(dict(zip(sources, weights)), inputs)

    weight_specs = [jax.ShapeDtypeStruct(source.shape, source.dtype) for source in sources]
    jaxpr = jax.make_jaxpr(function)(weight_specs, region.input_specs())
    return dataclasses.replace(trace, computed_dtypes=dict(zip(trace.outputs, jaxprs.dtypes_by_output(jaxpr))))
