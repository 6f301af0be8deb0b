"""`jax.nn.dot_product_attention(implementation="cudnn")`, traced on any host: as plain operations, or as a kernel."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import batching

from jaxship.core import DType, dtypes
from jaxship.jax_compat import attention, jaxprs

PLAIN = "jaxship.plain_attention"
"""The name that a result is given where plain operations stand in for the kernel."""
ASKED = "jaxship.asked_attention"
"""The name that the keys are given where the pass that finds attention is to put the kernel."""
_MAX_HEAD = 128  # The largest that every GPU with the kernel takes.
_HEAD_MULTIPLE = 8

kernel_p = jaxprs.Primitive("cudnn_attention")
"""Takes query, key and value, then a bias if it is `biased`, then the lengths of queries and keys if there are any."""
kernel_p.def_abstract_eval(lambda query, *_, **__: query)


def standing_in(*, fused: bool = False) -> contextlib.AbstractContextManager[None]:
    """Have this thread trace cuDNN attention as plain operations, or, with `fused`, as a kernel where one fits."""
    return attention.replaced_by(_fused if fused else _portable)


def _with_window(mask: Array | None, query: Array, key: Array, window: int) -> Array:
    """A mask under which each position also sees no more than itself and those just before it."""
    behind = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])
    within = ((behind >= 0) & (behind < window))[None, None]
    return within & (True if mask is None else mask)


def _plain(*operands: Any, scale: float, causal: bool, window: int | None, residual: bool = False) -> Any:
    """Attention in plain operations, with results as cuDNN lays them out."""
    query, key, value, bias, mask, query_lengths, key_lengths = operands
    if window:  # JAX's own window needs concrete sizes.
        mask = _with_window(mask, query, key, window)
    options: dict[str, Any] = {
        "query_seq_lengths": query_lengths,
        "key_value_seq_lengths": key_lengths,
        "scale": scale,
        "is_causal": causal,
        "return_residual": residual,
        "implementation": "xla",
    }
    result = jax.nn.dot_product_attention(query, key, value, bias, mask, **options)
    if not residual:
        return result
    output, log_sums = result
    return output, log_sums.swapaxes(1, 2)


def _portable(*operands: Any, **options: Any) -> Any:
    """Plain operations, marked so that lowering can give notice of them."""
    return checkpoint_name(_plain(*operands, **options), PLAIN)


def _fused(*operands: Any, residual: bool, **options: Any) -> Any:
    """The kernel on CUDA where it fits, and plain operations on other platforms and for derivatives."""
    query = operands[0]
    if residual or not suits_the_kernel(query.dtype, query.shape[-1]) or isinstance(options["scale"], jax.core.Tracer):
        return _portable(*operands, residual=residual, **options)
    asked = functools.partial(_asked, **options)
    if _needs_a_bias(*operands, window=options["window"]):
        # The pass that finds attention has the rule for biases.
        attend = jax.custom_jvp(lambda *arrays: asked(*_mapped_alike(*arrays), *arrays[3:]))
    else:
        plain = functools.partial(_plain, **options)
        kernel = functools.partial(_kernel, **options)
        attend = jax.custom_jvp(lambda *arrays: jax.lax.platform_dependent(*arrays, cuda=kernel, default=plain))
    attend.defjvp(lambda primals, tangents: jax.jvp(asked, primals, tangents))
    return attend(*operands)


def _asked(query: Array, key: Array, *others: Any, **options: Any) -> Any:
    """Plain operations, marked so that the pass can give notice if they stay so."""
    return _plain(query, checkpoint_name(key, ASKED), *others, **options)


def _first_three(query: Array, key: Array, value: Array, *_others: Any) -> list[Array]:
    return [query, key, value]


def _mapping_all_three(size: Any, are_mapped: Sequence[Any], *operands: Any) -> tuple[list[Array], list[bool]]:
    mapped = []
    for operand, is_mapped in zip(operands[:3], are_mapped):
        mapped.append(operand if is_mapped else jax.lax.broadcast(operand, [size]))
    return _mapped_alike(*mapped, *operands[3:]), [True] * 3


_mapped_alike = jax.custom_batching.custom_vmap(_first_three)
"""Gives the query, the key and the value. A `vmap` over any operand is one over all three, as the kernel needs."""
_mapped_alike.def_vmap(_mapping_all_three)


def suits_the_kernel(dtype: DType, head: object) -> bool:
    """Whether the kernel takes heads of this type and size."""
    if dtype not in dtypes.HALF_FLOATS or not isinstance(head, int):
        return False
    return head % _HEAD_MULTIPLE == 0 and 0 < head <= _MAX_HEAD


def _needs_a_bias(*operands: Any, window: int | None) -> bool:
    """Whether the kernel's own masks are not enough. Older cuDNN takes a window only in plain self-attention."""
    query, key, _value, bias, mask, query_lengths, key_lengths = operands
    if bias is not None or mask is not None:
        return True
    has_lengths = query_lengths is not None or key_lengths is not None
    return bool(window) and (has_lengths or query.shape[1] != key.shape[1])


def _kernel(*operands: Any, scale: float, causal: bool, window: int | None) -> Array:
    """Bind the kernel with its own masks."""
    query, key, value, _bias, _mask, query_lengths, key_lengths = operands
    lengths = [each for each in (query_lengths, key_lengths) if each is not None]
    result: Array = kernel_p.bind(
        query, key, value, *lengths, scale=float(scale), causal=causal or bool(window), window=window or 0, biased=False
    )
    if key_lengths is None:
        return result
    # With no key to look at, JAX takes the mean of all the values.
    means = jnp.repeat(value.mean(1, keepdims=True), query.shape[2] // value.shape[2], axis=2)
    return _within(query_lengths, jnp.where(key_lengths[:, None, None, None] > 0, result, means))


def _within(query_lengths: Array | None, result: Array) -> Array:
    """The result, with zeros for the queries that are padding."""
    if query_lengths is None:
        return result
    is_real = jnp.arange(result.shape[1]) < query_lengths[:, None]
    return jnp.where(is_real[:, :, None, None], result, 0)


def _mapped(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    """The kernel's rule for `vmap`, under which the new axis joins the batch."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    query_shape = leading[0].shape[1:]
    batch = query_shape[0]
    joined = []
    for x in leading:
        rest = x.shape[2:]
        joined.append(jnp.broadcast_to(x, (size, batch, *rest)).reshape(size * batch, *rest))
    return kernel_p.bind(*joined, **params).reshape(size, *query_shape), 0


batching.primitive_batchers[kernel_p] = _mapped
