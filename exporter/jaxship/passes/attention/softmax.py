"""Matching the softmax of the scores. Its division may come before the product with the values, or after it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxship.core import dtypes
from jaxship.ir.records import Operation
from jaxship.passes.attention import axes, operands, scores
from jaxship.passes.attention.axes import HEAD, Labelled
from jaxship.passes.attention.steps import Kind, Step
from jaxship.passes.attention.trail import NoMatch, Trail, require, whole


class _Normalized(NamedTuple):
    """Values from which their maximum was subtracted, or which were divided by their sum."""

    result: Labelled
    axis: int
    """The label of the axis that is reduced."""
    zeroings: list[tuple[Operation, Labelled]]
    """The operations that mask the terms of the sum, each with those terms."""


def powers_of(trail: Trail, masked: Labelled) -> tuple[Labelled, int]:
    """Match `exp(masked - masked.max())`. Returns its result, and the label of the axis of the keys."""
    shifted, key_axis, _ = _normalized(trail, masked, "reduce_max", "sub")
    shifted = trail.past_layouts(shifted)
    if len(trail.users[shifted.value]) == 2:  # Careful code subtracts the maximum before a softmax that does too.
        shifted, second_axis, _ = _normalized(trail, shifted, "reduce_max", "sub")
        require(second_axis == key_axis)
        shifted = trail.past_layouts(shifted)
    exponential = trail.take_sole_user(shifted.value)
    require(exponential.primitive is lax.exp_p)
    return trail.past_layouts(Labelled(exponential.outputs[0], shifted.labels)), key_axis


def is_divided_late(trail: Trail, powers: Labelled) -> bool:
    """Whether the powers go to the second product undivided."""
    return any(_reaches_a_product(trail, user) for user in trail.users[powers.value])


def weights_of(trail: Trail, powers: Labelled, key_axis: int, steps: Sequence[Step]) -> tuple[Labelled, float | None]:
    """The weights as the second product takes them, and what a wholly masked row gets if they are masked again."""
    weights, summed_axis, zeroings = _normalized(trail, powers, "reduce_sum", "div")
    require(summed_axis == key_axis)
    weights = trail.past_layouts(weights)
    if _reaches_a_product(trail, trail.sole_user(weights.value)):
        require(not zeroings)
        return weights, None
    last = trail.take_sole_user(weights.value)
    for zeroing, zeroed in [*zeroings, (last, weights)]:
        _require_the_same_mask(trail, zeroing, zeroed, steps)
    masked_row = _masked_row(last, steps, has_masked_terms=bool(zeroings))
    return trail.past_layouts(Labelled(last.outputs[0], weights.labels)), masked_row


def product_and_sums(trail: Trail, powers: Labelled, key_axis: int) -> tuple[Operation, Labelled, Labelled]:
    """The second product, what it takes, and the softmax's sums, where the powers go to both undivided."""
    require(len(trail.users[powers.value]) == 2)
    taken = {}
    for user in trail.users[powers.value]:
        operand = powers
        while user is not None and (labels := axes.moved(user, operand.labels)) is not None:
            trail.passed.append(user)
            operand = whole(user.outputs[0], labels)
            user = trail.sole_user(operand.value)
        if user is None:
            raise NoMatch
        taken[user.primitive] = (user, operand)
    require(taken.keys() == {lax.dot_general_p, lax.reduce_sum_p})
    product, weights = taken[lax.dot_general_p]
    summing, terms = taken[lax.reduce_sum_p]
    summed = summing.params["axes"]
    require(axes.named([terms.labels[axis] for axis in summed]) == [key_axis])
    trail.passed += [summing, product]
    kept = tuple(label for axis, label in enumerate(terms.labels) if axis not in summed)
    return product, weights, Labelled(summing.outputs[0], kept)


def divided(trail: Trail, product: Labelled, sums: Labelled) -> list[Operation]:
    """Match the division of each row of the second product by its own sum. Returns the product's way there."""
    first = len(trail.passed)
    of_product = trail.regroupings.fork()
    dividend = trail.past_layouts(product, of_product)
    layouts = trail.passed[first:]
    of_sums = trail.regroupings.fork()
    divisor = trail.past_layouts(sums, of_sums)
    division = trail.take_sole_user(divisor.value)
    require(division.primitive is lax.div_p and division is trail.sole_user(dividend.value))
    require(division.inputs[0] is dividend.value and of_product.in_force == of_sums.in_force)
    require(divisor.labels == tuple(None if label == HEAD else label for label in dividend.labels))
    return layouts


