"""Explicit dot algorithms, which crash some releases. Each becomes a plain product that is at least as precise."""

import functools
import re
from collections.abc import Sequence

import jax
import numpy as np

from jaxship.hlo import stablehlo
from jaxship.hlo.stablehlo import Module, Op
from jaxship.jax_compat import hlo, ir


def find(module: Module) -> list[Op]:
    return [op for op in module.ops("stablehlo.dot_general") if "algorithm" in op.attributes]


def expand_dot_algorithms(module: Module, ops: Sequence[Op]) -> None:
    for op in ops:
        algorithm, result = hlo.DotAlgorithm(op.attributes["algorithm"]), op.results[0].type
        with stablehlo.before(op):
            operands = list(op.operands)
            wide = ir.F64Type.get() if str(algorithm.accumulation_type) == "f64" else ir.F32Type.get()
            wide = ir.ComplexType.get(wide) if isinstance(result.element_type, ir.ComplexType) else wide
            if algorithm.num_primitive_operations == 1 and _jax_rounds_operands():  # Several passes undo the rounding.
                kinds = (algorithm.lhs_precision_type, algorithm.rhs_precision_type)
                operands = [_rounded(value, kind) for value, kind in zip(operands, kinds)]
            product = hlo.dot_general(
                stablehlo.tensor(result.shape, wide),
                *(stablehlo.convert(value, wide) for value in operands),
                op.attributes["dot_dimension_numbers"],
                precision_config=ir.ArrayAttr.get([hlo.PrecisionAttr.get("HIGHEST")] * 2),
            )
            product = stablehlo.convert(product, result.element_type)
        stablehlo.replace(op, [product])


@functools.cache
def _jax_rounds_operands() -> bool:
    """An algorithm allows rounding and does not demand it. We follow the installed JAX, whose answer we must give.

    JAX on the CPU may round a product of under four rows even where it rounds no larger one. The larger ones decide.
    """
    fine = np.full((8, 8), 1 + 2**-10, np.float32)
    with jax.ensure_compile_time_eval(), jax.default_device(jax.devices("cpu")[0]):
        return bool(jax.numpy.dot(fine, fine, precision="BF16_BF16_F32")[0, 0] == 8)


def _rounded(value: stablehlo.Value, kind: object) -> stablehlo.Value:
    real = not isinstance(value.type.element_type, ir.ComplexType)
    return stablehlo.convert(value, kind) if real and re.fullmatch(r"b?f16", str(kind)) else value
