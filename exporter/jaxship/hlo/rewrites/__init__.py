"""Rewrites change a StableHLO module until a target can run it. Each file is named for what it removes.

A file has `find(module)`, which lists the ops in question, and a function that rewrites them. The gate uses the same
`find`, so it judges exactly what a rewrite would have removed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxship.hlo import branches, specializing
from jaxship.hlo.rewrites import (
    batching_dimensions,
    chlo,
    composites,
    dot_algorithms,
    effect_tokens,
    float8_rounding,
    global_constants,
    integer_products,
    lost_nan,
    optimization_barriers,
    placement,
    resizing_bitcasts,
    result_accuracy,
    shape_assertions,
    sharding,
    tan,
    wide_platform_index,
    widened_results,
)
from jaxship.hlo.stablehlo import Module, Op
from jaxship_versions import Capability, Feature, Stamp, Target
from jaxship_versions.targets import GPUS, OF_THE_BACKEND


@dataclass(frozen=True)
class Rewrite:
    """One way of removing a feature from a module, and when that is needed."""

    find: Callable[[Module], Sequence[Op]]
    """Lists the ops that use the feature."""
    rewrite: Callable[[Module, Sequence[Op]], None]
    """Rewrites those ops in place. Manifests store this function's name, so it must not change."""
    unless: Capability | Feature | None = None
    """What makes it needless: a capability on every platform, or a feature of the serialization version."""
    notice: str = ""
    """What to tell the user when it has been applied, if it gives up something that they asked for."""
    kind: str | None = "needs_rewrite"
    """The kind of problem that the gate reports for ops that are left. None if the model runs all the same."""
    only_on: Sequence[str] = ()
    """The platforms that it is for, if not all."""

    @property
    def name(self) -> str:
        return self.rewrite.__name__

    def needed(self, target: Target, stamp: Stamp) -> bool:
        """Whether the target on some platform, or the serialization version, lacks what would make it needless."""
        if self.unless is None:
            return True
        if isinstance(self.unless, Capability):
            return not all(target.can(self.unless, platform) for platform in stamp.runs_on)
        return not stamp.allows(self.unless)

    def platforms(self, target: Target, stamp: Stamp) -> list[str]:
        """The platforms whose branches it rewrites."""
        if isinstance(self.unless, Capability) and self.unless in OF_THE_BACKEND:
            return [platform for platform in stamp.runs_on if not target.can(self.unless, platform)]
        if not self.needed(target, stamp):
            return []
        if self.only_on:
            return [platform for platform in stamp.runs_on if platform in self.only_on]
        return list(stamp.runs_on)

    def pending(self, module: Module, target: Target, stamp: Stamp) -> list[Op]:
        """The ops that it has yet to rewrite."""
        platforms = self.platforms(target, stamp)
        if not platforms:
            return []
        ops = list(self.find(module))
        if ops and len(platforms) < len(stamp.runs_on):
            running = branches.reachable_on(module, stamp.platforms, platforms)
            return [op for op in ops if op in running]
        return ops


REWRITES = (
    Rewrite(effect_tokens.find, effect_tokens.remove_effect_tokens),
    Rewrite(sharding.find, sharding.remove_sharding),
    Rewrite(placement.find, placement.remove_placement),
    Rewrite(chlo.find, chlo.decompose_chlo),
    Rewrite(chlo.find_dynamic_calls, chlo.decompose_chlo, unless=Capability.DYNAMIC_MHLO_CALLS),
    Rewrite(composites.find, composites.inline_composites, unless=Capability.COMPOSITE),
    Rewrite(composites.find_with_regions, composites.inline_composites),
    Rewrite(composites.find_dynamic, composites.inline_composites),
    Rewrite(
        result_accuracy.find,
        result_accuracy.drop_result_accuracy,
        unless=Capability.RESULT_ACCURACY,
        notice="the target cannot be asked for a function's accuracy, so XLA's default accuracy is used",
    ),
    Rewrite(resizing_bitcasts.find, resizing_bitcasts.bitcast_by_shifts),
    Rewrite(tan.find, tan.expand_tan, unless=Capability.TAN),
    Rewrite(dot_algorithms.find, dot_algorithms.cast_dot_algorithms, only_on=GPUS),
    Rewrite(dot_algorithms.find, dot_algorithms.expand_dot_algorithms, unless=Capability.DOT_ALGORITHM),
    Rewrite(
        batching_dimensions.find, batching_dimensions.expand_batching_dimensions, unless=Capability.BATCHING_DIMENSIONS
    ),
    Rewrite(
        integer_products.find_products,
        integer_products.widen_integer_products,
        unless=Capability.NARROW_INTEGER_PRODUCT,
        kind="integer_product",
    ),
    Rewrite(
        integer_products.find_convolutions,
        integer_products.convolve_integers_as_floats,
        unless=Capability.INTEGER_CONVOLUTION,
        kind="integer_product",
    ),
    Rewrite(lost_nan.find, lost_nan.propagate_nan, unless=Capability.NAN_EXTREMES, kind=None),
    Rewrite(float8_rounding.find, float8_rounding.keep_float8_rounding, unless=Capability.FLOAT8_ROUNDING),
    Rewrite(
        optimization_barriers.find,
        optimization_barriers.drop_optimization_barriers,
        unless=Capability.DYNAMIC_OPTIMIZATION_BARRIER,
    ),
    Rewrite(widened_results.find, widened_results.widen_by_bits, unless=Capability.WIDENED_RESULTS),
    Rewrite(wide_platform_index.find, wide_platform_index.narrow_platform_index, unless=Capability.WIDE_PLATFORM_INDEX),
    Rewrite(shape_assertions.find, shape_assertions.drop_shape_assertions, unless=Feature.SHAPE_ASSERTIONS),
    Rewrite(global_constants.find, global_constants.unmark_global_constants, unless=Feature.GLOBAL_CONSTANTS),
)
"""Every rewrite, in the order in which they run."""


def rewrite(module: Module, target: Target, stamp: Stamp) -> list[Rewrite]:
    """Apply the rewrites that the target and the stamp need, in place. Returns those that changed something."""
    applied = []
    for each in REWRITES:
        ops = each.pending(module, target, stamp)
        if not ops:
            continue
        platforms = each.platforms(target, stamp)
        if len(platforms) < len(stamp.runs_on):
            # The other platforms keep the ops as they are, so these get copies of their own.
            specializing.separate(module, ops, stamp.platforms, platforms)
            ops = each.pending(module, target, stamp)
        each.rewrite(module, ops)
        module.changed()
        applied.append(each)
    return applied