def _reaches_a_product(trail: Trail, operation: Operation | None) -> bool:
    """Whether it is a product, or a cast or a change of layout whose result only a product takes."""
    if operation is not None and operation.primitive.name in axes.IDENTITIES | axes.MOVES:
        return _reaches_a_product(trail, trail.sole_user(operation.outputs[0]))
    return operation is not None and operation.primitive is lax.dot_general_p


def _normalized(trail: Trail, current: Labelled, reduction: str, combination: str) -> _Normalized:
    """Match `combination(x, reduction(x))`."""
    users = [user for user in trail.users[current.value] if user is not None]
    require(len(users) == len(trail.users[current.value]) == 2)
    operation, combining = users
    trail.passed += users
    combined = current
    if combining.primitive is lax.transpose_p:  # `vmap` brings its axis to the front of both operands.
        combined = whole(combining.outputs[0], axes.moved(combining, current.labels) or ())
        combining = trail.take_sole_user(combined.value)
    require(combining.primitive.name == combination and combining.inputs[0] is combined.value)
    terms = current
    zeroings = []
    while reduction == "reduce_sum" and operation.primitive in (lax.convert_element_type_p, lax.select_n_p):
        if operation.primitive is lax.select_n_p:
            zeroings.append((operation, terms))
        terms = whole(operation.outputs[0], current.labels)
        operation = trail.take_sole_user(terms.value)
    require(operation.primitive.name == reduction)
    reduced = axes.named([current.labels[axis] for axis in operation.params["axes"]])
    require(len(reduced) == 1)

    value = operation.outputs[0]
    labels = tuple(label for axis, label in enumerate(current.labels) if axis not in operation.params["axes"])
    while value is not combining.inputs[1]:
        operation = trail.take_sole_user(value)
        after = labels if _is_maximum_with_nothing(trail, operation) else axes.moved(operation, labels)
        if after is None or not dtypes.is_float(operation.outputs[0].aval.dtype):
            raise NoMatch
        value = operation.outputs[0]
        labels = after
    wanted = tuple(None if label in reduced else label for label in combined.labels)
    require(len(trail.users[value]) == 1 and (labels == wanted or not (labels or axes.named(wanted))))
    return _Normalized(whole(combining.outputs[0], combined.labels), reduced[0], zeroings)


def _is_maximum_with_nothing(trail: Trail, operation: Operation) -> bool:
    """Whether it is the maximum with minus infinity, from which `jax.nn.softmax` starts."""
    if operation.primitive is not lax.max_p:
        return False
    return any(trail.numbers.only(value) == -math.inf for value in operation.inputs)


def _masked_row(zeroing: Operation, steps: Sequence[Step], *, has_masked_terms: bool) -> float:
    """What is left in a wholly masked row. A select hides the NaN of its softmax, and a product does not."""
    if zeroing.primitive is not lax.mul_p:
        return 0.0
    is_undefined = has_masked_terms or _fill(steps) == -math.inf
    return math.nan if is_undefined else 0.0


def _require_the_same_mask(trail: Trail, operation: Operation, weights: Labelled, steps: Sequence[Step]) -> None:
    """Match the zeroing of just those weights whose scores were masked, which matters only in a masked row."""
    whole(operation.outputs[0], weights.labels)
    masks = [step for step in steps if step.operand is not None]
    require(len(masks) == 1 and masks[0].is_mask and not any(step.is_clip for step in steps))
    if operation.primitive is lax.mul_p:
        (factor,) = [value for value in operation.inputs if value is not weights.value]
        cast = operands.expression(factor, weights.labels, trail.numbers)
        require(cast.operation is not None and cast.operation.primitive is lax.convert_element_type_p)
        again = Step(Kind.KEEP, factor.aval.dtype, 0.0, cast.operands[0])
    else:
        again = scores.step_of(trail, operation, weights)
    require(scores.have_one_mask(again, masks[0]) and again.number == 0)


def _fill(steps: Sequence[Step]) -> float:
    """What a masked score has become after steps that hold one mask and no bias."""
    fill = 0.0
    for step in steps:
        if step.kind is Kind.SCALE:
            fill *= step.number
        elif step.kind is not Kind.CAST:
            fill = step.number
        with np.errstate(over="ignore"):
            fill = float(np.asarray(fill).astype(step.dtype))
    return fill
