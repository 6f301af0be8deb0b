"""Maxima, minima and what is built on them, keeping NaN, as JAX's do.

TensorFlow compiles for the CPU with XLA's fast min and max, which return the first operand when the second is NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jaxship.core import dtypes
from jaxship.hlo import stablehlo
from jaxship.jax_compat import Context, Primitive, Rule, hlo, ir, lowering
from jaxship.lower.lowerings.base import Lowering
from jaxship_versions import Stamp

# The first operand to test for NaN. XLA folds the test of a constant away, so relu stays a plain maximum. A minimum
# tests both, or XLA would merge it with a maximum into a clamp, which drops NaN again.
_CHECKED_FROM = {"stablehlo.maximum": 1, "stablehlo.minimum": 0}


def _keeping_nan(rule: Rule) -> Rule:
    def lower(context: Context, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
        (result,) = rule(context, *operands, **params)
        for op in stablehlo.walk(lowering.computation_of(context, result)):
            for operand in list(op.operands)[_CHECKED_FROM[op.name] :] if op.name in _CHECKED_FROM else ():
                own = op.results[0]
                with op.location, ir.InsertionPoint.after(op):
                    is_nan = hlo.compare(operand, operand, hlo.ComparisonDirectionAttr.get("NE"))
                    kept = hlo.select(is_nan, operand, own)
                own.replace_all_uses_except(kept, kept.owner.operation)
                result = kept if own == result else result
        return [result]

    return lower


def _is_float(context: Context, _: object = None) -> bool:
    return dtypes.is_float(context.avals_out[0].dtype)


def _rule(primitive: Primitive, stamp: Stamp) -> Rule | None:
    own = lowering.jax_rule(primitive)
    if primitive is jax.lax.clamp_p:
        careful = lowering.rule_from_function(lambda low, x, high: [jax.lax.min(jax.lax.max(x, low), high)])
    elif primitive in (jax.lax.max_p, jax.lax.min_p):
        careful = _keeping_nan(own)
    else:  # A GPU keeps NaN by itself, and fuses only plain reductions.
        careful = lowering.rule_per_platform({"cpu": _keeping_nan(own)}, own)

    def rule(context: Context, *operands: ir.Value, **params: object) -> Sequence[ir.Value]:
        return (careful if _is_float(context) else own)(context, *operands, **params)

    return rule if "cpu" in stamp.platforms else None


def _erf(primitive: Primitive, stamp: Stamp) -> Rule | None:
    """XLA clamps the argument. It also has no erf of 8-bit floats."""
    own = lowering.jax_rule(primitive)

    def careful(context: Context, x: ir.Value) -> list[ir.Value]:
        return [hlo.select(hlo.compare(x, x, hlo.ComparisonDirectionAttr.get("NE")), x, *own(context, x))]

    usual = lowering.rule_per_platform({"cpu": careful}, own) if "cpu" in stamp.platforms else own
    widened = lowering.rule_from_function(lambda x: [jax.lax.erf(x.astype("float32")).astype(x.dtype)])
    return lambda context, x: (widened if context.avals_in[0].dtype.itemsize == 1 else usual)(context, x)


LOWERINGS = (
    Lowering("propagate_nan", [*lowering.EXTREMES, "clamp"], _rule, changes=_is_float),
    Lowering("propagate_nan", ["erf"], _erf, changes=lambda _, stamp: "cpu" in stamp.platforms),
)
