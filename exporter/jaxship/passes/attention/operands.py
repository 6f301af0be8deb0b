"""What attention's scores are combined with: masks and biases."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxship.ir.records import Operation, Value
from jaxship.jax_compat import jaxprs
from jaxship.passes.attention import axes
from jaxship.passes.attention.axes import Labelled, Labels
from jaxship.passes.attention.numbers import Numbers

# A mask is a short expression. The limit keeps the search from following the whole model.
_MAX_DEPTH = 8
_ELEMENTWISE = frozenset(
    {"convert_element_type", "and", "or", "not", "select_n", "add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"}
)


@dataclass(frozen=True)
class Expression:
    """A mask or a bias, in terms of values that have not yet been broadcast to the shape of the scores."""

    numbers: Set[float] | None
    """All that its elements can be, if that is known."""
    leaf: Labelled | None = None
    operation: Operation | None = None
    """What computes it from `operands`, element by element, if it is no leaf."""
    operands: Sequence[Expression] = ()

    @property
    def leaves(self) -> list[Labelled]:
        if self.leaf is not None:
            return [self.leaf]
        return [leaf for operand in self.operands for leaf in operand.leaves]

    @property
    def key(self) -> Hashable:
        """The same for two expressions that are written alike."""
        if self.operation is not None:
            return self.operation.primitive, repr(self.operation.params), *(each.key for each in self.operands)
        assert self.leaf is not None
        value, labels = self.leaf
        if value.constant is not None and not value.shape:
            return value.aval.dtype, np.asarray(value.constant).item()
        return value, labels

    def compute(self, arrays: Mapping[Value, jax.Array], order: Sequence[int]) -> jax.Array:
        """Its elements, with an axis for each label of `order`, of size 1 where they do not vary."""
        if self.leaf is not None:
            return axes.arranged(arrays[self.leaf.value], self.leaf.labels, order)
        assert self.operation is not None
        operands = jnp.broadcast_arrays(*(operand.compute(arrays, order) for operand in self.operands))
        result: jax.Array = jaxprs.bind_anywhere(self.operation.primitive, self.operation.params, operands)[0]
        return result


def expression(value: Value, labels: Labels, numbers: Numbers, depth: int = _MAX_DEPTH) -> Expression:
    """A value that is combined with scores which have these labels."""
    labels = axes.long_only(labels, value.shape)
    whole = Expression(numbers.of(value), Labelled(value, labels))
    maker = numbers.makers.get(value)
    if maker is None or not depth:
        return whole
    if maker.primitive.name in _ELEMENTWISE:
        operands = [expression(operand, labels, numbers, depth - 1) for operand in maker.inputs]
        return Expression(whole.numbers, operation=maker, operands=operands)
    before = _labels_before(maker, labels)
    return whole if before is None else expression(maker.inputs[0], before, numbers, depth - 1)


def _labels_before(operation: Operation, labels: Labels) -> Labels | None:
    """The labels of an operation's operand, if it only moves or repeats elements into a result with `labels`."""
    name = operation.primitive.name
    if name == "broadcast_in_dim":
        return tuple(labels[axis] for axis in operation.params["broadcast_dimensions"])
    if name == "transpose":
        return tuple(labels[axis] for axis in np.argsort(operation.params["permutation"]))
    if name == "squeeze" or (name == "reshape" and operation.params["dimensions"] is None):
        return axes.reshaped(labels, operation.outputs[0].shape, operation.inputs[0].shape)
    return None
