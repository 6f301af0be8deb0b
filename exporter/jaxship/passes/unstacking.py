"""The pass for layers whose weights are stacked under `lax.scan`.

XLA copies a layer out of its stack at every turn. On a CPU it may fuse that copy with the product, into a loop that is
twenty times slower than its own kernel. A product reads in place only what is a variable of its own. So:

- A shallow scan is unrolled, and each layer of a large stack becomes a variable.
- A deep scan stays a loop, so that its body is compiled once. Large layers become variables too, and a switch at each
  product chooses among them.
- In any other, the copy stays, and is kept apart from the product on the CPU.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxship.core import Source, regrouped
from jaxship.core.regrouped import Joined
from jaxship.ir import builder, opened
from jaxship.ir.opened import ROW, Opened
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.jax_compat import jaxprs
from jaxship.passes import apart
from jaxship.passes.base import Context, Pass
from jaxship.passes.highest_precision import PRODUCTS

# A product with a smaller layer takes a few microseconds, however it is done.
_SMALL_LAYER_ELEMENTS = 2**12
# The time to compile grows with the operations. This is about a transformer of 24 layers.
_MAX_UNROLLED_TURNS = 24
_MAX_UNROLLED_OPERATIONS = 4000
# A smaller layer stays in the cache once it is copied, so the copy costs less than a branch of its own does to compile.
_MIN_SWITCHED_BYTES = 2**19
_MAX_BRANCHES = 512


def unstack_layers(program: Program, context: Context) -> Program:
    """Let the layers of a `scan` read their weights in place: unroll a shallow one, and switch in a deep one."""
    unstacking = _Unstacking(program, for_cpu="cpu" in context.options.settings.stamp.platforms)
    shared: set[Source] = set()
    while True:
        unstacked = program.map(functools.partial(unstacking.of_signature, shared=shared))
        stored_twice = unstacking.split_stacks().intersection(unstacked.sources()) - shared
        if not stored_twice:
            return unstacked
        shared |= stored_twice


def has_work(body: Region) -> bool:
    """Whether a scan's body multiplies by a row of weights that is not small."""
    return bool(_ways_to_products(body))


def _ways_to_products(body: Region) -> list[list[Operation]]:
    """For each row of weights that is not small, the operations that lead from its `ROW` to a product, if any do."""
    users = body.users()
    ways = []
    for row in body.operations:
        if row.primitive is not ROW or not row.outputs[0].from_weights:
            continue
        if _elements(row.outputs[0]) <= _SMALL_LAYER_ELEMENTS:
            continue
        pending = [[row]]
        while pending:
            way = pending.pop()
            if way[-1].primitive.name in PRODUCTS:
                ways.append(way)
                break
            for value in way[-1].outputs:
                if value.from_weights:
                    pending += [[*way, user] for user in users.pop(value, []) if user is not None]
    return ways


def _elements(value: Value) -> int:
    if not all(isinstance(size, int) for size in value.shape):
        return 0
    return int(math.prod(value.shape))


def _bytes(value: Value) -> int:
    return _elements(value) * int(value.aval.dtype.itemsize)


class _Unstacking:
    """The scans of one program. Those over the same stack share its layers."""

    def __init__(self, program: Program, *, for_cpu: bool) -> None:
        self._weight_name = program.weight_name
        self._for_cpu = for_cpu
        self._layers: dict[Source, list[Value]] = {}
        self._shared: set[Source] = set()

    def split_stacks(self) -> set[Source]:
        return set(self._layers)

    def of_signature(self, region: Region, shared: set[Source]) -> Region:
        """`shared` are the stacks that something needs whole, and that are therefore not split."""
        self._shared = shared
        return opened.map_regions(region, self._of_region)

    def _of_region(self, region: Region) -> Region:
        operations = []
        renamed: dict[Value, Value] = {}
        makers = region.makers()
        for operation in region.operations:
            if not isinstance(operation, Opened) or operation.primitive.name != "scan":
                operations.append(operation)
                continue
            replacement = self._of_scan(_casting_rows(operation, makers))
            operations += replacement.operations
            if replacement.outputs is not operation.outputs:
                renamed.update(zip(operation.outputs, replacement.outputs, strict=True))
        for old, new in renamed.items():  # A scan may hand on what an earlier one gave it.
            renamed[old] = renamed.get(new, new)
        return region.with_operations(operations).substituted(renamed)

    def _of_scan(self, scan: Opened) -> Region:
        (body,) = scan.bodies
        turns = scan.params["length"]
        rows = [way[0] for way in _ways_to_products(body) if way[0].params["of"] is scan.scan]
        if not rows or not isinstance(turns, int) or not turns:
            return builder.only(scan)

        size = turns * sum(1 for _ in opened.walk(body))
        is_shallow = turns <= _MAX_UNROLLED_TURNS and size <= _MAX_UNROLLED_OPERATIONS
        if is_shallow and all(self._can_split(row) for row in rows):
            return self._unrolled(scan, {row.outputs[0] for row in rows})

        counter = opened.row(Value(_counter_type(turns), constant=np.arange(turns, dtype=np.int32)), scan.scan, scan)
        body = body.with_operations([counter, *body.operations])
        branches = 0
        for row in sorted(rows, key=lambda each: -_bytes(each.outputs[0])):
            branches += turns
            is_large = _bytes(row.outputs[0]) >= _MIN_SWITCHED_BYTES
            if is_large and branches <= _MAX_BRANCHES and self._can_split(row):
                body = _switching(body, row, counter.outputs[0], self._layers_of(row))
            elif self._for_cpu:
                body = _kept_apart(body, row, counter.outputs[0])
        return builder.only(scan.with_bodies([body]))

    def _can_split(self, row: Operation) -> bool:
        source = row.inputs[0].source
        return source is not None and source not in self._shared

    def _layers_of(self, row: Operation) -> list[Value]:
        stack = row.inputs[0].source
        assert stack is not None
        if stack not in self._layers:
            self._layers[stack] = [builder.weight(layer) for layer in self._split(stack)]
        return self._layers[stack]

    def _split(self, stack: Source) -> list[Source]:
        layers = regrouped.layers(stack, self._weight_name(stack))
        if not isinstance(stack, Joined):
            return layers
        assert stack.axis
        parts = zip(*map(self._split, stack.parts))
        return [Joined(layer.name, own, stack.axis - 1) for layer, own in zip(layers, parts)]

    def _unrolled(self, scan: Opened, split_rows: set[Value]) -> Region:
        """The operations of every turn. Rows that are not split are sliced from their stacks."""
        body = opened.closed(scan.bodies[0])
        turns = range(scan.params["length"])
        operations: list[Operation] = []
        carried = scan.operands
        collected = {}
        for turn in reversed(turns) if scan.params["reverse"] else turns:
            known = dict(zip(body.inputs, carried, strict=True))
            for operation in body.operations:
                if operation.primitive is not ROW or operation.params["of"] is not scan.scan:
                    outputs = [dataclasses.replace(value) for value in operation.outputs]
                    operations.append(dataclasses.replace(operation.substituted(known), outputs=outputs))
                elif operation.outputs[0] in split_rows:
                    outputs = [self._layers_of(operation)[turn]]
                else:
                    operations += _sliced(operation, turn)
                    outputs = operations[-1].outputs
                known.update(zip(operation.outputs, outputs))
            results = [known.get(value, value) for value in body.outputs]
            carried = results[: len(carried)]
            collected[turn] = results[len(carried) :]

        outputs = list(carried)
        for rows in zip(*(collected[turn] for turn in turns)):
            stacked = builder.traced(lambda *arrays: [jnp.stack(arrays)], rows, scan)
            operations += stacked.operations
            outputs += stacked.outputs
        return Region([], operations, outputs)


