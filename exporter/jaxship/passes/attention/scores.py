"""Matching the steps that scale and mask the scores."""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from jaxship.ir.records import Operation, Value
from jaxship.passes.attention import operands
from jaxship.passes.attention.axes import Labelled
from jaxship.passes.attention.steps import Kind, Step, scale
from jaxship.passes.attention.trail import NoMatch, Trail, require, whole

# A higher fill is no mask: its key keeps some weight, which the kernel cannot give it.
_HIGHEST_FILL = -1000
# A clip this far out reaches only what a mask has put there, and no score.
_LEAST_LIMIT = 1e7


def scaled_and_masked(trail: Trail, product: Labelled) -> tuple[Labelled, list[Step]]:
    """The scores as the softmax takes them, and the steps on the way there, which the kernel must be able to take."""
    scores, steps = _steps(trail, product)
    require(all(step.number <= _HIGHEST_FILL for step in steps if step.is_mask))
    require(_clips_no_score(steps))
    return scores, steps


def _steps(trail: Trail, scores: Labelled) -> tuple[Labelled, list[Step]]:
    """Follow the scores until they are used twice, as a softmax uses them."""
    steps = []
    while len(trail.users[scores.value]) == 1:
        user = trail.take_sole_user(scores.value)
        labels = trail.regroupings.moved(user, scores)
        if labels is None:
            steps.append(step_of(trail, user, scores))
        elif user.primitive is lax.convert_element_type_p:
            steps.append(Step(Kind.CAST, user.outputs[0].aval.dtype))
        scores = whole(user.outputs[0], scores.labels if labels is None else labels)
    users = [user for user in trail.users[scores.value] if user and user.primitive is lax.select_n_p]
    if len(users) != 2 or len(trail.users[scores.value]) != 2:
        return scores, steps

    # `jax.nn.softmax(where=...)` masks the scores once for their maximum, and again for the difference.
    first, second = (step_of(trail, user, scores) for user in users)
    require(have_one_mask(first, second) and first.number == second.number)
    trail.passed += users
    masked = users[1].outputs[0]
    trail.users[masked] = [trail.take_sole_user(user.outputs[0]) for user in users]
    return whole(masked, scores.labels), [*steps, first]


def step_of(trail: Trail, operation: Operation, scores: Labelled) -> Step:
    """What an operation does to the scores."""
    name = operation.primitive.name
    dtype = operation.outputs[0].aval.dtype
    require(operation.inputs.count(scores.value) == 1)
    position = operation.inputs.index(scores.value)
    others = [value for value in operation.inputs if value is not scores.value]
    if name == "mul" or (name == "div" and position == 0):
        factor = _number(trail, others[0])
        require(0 < factor < math.inf)
        return Step(Kind.SCALE, dtype, factor if name == "mul" else 1 / factor)
    if name == "add" or (name == "sub" and position == 0):
        bias = operands.expression(others[0], scores.labels, trail.numbers)
        return Step(Kind.BIAS, dtype, 1.0 if name == "add" else -1.0, bias, trail.regroupings.in_force)
    if name in ("max", "min"):
        return Step(Kind.AT_LEAST if name == "max" else Kind.AT_MOST, dtype, _number(trail, others[0]))
    require(name == "select_n" and len(others) == 2 and others[0].aval.dtype == np.bool_)
    mask = operands.expression(others[0], scores.labels, trail.numbers)
    kind = Kind.KEEP if position == 2 else Kind.DROP
    return Step(kind, dtype, _number(trail, others[1]), mask, trail.regroupings.in_force)


def _number(trail: Trail, value: Value) -> float:
    found = trail.numbers.only(value)
    if found is None:
        raise NoMatch
    return found


def _clips_no_score(steps: Sequence[Step]) -> bool:
    """Whether each clip lies far beyond the scores, as they are scaled in the end."""
    for position, step in enumerate(steps):
        if step.is_clip:
            reach = step.number if step.kind is Kind.AT_MOST else -step.number
            if not reach * scale(steps[position:]) >= _LEAST_LIMIT:
                return False
    return True


def have_one_mask(first: Step, second: Step) -> bool:
    """Whether two steps put their numbers in the same places."""
    if first.operand is None or second.operand is None:
        return False
    return first.kind is second.kind and first.operand.key == second.operand.key
