"""The settings of JAX under which jax2tf and orbax-export reach the most releases."""

import contextlib
from collections.abc import Iterator

import jax

VERSIONS = (9, 10)
"""The serialization versions that JAX writes."""


@contextlib.contextmanager
def best(version: int = VERSIONS[0]) -> Iterator[None]:
    settings = {
        "jax_export_calling_convention_version": version,
        "jax_traceback_in_locations_limit": 0,  # Older releases cannot read the ranges in source locations.
        "jax_use_shardy_partitioner": False,
    }
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        yield
