"""The pass that stores a product's weight as a plain matrix, where it has axes for heads or is reshaped first.

XLA would reshape it to one. For a request of one row, the CPU compilers of older releases fuse that reshape with the
product, into a loop that is twenty times slower than their own kernel.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from jax import Array, lax

from jaxship.core import Source
from jaxship.core.options import CompileOptions
from jaxship.core.regrouped import Reshaped
from jaxship.ir import builder, opened, rewriting
from jaxship.ir.opened import ROW
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes import stacks
from jaxship.passes.base import Context, Pass

_RESHAPING = (lax.reshape_p, lax.squeeze_p)


def flatten_weights(program: Program, context: Context) -> Program:
    """Store the weight of a product as a matrix, where it has more axes or is reshaped first."""
    excluded: set[Source] = set()
    while True:
        flattening = _Flattening(program, excluded)
        flattened = program.map(flattening.of_signature)
        copies = Counter([*flattened.sources(), *(source for source, _ in flattening.matrices)])
        stored_twice = {source for source, count in copies.items() if count > 1}
        if not stored_twice:
            return flattened
        excluded |= stored_twice


def has_work(body: Region) -> bool:
    """Whether a region multiplies by a large weight that is not stored as a matrix."""
    makers = body.makers()
    for operation in body.operations:
        position = _weight_position(operation)
        if position is not None:
            weight = operation.inputs[position]
            if _before_reshapes(weight, makers).shape != _matrix_shape(operation, position):
                return True
    return False


class _Flattening:
    """One attempt to flatten the weights of a program."""

    def __init__(self, program: Program, excluded: set[Source]) -> None:
        self._weight_name = program.weight_name
        self._excluded = excluded
        self.matrices: dict[tuple[Source, tuple[int, ...]], Value] = {}
        """Each weight in each new shape."""

    def of_signature(self, region: Region) -> Region:
        makers = {value: operation for operation in opened.walk(region) for value in operation.outputs}
        rule = functools.partial(self._replacement, makers)
        return opened.map_regions(region, lambda each: rewriting.replace_own_operations(each, rule))

    def _replacement(self, makers: Mapping[Value, Operation], product: Operation) -> Region | None:
        position = _weight_position(product)
        if position is None:
            return None
        shape = _matrix_shape(product, position)
        weight = _before_reshapes(product.inputs[position], makers)
        maker = makers.get(weight)
        row = maker if maker is not None and maker.primitive is ROW else None
        source = weight.source if row is None else row.inputs[0].source
        if source is None or source in self._excluded or weight.shape == shape:
            return None

        operands = list(product.inputs)
        rows = []
        if row is None:
            operands[position] = self._stored_as(source, shape)
        else:
            stack = self._stored_as(source, (source.shape[0], *shape))
            rows.append(opened.row(stack, row.params["of"], row))
            operands[position] = rows[0].outputs[0]
        again = builder.traced(functools.partial(_with_a_matrix, product, position), operands, product)
        return again.with_operations(rows + again.operations)

    def _stored_as(self, source: Source, shape: tuple[int, ...]) -> Value:
        if (source, shape) not in self.matrices:
            self.matrices[source, shape] = builder.weight(Reshaped(self._weight_name(source), source, shape))
        return self.matrices[source, shape]


def with_summed_axes_first(operation: Operation) -> list[Operation]:
    """An operation, after a transpose of its weight if it is a product that needs one to read a matrix."""
    position = _large_weight_position(operation)
    if position is None or _weight_position(operation) is not None:
        return [operation]
    weight = operation.inputs[position]
    contracted, batch = operation.params["dimension_numbers"]
    summed = contracted[position]
    order = (*summed, *(axis for axis in range(len(weight.shape)) if axis not in summed))
    shape = [weight.shape[axis] for axis in order]
    transpose = builder.moving(lax.transpose_p, weight, shape, operation, permutation=order)

    operands = list(operation.inputs)
    operands[position] = transpose.outputs[0]
    axes = list(contracted)
    axes[position] = tuple(range(len(summed)))
    params = operation.params | {"dimension_numbers": (tuple(axes), batch)}
    return [transpose, dataclasses.replace(operation, params=params, inputs=operands)]


def _large_weight_position(operation: Operation) -> int | None:
    """Which operand is a large weight, if this is a product with no batch that sums over some of the weight's axes."""
    if operation.primitive is not lax.dot_general_p:
        return None
    are_weights = [value.from_weights for value in operation.inputs]
    contracted, (batch_axes, _) = operation.params["dimension_numbers"]
    if batch_axes or sum(are_weights) != 1:
        return None
    position = are_weights.index(True)
    weight = operation.inputs[position]
    return position if stacks.is_large(weight) and 0 < len(contracted[position]) < len(weight.shape) else None


def _weight_position(operation: Operation) -> int | None:
    """Which operand of a product is a large weight that a reshape alone makes a matrix, if one is."""
    position = _large_weight_position(operation)
    if position is None:
        return None
    axes = sorted(operation.params["dimension_numbers"][0][position])
    rank = len(operation.inputs[position].shape)
    are_at_one_end = axes in (list(range(len(axes))), list(range(rank - len(axes), rank)))
    return position if are_at_one_end else None


def _matrix_shape(product: Operation, position: int) -> tuple[int, ...]:
    axes = product.params["dimension_numbers"][0][position]
    shape = product.inputs[position].shape
    cut = len(axes) if 0 in axes else len(shape) - len(axes)
    return int(math.prod(shape[:cut])), int(math.prod(shape[cut:]))


def _before_reshapes(value: Value, makers: Mapping[Value, Operation]) -> Value:
    while value in makers and makers[value].primitive in _RESHAPING:
        if makers[value].primitive is lax.reshape_p and makers[value].params["dimensions"] is not None:
            break
        value = makers[value].inputs[0]
    return value


def _with_a_matrix(product: Operation, position: int, *operands: Array) -> list[Any]:
    """The result of a product, from operands among which the weight has become a matrix."""
    contracted, _ = product.params["dimension_numbers"]
    data = operands[1 - position]
    summed = [axis for _, axis in sorted(zip(contracted[position], contracted[1 - position]))]
    if len(summed) > 1:
        kept = [axis for axis in range(data.ndim) if axis not in summed]
        sizes = [data.shape[axis] for axis in kept]
        data = lax.transpose(data, kept + summed).reshape(*sizes, math.prod(data.shape[axis] for axis in summed))
        summed = [len(kept)]

    arrays = [data, data]
    arrays[position] = operands[position]
    axes = [tuple(summed), tuple(summed)]
    axes[position] = (0 if 0 in contracted[position] else 1,)
    params = product.params | {"dimension_numbers": (tuple(axes), ((), ())), "out_sharding": None}
    return [lax.reshape(lax.dot_general_p.bind(*arrays, **params), product.outputs[0].shape)]


def _applies(options: CompileOptions) -> bool:
    return options.fold and "cpu" in options.settings.stamp.platforms


PASS = Pass(name="flatten_weights", applies=_applies, run=flatten_weights)
