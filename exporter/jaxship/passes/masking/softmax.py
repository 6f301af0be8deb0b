"""Rules for the steps of a softmax along a padded axis, so that one mask serves them all.

Its scores are masked with minus infinity for their maximum. In the padding, `exp(scores - maximum)` is then zero, and
stays so when it is divided by its sum. The exception is a maximum or a sum that makes every true element NaN too, and
with it any sum of them. So neither the softmax's own sum nor a product with its weights needs another mask.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxship.core import dtypes
from jaxship.ir.records import Operation, Region, Value
from jaxship.jax_compat import jaxprs
from jaxship.passes.masking import mapping
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, Rule


def rules(region: Region) -> dict[Operation, Rule]:
    """The rules for those of a region's own operations that are steps of a softmax."""
    exponentials = [operation for operation in region.operations if operation.primitive is lax.exp_p]
    if not exponentials:
        return {}
    makers = region.makers()
    users = region.users()
    found: dict[Operation, Rule] = {}
    for exponential in exponentials:
        (shifted,) = exponential.inputs
        shift = makers.get(shifted)
        if shift is None or shift.primitive is not lax.sub_p or len(users[shifted]) > 1:
            continue
        axis = _reduced_axis(shift, "reduce_max", makers)
        if axis is None or not dtypes.is_full_float(shifted.aval.dtype) or not _is_never_empty(shifted, axis):
            continue
        found[shift] = functools.partial(_shifting, axis)
        found[exponential] = functools.partial(_exponentiating, axis)
        for user in users[exponential.outputs[0]]:
            if user is not None and user.primitive is lax.div_p and _reduced_axis(user, "reduce_sum", makers) == axis:
                found[user] = _dividing
    return found


def _is_never_empty(value: Value, axis: int) -> bool:
    return jaxprs.surely(lambda: value.shape[axis] >= 1)


def _reduced_axis(operation: Operation, reduction: str, makers: Mapping[Value, Operation]) -> int | None:
    """Match `operation(x, reduction(x, axis, keepdims=True))`, and return its one axis. None if there is no match."""
    whole, value = operation.inputs
    every_axis = range(len(whole.shape))
    if len(value.shape) != len(every_axis):
        return None
    may_round = reduction == "reduce_sum"  # A rounded maximum could be below a score.
    places = list(every_axis)
    while value in makers and makers[value].primitive.name != reduction:
        maker = makers[value]
        before = _operand_that_is_handed_on(maker, may_round=may_round)
        if before is None:
            return None
        if maker.primitive is lax.broadcast_in_dim_p:
            places = [places[axis] for axis in maker.params["broadcast_dimensions"]]
        value = before
    if value not in makers:
        return None

    (terms,) = makers[value].inputs
    if may_round and terms in makers and mapping.is_a_float_cast(makers[terms]):  # 16-bit terms are widened.
        terms = makers[terms].inputs[0]
    reduced = makers[value].params["axes"]
    kept = [axis for axis in every_axis if axis not in reduced]
    if terms is not whole or len(reduced) != 1 or places != kept:
        return None
    return int(reduced[0])


def _operand_that_is_handed_on(operation: Operation, *, may_round: bool) -> Value | None:
    """The operand whose elements an operation only repeats, if it is such an operation."""
    name = operation.primitive.name
    if name in ("broadcast_in_dim", "stop_gradient") or (may_round and mapping.is_a_float_cast(operation)):
        return operation.inputs[0]
    if name == "max":  # `jax.nn.softmax` starts its maximum from minus infinity.
        start, maximum = operation.inputs
        if start.constant is not None and np.all(start.constant == -np.inf):
            return maximum
    return None


def _shifting(axis: int, frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    frame.fill(operands[0], [axis], -np.inf)
    return mapping.mapped(frame, operation, operands)


def _exponentiating(axis: int, frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (powers,) = frame.apply(operation, [operands[0].array])
    return [Padded(powers, operation.outputs[0].shape, summable_axis=axis)]


def _dividing(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (weights,) = frame.apply(operation, [x.array for x in operands])
    return [Padded(weights, operation.outputs[0].shape, summable_axis=operands[0].summable_axis)]
