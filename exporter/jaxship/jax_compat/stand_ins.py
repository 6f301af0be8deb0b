"""Standing in for functions of JAX while an export traces, in that export's thread alone.

A function's code is exchanged, and not its name, so it does not matter how or when the user imported it.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
from jax._src.export.shape_poly import _DimExpr
from jax._src.lax.lax import _sort_le_comparator as sorts_no_later
from jax._src.lax.lax import _sort_lt_comparator as sorts_earlier

from jaxship.jax_compat import patches

StandIn: TypeAlias = Callable[..., Any]
"""A replacement for a function of JAX. It takes JAX's own function, and then that function's arguments."""

FRAMES = 2
"""How many frames of ours lie between a stand-in and its caller."""

# The names under which `size == other`, `bool(size)` and `hash(size)` are replaced, for a symbolic size.
SIZE_EQUALS = "size =="
SIZE_TRUTH = "size bool"
SIZE_HASH = "size hash"

# The functions that can be replaced, by their module under `jax._src`.
_REPLACEABLE = {
    "lax.control_flow.loops": ["associative_scan"],
    "lax.convolution": ["conv_general_dilated"],
    "nn.functions": ["_get_window_mask"],
    "numpy.fft": ["_fft_core", "rfftfreq"],
    "numpy.hijax": ["_searchsorted_scan_impl", "_searchsorted_sort_impl", "searchsorted_via_expand"],
    "numpy.lax_numpy": ["_pad_wrap", "_pad_symmetric_or_reflect", "_conv", "_interp", "diagflat", "diag_indices"],
    "numpy.polynomial": ["polyval", "roots", "_roots_with_zeros"],
    "numpy.setops": ["unique"],
    "numpy.window_functions": ["bartlett", "blackman", "hamming", "hanning"],
    "pmap": ["_get_mesh_devices"],
    "random.core": ["_shuffle"],
    "scipy.signal": ["_spectral_helper", "csd"],
}

# Pairs of a name and its stand-in. They belong to one thread, and are part of the key of JAX's caches, so that neither
# side reuses the other's trace.
_active = jax.make_user_context(())


@contextlib.contextmanager
def replaced_by(stand_ins: Mapping[str, StandIn]) -> Iterator[None]:
    """Have this thread call the stand-ins, by the name of what each replaces, besides those of any outer block."""
    combined = dict(_active.value) | dict(stand_ins)
    with patches.applied(_patch), _active(tuple(combined.items())):
        yield


def with_symbolic_lengths(own: Any, *arguments: Any, **keywords: Any) -> Any:
    """Stand in for a function that only fails because `len` and `operator.index` must give an `int`."""

    def length(value: Any) -> Any:
        if getattr(value, "shape", ()):
            return value.shape[0]
        return len(value)

    def index(value: Any) -> Any:
        if jax.export.is_symbolic_dim(value):
            return value
        return operator.index(value)

    lenient_operator = types.SimpleNamespace(**vars(operator))
    lenient_operator.index = index
    return with_globals(own, len=length, operator=lenient_operator)(*arguments, **keywords)


def with_globals(own: Any, **replaced: object) -> Any:
    """One of JAX's functions, with other values for some of the global names in its code."""
    return _copy(own, own.__globals__ | replaced)


def enough_devices(own: Any, devices: Any, backend: Any, size: Any, *arguments: Any) -> Any:
    """Stand in for `pmap`'s choice of a device for each row. Those that this host lacks repeat its first."""
    found = own(devices, backend, operator.index(size), *arguments)
    if devices is not None:
        return found
    missing = size - len(found)
    return (*found, *found[:1] * missing)


def _patch() -> Iterator[patches.Change]:
    for name, function in _replaceable_functions().items():
        yield from _redirection(name, function)

    def truth(_: object) -> bool:  # JAX's sizes have no such method, so Python takes each for true.
        return True

    yield from _redirection(SIZE_TRUTH, truth)
    yield patches.Change(_DimExpr, "__bool__", truth)


@functools.cache
def _replaceable_functions() -> dict[str, Any]:
    """JAX's functions by name, without their decorators.

    One that a later JAX has moved is left alone, and fails as it would without us.
    """
    found: dict[str, Any] = {SIZE_EQUALS: _DimExpr.__eq__, SIZE_HASH: _DimExpr.__hash__}
    for path, names in _REPLACEABLE.items():
        try:
            module = importlib.import_module(f"jax._src.{path}")
        except ImportError:
            continue
        for name in names:
            if hasattr(module, name):
                found[name] = inspect.unwrap(getattr(module, name))
    return found


def _redirection(name: str, function: Any) -> Iterator[patches.Change]:
    """The changes that make a function call this thread's stand-in if it has one, and otherwise its own code."""
    own = _copy(function, function.__globals__)

    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        stand_in = dict(_active.value).get(name)
        if stand_in is None:
            return own(*arguments, **keywords)
        return stand_in(own, *arguments, **keywords)

    defaults = dict(function.__kwdefaults__ or {})
    defaults["_jaxship_to"] = dispatch
    # In this order, a call from another thread is right at every moment.
    yield patches.Change(function, "__kwdefaults__", defaults)
    yield patches.Change(function, "__code__", _forward.__code__)


def _forward(*arguments: Any, _jaxship_to: Any = None, **keywords: Any) -> Any:
    """The code that a redirected function is given. It runs among JAX's globals, so its target is a default."""
    return _jaxship_to(*arguments, **keywords)


def _copy(function: Any, scope: dict[str, Any]) -> Any:
    """A function with the same code and defaults, whose globals are `scope`."""
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
