"""The pass that merges the products of one input with several weights, such as a layer's query, key and value."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from jax import lax

from jaxship.core import Source, dtypes, regrouped
from jaxship.core.regrouped import Joined
from jaxship.ir import builder, opened, rewriting
from jaxship.ir.opened import ROW
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes.base import Context, Pass

# Larger products fill a device one at a time. And the parts are read side by side, each whole if it is folded.
_MAX_MERGED_BYTES = 64 * 2**20
# Frameworks repeat these on an input for each layer that takes it.
_REPEATED = frozenset({"convert_element_type", "transpose", "reshape", "squeeze", "broadcast_in_dim"})
# What may stand between a stored weight and its product: a cast, the scales of an 8-bit weight, and a scan's row.
_RESTORING = frozenset({"convert_element_type", "mul", ROW.name})


def merge_products(program: Program, context: Context) -> Program:
    """Store side by side the weights that one input is multiplied by, and compute their products as one."""
    excluded: set[Source] = set()
    while True:
        merged = program.map(_Merging(program, excluded).of_signature)
        copies = Counter(leaf for source in merged.sources() for leaf in regrouped.leaves(source))
        stored_twice = {leaf for leaf, count in copies.items() if count > 1}
        if not stored_twice:
            return merged
        excluded |= stored_twice


def has_work(body: Region) -> bool:
    """Whether a region multiplies one input by several weights."""
    makers = body.makers()
    inputs = []
    for operation in body.operations:
        position = _weight_position(operation)
        if position is not None:
            inputs.append(_identity(operation.inputs[1 - position], makers))
    return len(set(inputs)) < len(inputs)


def _weight_position(operation: Operation) -> int | None:
    """Which operand is the weight, if this is a product of a weight and something else, with no batch dimensions."""
    if operation.primitive is not lax.dot_general_p or operation.params["dimension_numbers"][1][0]:
        return None
    are_weights = [value.from_weights for value in operation.inputs]
    return are_weights.index(True) if sum(are_weights) == 1 else None


class _Merging:
    """One attempt to merge the products of a program. Signatures that merge the same weights share the result."""

    def __init__(self, program: Program, excluded: set[Source]) -> None:
        self._weight_name = program.weight_name
        self._excluded = excluded
        self._joined: dict[Hashable, Value] = {}

    def of_signature(self, region: Region) -> Region:
        makers = {value: operation for operation in opened.walk(region) for value in operation.outputs}
        return opened.map_regions(region, lambda each: self._of_region(each, makers))

    def _of_region(self, region: Region, makers: Mapping[Value, Operation]) -> Region:
        groups = defaultdict(list)
        for operation in region.operations:
            key = self._key(operation, makers)
            if key is not None:
                groups[key].append(operation)

        replacements: dict[Value, Region] = {}
        for products in groups.values():
            sizes = [math.prod(_weight(each).shape) * _weight(each).aval.dtype.itemsize for each in products]
            if len(products) == 1 or sum(sizes) > _MAX_MERGED_BYTES:
                continue
            operations = self._merged(products, makers)
            for product, result in zip(products, operations[-1].outputs):
                replacements[product.outputs[0]] = Region([], operations if product is products[0] else [], [result])
        if not replacements:
            return region

        def replaced(operation: Operation) -> Region | None:
            return replacements.get(operation.outputs[0]) if operation.outputs else None

        # The merged product may take the result of another, which has then been replaced too.
        renamed = {old: new.outputs[0] for old, new in replacements.items()}
        return rewriting.replace_own_operations(region, replaced).substituted(renamed)

    def _key(self, operation: Operation, makers: Mapping[Value, Operation]) -> Hashable | None:
        """What is equal for the products that can be merged. None if this one cannot be."""
        position = _weight_position(operation)
        axis = None if position is None else _joining_axis(operation, position)
        if position is None or axis is None:
            return None
        form = self._form(operation.inputs[position], axis, makers)
        if form is None:
            return None
        return position, repr(operation.params), _identity(operation.inputs[1 - position], makers), form

    def _form(self, value: Value, axis: int, makers: Mapping[Value, Operation]) -> Hashable | None:
        """How a weight is computed from stored ones, but for their sizes along `axis`. None if it cannot be joined."""
        other_sizes = value.shape[:axis] + value.shape[axis + 1 :]
        if value.source is not None:
            fits = value.source.nbytes and dtypes.in_tensorflow(value.source.dtype)
            return (value.source.dtype, other_sizes) if fits and value.source not in self._excluded else None
        maker = makers.get(value)
        if maker is not None and _reshapes_from(maker, axis):
            form = self._form(maker.inputs[0], axis, makers)
            return None if form is None else (maker.primitive, other_sizes, form)
        if maker is None or maker.primitive.name not in _RESTORING:
            return None
        # A scan takes its stacks from around it, and the joined weight is computed beside its product.
        if maker.primitive is ROW and maker.inputs[0].source is None:
            return None
        inner_axis = axis + (maker.primitive is ROW)
        forms = []
        for operand in maker.inputs:
            is_whole = operand.shape[inner_axis : inner_axis + 1] == (value.shape[axis],)
            forms.append(self._form(operand, inner_axis, makers) if is_whole else None)
        if None in forms:
            return None
        return maker.primitive, repr(maker.params), *forms

    def _merged(self, products: Sequence[Operation], makers: Mapping[Value, Operation]) -> list[Operation]:
        """The operations that compute these products at once. The last one splits the result into theirs."""
        first = products[0]
        position = first.inputs.index(_weight(first))
        axis = _joining_axis(first, position)
        assert axis is not None
        operations: list[Operation] = []
        operands = list(first.inputs)
        operands[position] = self._join([_weight(each) for each in products], axis, makers, operations)

        # A result has the free axes of the first operand, and then those of the second.
        (contracted, _), _ = first.params["dimension_numbers"]
        result_axis = len(first.inputs[0].shape) - len(contracted) if position else 0
        sizes = [each.outputs[0].shape[result_axis] for each in products]
        shape = list(first.outputs[0].shape)
        shape[result_axis] = sum(sizes)
        product = builder.like(first, operands, shape)
        split = builder.traced(lambda whole: lax.split(whole, sizes, result_axis), product.outputs, first)
        return [*operations, product, *split.operations]

    def _join(
        self, values: Sequence[Value], axis: int, makers: Mapping[Value, Operation], operations: list[Operation]
    ) -> Value:
        """Values of one form, joined along an axis. What computes that is added to `operations`."""
        sources = [value.source for value in values if value.source is not None]
        if sources:
            key = (axis, *sources)
            if key not in self._joined:
                name = f"{self._weight_name(sources[0])}+{len(sources) - 1}:merge"
                self._joined[key] = builder.weight(Joined(name, sources, axis))
            return self._joined[key]
        maker = makers[values[0]]
        inner_axis = axis + (maker.primitive is ROW)
        columns = zip(*(makers[value].inputs for value in values))
        operands = [self._join(column, inner_axis, makers, operations) for column in columns]
        shape = list(values[0].shape)
        shape[axis] = sum(value.shape[axis] for value in values)
        if maker.primitive is lax.reshape_p:
            maker = dataclasses.replace(maker, params=maker.params | {"new_sizes": tuple(shape)})
        operations.append(builder.like(maker, operands, shape))
        return operations[-1].outputs[0]


def _reshapes_from(operation: Operation, axis: int) -> bool:
    """Whether an operation reshapes only the axes from this one on, as when columns are divided into heads."""
    if operation.primitive is not lax.reshape_p or operation.params["dimensions"] is not None:
        return False
    before = operation.inputs[0].shape
    after = operation.outputs[0].shape
    return len(before) > axis and before[:axis] == after[:axis]


def _weight(product: Operation) -> Value:
    return next(value for value in product.inputs if value.from_weights)


def _joining_axis(product: Operation, position: int) -> int | None:
    """The first axis of a product's weight that is not summed over."""
    contracted, _ = product.params["dimension_numbers"]
    free = [axis for axis in range(len(product.inputs[position].shape)) if axis not in contracted[position]]
    return free[0] if free else None


def _identity(value: Value, makers: Mapping[Value, Operation]) -> Hashable:
    """What is equal for values that are one input, cast and reshaped in the same way."""
    maker = makers.get(value)
    if maker is None or maker.primitive.name not in _REPEATED or len(maker.inputs) > 1:
        return value
    return maker.primitive, repr(maker.params), _identity(maker.inputs[0], makers)


PASS = Pass(name="merge_products", applies=lambda options: options.fold, run=merge_products, regroups_weights=True)
