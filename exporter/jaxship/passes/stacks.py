"""What the passes for layers under a scan share: finding the layers, splitting their stacks, and unrolling."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from jaxship.core import Source, regrouped
from jaxship.core.regrouped import Joined
from jaxship.ir import builder, opened, rewriting
from jaxship.ir.opened import ROW, Opened, Scan
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes.highest_precision import PRODUCTS

# A product with a smaller layer takes a few microseconds, however it is done.
_SMALL_LAYER_ELEMENTS = 2**12
# The time to compile grows with the operations. This is about a transformer of 24 layers.
_MAX_UNROLLED_TURNS = 24
_MAX_UNROLLED_OPERATIONS = 4000
_CONTROL_FLOW = frozenset({"cond", "scan", "while"})


def is_scan(operation: Operation) -> bool:
    """Whether an operation is an open scan with a fixed number of turns, and at least one."""
    if not isinstance(operation, Opened) or operation.primitive.name != "scan":
        return False
    turns = operation.params["length"]
    return isinstance(turns, int) and turns > 0


def elements(value: Value) -> int:
    """How many elements a value has, or 0 if that depends on the request."""
    if not all(isinstance(size, int) for size in value.shape):
        return 0
    return int(math.prod(value.shape))


def is_large(layer: Value) -> bool:
    """Whether a layer is worth reading in place."""
    return elements(layer) > _SMALL_LAYER_ELEMENTS


def ways_to_products(body: Region, *, into_bodies: bool = True) -> list[list[Operation]]:
    """For each large row of weights, the operations that lead from its `ROW` to a product, if any do.

    With `into_bodies`, a way also ends at a loop or a branch that holds a product.
    """
    users = body.users()
    ways = []
    for row in body.operations:
        if row.primitive is not ROW or not row.outputs[0].from_weights or not is_large(row.outputs[0]):
            continue
        pending = [[row]]
        while pending:
            way = pending.pop()
            if way[-1].primitive.name in PRODUCTS or (into_bodies and _holds_a_product(way[-1])):
                ways.append(way)
                break
            for value in way[-1].outputs:
                if value.from_weights:
                    pending += [[*way, user] for user in users.pop(value, []) if user is not None]
    return ways


def _holds_a_product(operation: Operation) -> bool:
    return any(each.primitive.name in PRODUCTS for each in _with_bodies(operation))


def _with_bodies(operation: Operation) -> Iterator[Operation]:
    """An operation, and those inside it if it is a loop or a branch that the request decides."""
    yield operation
    if operation.primitive.name in _CONTROL_FLOW and not operation.params.get("branches_platforms"):
        for body in rewriting.regions_of(operation):
            for inner in body.operations:
                yield from _with_bodies(inner)


def is_shallow(scan: Opened) -> bool:
    """Whether a scan and its copies can all be unrolled, and still compile soon."""
    turns = int(scan.params["length"]) * scan.scan.copies
    if turns > _MAX_UNROLLED_TURNS:
        return False
    size = sum(1 for operation in scan.bodies[0].operations for _ in _with_bodies(operation))
    return turns * size <= _MAX_UNROLLED_OPERATIONS


def uses(region: Region) -> dict[Value | Source, list[Operation | None]]:
    """For each weight and result, the operations that take it, in open bodies too. None stands for any other use."""
    found: dict[Value | Source, list[Operation | None]] = defaultdict(list)
    handed_on = list(region.outputs)
    for operation in opened.walk(region):
        if isinstance(operation, Opened):
            handed_on += operation.operands
            for body in operation.bodies:
                handed_on += body.outputs
        else:
            for value in operation.inputs:
                found[value.source or value].append(operation)
    for value in handed_on:
        found[value.source or value].append(None)
    for source in region.nested_weights:
        found[source].append(None)
    return found


class Splitting:
    """The stacks of one program that are split into layers. Scans over the same stack share its layers."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._layers: dict[Source, list[Value]] = {}
        self._needed_whole: set[Source] = set()

    def apply(self, change: Callable[[Region], Region]) -> Program:
        """Change each signature, and start again without any stack that would be stored both whole and in layers."""
        while True:
            changed = self._program.map(change)
            stored_twice = set(self._layers).intersection(changed.sources()) - self._needed_whole
            if not stored_twice:
                return changed
            self._needed_whole |= stored_twice

    def can_split(self, row: Operation) -> bool:
        source = row.inputs[0].source
        return source is not None and source.nbytes > 0 and source not in self._needed_whole

    def layers_of(self, row: Operation) -> list[Value]:
        stack = row.inputs[0].source
        assert stack is not None
        if stack not in self._layers:
            self._layers[stack] = [builder.weight(layer) for layer in self._split(stack)]
        return self._layers[stack]

    def _split(self, stack: Source) -> list[Source]:
        layers = regrouped.layers(stack, self._program.weight_name(stack))
        if not isinstance(stack, Joined):
            return layers
        assert stack.axis
        parts = zip(*map(self._split, stack.parts))
        return [Joined(layer.name, own, stack.axis - 1) for layer, own in zip(layers, parts)]

    def unrolled(self, scan: Opened, split_rows: Sequence[Operation]) -> Region:
        """The operations of every turn. Other rows are sliced from their stacks.

        No row of this scan may lie in an open body within its own.
        """
        (body,) = scan.bodies
        layers = {row.outputs[0]: self.layers_of(row) for row in split_rows}
        turns = range(scan.params["length"])
        operations: list[Operation] = []
        carried = scan.operands
        collected = {}
        for turn in reversed(turns) if scan.params["reverse"] else turns:
            copying = _Copying(dict(zip(body.inputs, carried, strict=True)), copies=len(turns) * scan.scan.copies)
            for operation in body.operations:
                if operation.primitive is not ROW or operation.params["of"] is not scan.scan:
                    operations.append(copying.operation(operation))
                elif operation.outputs[0] in layers:
                    copying.known[operation.outputs[0]] = layers[operation.outputs[0]][turn]
                else:
                    operations += _sliced(operation, turn)
                    copying.known[operation.outputs[0]] = operations[-1].outputs[0]
            results = copying.values(body.outputs)
            carried = results[: len(carried)]
            collected[turn] = results[len(carried) :]

        outputs = list(carried)
        for rows in zip(*(collected[turn] for turn in turns)):
            stacked = builder.traced(lambda *arrays: [jnp.stack(arrays)], rows, scan)
            operations += stacked.operations
            outputs += stacked.outputs
        return Region([], operations, outputs)


