"""The pass for a stack of layers that is cast or rearranged on its way to a scan.

Only a stored stack can be split into layers, and folding stores no result that is wider or that takes much memory to
compute. So a cast moves into the scan, and a rearranged stack is read piece by piece from the one that was given.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jax import lax

from jaxship.core import Source, regrouped
from jaxship.core.regrouped import Reshaped, Restacked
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


def copied_stacks(program: Program) -> set[Source]:
    """The stacks that cannot be stored as their scans take them, so that each request would rearrange them."""
    return {stack for stack, weights in _replacements(program).items() if not weights}


def _storing_rearranged(program: Program) -> Program:
    weights: dict[Value, Value] = {}
    for replacements in _replacements(program).values():
        weights.update(replacements)
    if not weights:
        return program
    return program.map(lambda region: opened.map_regions(region.substituted(weights), Region.pruned))


def _replacements(program: Program) -> dict[Source, Mapping[Value, Value]]:
    """For each stack that is rearranged before a scan, the values that weights can take the place of."""
    users: dict[Source, list[Operation | None]] = defaultdict(list)
    rearranged: set[Source] = set()
    for region in program.regions.values():
        rearranged |= _rearranged_stacks(region)
        for used, operations in stacks.uses(region).items():
            if isinstance(used, Source):
                users[used] += operations
    return {stack: _stored_results(stack, program.weight_name(stack), users[stack]) for stack in rearranged}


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
    operations = [user for user in users if user is not None and user.outputs and stacks.elements(user.outputs[0])]
    if len(operations) < len(users):
        return {}
    spans = {each.outputs[0]: span for each in operations if (span := _sliced_rows(each))}
    if len(spans) == len(operations):
        if sum(map(len, set(spans.values()))) > stack.shape[0]:
            return {}
        slices = regrouped.slices(stack, f"{name}:slice", set(spans.values()))
        return {result: builder.weight(slices[span]) for result, span in spans.items()}

    # Any other result is as large as the stack, so there is room for only one.
    first = operations[0]
    are_alike = all(each.primitive is first.primitive and each.params == first.params for each in operations)
    source = _rearranged(stack, name, first) if are_alike else None
    if source is None:
        return {}
    return {each.outputs[0]: builder.weight(source) for each in operations}


def _sliced_rows(operation: Operation) -> range | None:
    """The rows that an operation takes, if it is a slice of whole rows that follow one another."""
    if operation.primitive is not lax.slice_p or set(operation.params["strides"] or [1]) != {1}:
        return None
    shape = operation.outputs[0].shape
    first = operation.params["start_indices"][0]
    if not isinstance(first, int) or shape[1:] != operation.inputs[0].shape[1:]:
        return None
    return range(first, first + int(shape[0]))


def _rearranged(stack: Source, name: str, operation: Operation) -> Source | None:
    """An operation's result as a source, if it holds the whole stack and can be read from it with little memory."""
    params = operation.params
    if operation.primitive is lax.reshape_p and params["dimensions"] is None:
        return Reshaped(name, stack, tuple(map(int, operation.outputs[0].shape)))
    if operation.primitive is lax.rev_p and tuple(params["dimensions"]) == (0,):
        return Restacked(f"{name}:rev", stack, axis=0, reverse=True)
    if operation.primitive is lax.transpose_p:
        axis, *others = params["permutation"]
        if others == sorted(others):
            return Restacked(f"{name}:transpose", stack, axis=axis)
    return None


PASS = Pass(name="restack_layers", applies=lambda options: options.fold, run=restack_layers)
