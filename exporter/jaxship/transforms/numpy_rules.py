"""The primitives that folding can evaluate with NumPy, so that exporting compiles nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxship.capture.steps import Step
from jaxship.core import Array, dtypes
from jaxship.core.sources import block

FREE = frozenset({"reshape", "squeeze", "broadcast_in_dim", "copy", "stop_gradient", "stage"})
"""XLA does these without moving data."""
VIEWS = FREE - {"reshape"} | {"transpose", "slice", "rev", "split"}
"""NumPy does these without memory."""


def _broadcast(x: Array, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **_: object) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    ordered = x.transpose(np.argsort(broadcast_dimensions).tolist())
    return np.broadcast_to(ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    return block(x, map(slice, start_indices, limit_indices, strides or [1] * x.ndim))


_LAYOUT: dict[str, Callable[..., Any]] = {
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "reshape": lambda x, *, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(
        new_sizes
    ),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    **dict.fromkeys(("copy", "stop_gradient", "stage"), lambda x, **_: x),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "convert_element_type": lambda x: x,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "integer_pow": lambda x, *, y: x**y,
    "reduce_sum": lambda x, *, axes, **_: x.sum(axes, np.float64),
    "dot_general": lambda x, y, *, dimension_numbers, **_: np.tensordot(x, y, dimension_numbers[0]),
}


def can_evaluate(step: Step, *, layout_only: bool) -> bool:
    name = step.primitive.name
    if name in _LAYOUT:
        return True
    # Integer arithmetic and casts round and saturate differently in NumPy.
    if layout_only or not all(dtypes.is_float(value.aval.dtype) for value in (*step.inputs, *step.outputs)):
        return False
    if name == "dot_general":
        plain = step.params["precision"] is None or isinstance(step.params["precision"], tuple)
        return plain and not step.params["dimension_numbers"][1][0]
    return name in _ELEMENTWISE or name in _ARITHMETIC


def evaluate(step: Step, operands: Sequence[Array]) -> list[Array]:
    name = step.primitive.name
    if name in _LAYOUT:
        result = _LAYOUT[name](*operands, **step.params)
    else:
        wide = [x.astype(np.float32) if x.dtype in dtypes.HALF_FLOATS else x for x in operands]
        result = _ELEMENTWISE[name](*wide) if name in _ELEMENTWISE else _ARITHMETIC[name](*wide, **step.params)
    results = result if step.primitive.multiple_results else [result]
    return [np.asarray(array, value.aval.dtype) for array, value in zip(results, step.outputs)]