def _sliced(row: Operation, turn: int) -> list[Operation]:
    """The operations that give the value of a row at one turn."""
    return builder.traced(lambda stack: [lax.index_in_dim(stack, turn, keepdims=False)], row.inputs, row).operations


class _Copying:
    """One turn of an unrolled scan. Its operations get values of their own, and so do those of their open bodies."""

    def __init__(self, known: dict[Value, Value], *, copies: int) -> None:
        self.known = known
        """What each value of the body is at this turn."""
        self._copies = copies
        self._scans: dict[Scan, Scan] = {}

    def values(self, values: Sequence[Value]) -> list[Value]:
        return [self.known.get(value, value) for value in values]

    def operation(self, operation: Operation) -> Operation:
        copy = dataclasses.replace(operation, inputs=self.values(operation.inputs))
        if operation.primitive is ROW:
            scan = operation.params["of"]
            copy = dataclasses.replace(copy, params={"of": self._scans.get(scan, scan)})
        if isinstance(copy, Opened):
            self._scans[copy.scan] = Scan(copies=self._copies)
            copy = dataclasses.replace(copy, scan=self._scans[copy.scan])
            copy = copy.with_bodies([self._body(body) for body in copy.bodies])
        return dataclasses.replace(copy, outputs=self._new(operation.outputs))

    def _body(self, body: Region) -> Region:
        inputs = self._new(body.inputs)
        operations = [self.operation(operation) for operation in body.operations]
        return Region(inputs, operations, self.values(body.outputs))

    def _new(self, values: Sequence[Value]) -> list[Value]:
        self.known.update({value: dataclasses.replace(value) for value in values})
        return self.values(values)
