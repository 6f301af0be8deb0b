"""lgamma and digamma. Newer JAX has kernels for them, or else expressions that XLA takes minutes to compile."""

import functools

from jaxship.hlo import stablehlo
from jaxship.jax_compat import Context, Primitive, Rule, chlo, hlo, ir, lowering
from jaxship.lower.lowerings.base import Lowering
from jaxship_versions import Stamp


def _rule(primitive: Primitive, stamp: Stamp) -> Rule:
    def lanczos(context: Context, x: ir.Value) -> list[ir.Value]:
        """CHLO's approximation, computed one size up so that it is as precise as JAX's."""
        element = x.type.element_type
        larger = ir.F32Type.get() if element.width < 32 else element if "tpu" in stamp.platforms else ir.F64Type.get()
        x = stablehlo.convert(x, larger)
        result, full = getattr(chlo, primitive.name)(x), functools.partial(stablehlo.full_like, x)
        # It misses lgamma's two zeros, and the side from which digamma's pole at zero is reached.
        exact = {1: full(0), 2: full(0)} if primitive.name == "lgamma" else {0: hlo.divide(full(-1), x)}
        for place, value in exact.items():
            result = hlo.select(hlo.compare(x, full(place), hlo.ComparisonDirectionAttr.get("EQ")), value, result)
        return [stablehlo.convert(result, element)]

    # Where JAX has one rule for every platform, that rule is CHLO's already.
    return lanczos if lowering.has_own_rule(primitive, "cpu") else lowering.jax_rule(primitive)


LOWERINGS = (Lowering("portable_gamma", ["lgamma", "digamma"], _rule),)
