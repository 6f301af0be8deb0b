"""Rules for what combines the elements along an axis: the padding is given the combination's identity."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxship.ir.records import Operation
from jaxship.jax_compat import jaxprs
from jaxship.passes.masking import arrays
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, NoRule, Rule


def _zero(dtype: Any) -> np.ndarray:
    return np.zeros((), dtype)


def _one(dtype: Any) -> np.ndarray:
    return np.ones((), dtype)


def _all_bits(dtype: Any) -> np.ndarray:
    return np.array(-1).astype(dtype)


# Of equal elements, `argmax` and `argmin` take the first, so padding that ties with a true element loses.
IDENTITIES: dict[str, Callable[[Any], np.ndarray]] = {
    **dict.fromkeys(("reduce_or", "reduce_xor", "cumsum", "reduce_window_sum"), _zero),
    **dict.fromkeys(("reduce_prod", "cumprod"), _one),
    **dict.fromkeys(("reduce_max", "argmax", "cummax", "cumlogsumexp", "reduce_window_max"), arrays.lowest),
    **dict.fromkeys(("reduce_min", "argmin", "cummin", "reduce_window_min"), arrays.highest),
    "reduce_and": _all_bits,
}


def reduction(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (x,) = operands
    identity = IDENTITIES[operation.primitive.name](x.dtype)
    return frame.apply(operation, [frame.fill(x, operation.params["axes"], identity)])


def summation(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    return frame.apply(operation, [frame.fill_for_a_sum(operands[0], operation.params["axes"])])


def cumulative(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Going forwards, the padding comes after every true element, and so needs no mask."""
    (x,) = operands
    if operation.params["reverse"]:
        frame.fill(x, [operation.params["axis"]], IDENTITIES[operation.primitive.name](x.dtype))
    return frame.apply(operation, [x.array])


def general_reduction(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """The user's function may have no identity, so each element carries a flag that says whether it is a true one."""
    count = len(operands) // 2
    reduced = operation.params["dimensions"]
    padded_axes = frame.padded_axes(operands[0], reduced)
    if not padded_axes:
        return frame.apply(operation, [x.array for x in operands])
    values = [x.array for x in operands[:count]]
    initial = [x.array for x in operands[count:]]
    is_real = frame.mask(operands[0], padded_axes)
    *results, _ = lax.reduce([*values, is_real], [*initial, np.True_], skipping_padding(operation), reduced)
    return list(results)


def skipping_padding(operation: Operation) -> Callable[[list[Any], list[Any]], list[Any]]:
    """The operation's own function, for elements that end in a flag. One whose flag is false is passed over."""
    body, constants = jaxprs.open_jaxpr(operation.params["jaxpr"])

    def combine_true(left: list[Any], right: list[Any]) -> list[Any]:
        *left_values, left_is_real = left
        *right_values, right_is_real = right
        combined = jax.core.eval_jaxpr(body, constants, *left_values, *right_values)
        results = []
        # Functions of `jnp` are calls, which JAX cannot lower here if a window's size is symbolic.
        for both, first, second in zip(combined, left_values, right_values):
            results.append(lax.select(left_is_real, lax.select(right_is_real, both, first), second))
        return [*results, lax.bitwise_or(left_is_real, right_is_real)]

    return combine_true


def contraction(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Both sides are masked, since zero times NaN is NaN."""
    contracted, _batch = operation.params["dimension_numbers"]
    return frame.apply(operation, [frame.fill_for_a_sum(x, own) for x, own in zip(operands, contracted, strict=True)])


def grouped_contraction(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Each group of rows has a matrix of its own. The groups start at the first row, so they need no mask."""
    left, right, group_sizes = operands
    numbers = operation.params["ragged_dot_dimension_numbers"]
    contracted, _batch = numbers.dot_dimension_numbers
    others = [*group_sizes.shape, *right.shape, *(left.shape[axis] for axis in contracted[0])]
    if any(map(frame.is_padded, others)):
        raise NoRule(operation, others)
    # A product with another group's rows may be computed, and then multiplied by zero.
    rows = frame.fill(left, numbers.lhs_ragged_dimensions, 0)
    return frame.apply(operation, [rows, right.array, group_sizes.array])


def attention(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """cuDNN's kernel takes each row's lengths. It may still multiply what lies past them by zero."""
    length_axis = 1
    head_axis = 2
    query, key, value, *rest = operands
    group = query.shape[head_axis] // key.shape[head_axis]
    if frame.is_padded(group) and key.shape[head_axis] != 1:
        raise NoRule(operation, [group], "the number of heads that share a key")
    biases = rest[:1] if operation.params["biased"] else []
    lengths = [x.array for x in rest[len(biases) :]]
    filled = [frame.fill(x, [length_axis], 0) for x in (query, key, value)]
    filled += [frame.fill(bias, [2, 3], 0) for bias in biases]

    # Where each position sees only those before it, no true one sees the padding.
    looks_back = operation.params["causal"] and query.shape[length_axis] == key.shape[length_axis]
    if lengths or (frame.is_padded(key.shape[length_axis]) and not looks_back):
        rows = query.array.shape[:1]
        true_lengths = [lax.broadcast(frame.size(x.shape[length_axis]), rows) for x in (query, key)]
        if lengths:
            true_lengths = [jnp.clip(given, 0, most) for given, most in zip(lengths, true_lengths)]
        lengths = true_lengths
    return frame.apply(operation, [*filled, *lengths])


RULES: dict[str, Rule] = {
    "reduce_sum": summation,
    **dict.fromkeys(("reduce_prod", "reduce_max", "reduce_min", "argmax", "argmin"), reduction),
    **dict.fromkeys(("reduce_and", "reduce_or", "reduce_xor"), reduction),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), cumulative),
    "reduce": general_reduction,
    "dot_general": contraction,
    "ragged_dot_general": grouped_contraction,
    "cudnn_attention": attention,
}
