"""The pass for a stack of layers that is cast or rearranged on its way to a scan.

Only a stored stack can be split into layers, and folding stores no result that is wider or that takes much memory to
compute. So a cast moves into the scan, and a rearranged stack is read piece by piece from the one that was given.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jax import lax

from jaxship.core import Source
from jaxship.core.regrouped import Restacked, Run
from jaxship.ir import builder, comparing, opened, rewriting
from jaxship.ir.opened import ROW, Opened
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes import stacks
from jaxship.passes.base import Context, Pass


def restack_layers(program: Program, context: Context) -> Program:
    """Store a stack of layers as its `scan` takes it, where it is sliced, reshaped or transposed before the scan."""
    while True:
        changed = _storing_rearranged(program.map(_casting_rows))
        if comparing.same_program(program, changed):
            return program
        program = changed


def _casting_rows(region: Region) -> Region:
    """The signature with each turn casting its own layer, where a stack was cast as a whole only to be scanned."""
    uses = stacks.uses(region)
    casts = {}
    for operation in opened.walk(region):
        if operation.primitive is lax.convert_element_type_p and operation.inputs[0].from_weights:
            (result,) = operation.outputs
            if all(user is not None and user.primitive is ROW for user in uses[result]):
                casts[result] = operation

    def replacement(row: Operation) -> Region | None:
        if row.primitive is not ROW or row.inputs[0] not in casts:
            return None
        cast = casts[row.inputs[0]]
        stored = opened.row(cast.inputs[0], row.params["of"], row)
        return Region([], [stored, dataclasses.replace(cast, inputs=stored.outputs, outputs=row.outputs)], row.outputs)

    return opened.map_regions(region, lambda each: rewriting.replace_own_operations(each, replacement))


def _storing_rearranged(program: Program) -> Program:
    users: dict[Source, list[Operation | None]] = defaultdict(list)
    scanned: set[Source] = set()
    for region in program.regions.values():
        scanned |= _rearranged_stacks(region)
        for used, operations in stacks.uses(region).items():
            if isinstance(used, Source):
                users[used] += operations

    weights: dict[Value, Value] = {}
    for stack in scanned:
        weights |= _stored_results(stack, program.weight_name(stack), users[stack])
    if not weights:
        return program
    return program.map(lambda region: opened.map_regions(region.substituted(weights), Region.pruned))


def _rearranged_stacks(region: Region) -> set[Source]:
    """The weights whose large layers a scan multiplies by, after nothing but slices, reshapes and transposes."""
    makers = {value: operation for operation in opened.walk(region) for value in operation.outputs}
    found = set()
    for operation in opened.walk(region):
        if not isinstance(operation, Opened):
            continue
        for row, *_ in stacks.ways_to_products(operation.bodies[0]):
            (value,) = row.inputs
            while value in makers and makers[value].primitive.name in ("slice", "reshape", "transpose", "rev"):
                value = makers[value].inputs[0]
            if value.source is not None and value is not row.inputs[0]:
                found.add(value.source)
    return found


def _stored_results(stack: Source, name: str, users: Sequence[Operation | None]) -> Mapping[Value, Value]:
    """A weight for the result of each user of a stack, if together they can take its place and are no larger."""
    shared: dict[str, Value] = {}
    weights = {}
    for user in users:
        source = None if user is None else _rearranged(stack, f"{name}:{user.primitive.name}", user)
        if user is None or source is None:
            return {}
        weights[user.outputs[0]] = shared.setdefault(f"{user.primitive}{user.params}", builder.weight(source))
    if sum(map(stacks.elements, shared.values())) > math.prod(stack.shape):
        return {}
    return weights


def _rearranged(stack: Source, name: str, operation: Operation) -> Source | None:
    """An operation's result as a source, if it can be read from the stack with little memory."""
    params = operation.params
    if not operation.outputs or not stacks.elements(operation.outputs[0]):
        return None
    shape = tuple(map(int, operation.outputs[0].shape))
    if operation.primitive is lax.reshape_p and params["dimensions"] is None:
        return Run(name, stack, shape, start=0)
    if operation.primitive is lax.slice_p and shape[1:] == stack.shape[1:] and set(params["strides"] or [1]) == {1}:
        first = params["start_indices"][0]
        return Run(name, stack, shape, start=first * math.prod(shape[1:])) if isinstance(first, int) else None
    if operation.primitive is lax.rev_p and tuple(params["dimensions"]) == (0,):
        return Restacked(name, stack, axis=0, reverse=True)
    if operation.primitive is lax.transpose_p:
        axis, *others = params["permutation"]
        if others == sorted(others):
            return Restacked(name, stack, axis=axis)
    return None


PASS = Pass(name="restack_layers", applies=lambda options: options.fold, run=restack_layers)
