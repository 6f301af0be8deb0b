"""Every public function of `jax.numpy`, `jax.lax`, `jax.nn` and `jax.scipy` that takes plain arrays, at any length.

Each is called in the first of a few usual ways that JAX accepts at a fixed size. The rest are written out below.
"""

import functools
import importlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax

from tools.conformance.case import Case

_MODULES = """numpy numpy.linalg numpy.fft lax lax.linalg nn scipy.special scipy.linalg scipy.signal scipy.fft
    scipy.stats scipy.integrate scipy.cluster.vq"""
_LEFT_OUT = re.compile(
    r"save|load|print|^set_|^from|repr|_str$|^empty|token|^after_all|sink|^axis_|[A-Z]|rng_"  # Not about arrays.
    r"|^(eigh?|svd|schur|rsf2csf)$"  # Unique only up to signs, which other suites allow for.
    # The usual calls would make the length the number of arguments, of results or of axes.
    r"|stack$|^(concat|iterable|piecewise|select|roll|squeeze|unravel_index|histogramdd|polynomial)$|shape_|_shapes"
)
# These still need the size in Python, so they are traced once for each.
_AT_EACH_SIZE = re.compile(
    r"\.(array_split|poly(der|div|int|mul)?|vander|cholesky_update|bernoulli|dot_product_attention|idctn?|detrend"
    r"|istft|call_tf)$"
)
_IN_SEGMENTS = ("csd", "stft", "welch")  # By default their segments are as long as a short signal.
_SIZES = 5, 8
_USUAL: list[tuple[list[str], Callable[..., tuple[Any, ...]]]] = [
    (["f32[n]"], lambda x: (x,)),
    (["f32[n,n]"], lambda a: (a @ a.T + jnp.eye(a.shape[0]),)),
    (["f32[n]", "f32[n]"], lambda x, y: (x, y)),
    (["f32[n,n]", "f32[n]"], lambda a, x: (a @ a.T + jnp.eye(a.shape[0]), x)),
    (["f32[n,3]", "f32[n,3]"], lambda x, y: (x, y)),
    (["f32[n]"], lambda x: ([x, x],)),
    (["f32[n]"], lambda x: (x, 2)),
    (["f32[n]"], lambda x: (x, 0.5)),
    (["f32[n]", "f32[n]", "f32[n]"], lambda x, y, z: (x, jnp.sort(y), z)),
    (["f32[n]"], lambda x: (x.shape[0],)),
]
_WRITTEN: dict[str, Callable[[Any], Any]] = {
    "associative_scan": lambda x: lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (x, -x)),
    "associative_scan of matrices, reversed": lambda x: lax.associative_scan(
        jnp.matmul, x[:, None, None] * jnp.array([[1.0, 2], [0, -1]]) + jnp.eye(2, k=-1), reverse=True
    ),
    "gradient of associative_scan": jax.grad(lambda x: lax.associative_scan(jnp.multiply, x).sum()),
    **{
        f"searchsorted, {method}, {side}": functools.partial(
            lambda x, **options: jnp.searchsorted(jnp.sort(x), jnp.append(x, jnp.array([-1, jnp.nan, 2])), **options),
            method=method,
            side=side,
        )
        for method in ("scan", "scan_unrolled", "sort", "compare_all")
        for side in ("left", "right")
    },
    "digitize": lambda x: jnp.digitize(x / 2, jnp.sort(x)),
    "choice with weights": lambda x: jax.random.choice(jax.random.key(0), x, (4,), p=x / x.sum()),
    **{
        f"pad, {mode}": functools.partial(jnp.pad, pad_width=(2, 11), mode=mode)
        for mode in ("edge", "reflect", "symmetric", "wrap", "mean", "maximum", "linear_ramp")
    },
    "unique with a size": lambda x: jnp.unique(jnp.round(3 * x), size=x.shape[0]),
    "nonzero with a size": lambda x: jnp.nonzero(x > 0.5, size=x.shape[0]),
    "bincount": lambda x: jnp.bincount(jnp.int32(4 * x), length=x.shape[0]),
    "repeat": lambda x: jnp.repeat(x, jnp.int32(3 * x), total_repeat_length=x.shape[0]),
    "roll": lambda x: (jnp.roll(x, 2), jnp.roll(x, jnp.int32(9 * x[0]))),
    "long convolution": lambda x: jnp.fft.irfft(jnp.fft.rfft(x, 2 * x.shape[0]) ** 2, 2 * x.shape[0])[: x.shape[0]],
    "linspace": lambda x: jnp.linspace(0, 1, x.shape[0]),
    "one_hot": lambda x: jax.nn.one_hot(jnp.int32(4 * x), x.shape[0]),
    "map in batches": lambda x: lax.map(jnp.sin, x, batch_size=2),
    "resize": lambda x: jax.image.resize(x, (2 * x.shape[0],), "linear"),
    "attention in a window": lambda x: jax.nn.dot_product_attention(*[x[:, None, None]] * 3, local_window_size=1),
    "map_coordinates": lambda x: jsp.ndimage.map_coordinates(x, [4 * x], 1),
    "permutation": lambda x: jax.random.permutation(jax.random.key(0), x),
}


