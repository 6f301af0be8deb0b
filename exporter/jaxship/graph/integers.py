"""JAX's integer arithmetic as TensorFlow ops, with the same results where they overflow, divide by 0 or shift too far.

A rule takes the operands, each a tensor with its value if that is known, and gives the result.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxship.core import Array, DType
from jaxship.formats.graph import BOOL, INT, INT32, Tensor

_FLOAT64 = np.dtype(np.float64)


class Operand(NamedTuple):
    """An operand in the graph."""

    tensor: Tensor
    constant: Array | None


def _binary(op: str, left: Tensor, right: Tensor, result: DType | None = None) -> Tensor:
    return left.graph.call(op, [left, right], result or left.dtype, T=left.dtype)


def _constant(like: Tensor, value: int) -> Tensor:
    """A constant of a tensor's type, in which -1 is all ones."""
    return like.graph.constant(np.array(value).astype(like.dtype))


def _as_kind(x: Tensor, kind: str) -> Tensor:
    """The same bits, as a signed (`i`) or an unsigned (`u`) integer."""
    return x.cast(np.dtype(f"{kind}{x.dtype.itemsize}"))


def _plain(op: str, of_truths: str = "") -> Callable[[Operand, Operand], Tensor]:
    def rule(left: Operand, right: Operand) -> Tensor:
        if left.tensor.dtype != BOOL:
            return _binary(op, left.tensor, right.tensor)
        if of_truths:
            return left.tensor.graph.call(of_truths, [left.tensor, right.tensor], BOOL)
        return _binary(op, left.tensor.cast(INT32), right.tensor.cast(INT32)).cast(BOOL)

    return rule


def _comparison(op: str) -> Callable[[Operand, Operand], Tensor]:
    def rule(left: Operand, right: Operand) -> Tensor:
        dtype = INT32 if left.tensor.dtype == BOOL else left.tensor.dtype
        return _binary(op, left.tensor.cast(dtype), right.tensor.cast(dtype), BOOL)

    return rule


def _not(x: Operand) -> Tensor:
    if x.tensor.dtype == BOOL:
        return ~x.tensor
    return _binary("BitwiseXor", x.tensor, _constant(x.tensor, -1))


def _abs(x: Operand) -> Tensor:
    return (x.tensor < 0).where(0 - x.tensor, x.tensor)


def _sign(x: Operand) -> Tensor:
    return (x.tensor > 0).cast(x.tensor.dtype) - (x.tensor < 0).cast(x.tensor.dtype)


def _clamp(low: Operand, x: Operand, high: Operand) -> Tensor:
    return x.tensor.at_least(low.tensor).at_most(high.tensor)


def _division(dividend: Operand, divisor: Operand, *, remainder: bool) -> Tensor:
    """TensorFlow fails on a divisor of 0, and the processor on the least integer over -1. XLA defines both."""
    x = dividend.tensor
    y = divisor.tensor
    is_signed = x.dtype.kind == "i"

    def divided(by: Tensor) -> Tensor:
        if not is_signed:
            return _binary("FloorMod" if remainder else "FloorDiv", x, by)
        wide = max(x.dtype, INT32, key=lambda dtype: dtype.itemsize)
        return _binary("TruncateMod" if remainder else "TruncateDiv", x.cast(wide), by.cast(wide)).cast(x.dtype)

    if divisor.constant is not None and (divisor.constant > 0).all():
        return divided(y)
    by_zero = y.equals(0)
    if not is_signed:
        result = divided(by_zero.where(1, y))
    else:
        by_minus_one = y.equals(-1)
        result = divided((by_zero | by_minus_one).where(1, y))
        if not remainder:
            result = by_minus_one.where(0 - x, result)
    return by_zero.where(x if remainder else _constant(x, -1), result)


def _shift(op: str, kind: str, value: Operand, amount: Operand) -> Tensor:
    """TensorFlow clamps the amount. XLA reads it as unsigned, and shifts every bit out if it is too large."""
    dtype = value.tensor.dtype
    bits = 8 * dtype.itemsize
    x = _as_kind(value.tensor, kind)
    if amount.constant is not None and ((amount.constant >= 0) & (amount.constant < bits)).all():
        return _binary(op, x, x.graph.constant(amount.constant.astype(x.dtype))).cast(dtype)
    is_inside = _as_kind(amount.tensor, "u") < bits
    shifted = _binary(op, x, is_inside.where(_as_kind(amount.tensor, kind), bits - 1))
    if kind == "u":
        shifted = is_inside.where(shifted, 0)
    return shifted.cast(dtype)


def truncated(x: Tensor, dtype: DType) -> Tensor:
    """Floats as integers of up to 32 bits. What is out of range gives the nearest integer, and NaN gives 0."""
    wide = x.cast(_FLOAT64)
    bounds = np.iinfo(dtype)
    return wide.equals(wide).where(wide, 0).clip(bounds.min, bounds.max).cast(INT).cast(dtype)


COMPARISONS: dict[str, Callable[..., Tensor]] = {
    "eq": _comparison("Equal"),
    "ne": _comparison("NotEqual"),
    "lt": _comparison("Less"),
    "le": _comparison("LessEqual"),
    "gt": _comparison("Greater"),
    "ge": _comparison("GreaterEqual"),
}
"""By primitive. They hold for floats too."""

RULES: dict[str, Callable[..., Tensor]] = {
    "add": _plain("AddV2"),
    "sub": _plain("Sub"),
    "mul": _plain("Mul", "LogicalAnd"),
    "max": _plain("Maximum", "LogicalOr"),
    "min": _plain("Minimum", "LogicalAnd"),
    "and": _plain("BitwiseAnd", "LogicalAnd"),
    "or": _plain("BitwiseOr", "LogicalOr"),
    "xor": _plain("BitwiseXor"),
    "not": _not,
    "neg": lambda x: 0 - x.tensor,
    "abs": _abs,
    "sign": _sign,
    "square": lambda x: x.tensor * x.tensor,
    "clamp": _clamp,
    "div": functools.partial(_division, remainder=False),
    "rem": functools.partial(_division, remainder=True),
    "shift_left": functools.partial(_shift, "LeftShift", "u"),
    "shift_right_logical": functools.partial(_shift, "RightShift", "u"),
    "shift_right_arithmetic": functools.partial(_shift, "RightShift", "i"),
}
"""By primitive, for integers and truth values."""
