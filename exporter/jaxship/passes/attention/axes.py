"""Following axes through products and changes of layout, by giving each a label."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax

from jaxship.core.dims import Size
from jaxship.ir.records import Operation, Value

Labels: TypeAlias = tuple[int | None, ...]
"""A label for each axis of a value. An axis has none if its size is 1, or if the value only repeats along it."""

HEAD = -1
"""The label of the axis that runs through one head. The other labels are the positions of the scores' axes."""

IDENTITIES = frozenset({"convert_element_type", "copy", "stop_gradient", "stage", "name", "sharding_constraint"})
"""The primitives that leave every element in its place."""

MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice"})
"""The primitives whose result holds nothing but elements of their one operand."""


class Labelled(NamedTuple):
    """A value, and what its axes are."""

    value: Value
    labels: Labels


def long_only(labels: Sequence[int | None], shape: Sequence[Size]) -> Labels:
    """These labels, but for those of axes of size 1. A scalar has none."""
    return tuple(None if size == 1 else label for label, size in zip(labels, shape))


def named(labels: Sequence[int | None]) -> list[int]:
    """The labels that there are."""
    return [label for label in labels if label is not None]


def moved(operation: Operation, labels: Labels) -> Labels | None:
    """The labels of an operation's result, if it only moves or repeats the elements of an operand that has `labels`."""
    name = operation.primitive.name
    if name in IDENTITIES:
        return labels
    if name == "transpose":
        return tuple(labels[axis] for axis in operation.params["permutation"])
    if name == "broadcast_in_dim":
        by_axis = dict(zip(operation.params["broadcast_dimensions"], labels))
        return tuple(by_axis.get(axis) for axis in range(len(operation.outputs[0].shape)))
    if name == "squeeze" or (name == "reshape" and operation.params["dimensions"] is None):
        return reshaped(labels, operation.inputs[0].shape, operation.outputs[0].shape)
    return None


def moves_before(value: Value, makers: Mapping[Value, Operation]) -> Iterator[Operation]:
    """The casts and changes of layout that lead to a value, the last one first."""
    while value in makers and makers[value].primitive.name in IDENTITIES | MOVES:
        yield makers[value]
        value = makers[value].inputs[0]


def reshaped(labels: Labels, before: Sequence[Size], after: Sequence[Size]) -> Labels | None:
    """The labels after a reshape, if it only adds and removes axes of size 1."""
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    kept = (label for label, size in zip(labels, before) if size != 1)
    return tuple(None if size == 1 else next(kept) for size in after)


class Side(NamedTuple):
    """The axes of one operand of a product, by what the product does with them."""

    batch: Sequence[int]
    free: Sequence[int]
    contracted: Sequence[int]

    def labels(self, value: Value, batch: Labels, free: Labels, contracted: Labels) -> Labelled:
        """The operand, with these labels for each kind of axis."""
        by_axis = dict(zip([*self.batch, *self.free, *self.contracted], [*batch, *free, *contracted], strict=True))
        return Labelled(value, long_only([by_axis[axis] for axis in sorted(by_axis)], value.shape))


def sides(product: Operation) -> list[Side]:
    """The axes of each operand. The result has the batch axes, and then the free ones of each operand in turn."""
    found = []
    for value, contracted, batch in zip(product.inputs, *product.params["dimension_numbers"]):
        free = [axis for axis in range(len(value.shape)) if axis not in (*batch, *contracted)]
        found.append(Side(batch, free, contracted))
    return found


def arranged(array: jax.Array, labels: Labels, order: Sequence[int]) -> jax.Array:
    """The array with one axis for each label of `order`. It has size 1 if the array lacks that label."""
    own = named(labels)
    sizes = {label: size for label, size in zip(labels, array.shape) if label is not None}
    permutation = [own.index(label) for label in order if label in own]
    ordered = array.reshape([sizes[label] for label in own]).transpose(permutation)
    return ordered.reshape([sizes.get(label, 1) for label in order])