def _through_tensorflow(x: Any) -> Any:
    import tensorflow as tf

    from jaxship.tf import call_tf

    return call_tf(lambda t: tf.nn.softmax(t[:, None] * t))(x)


def _schur_product(a: Any) -> Any:
    form, basis = jsp.linalg.schur(a)
    return basis @ form @ basis.T, jnp.tril(form, -2)


def cases() -> Iterator[Case]:
    yield _case("jax2tf.call_tf", _through_tensorflow, lambda: ["f32[n]"])
    yield _case("schur, multiplied out", _schur_product, lambda: ["f32[n,n]"])
    rows = [_arrays(["f32[n,3]"], size) for size in (2, 0)]
    yield Case(
        "empty dimension", "survey", lambda x: (x @ x.T, x.sum(0)), lambda: ({"x0": "f32[n,3]"}, rows), ["n >= 0"]
    )
    for name, fn in _WRITTEN.items():
        yield _case(name, fn, lambda: ["f32[n]"])
    for path in _MODULES.split():
        module = importlib.import_module(f"jax.{path}")
        for name, function in sorted(vars(module).items()):
            if callable(function) and not isinstance(function, type) and name[0] != "_" and not _LEFT_OUT.search(name):
                if name in _IN_SEGMENTS:
                    function = functools.partial(function, nperseg=4)
                usual = functools.cache(functools.partial(_usual_call, function))
                call = functools.partial(lambda function, usual, *x: function(*usual()[1](*x)), function, usual)
                yield _case(f"{path}.{name}", call, functools.partial(lambda usual: usual()[0], usual))


def _arrays(specs: list[str], size: int) -> dict[str, np.ndarray]:
    shapes = ([size if dim == "n" else int(dim) for dim in spec[4:-1].split(",")] for spec in specs)
    random = np.random.default_rng(size)
    return {f"x{index}": random.uniform(0.1, 0.9, shape).astype(np.float32) for index, shape in enumerate(shapes)}


def _usual_call(function: Callable[..., Any]) -> tuple[list[str], Callable[..., tuple[Any, ...]]]:
    for specs, arguments in _USUAL:
        try:
            with warnings.catch_warnings(action="ignore"):
                for size in _SIZES:
                    jax.eval_shape(lambda *x, f=arguments: function(*f(*x)), *_arrays(specs, size).values())
        except Exception:
            continue
        return specs, arguments
    raise TypeError("it takes other arguments")


def _case(name: str, fn: Callable[..., Any], specs: Callable[[], list[str]]) -> Case:
    def make() -> Any:
        return {f"x{index}": spec for index, spec in enumerate(specs())}, [_arrays(specs(), size) for size in _SIZES]

    return Case(name, "survey", fn, make, ["n >= 4", "n <= 8" if _AT_EACH_SIZE.search(name) else "n <= 1000"])
