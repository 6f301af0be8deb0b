"""The programs that are also timed under `jax.jit`. JAX is imported late, since the machine may have none."""

import os
import statistics
import sys
import time
from typing import Any

import numpy as np

from tools.gpu.standalone.process import Arrays, Entry

_CALLS = 20


def can_time(row: Entry) -> bool:
    return "algorithm" in row or "factored" in row


def milliseconds(row: Entry, arrays: Arrays) -> float | None:
    """What the row's request takes from host to host, if JAX has a GPU here."""
    os.environ |= {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    times = []
    try:
        import jax

        if "algorithm" in row:
            function = jax.jit(products, static_argnums=0)
            given = [row["algorithm"], jax.device_put(arrays["weight"])]
        else:
            function = jax.jit(factored, static_argnums=0)
            given = [row["factored"]]
        for _ in range(_CALLS):
            started = time.perf_counter()
            np.asarray(function(*given, arrays["in/x"])["y"])
            times.append(time.perf_counter() - started)
    except Exception as error:  # There is no JAX, or it cannot use the GPU, which each release says in its own way.
        print(f"not compared with jax.jit: {error}"[:200], file=sys.stderr)
        return None
    return 1000 * statistics.median(times)


def factored(name: str, x: Any) -> Any:
    """The whole factorization, of which only values that do not depend on signs are returned."""
    import jax
    import jax.numpy as jnp

    functions: dict[str, Any] = {
        "cholesky": jnp.linalg.cholesky,
        "lu": lambda a: jax.lax.linalg.lu(a)[0],
        "solve": lambda a: jnp.linalg.solve(a, a[..., :1]),
        "qr": jnp.linalg.qr,
        "eigh": jnp.linalg.eigh,
        "svd": jnp.linalg.svd,
    }
    return {"y": jnp.stack([jnp.abs(part).mean() for part in jax.tree.leaves(functions[name](x))])}


def products(algorithm: str, w: Any, x: Any) -> dict[str, Any]:
    """Large products between a small request and a small answer."""
    import jax

    y = x[:, None] * w[0]
    for _ in range(4):
        y = jax.lax.dot(y, w, precision=algorithm)
    return {"y": y.max(0)}
