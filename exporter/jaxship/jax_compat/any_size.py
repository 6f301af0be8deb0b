"""Functions of JAX that ask for a concrete size and need not. Each stands in only where JAX's own has failed."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxship.jax_compat import jaxprs, spectra, stand_ins

# JAX sorts once more for each of these sizes that is passed: while size**3 exceeds (2**32 - 1)**rounds.
_SHUFFLE_ROUNDS = (1, 1625, 2642245)
_INDEX_BITS = 32

# Each window as a function of the distance from its middle, which is 1 at the ends.
_WINDOWS: dict[str, Callable[[Array], Array]] = {
    "bartlett": lambda x: 1 - x,
    "hanning": lambda x: 0.5 + 0.5 * jnp.cos(jnp.pi * x),
    "hamming": lambda x: 0.54 + 0.46 * jnp.cos(jnp.pi * x),
    "blackman": lambda x: 0.42 + 0.5 * jnp.cos(jnp.pi * x) + 0.08 * jnp.cos(2 * jnp.pi * x),
}

# These need no other code, only a `len` and an `operator.index` that may give a symbolic size.
_ASKING_FOR_AN_INT = (
    "_conv",
    "conv_general_dilated",
    "_interp",
    "diagflat",
    "diag_indices",
    "unique",
    "_fft_core",
    "roots",
    "_roots_with_zeros",
)


def standing_in() -> contextlib.AbstractContextManager[None]:
    """Use these stand-ins in this thread. Lowering needs them too, since some primitives trace their definitions."""
    return stand_ins.replaced_by(_stand_ins())


@functools.cache  # JAX's caches are keyed by the stand-ins, so these must be the same objects every time.
def _stand_ins() -> dict[str, stand_ins.StandIn]:
    """Each stand-in, by the name of JAX's function."""
    fallbacks: dict[str, Callable[..., Any]] = {
        "associative_scan": _associative_scan,
        "_searchsorted_scan_impl": _search,
        "_searchsorted_sort_impl": _search,
        "searchsorted_via_expand": _search,
        "_pad_wrap": _pad_by_index,
        "_pad_symmetric_or_reflect": _pad_by_index,
        "_get_window_mask": _window_mask,
        "polyval": _polyval,
        "_shuffle": _shuffle,
    }
    for name in _WINDOWS:
        fallbacks[name] = functools.partial(_window, name)
    table = {name: _after_failure(fallback) for name, fallback in fallbacks.items()}
    table["rfftfreq"] = _real_frequencies
    table["_spectral_helper"] = spectra.segments
    table["csd"] = spectra.averaged
    for name in _ASKING_FOR_AN_INT:
        table[name] = stand_ins.with_symbolic_lengths
    return table


