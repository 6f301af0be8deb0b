"""The pass for layers whose weights are stacked under `lax.scan`.

XLA copies a layer out of its stack at every turn. On a CPU it may fuse that copy with the product, into a loop that is
twenty times slower than its own kernel. A product reads in place only what is a variable of its own. So:

- A shallow scan is unrolled, and each layer of a large stack becomes a variable.
- A deep scan stays a loop, so that its body is compiled once. Large layers become variables too, and a switch at each
  product chooses among them.
- In any other, the copy stays, and is kept apart from the product on the CPU. So is that of a layer which the request
  chooses.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxship.ir import builder, opened, rewriting
from jaxship.ir.opened import ROW, Opened
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.jax_compat import jaxprs
from jaxship.passes import apart, indexing, stacks
from jaxship.passes.base import Context, Pass
from jaxship.passes.highest_precision import PRODUCTS

# A smaller layer stays in the cache once it is copied, so the copy costs less than a branch of its own does to compile.
_MIN_SWITCHED_BYTES = 2**19
_MAX_BRANCHES = 512
_ON_THE_WAY = frozenset({"squeeze", "reshape", "transpose", "convert_element_type"})


def unstack_layers(program: Program, context: Context) -> Program:
    """Let the layers of a `scan` read their weights in place: unroll a shallow one, and switch in a deep one."""
    splitting = stacks.Splitting(program)
    for_cpu = "cpu" in context.options.settings.stamp.platforms

    def of_region(region: Region) -> Region:
        if for_cpu:
            region = _chosen_layers_apart(region)
        return rewriting.replace_own_operations(region, lambda each: _unstacked(each, splitting, for_cpu=for_cpu))

    return splitting.apply(lambda region: opened.map_regions(region, of_region))


def has_work(body: Region) -> bool:
    """Whether a scan's body multiplies by a row of weights that is not small."""
    return bool(stacks.ways_to_products(body))


def _unstacked(scan: Operation, splitting: stacks.Splitting, *, for_cpu: bool) -> Region | None:
    if not isinstance(scan, Opened) or not stacks.is_scan(scan):
        return None
    (body,) = scan.bodies
    has_layers = any(each.primitive is ROW and stacks.is_large(each.outputs[0]) for each in opened.walk(body))
    if has_layers and stacks.is_shallow(scan):
        closed = opened.closed(body)  # That brings out the rows that its own loops and branches read.
        rows = [row for row, *_ in stacks.ways_to_products(closed) if row.params["of"] is scan.scan]
        if rows and all(map(splitting.can_split, rows)):
            return splitting.unrolled(scan.with_bodies([closed]), rows)

    rows = [way[0] for way in _ways_to_own_products(body) if way[0].params["of"] is scan.scan]
    if not rows:
        return None
    turns = scan.params["length"]
    counter = opened.row(Value(_counter_type(turns), constant=np.arange(turns, dtype=np.int32)), scan.scan, scan)
    body = body.with_operations([counter, *body.operations])
    branches = 0
    for row in sorted(rows, key=lambda each: -_bytes(each.outputs[0])):
        branches += turns * scan.scan.copies
        is_large = _bytes(row.outputs[0]) >= _MIN_SWITCHED_BYTES
        if is_large and branches <= _MAX_BRANCHES and splitting.can_split(row):
            body = _switching(body, row, counter.outputs[0], splitting.layers_of(row))
        elif for_cpu:
            body = _kept_apart(body, row, counter.outputs[0])
    return builder.only(scan.with_bodies([body]))


def _ways_to_own_products(body: Region) -> list[list[Operation]]:
    """The ways from rows to the body's own products. One in a branch or an inner loop is apart from the copy anyway."""
    return stacks.ways_to_products(body, into_bodies=False)


def _bytes(value: Value) -> int:
    return stacks.elements(value) * int(value.aval.dtype.itemsize)


def _counter_type(turns: int) -> jaxprs.ShapedArray:
    return jaxprs.ShapedArray((turns,), np.dtype(np.int32))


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
        products = [product for start, *_, product in _ways_to_own_products(body) if start.outputs == row.outputs]
        if not products:
            return body
        (product,) = products
        body = _replacing(body, product, apart.on_the_cpu([product], unknown=counter))


def _chosen_layers_apart(region: Region) -> Region:
    """The region with each product kept apart from the copying of a large layer that an index has chosen."""
    indices: dict[Value, Value] = {}

    def replacement(operation: Operation) -> Region | None:
        chosen_by = [indices[value] for value in operation.inputs if value in indices]
        if chosen_by and operation.primitive.name in PRODUCTS:
            return apart.on_the_cpu([operation], unknown=chosen_by[0])
        if chosen_by and operation.primitive.name in _ON_THE_WAY:
            indices[operation.outputs[0]] = chosen_by[0]
        elif indexing.picks_a_layer(operation) and stacks.is_large(operation.outputs[0]):
            indices[operation.outputs[0]] = operation.inputs[1]
        return None

    return rewriting.replace_own_operations(region, replacement)


def _replacing(body: Region, old: Operation, new: Region) -> Region:
    """The body with other operations in place of the one that has the results of `old`."""
    operations = []
    for operation in body.operations:
        operations += new.operations if operation.outputs == old.outputs else [operation]
    return body.with_operations(operations).substituted(dict(zip(old.outputs, new.outputs)))


PASS = Pass(name="unstack_layers", applies=lambda options: options.fold, run=unstack_layers, regroups_weights=True)
