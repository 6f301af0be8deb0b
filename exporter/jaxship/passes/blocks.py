"""The pass for a scan over blocks, each of which is a scan over layers.

The passes that follow work on the rows of a stored stack, and a block is none. So one of the two scans is unrolled.
"""

from jaxship.ir import builder, opened, rewriting
from jaxship.ir.opened import ROW, Opened
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes import stacks
from jaxship.passes.base import Context, Pass


def unroll_blocks(program: Program, context: Context) -> Program:
    """Where a `scan` over layers is inside one over blocks, unroll the outer one, or else the inner one."""
    splitting = stacks.Splitting(program)
    return splitting.apply(lambda region: _of_region(region, splitting))


def _of_region(region: Region, splitting: stacks.Splitting) -> Region:
    blocks_around = {row.outputs[0] for row in _rows(region)}

    def replacement(operation: Operation) -> Region | None:
        if not isinstance(operation, Opened):
            return None
        if stacks.is_scan(operation) and stacks.is_shallow(operation):
            (body,) = operation.bodies
            blocks = _blocks(body)
            if blocks and all(map(splitting.can_split, blocks)):
                rows = [row for row in _rows(body) if splitting.can_split(row)]
                return _of_region(splitting.unrolled(operation, rows), splitting)
            if not blocks_around.isdisjoint(_stacks_of_layers(body)):
                return splitting.unrolled(operation, split_rows=())  # Folding gives each of its turns a stack.
        return builder.only(operation.with_bodies([_of_region(body, splitting) for body in operation.bodies]))

    return rewriting.replace_own_operations(region, replacement).pruned()


def _rows(body: Region) -> list[Operation]:
    return [operation for operation in body.operations if operation.primitive is ROW]


def _stacks_of_layers(body: Region) -> list[Value]:
    return [row.inputs[0] for row, *_ in stacks.ways_to_products(body)]


def _blocks(body: Region) -> list[Operation]:
    """The rows of a body that are stacks of large layers to a scan inside it."""
    inner_stacks = set()
    for operation in opened.walk(body):
        if isinstance(operation, Opened):
            inner_stacks.update(_stacks_of_layers(operation.bodies[0]))
    return [row for row in _rows(body) if row.outputs[0] in inner_stacks]


PASS = Pass(name="unroll_blocks", applies=lambda options: options.fold, run=unroll_blocks)
