"""Which JAX releases we have tested, and how we stop on one that lacks something."""

import contextlib
from collections.abc import Iterator

import jax

from jaxship.core import JaxshipError

TESTED = {"0.10.2": "1.17.0", "0.12.1": "1.25.3"}
"""The oldest and the newest, each with the StableHLO version that it reads."""


def unsupported(reason: object) -> JaxshipError:
    message = f"jaxship does not support JAX {jax.__version__}: {reason}"
    return JaxshipError(message, fix=f"upgrade jaxship, or install a JAX from {' to '.join(TESTED)}")


@contextlib.contextmanager
def needing() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise unsupported(error) from error
