"""Tracing a sharded function at sizes that its devices do not divide. We drop the shardings, so any size will do.

JAX has no option for this, so its two checks are replaced while any export runs, and skipped in that export's thread.
JAX's caches must not keep what passed unchecked, or the user's own code would find it there.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Mapping

from jax._src import api, core, pjit
from jax._src.config import pgle_profiling_runs

_CHECKS = [(core, "_check_divisibility"), (pjit, "pjit_check_aval_sharding")]
_CACHED = [(core, "get_sharding"), (api, "_check_sharding")]
_CACHED += [(pjit, "_process_in_axis_resources"), (pjit, "_check_and_canonicalize_out_shardings")]
_UNCACHED = {place: getattr(*place).__wrapped__ for place in _CACHED}
_SKIPPED = {place: lambda *_, **__: None for place in _CHECKS if getattr(*place)}

_stand_ins = contextvars.ContextVar[Mapping[object, Callable[..., object]]]("stand_ins")
_lock, _restore, _users = threading.Lock(), contextlib.ExitStack(), list[object]()


@contextlib.contextmanager
def uneven() -> Iterator[None]:
    token = _stand_ins.set(_SKIPPED | {place: functools.cache(function) for place, function in _UNCACHED.items()})
    try:
        with _lock:
            _users.append(token)
            for place in (*_CHECKS, *_CACHED) if len(_users) == 1 else ():
                _replace(place)
        # The other caches are keyed by JAX's options, and this one changes nothing that we trace or lower.
        with pgle_profiling_runs(-1):
            yield
    finally:
        _stand_ins.reset(token)
        with _lock:
            _users.remove(token)
            if not _users:
                _restore.close()


def _replace(place: tuple[object, str]) -> None:
    original = getattr(*place)
    _restore.callback(setattr, *place, original)
    setattr(*place, lambda *args, **kwargs: _stand_ins.get({}).get(place, original)(*args, **kwargs))
