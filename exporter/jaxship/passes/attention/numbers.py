"""The few numbers that a scale, a fill or a mask's bias can hold, as far as that is known at export."""

import itertools
from collections.abc import Callable, Mapping, Set
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxship.ir.records import Operation, Value
from jaxship.passes.attention import axes

Known: TypeAlias = Mapping[Value, Set[float] | None]
"""What the inputs of a loop's body or of a branch can hold."""

# A scale or a mask is a short expression. The limit keeps the search from following the whole model.
_MAX_DEPTH = 12
_MOST_NUMBERS = 4
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*axes.IDENTITIES, *axes.MOVES], lambda x: x),
    "select_n": lambda index, *cases: cases[int(index)],
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "integer_pow": np.power,
    "exp": np.exp,
    "log": np.log,
    "max": np.maximum,
    "min": np.minimum,
}


class Numbers:
    """Works out what the values of one region can hold."""

    def __init__(self, makers: Mapping[Value, Operation], known: Known) -> None:
        self.makers = makers
        self._known = known

    def only(self, value: Value) -> float | None:
        """What every element of a value is, if that follows from constants alone."""
        found = self.of(value)
        if found is None or len(found) != 1:
            return None
        (only,) = found
        return only

    def of(self, value: Value, depth: int = _MAX_DEPTH) -> Set[float] | None:
        """All that an element can be, if those are a few numbers that follow from constants and booleans."""
        dtype = getattr(value.aval, "dtype", None)
        if dtype is None:
            return None
        if dtype == np.bool_:
            return {0.0, 1.0}
        is_integer = jnp.issubdtype(dtype, np.integer)
        if not is_integer and not jnp.issubdtype(dtype, np.floating):
            return None
        if value.constant is not None:
            return _few(np.asarray(value.constant, dtype))
        maker = self.makers.get(value)
        if maker is None:
            return self._known.get(value)
        choices = self._of_operands(maker, depth - 1) if depth else None
        if choices is None:
            return None
        with np.errstate(all="ignore"):
            exact = np.array([_ON_NUMBERS[maker.primitive.name](*each) for each in itertools.product(*choices)])
            rounded = exact.astype(dtype)
        if is_integer and not np.array_equal(rounded, exact):
            return None
        return _few(rounded)

    def _of_operands(self, operation: Operation, depth: int) -> list[Set[float]] | None:
        name = operation.primitive.name
        if name not in _ON_NUMBERS or (name == "select_n" and operation.inputs[0].aval.dtype != np.bool_):
            return None
        choices = []
        for operand in operation.inputs:
            found = self.of(operand, depth)
            if found is None:
                return None
            choices.append(found)
        if name == "integer_pow":
            choices.append({operation.params["y"]})
        return choices


def _few(elements: np.ndarray) -> Set[float] | None:
    distinct = np.unique(elements.astype(np.float64))
    return set(distinct.tolist()) if 0 < len(distinct) <= _MOST_NUMBERS else None
