"""Passes rewrite a module until a target can run it. Each file is named for what it removes.

A file has `find(module)`, which lists the ops in question, and a function that rewrites them. The gate uses the same
`find`, so it judges exactly what a pass would have removed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxship.hlo.passes import (
    batching_dimensions,
    chlo,
    composites,
    dot_algorithms,
    effect_tokens,
    float8_rounding,
    global_constants,
    optimization_barriers,
    placement,
    result_accuracy,
    shape_assertions,
    sharding,
    tan,
    wide_platform_index,
    widened_results,
)
from jaxship.hlo.stablehlo import Module, Op
from jaxship_versions import Capability, Feature, Stamp, Target


@dataclass(frozen=True)
class Pass:
    find: Callable[[Module], Sequence[Op]]
    rewrite: Callable[[Module, Sequence[Op]], None]
    unless: Capability | Feature | None = None
    """What makes it needless: a capability on every platform, or a feature of the serialization version."""
    notice: str = ""

    @property
    def name(self) -> str:
        return self.rewrite.__name__

    def needed(self, target: Target, stamp: Stamp) -> bool:
        if isinstance(self.unless, Capability):
            return not all(target.can(self.unless, platform) for platform in stamp.runs_on)
        return self.unless is None or not stamp.allows(self.unless)


PASSES = (
    Pass(effect_tokens.find, effect_tokens.remove_effect_tokens),
    Pass(sharding.find, sharding.remove_sharding),
    Pass(placement.find, placement.remove_placement),
    Pass(chlo.find, chlo.decompose_chlo),
    Pass(chlo.find_dynamic_calls, chlo.decompose_chlo, Capability.DYNAMIC_MHLO_CALLS),
    Pass(composites.find, composites.inline_composites, Capability.COMPOSITE),
    Pass(composites.find_with_regions, composites.inline_composites),
    Pass(composites.find_dynamic, composites.inline_composites),
    Pass(
        result_accuracy.find,
        result_accuracy.drop_result_accuracy,
        Capability.RESULT_ACCURACY,
        "the target cannot be asked for a function's accuracy, so XLA's default accuracy is used",
    ),
    Pass(tan.find, tan.expand_tan, Capability.TAN),
    Pass(dot_algorithms.find, dot_algorithms.expand_dot_algorithms, Capability.DOT_ALGORITHM),
    Pass(batching_dimensions.find, batching_dimensions.expand_batching_dimensions, Capability.BATCHING_DIMENSIONS),
    Pass(float8_rounding.find, float8_rounding.keep_float8_rounding, Capability.FLOAT8_ROUNDING),
    Pass(
        optimization_barriers.find,
        optimization_barriers.drop_optimization_barriers,
        Capability.DYNAMIC_OPTIMIZATION_BARRIER,
    ),
    Pass(widened_results.find, widened_results.widen_by_bits, Capability.WIDENED_RESULTS),
    Pass(wide_platform_index.find, wide_platform_index.narrow_platform_index, Capability.WIDE_PLATFORM_INDEX),
    Pass(shape_assertions.find, shape_assertions.drop_shape_assertions, Feature.SHAPE_ASSERTIONS),
    Pass(global_constants.find, global_constants.unmark_global_constants, Feature.GLOBAL_CONSTANTS),
)


def rewrite(module: Module, target: Target, stamp: Stamp) -> list[Pass]:
    """Run the passes that the target and the stamp need. Returns those that changed something."""
    applied = []
    for step in PASSES:
        if step.needed(target, stamp) and (ops := step.find(module)):
            step.rewrite(module, ops)
            module.changed()
            applied.append(step)
    return applied
