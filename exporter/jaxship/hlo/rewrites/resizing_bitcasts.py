"""A bitcast that splits or joins the elements of an array of symbolic shape.

TensorFlow cannot work out the shape of its result, and so fails every request.
"""

from collections.abc import Sequence

from jaxship.hlo import stablehlo
from jaxship.hlo.stablehlo import Module, Op, Value
from jaxship.jax_compat import hlo, ir


def find(module: Module) -> list[Op]:
    found = []
    for op in module.ops("stablehlo.bitcast_convert"):
        before = op.operands[0]
        if before.type.rank != op.results[0].type.rank and not stablehlo.is_static(before):
            found.append(op)
    return found


def bitcast_by_shifts(module: Module, ops: Sequence[Op]) -> None:
    """Replace each with shifts. The parts of an element lie along the last axis, with its lowest bits first."""
    for op in ops:
        before = op.operands[0]
        after = op.results[0].type
        with stablehlo.before(op):
            bits = stablehlo.bitcast(before, ir.IntegerType.get_unsigned(before.type.element_type.width))
            width = after.element_type.width
            moved = _split(bits, width) if after.rank > before.type.rank else _joined(bits, width)
            result = hlo.bitcast_convert(after, moved)
        stablehlo.replace(op, [result])


def _split(whole: Value, width: int) -> Value:
    with_an_axis = stablehlo.tensor([*whole.type.shape, 1], whole.type.element_type)
    column = hlo.dynamic_reshape(with_an_axis, whole, stablehlo.shape_of(whole, with_one_at=whole.type.rank))
    parts = []
    for shift in range(0, whole.type.element_type.width, width):
        parts.append(hlo.shift_right_logical(column, stablehlo.full_like(column, shift)))
    return stablehlo.convert(hlo.concatenate(parts, whole.type.rank), ir.IntegerType.get_unsigned(width))


def _joined(parts: Value, width: int) -> Value:
    element = ir.IntegerType.get_unsigned(width)
    wide = stablehlo.convert(parts, element)
    last_axis = ir.DenseI64ArrayAttr.get([parts.type.rank - 1])
    places = hlo.iota(stablehlo.tensor(parts.type.shape[-1:], element), 0)
    shifts = hlo.multiply(places, stablehlo.full_like(places, parts.type.element_type.width))
    shifted = hlo.shift_left(wide, hlo.dynamic_broadcast_in_dim(wide.type, shifts, stablehlo.shape_of(wide), last_axis))

    zero = stablehlo.convert(stablehlo.integer(0), element)
    reduction = hlo.ReduceOp([stablehlo.tensor(parts.type.shape[:-1], element)], [shifted], [zero], last_axis)
    body = reduction.body.blocks.append(zero.type, zero.type)
    with ir.InsertionPoint(body):
        hlo.return_([hlo.or_(*body.arguments)])
    return reduction.results[0]
