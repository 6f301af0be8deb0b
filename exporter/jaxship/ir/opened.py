"""Loops and branches with their bodies laid open, so that a pass sees a weight wherever it is used.

A jaxpr takes everything as an argument, which hides what is a weight. An open body takes only what a loop carries. It
uses the values around it as they are, and a `ROW` operation stands for the row of a stacked array that a `scan` is at.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from jaxship.ir import builder, control_flow
from jaxship.ir.control_flow import Body
from jaxship.ir.records import Operation, Region, Value
from jaxship.jax_compat import jaxprs

ROW = jaxprs.Primitive("row")
"""The current row of its operand. Its parameter `of` is the `Scan` whose turns it follows."""


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """The identity of an open scan, which stays the same while passes rebuild the operation."""

    copies: int = 1
    """How many such scans the program has, because those around it were unrolled."""


@dataclass(frozen=True, eq=False)
class Opened(Operation):
    """An open loop or branch. Its inputs are its own operands, and then whatever its bodies use from around it."""

    bodies: Sequence[Region]
    """The branches of a `cond`, the body of a `scan`, or the body and the condition of a `while`."""
    operand_count: int
    scan: Scan
    """What its rows refer to, if it is a scan."""

    @property
    def operands(self) -> list[Value]:
        """The first values of what it carries, or the index that it switches on."""
        return self.inputs[: self.operand_count]

    def with_bodies(self, bodies: Sequence[Region]) -> Opened:
        pruned = [body.pruned() for body in bodies]
        return dataclasses.replace(self, bodies=pruned, inputs=self.operands + _free_values(pruned))

    def substituted(self, values: Mapping[Value, Value]) -> Opened:
        outer = dataclasses.replace(self, inputs=[values.get(value, value) for value in self.inputs])
        return outer.with_bodies([body.substituted(values) for body in self.bodies])


def _free_values(bodies: Sequence[Region]) -> list[Value]:
    """The values that these bodies use from around them, each once."""
    free = []
    for body in bodies:
        own = set(body.inputs)
        for operation in body.operations:
            own.update(operation.outputs)
        free += [value for value in body.used_values() if value not in own and value.constant is None]
    return list(dict.fromkeys(free))


def walk(region: Region) -> Iterator[Operation]:
    """Every operation that can see a weight: those of the region, each after those of its open bodies."""
    for operation in region.operations:
        if isinstance(operation, Opened):
            for body in operation.bodies:
                yield from walk(body)
        yield operation


def map_regions(region: Region, change: Callable[[Region], Region]) -> Region:
    """Apply `change` to every region that can see a weight: each open body, and then the region itself."""
    operations = []
    for operation in region.operations:
        if isinstance(operation, Opened):
            operation = operation.with_bodies([map_regions(body, change) for body in operation.bodies])
        operations.append(operation)
    return change(region.with_operations(operations)).pruned()


def row(stack: Value, scan: Scan, at: Operation) -> Operation:
    """The operation that gives the row of `stack` that a scan is at."""
    return builder.moving(ROW, stack, stack.shape[1:], at, of=scan)


def opened(region: Region, worthwhile: Callable[[Region], bool]) -> Region:
    """The region with each loop or branch open that takes weights and has a `worthwhile` body."""
    return region.with_operations([_open(operation, worthwhile) for operation in region.operations])


def _open(operation: Operation, worthwhile: Callable[[Region], bool]) -> Operation:
    if not any(value.from_weights for value in operation.inputs):
        return operation
    closed_bodies = control_flow.bodies(operation)
    if not closed_bodies or not _can_be_traced_again(operation, closed_bodies):
        return operation

    scan = Scan()
    carried = closed_bodies[0].carried_operands
    bodies = [opened(_open_body(operation, body, carried, scan), worthwhile) for body in closed_bodies]
    if not any(worthwhile(body) or _has_open_operations(body) for body in bodies):
        return operation

    if operation.primitive.name == "cond":
        operands = operation.inputs[:1]
    else:
        operands = [operation.inputs[position] for position in carried]
    without_bodies = Opened(
        operation.primitive,
        operation.params,
        operands,
        operation.outputs,
        operation.eqn,
        operation.traceback,
        bodies=(),
        operand_count=len(operands),
        scan=scan,
    )
    return without_bodies.with_bodies(bodies)


def _can_be_traced_again(operation: Operation, bodies: Sequence[Body]) -> bool:
    """Whether `closed` would give the same loop or branch back."""
    if operation.eqn.effects or operation.params.get("branches_platforms"):
        return False
    has_a_condition_for_each_row = bodies[-1].decides and bodies[-1].region.outputs[0].shape
    if has_a_condition_for_each_row:
        return False
    values = list(operation.inputs)
    for body in bodies:
        for inner in body.region.operations:
            values += inner.outputs
    return all(isinstance(value.aval, jaxprs.ShapedArray) and value.aval.sharding.mesh.empty for value in values)


def _has_open_operations(region: Region) -> bool:
    return any(isinstance(operation, Opened) for operation in region.operations)


def _open_body(operation: Operation, body: Body, carried: Sequence[int], scan: Scan) -> Region:
    inputs = []
    rows = []
    arguments = []
    for position, inner in zip(body.operands, body.region.inputs):
        outer = operation.inputs[position]
        if position in carried:
            inputs.append(Value(inner.aval, from_inputs=True))
            arguments.append(inputs[-1])
        elif len(outer.shape) != len(inner.shape):
            rows.append(row(outer, scan, operation))
            arguments += rows[-1].outputs
        else:
            arguments.append(outer)
    inside = builder.inlined(body.jaxpr, arguments, operation)
    return Region(inputs, rows + inside.operations, inside.outputs)


def closed(region: Region) -> Region:
    """The region with each open loop or branch traced again, into an operation that JAX can lower."""
    if not _has_open_operations(region):
        return region
    operations = []
    renamed: dict[Value, Value] = {}
    for operation in region.operations:
        if isinstance(operation, Opened):
            replacement = _close(operation)
            operations += replacement.operations
            renamed.update(zip(operation.outputs, replacement.outputs, strict=True))
        else:
            operations.append(operation)
    return region.with_operations(operations).substituted(renamed)


def _close(operation: Opened) -> Region:
    """The operations that take the place of an open one. A row of an outer scan moves out, in front of it."""
    bodies = []
    own_rows = []
    outer_rows = []
    for body in map(closed, operation.bodies):
        others = []
        for inner in body.operations:
            if inner.primitive is not ROW:
                others.append(inner)
            elif inner.params["of"] is operation.scan:
                own_rows.append(inner)
            else:
                outer_rows.append(inner)
        bodies.append(body.with_operations(others))

    stacks = [each.inputs[0] for each in own_rows]
    rows = [each.outputs[0] for each in own_rows]
    around = [value for value in _free_values(bodies) if value not in rows]
    function = _ControlFlow(operation, bodies, rows, around)
    again = builder.traced(function.call, operation.operands + stacks + around, operation)
    return again.with_operations(outer_rows + again.operations)


@dataclass(frozen=True)
class _ControlFlow:
    """An open operation as a JAX function."""

    operation: Opened
    bodies: Sequence[Region]
    """Its bodies, without their `ROW` operations."""
    rows: list[Value]
    """The values by which the bodies know the rows of the stacks."""
    around: list[Value]
    """The other values that the bodies use from around them."""

    def call(self, *arrays: Any) -> list[Any]:
        """Compute the results from the operands, the stacks and the values around, in that order."""
        first_stack = self.operation.operand_count
        first_around = first_stack + len(self.rows)
        operands = list(arrays[:first_stack])
        stacks = arrays[first_stack:first_around]
        bodies = [functools.partial(self._run, body, arrays[first_around:]) for body in self.bodies]

        name = self.operation.primitive.name
        if name == "cond":
            return list(lax.switch(operands[0], bodies))
        if name == "while":
            body, condition = bodies
            return list(lax.while_loop(lambda state: condition(state)[0], body, operands))
        return self._scan(bodies[0], operands, stacks)

    def _scan(self, body: Callable[..., list[Any]], first_state: list[Any], stacks: Sequence[Any]) -> list[Any]:
        def turn(state: list[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results = body(state, rows)
            return results[: len(state)], results[len(state) :]

        params = self.operation.params
        length = None if stacks else params["length"]  # Beside arrays, JAX takes only a concrete length.
        state, stacked = lax.scan(turn, first_state, stacks, length, params["reverse"], params["unroll"])
        return [*state, *stacked]

    def _run(
        self, body: Region, around: Sequence[Any], carried: Sequence[Any] = (), rows: Sequence[Any] = ()
    ) -> list[Any]:
        weights = {value.source: array for value, array in zip(self.around, around) if value.source is not None}
        function = dataclasses.replace(body, inputs=body.inputs + self.rows + self.around)
        results = []
        for value, array in zip(body.outputs, function.run(weights, [*carried, *rows, *around])):
            if value.constant is not None:
                array = jax.numpy.asarray(array, value.aval.dtype)
            results.append(array)
        return results
