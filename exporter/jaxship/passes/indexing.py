"""The pass for a loop that picks its layers by index, as `fori_loop` with `weights[i]` does.

Where the index follows from constants alone and goes through the layers one by one, the loop is a scan over them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxship.core import Source
from jaxship.ir import builder, comparing, opened, rewriting
from jaxship.ir.opened import ROW, Opened
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.jax_compat import exports, jaxprs
from jaxship.passes import restacking, stacks
from jaxship.passes.base import Context, Pass

# What an index may be computed with.
_COUNTING = {"add", "sub", "mul", "neg", "max", "min", "clamp", "lt", "le", "gt", "ge", "eq", "ne", "select_n"}
_COUNTING |= {"convert_element_type", "iota", "rev", "slice", "broadcast_in_dim", "reshape", "squeeze", "stage"}


def scan_indexed_layers(program: Program, context: Context) -> Program:
    """Turn a loop that takes `weights[i]` at each turn into a `scan` over those weights."""
    changed = program.map(lambda region: _of_signature(region, kept_whole=frozenset()))
    if comparing.same_program(program, changed):
        return program
    # To copy a layer at each turn takes less memory than to slice or reverse the whole stack for each request.
    copied = restacking.copied_stacks(changed.map(lambda region: opened.opened(region, lambda body: True)))
    if not copied:
        return changed
    return program.map(lambda region: _of_signature(region, kept_whole=copied))


def has_work(body: Region) -> bool:
    """Whether a region picks a large layer of weights by index."""
    return any(picks_a_layer(each) and stacks.is_large(each.outputs[0]) for each in body.operations)


def picks_a_layer(operation: Operation) -> bool:
    """Whether an operation takes one whole row of weights. Its second operand is then the index."""
    if operation.primitive is lax.gather_p:
        numbers = operation.params["dimension_numbers"]
        if (
            numbers.start_index_map != (0,)
            or numbers.operand_batching_dims
            or stacks.elements(operation.inputs[1]) != 1
        ):
            return False
    elif operation.primitive is not lax.dynamic_slice_p:
        return False
    stack = operation.inputs[0]
    if not stack.from_weights or not stacks.elements(stack) or not stack.shape:
        return False
    sizes = operation.params["slice_sizes"]
    return all(isinstance(size, int) for size in sizes) and tuple(sizes) == (1, *stack.shape[1:])


def _of_signature(region: Region, kept_whole: Set[Source]) -> Region:
    """The signature with scans over its layers. No stack in `kept_whole` is sliced or reversed for one."""
    # Only tracing a loop again shows what now comes from weights alone, such as the stack of an inner loop.
    while True:
        before = opened.opened(region, has_work).pruned()
        after = _scanning_all(before, kept_whole)
        if comparing.same_region(before, after):
            return region
        region = opened.closed(after)


def _scanning_all(region: Region, kept_whole: Set[Source]) -> Region:
    makers = {value: operation for operation in opened.walk(region) for value in operation.outputs}

    def of_region(each: Region) -> Region:
        return rewriting.replace_own_operations(each, lambda operation: _scanning(operation, makers, kept_whole))

    return opened.map_regions(region, of_region)


def _scanning(scan: Operation, makers: Mapping[Value, Operation], kept_whole: Set[Source]) -> Region | None:
    """The scan with rows in place of the layers that it picks, after the operations that give their stacks."""
    if not isinstance(scan, Opened) or not stacks.is_scan(scan) or not has_work(scan.bodies[0]):
        return None
    (body,) = scan.bodies
    own = body.makers()
    counting = _Counting(scan, makers)
    before: list[Operation] = []

    def as_a_row(operation: Operation) -> Region | None:
        if not picks_a_layer(operation) or operation.inputs[0] in own:
            return None
        stack, index, *_ = operation.inputs
        count = int(stack.shape[0])
        layers = counting.run_of_layers(index, count=count)
        if layers is None or (stack.source in kept_whole and layers != range(count)):
            return None
        picked = builder.traced(functools.partial(_picked, layers), [stack], operation)
        before.extend(picked.operations)
        row = opened.row(picked.outputs[0], scan.scan, operation)
        shaped = builder.traced(lambda x: [lax.reshape(x, operation.outputs[0].shape)], row.outputs, operation)
        return shaped.with_operations([row, *shaped.operations])

    changed = _without_round_trips(rewriting.replace_own_operations(body, as_a_row))
    return Region([], [*before, scan.with_bodies([changed])], scan.outputs)


def _picked(layers: range, stack: jax.Array) -> list[jax.Array]:
    if len(layers) < len(stack):
        stack = lax.slice_in_dim(stack, min(layers), max(layers) + 1)
    if layers.step < 0:
        stack = lax.rev(stack, [0])
    return [stack]


def _without_round_trips(body: Region) -> Region:
    """The body with a row itself wherever it was given an axis only to lose it again, as `weights[i]` does."""
    makers = body.makers()
    rows = {}
    for operation in body.operations:
        maker = makers.get(operation.inputs[0]) if operation.primitive is lax.squeeze_p else None
        if maker is None or maker.primitive is not lax.reshape_p or maker.params["dimensions"] is not None:
            continue
        if maker.inputs[0].from_weights and maker.inputs[0].shape == operation.outputs[0].shape:
            rows[operation.outputs[0]] = maker.inputs[0]
    return body.substituted(rows)


class _Unknown(Exception):
    """A value depends on more than constants and the turn."""


class _Counting:
    """Computes the integers of a scan that follow from constants alone."""

    def __init__(self, scan: Opened, makers: Mapping[Value, Operation]) -> None:
        self._scan = scan
        self._makers = makers
        self._known: dict[tuple[Value, int], Any] = {}
        self._rows = range(scan.params["length"])
        """The row that the scan is at, for each turn."""
        if scan.params["reverse"]:
            self._rows = self._rows[::-1]

    def run_of_layers(self, index: Value, *, count: int) -> range | None:
        """The index at each row of the scan, if it goes up or down by one, and stays among `count` layers."""
        if len(self._rows) > count:
            return None
        try:
            with exports.on_the_cpu(), jax.set_mesh(None):
                by_row = {row: self._value(index, turn).item() for turn, row in enumerate(self._rows)}
        except (_Unknown, RecursionError):  # The latter for an index that takes hundreds of steps.
            return None
        found = [by_row[row] for row in sorted(by_row)]
        for step in (1, -1):
            layers = range(found[0], found[0] + step * len(found), step)
            if found == list(layers) and min(layers) >= 0 and max(layers) < count:
                return layers
        return None

    def _value(self, value: Value, turn: int) -> Any:
        if (value, turn) not in self._known:
            self._known[value, turn] = np.asarray(self._computed(value, turn), value.aval.dtype)
        return self._known[value, turn]

    def _computed(self, value: Value, turn: int) -> Any:
        (body,) = self._scan.bodies
        is_integer = isinstance(value.aval.dtype, np.dtype) and value.aval.dtype.kind in "biu"
        if not is_integer or not stacks.elements(value):
            raise _Unknown
        if value.constant is not None:
            return value.constant
        if value in body.inputs:
            position = body.inputs.index(value)
            if turn == 0:
                return self._value(self._scan.operands[position], turn)
            return self._value(body.outputs[position], turn - 1)

        maker = self._makers.get(value)
        if maker is not None and maker.primitive is ROW and maker.params["of"] is self._scan.scan:
            return self._value(maker.inputs[0], 0)[self._rows[turn]]
        if maker is None or maker.primitive.name not in _COUNTING:
            raise _Unknown
        operands = [self._value(operand, turn) for operand in maker.inputs]
        return jaxprs.bind_anywhere(maker.primitive, maker.params, operands)[0]


PASS = Pass(name="scan_indexed_layers", applies=lambda options: options.fold, run=scan_indexed_layers)
