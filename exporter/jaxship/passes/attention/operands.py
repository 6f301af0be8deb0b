"""What attention's scores are combined with: numbers that are known at export, and masks and biases."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxship.ir.records import Operation, Value
from jaxship.jax_compat import jaxprs
from jaxship.passes.attention import axes
from jaxship.passes.attention.axes import Labelled, Labels

# A scale or a mask is a short expression. The limit keeps the search from following the whole model.
_MAX_DEPTH = 8
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*axes.IDENTITIES, "broadcast_in_dim", "reshape", "squeeze", "transpose"], lambda x: x),
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
}
_ELEMENTWISE = frozenset(
    {"convert_element_type", "and", "or", "not", "select_n", "add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"}
)


def number(value: Value, makers: Mapping[Value, Operation], depth: int = _MAX_DEPTH) -> float | None:
    """What every element of a value is, if that follows from constants alone."""
    if value.constant is not None:
        return float(np.asarray(value.constant, value.aval.dtype).item()) if np.size(value.constant) == 1 else None
    maker = makers.get(value)
    if maker is None or maker.primitive.name not in _ON_NUMBERS or not depth:
        return None
    operands = [number(operand, makers, depth - 1) for operand in maker.inputs]
    if None in operands or not jnp.issubdtype(value.aval.dtype, np.floating):
        return None
    with np.errstate(all="ignore"):
        return float(np.asarray(_ON_NUMBERS[maker.primitive.name](*operands)).astype(value.aval.dtype))


@dataclass(frozen=True)
class Expression:
    """A mask or a bias, in terms of values that have not yet been broadcast to the shape of the scores."""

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


def expression(value: Value, labels: Labels, makers: Mapping[Value, Operation], depth: int = _MAX_DEPTH) -> Expression:
    """A value that is combined with scores which have these labels."""
    labels = axes.long_only(labels, value.shape)
    whole = Expression(Labelled(value, labels))
    maker = makers.get(value)
    if maker is None or not depth:
        return whole
    if maker.primitive.name in _ELEMENTWISE:
        operands = [expression(operand, labels, makers, depth - 1) for operand in maker.inputs]
        return Expression(operation=maker, operands=operands)
    before = _labels_before(maker, labels)
    return whole if before is None else expression(maker.inputs[0], before, makers, depth - 1)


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
