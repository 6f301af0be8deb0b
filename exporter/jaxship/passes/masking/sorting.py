"""Rules for sorting and ranking: the padding goes last, and true elements keep JAX's order among themselves."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxship.ir.records import Operation
from jaxship.jax_compat import jaxprs
from jaxship.passes.masking import arrays
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, NoRule, Rule


def sort(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Being padding is the first key."""
    axis = operation.params["dimension"]
    values = [x.array for x in operands]
    if not frame.is_padded(operands[0].shape[axis]):
        return frame.apply(operation, values)
    is_padding = ~frame.mask(operands[0], [axis])
    key_count = operation.params["num_keys"] + 1
    _, *results = frame.apply(operation, [is_padding, *values], num_keys=key_count, is_stable=True)
    return results


def top_k(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Of equal elements the first wins, so the padding is given the lowest value.

    For floats that is not quite -inf, below which JAX ranks a NaN whose sign is set. An array that has NaN is ranked by
    its bits, which is slower.
    """
    (x,) = operands
    axis = operation.params["axis"]
    count = frame.rooms.of(operation.params["k"])
    if not jaxprs.surely(lambda: count <= x.array.shape[axis]):  # A room may be larger than any true size is.
        count = jaxprs.min_dim(count, x.array.shape[axis])

    def ranked(keys: Array) -> list[Array]:
        return frame.apply(operation, [keys], k=count)

    if not frame.is_padded(x.shape[axis]):
        return ranked(x.array)
    filled = frame.fill(x, [axis], arrays.lowest(x.dtype))
    if not jnp.issubdtype(x.dtype, np.floating):
        return ranked(filled)
    is_real = frame.mask(x, [axis])

    def ranked_by_bits(floats: Array) -> list[Array]:
        integers = np.dtype(f"int{8 * x.dtype.itemsize}")
        keys = _flip_negatives(lax.bitcast_convert_type(floats, integers))
        top, places = ranked(arrays.where(is_real, keys, arrays.lowest(integers)))
        return [lax.bitcast_convert_type(_flip_negatives(top), x.dtype), places]

    has_nan = frame.in_any_row(jnp.isnan(filled).any())
    return list(lax.cond(has_nan, ranked_by_bits, ranked, filled))


def _flip_negatives(bits: Array) -> Array:
    """Turn the bits of floats into integers in the same total order, or back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def approximate_top_k(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Only a TPU approximates. Elsewhere this is a sort, and its first elements."""
    (x,) = operands
    params = operation.params
    axis = params["reduction_dimension"] % len(x.shape)
    if not frame.is_padded(x.shape[axis]):
        return frame.apply(operation, [x.array])
    if not params["aggregate_to_topk"]:
        raise NoRule(operation, [x.shape[axis]])
    worst = arrays.lowest(x.dtype) if params["is_max_k"] else arrays.highest(x.dtype)
    filled = frame.fill(x, [axis], worst)
    is_padding = ~frame.mask(x, [axis])
    places = lax.broadcasted_iota(arrays.INDEX, filled.shape, axis)
    keys = -filled if params["is_max_k"] else filled
    _, _, values, places = lax.sort([is_padding, keys, filled, places], axis, num_keys=2)
    return [values, places]


RULES: dict[str, Rule] = {"sort": sort, "top_k": top_k, "approx_top_k": approximate_top_k}
