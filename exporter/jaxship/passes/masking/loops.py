"""Rules for loops and branches: a turn past the true size changes nothing, and padding keeps no loop alive."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxship.ir import control_flow
from jaxship.ir.control_flow import Body
from jaxship.ir.records import Operation
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, NoRule, Rule


def scan(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    params = operation.params
    length = params["length"]
    bodies = control_flow.bodies(operation)
    has_state = any(isinstance(value.aval, jax.ref.AbstractRef) for value in operation.inputs)
    if not bodies or (has_state and frame.is_padded(length)):
        raise NoRule(operation, [length], "looped over with a side effect")
    (body,) = bodies
    given = [x.array for x in operands]
    first_stack = body.first_carried + body.carried
    constants = given[: body.first_carried]
    stacks = given[first_stack:]
    room = frame.rooms.of(length)
    turns = frame.is_real(length, room) if frame.is_padded(length) else None
    is_common = [x.is_common for x in operands]
    is_common[body.first_carried : first_stack] = [False] * body.carried

    def turn(state: list[Any], row: tuple[list[Any], Array | None]) -> tuple[list[Any], list[Any]]:
        items, is_real = row
        results = frame.run_inside(body.region, [*constants, *state, *items], is_real, is_common)
        new_state = results[: body.carried]
        if is_real is not None:
            new_state = [_chosen(is_real, new, old) for new, old in zip(new_state, state)]
        return new_state, results[body.carried :]

    count = None if stacks or turns is not None else room  # Beside arrays, JAX takes only a concrete length.
    first_state = given[body.first_carried : first_stack]
    state, stacked = lax.scan(turn, first_state, (stacks, turns), count, params["reverse"], params["unroll"])
    return [*state, *stacked]


def while_loop(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """A mapped loop has a condition for each element. It runs while a true one holds, and leaves the others alone."""
    body, condition = control_flow.bodies(operation)
    given = [x.array for x in operands]
    first_carried = len(given) - body.carried

    def run(part: Body, state: list[Any], live: Array | None = None) -> list[Any]:
        current = [*given[:first_carried], *state]
        arguments = [current[position] for position in part.operands]
        is_common = [position < first_carried and operands[position].is_common for position in part.operands]
        return frame.run_inside(part.region, arguments, live, is_common)

    def goes_on(state: list[Any]) -> Array:
        (answer,) = run(condition, state)
        if frame.live is not None:
            answer &= frame.live
        return answer if is_real is None else answer & is_real

    def turn(state: list[Any]) -> list[Any]:
        is_running = goes_on(state)
        # Where rows are mapped, one that has finished goes on taking turns with the others.
        results = run(body, state, None if frame.rooms.rows is None else is_running.any())
        if not shape:
            return results
        return [_chosen(is_running, new, old) for new, old in zip(results, state)]

    shape = condition.region.outputs[0].shape
    conditions = Padded(lax.full(frame.rooms.of_shape(shape), True), shape)
    is_real = frame.mask(conditions, frame.padded_axes(conditions)) if frame.padded_axes(conditions) else None
    return list(lax.while_loop(lambda state: jnp.any(goes_on(state)), turn, given[first_carried:]))


def cond(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    index, *given = (x.array for x in operands)
    bodies = control_flow.bodies(operation)

    def branch(body: Body, live: Array | None = None) -> list[Any]:
        return frame.run_inside(body.region, given, live, [x.is_common for x in operands[1:]])

    branches = [functools.partial(branch, body) for body in bodies]
    platforms = operation.params.get("branches_platforms")
    if platforms:
        by_platform: dict[str, Any] = {}
        for names, each in zip(platforms, branches, strict=True):
            by_platform |= dict.fromkeys(names or ["default"], each)
        return list(lax.platform_dependent(**by_platform))
    if frame.rooms.rows is None or operands[0].is_common:
        return list(lax.switch(index, branches))

    # Rows of different sizes may choose differently. Each branch runs if a row has chosen it.
    def add_branch(number: int, so_far: list[Any]) -> list[Any]:
        is_chosen = index == number
        return [_chosen(is_chosen, new, old) for new, old in zip(branches[number](is_chosen), so_far)]

    results = [lax.full(frame.rooms.of_shape(value.shape), 0, value.aval.dtype) for value in operation.outputs]
    for number in range(len(branches)):
        results = lax.cond(frame.in_any_row(index == number), functools.partial(add_branch, number), list, results)
    return results


def _chosen(condition: Array, new: Any, old: Any) -> Array:
    """`new` where a condition holds that has the first few axes of the arrays, and `old` elsewhere."""
    spread = lax.broadcast_in_dim(condition, jnp.shape(old), tuple(range(condition.ndim)))
    return lax.select(spread, new, old)


RULES: dict[str, Rule] = {"scan": scan, "while": while_loop, "cond": cond}