def _casting_rows(scan: Opened, makers: Mapping[Value, Operation]) -> Opened:
    """The scan with each turn casting its own layer, where a stored stack was cast as a whole just before it."""
    (body,) = scan.bodies
    operations = []
    for operation in body.operations:
        cast = makers.get(operation.inputs[0]) if operation.primitive is ROW else None
        if cast is None or cast.primitive is not lax.convert_element_type_p or cast.inputs[0].source is None:
            operations.append(operation)
            continue
        stored = opened.row(cast.inputs[0], operation.params["of"], operation)
        operations += [stored, dataclasses.replace(cast, inputs=stored.outputs, outputs=operation.outputs)]
    return scan.with_bodies([body.with_operations(operations)])


def _counter_type(turns: int) -> jaxprs.ShapedArray:
    return jaxprs.ShapedArray((turns,), np.dtype(np.int32))


def _sliced(row: Operation, turn: int) -> list[Operation]:
    """The operations that give the value of a row at one turn."""
    return builder.traced(lambda stack: [lax.index_in_dim(stack, turn, keepdims=False)], row.inputs, row).operations


def _sole_way(body: Region, start: Value) -> list[Operation]:
    """The operations that lead from a row to a product, if nothing else needs what they compute on the way."""
    users = body.users()
    way: list[Operation] = []
    value = start
    while value.from_weights and len(users[value]) == 1:
        (user,) = users[value]
        if user is None or isinstance(user, Opened) or len(user.outputs) > 1 or user.primitive is ROW:
            break
        way.append(user)
        if user.primitive.name in PRODUCTS:
            return way
        (value,) = user.outputs
    return []


def _switching(body: Region, row: Operation, counter: Value, layers: Sequence[Value]) -> Region:
    """The body with a switch among `layers` in place of a row. The product is inside it, so that nothing is copied."""
    (layer,) = row.outputs
    way = _sole_way(body, layer)
    last = way[-1] if way else row
    arguments, function = builder.as_function(way, last.outputs)
    others = [value for value in arguments if value is not layer]
    position = arguments.index(layer)

    def switch(turn: Any, *arrays: Any) -> list[Any]:
        rest = arrays[len(layers) :]
        branches = []
        for own in arrays[: len(layers)]:
            branches.append(functools.partial(function, *rest[:position], own, *rest[position:]))
        return list(lax.switch(turn, branches))

    return _replacing(body, last, builder.traced(switch, [counter, *layers, *others], last))


def _kept_apart(body: Region, row: Operation, counter: Value) -> Region:
    """The body with each product of a row kept apart from the copying of that row."""
    while True:
        products = [product for start, *_, product in _ways_to_products(body) if start.outputs == row.outputs]
        if not products:
            return body
        (product,) = products
        body = _replacing(body, product, apart.on_the_cpu([product], unknown=counter))


def _replacing(body: Region, old: Operation, new: Region) -> Region:
    """The body with other operations in place of the one that has the results of `old`."""
    operations = []
    for operation in body.operations:
        operations += new.operations if operation.outputs == old.outputs else [operation]
    return body.with_operations(operations).substituted(dict(zip(old.outputs, new.outputs)))


PASS = Pass(name="unstack_layers", applies=lambda options: options.fold, run=unstack_layers, regroups_weights=True)
