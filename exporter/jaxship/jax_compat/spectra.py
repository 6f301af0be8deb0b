"""Stand-ins that let `stft`, `welch` and `csd` take a signal of any length. JAX's own code still does the work."""

import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxship.jax_compat import stand_ins


def segments(own: Any, *arguments: Any, **keywords: Any) -> Any:
    """Stand in for the function that transforms each segment. It counts their times in floats, which lose the size."""
    counts = []

    def transform(*operands: Any) -> Array:
        result: Array = own.__globals__["_fft_helper"](*operands)
        counts.append(result.shape[-2])
        return result

    def times(start: float, stop: Any, step: int, dtype: Any) -> Array:
        if not isinstance(stop, jax.core.Tracer):
            return jnp.arange(start, stop, step, dtype)
        return start + step * jnp.arange(counts[0], dtype=dtype)

    numpy = types.SimpleNamespace(**(vars(own.__globals__["jnp"]) | {"arange": times}))
    return stand_ins.with_globals(own, _fft_helper=transform, jnp=numpy)(*arguments, **keywords)


def averaged(own: Any, *arguments: Any, **keywords: Any) -> Any:
    """Stand in for `csd`, which asks in Python whether there are several segments. It is given their average as one."""
    named = dict(zip(own.__code__.co_varnames, arguments)) | keywords
    average = named.get("average", "mean")
    transform = own.__globals__["_spectral_helper"]

    def one_segment(*operands: Any, **options: Any) -> tuple[Array, Array, Array]:
        frequencies, times, spectra = transform(*operands, **options)
        if jax.export.is_symbolic_dim(spectra.shape[-1]):
            if average not in _AVERAGES:
                raise ValueError(f"average is mean or median, not {average!r}")
            spectra = _AVERAGES[average](spectra)[..., None]
        return frequencies, times, spectra

    return stand_ins.with_globals(own, _spectral_helper=one_segment)(*arguments, **keywords)


def _unbiased_median(spectra: Array) -> Array:
    """The median of each part, over its expected ratio to the mean: 1 - 1/2 + 1/3, up to the last odd count."""
    median = jnp.median(spectra.real, -1)
    if jnp.iscomplexobj(spectra):
        median = median + 1j * jnp.median(spectra.imag, -1)
    evens = 2.0 + 2.0 * jnp.arange((spectra.shape[-1] - 1) // 2)
    bias = 1 + jnp.sum(1 / (evens + 1) - 1 / evens)
    return median / bias.astype(median.dtype)


_AVERAGES: dict[str, Callable[[Array], Array]] = {"mean": lambda spectra: spectra.mean(-1), "median": _unbiased_median}
