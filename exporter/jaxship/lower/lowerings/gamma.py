"""lgamma and digamma. Newer JAX has kernels for them, or else expressions that XLA takes minutes to compile."""

from jaxship.hlo import stablehlo
from jaxship.jax_compat import Context, Primitive, Rule, chlo, ir, lowering
from jaxship.lower.lowerings.base import Lowering
from jaxship_versions import Stamp


def _rule(primitive: Primitive, stamp: Stamp) -> Rule:
    def lanczos(context: Context, x: ir.Value) -> list[ir.Value]:
        """CHLO's approximation, computed one size up so that it is as precise as JAX's."""
        element = x.type.element_type
        larger = ir.F32Type.get() if element.width < 32 else element if "tpu" in stamp.platforms else ir.F64Type.get()
        return [stablehlo.convert(getattr(chlo, primitive.name)(stablehlo.convert(x, larger)), element)]

    # Where JAX has one rule for every platform, that rule is CHLO's already.
    return lanczos if lowering.has_own_rule(primitive, "cpu") else lowering.jax_rule(primitive)


LOWERINGS = (Lowering("portable_gamma", ["lgamma", "digamma"], _rule),)
