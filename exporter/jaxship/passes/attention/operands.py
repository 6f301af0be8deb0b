"""What attention's scores are combined with: numbers that are known at export, and masks and biases."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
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
_MOST_NUMBERS = 4
_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice")
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*axes.IDENTITIES, *_MOVES], lambda x: x),
    "select_n": lambda index, *cases: cases[int(index)],
    "add": np.add,
    "sub": np.subtract,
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


def number(value: Value, makers: Mapping[Value, Operation]) -> float | None:
    """What every element of a value is, if that follows from constants alone."""
    found = numbers(value, makers)
    if found is None or len(found) != 1:
        return None
    (only,) = found
    return only


def numbers(value: Value, makers: Mapping[Value, Operation], depth: int = _MAX_DEPTH) -> Set[float] | None:
    """All that an element of a value can be, if those are a few numbers that follow from constants and booleans."""
    dtype = value.aval.dtype
    if dtype == np.bool_:
        return {0.0, 1.0}
    is_integer = jnp.issubdtype(dtype, np.integer)
    if not is_integer and not jnp.issubdtype(dtype, np.floating):
        return None
    if value.constant is not None:
        return _few(np.asarray(value.constant, dtype))
    maker = makers.get(value)
    if maker is None or maker.primitive.name not in _ON_NUMBERS or not depth:
        return None
    choices = []
    for operand in maker.inputs:
        found = numbers(operand, makers, depth - 1)
        if found is None:
            return None
        choices.append(found)
    if maker.primitive.name == "select_n" and maker.inputs[0].aval.dtype != np.bool_:
        return None
    with np.errstate(all="ignore"):
        exact = np.array([_ON_NUMBERS[maker.primitive.name](*each) for each in itertools.product(*choices)])
        rounded = exact.astype(dtype)
    if is_integer and not np.array_equal(rounded, exact):
        return None
    return _few(rounded)


def _few(elements: np.ndarray) -> Set[float] | None:
    distinct = np.unique(elements.astype(np.float64))
    return set(distinct.tolist()) if 0 < len(distinct) <= _MOST_NUMBERS else None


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


def expression(value: Value, labels: Labels, makers: Mapping[Value, Operation], depth: int = _MAX_DEPTH) -> Expression:
    """A value that is combined with scores which have these labels."""
    labels = axes.long_only(labels, value.shape)
    whole = Expression(numbers(value, makers), Labelled(value, labels))
    maker = makers.get(value)
    if maker is None or not depth:
        return whole
    if maker.primitive.name in _ELEMENTWISE:
        operands = [expression(operand, labels, makers, depth - 1) for operand in maker.inputs]
        return Expression(whole.numbers, operation=maker, operands=operands)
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