def _after_failure(fallback: Callable[..., Any]) -> stand_ins.StandIn:
    """A stand-in that calls JAX's own function, and `fallback` if that fails on a symbolic size."""

    def stand_in(own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return own(*arguments, **keywords)
        except Exception:
            if not _has_a_symbolic_size((arguments, keywords)):
                raise
        return fallback(*arguments, **keywords)

    return stand_in


def _has_a_symbolic_size(nest: object) -> bool:
    """Whether a leaf is a symbolic size, or an array that has one."""
    for leaf in jax.tree.leaves(nest):
        sizes = getattr(leaf, "shape", None) or [leaf]
        if any(jax.export.is_symbolic_dim(size) for size in sizes):
            return True
    return False


def _associative_scan(fn: Callable[..., Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """Scan in rounds. Each combines every element with the one that lies twice as far back as in the round before."""
    leaves, tree = jax.tree.flatten(elems)
    axis = range(leaves[0].ndim)[axis]
    length = leaves[0].shape[axis]
    if any(leaf.shape[axis] != length for leaf in leaves):
        raise ValueError(f"the arrays of an associative scan differ in length: {[leaf.shape for leaf in leaves]}")

    def rolled(x: Array, reach: Array) -> Array:
        doubled = jnp.concatenate([x, x], axis)
        return lax.dynamic_slice_in_dim(doubled, length - reach, length, axis)

    def combine(arrays: list[Array], reach: Array) -> list[Array]:
        earlier = [rolled(x, reach) for x in arrays]
        combined = jax.tree.leaves(fn(tree.unflatten(earlier), tree.unflatten(arrays)))
        results = []
        for new, old in zip(combined, arrays):
            has_an_earlier = lax.broadcasted_iota(jnp.int32, old.shape, axis) >= reach
            results.append(jnp.where(has_an_earlier, new, old).astype(old.dtype))
        return results

    def one_round(state: list[Array], _: object) -> tuple[list[Array], None]:
        *arrays, reach = state
        arrays = lax.cond(reach < length, combine, lambda unchanged, _: unchanged, arrays, reach)
        return [*arrays, 2 * reach], None

    def in_scan_order(x: Array) -> Array:
        return jnp.flip(x, axis) if reverse else jnp.asarray(x)

    rounds = jaxprs.bits_of(length) or _INDEX_BITS - 1
    start = [*map(in_scan_order, leaves), jnp.int32(1)]
    (*results, _reach), _ = lax.scan(one_round, start, length=rounds)
    return tree.unflatten([in_scan_order(x) for x in results])


def _search(table: Array, query: Array, side: str, dtype: Any, **_: object) -> Array:
    """`searchsorted` by bisection, in as many rounds as the table's length has bits."""
    goes_before = stand_ins.sorts_no_later if side == "left" else stand_ins.sorts_earlier
    count = jnp.asarray(table.shape[0], jnp.int32)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = low + (high - low) // 2
        is_left = goes_before(query, table[middle])
        return jnp.where(is_left, low, middle), jnp.where(is_left, middle, high)

    start = jnp.zeros_like(query, jnp.int32)
    rounds = _INDEX_BITS - lax.clz(count)
    _low, high = lax.fori_loop(0, rounds, halve, (start, start + count))
    return jnp.astype(high, dtype)


def _pad_by_index(array: Array, widths: Sequence[Any], mode: str = "wrap", reflect_type: str = "even") -> Array:
    """`jnp.pad` in the modes that repeat the array, by working out where each element comes from."""
    if reflect_type != "even":
        raise NotImplementedError(f"odd reflection needs to know that {array.shape} is larger than its padding")
    repeated_edge = 1 if mode == "symmetric" else 0
    for axis, (before, after) in enumerate(widths):
        if (before, after) == (0, 0):
            continue
        size = jnp.asarray(array.shape[axis])
        period = size if mode == "wrap" else jnp.maximum(2 * (size - 1 + repeated_edge), 1)
        places = (jnp.arange(before + array.shape[axis] + after) - before) % period
        sources = jnp.where(places < size, places, period - repeated_edge - places)
        array = jnp.take(array, sources, axis, mode="clip")
    return array


def _window_mask(queries: Any, keys: Any, window: tuple[int, int]) -> Array:
    """The attention mask that lets each query see some keys behind it and some ahead."""
    most_behind, most_ahead = window
    behind = jnp.arange(queries)[:, None] - jnp.arange(keys)
    return ((behind <= most_behind) & (behind >= -most_ahead))[None, None]


def _shuffle(key: Array, x: Array, axis: int, *_: object, **__: object) -> Array:
    """Shuffle by sorting on random bits, as many times as JAX would at the size that the request has."""

    def sort(x: Array, key: Array) -> Array:
        return lax.sort_key_val(jax.random.bits(key, x.shape, jnp.uint32), x, axis)[1]

    for size in _SHUFFLE_ROUNDS:
        key, round_key = jax.random.split(key)
        is_needed = jnp.asarray(math.prod(x.shape)) > size
        x = lax.cond(is_needed, sort, lambda unchanged, _: unchanged, x, round_key)
    return x


def _polyval(p: Any, x: Any, **_: object) -> Array:
    """Evaluate a polynomial by Horner's rule, in a loop that is not unrolled."""
    p = jnp.asarray(p)
    x = jnp.asarray(x)
    start = jnp.zeros(jnp.broadcast_shapes(p.shape[1:], x.shape), jnp.result_type(p, x))
    value, _nothing = lax.scan(lambda y, coefficient: (y * x + coefficient, None), start, p)
    return value


def _window(name: str, M: Any) -> Array:
    """A window of `M` points. Callers may pass that by NumPy's name for it."""
    distances = jnp.abs(2 * jnp.arange(M) + 1 - M) / jnp.maximum(M - 1, 1)
    return _WINDOWS[name](distances)


def _real_frequencies(own: Callable[..., Array], n: Any, d: Any = 1.0, **keywords: Any) -> Array:
    """Stand in for `rfftfreq`, which does not fail on a symbolic size, but takes it for an odd one."""
    if not jax.export.is_symbolic_dim(n):
        return own(n, d, **keywords)
    return jnp.arange(n // 2 + 1, dtype=keywords.get("dtype")) / (d * jnp.asarray(n))
