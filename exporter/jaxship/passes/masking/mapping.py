"""The rule for an operation that only maps over its padded axes. It needs no mask, and is applied as it is."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxship.core import dtypes
from jaxship.ir.records import Operation
from jaxship.jax_compat import axes
from jaxship.passes.masking.arrays import Filling, Padded
from jaxship.passes.masking.frame import Frame, NoRule, Rule, sizes_in

_MOVES = frozenset({"transpose", "broadcast_in_dim", "squeeze", "copy", "stop_gradient", "stage"})
# If every operand is +0, so is the result.
_KEEP_ZERO = frozenset(
    {"add", "add_any", "sub", "mul", "max", "min", "and", "or", "xor", "abs", "square", "convert_element_type"}
)
_ITERATIVE_FUNCTIONS = ("igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta", "random_gamma")
_DECOMPOSITIONS = ("eig", "eigh", "schur")
DEBUGGING = ("debug_callback", "debug_print")


def mapped(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    maps = require_mapped(frame, operation)
    results = frame.apply(operation, [x.array for x in operands])
    filling = _filling(operation, operands, maps)
    summable_axis = _summable_axis(operation, operands, maps)
    if filling is None and summable_axis is None:
        return results
    return [Padded(results[0], operation.outputs[0].shape, filling, summable_axis=summable_axis)]


def require_mapped(frame: Frame, operation: Operation) -> Sequence[axes.AxisMap]:
    """Where each axis of each operand goes. Raises `NoRule` unless every padded axis just passes through."""
    settings = [value for key, value in operation.params.items() if key not in axes.SHAPE_PARAMS]
    in_settings = list(filter(frame.is_padded, sizes_in(settings)))
    maps = frame.axis_maps(operation)
    if maps is None:
        shapes = [value.shape for value in (*operation.inputs, *operation.outputs)]
        raise NoRule(operation, [*sizes_in(shapes), *in_settings])

    worked_along = in_settings
    passed_on = set()
    result_shape = operation.outputs[0].shape
    for value, new_axes in zip(operation.inputs, maps, strict=True):
        for size, new_axis in zip(value.shape, new_axes):
            if new_axis is not None and new_axis < len(result_shape) and result_shape[new_axis] == size:
                passed_on.add(new_axis)
            elif frame.is_padded(size):
                worked_along.append(size)
    if operation.primitive.name != "broadcast_in_dim":
        made = [size for axis, size in enumerate(result_shape) if axis not in passed_on]
        worked_along += filter(frame.is_padded, made)
    if worked_along:
        is_a_draw = operation.primitive.name.startswith("random_")
        raise NoRule(operation, worked_along, "in the shape of a random draw" if is_a_draw else None)
    return maps


def _filling(operation: Operation, operands: Sequence[Padded], maps: Sequence[axes.AxisMap]) -> Filling | None:
    """What the result's padding holds, if that follows from what the operands' does."""
    name = operation.primitive.name
    if name in _MOVES and operands[0].filling:
        moved = [maps[0][axis] for axis in operands[0].filling.axes]
        return Filling(operands[0].filling.value, frozenset(axis for axis in moved if axis is not None))
    if name not in _KEEP_ZERO:
        return None
    zeroed = frozenset(range(len(operation.outputs[0].shape)))
    for x in operands:
        if name == "mul" and _is_a_positive_number(x):
            continue
        if x.filling is None or not x.filling.is_of(np.zeros((), x.dtype)):
            return None
        zeroed &= x.filling.axes
    return Filling(np.zeros((), operation.outputs[0].aval.dtype), zeroed)


def _summable_axis(operation: Operation, operands: Sequence[Padded], maps: Sequence[axes.AxisMap]) -> int | None:
    """Where an operand's summable axis goes in the result, if the operation only moves or rounds its elements."""
    if not operands or operands[0].summable_axis is None:
        return None
    if operation.primitive.name in _MOVES or is_a_float_cast(operation):
        return maps[0][operands[0].summable_axis]
    return None


def is_a_float_cast(operation: Operation) -> bool:
    """Whether an operation is a cast that keeps zero and NaN."""
    return operation.primitive is lax.convert_element_type_p and dtypes.is_full_float(operation.outputs[0].aval.dtype)


def _is_a_positive_number(x: Padded) -> bool:
    if x.known is None or x.known.shape or x.known.dtype.kind not in "fiu":
        return False
    return bool(0 < x.known < np.inf)


def unchanged(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """For an operation that counts places or hands its operands on."""
    return frame.apply(operation, [x.array for x in operands])


def iterative(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Some primitives loop until every element has converged, so their padding gets copies of a true one."""
    require_mapped(frame, operation)
    return frame.apply(operation, [frame.repeat_last(x, range(len(x.shape))) for x in operands])


def debugging(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Lowering drops the operation, and says so. It is given zeros, so that it need not be mapped over rows."""
    return frame.apply(operation, [lax.full(jnp.shape(x.array), 0, x.dtype) for x in operands])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("iota", "empty", "empty2", *axes.IDENTITIES), unchanged),
    **dict.fromkeys((*_ITERATIVE_FUNCTIONS, *_DECOMPOSITIONS), iterative),
    **dict.fromkeys(DEBUGGING, debugging),
}
