"""One program for each way in which a GPU's branch is rewritten, or is spared a rewrite."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxship.core import dtypes, specs
from tools.conformance.case import Arrays, Case

SUITE = "gpu rewrites"
ALGORITHMS = (
    "BF16_BF16_F32",
    "F16_F16_F32",
    "TF32_TF32_F32",
    "BF16_BF16_F32_X3",
    "BF16_BF16_F32_X6",
    "TF32_TF32_F32_X3",
)
_ATTENTION = {"q": "bf16[b,s,4,64]", "kv": "bf16[b,s,2,64]"}
_MASKS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "plain": lambda q: {},
    "causal": lambda q: {"is_causal": True},
    "lengths": lambda q: {"query_seq_lengths": jnp.arange(q.shape[0]) + 9, "is_causal": True},
    "mask": lambda q: {"mask": (jnp.arange(q.shape[1]) % 3 > 0)[None, None, None]},
    "bias": lambda q: {"bias": q[:1, :, :, :1].transpose(0, 2, 3, 1)},
    "empty_rows": lambda q: {"mask": (jnp.arange(q.shape[1]) % 3 > 0)[None, None, :, None]},
    "large_bias": lambda q: {"bias": jnp.full((1, 1, 1, q.shape[1]), -(2.0**23))},
    "window": lambda q: {"local_window_size": (7, 0)},
}


def _case(name: str, fn: Callable[..., Any], inputs: Mapping[str, str], **more: Any) -> Case:
    """Integers cover their whole range, so that sums wrap."""

    def array(random: np.random.Generator, spec: specs.TensorSpec, sizes: Mapping[str, int]) -> np.ndarray:
        if dtypes.is_integer(spec.dtype):
            return random.integers(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max, spec.shape(sizes), spec.dtype)
        return random.standard_normal(spec.shape(sizes)).astype(spec.dtype)

    def make() -> tuple[Mapping[str, str], list[Arrays]]:
        random, each = np.random.default_rng(0), ({"b": 1, "s": 17}, {"b": 16, "s": 64})
        return inputs, [{key: array(random, specs.parse_spec(t), sizes) for key, t in inputs.items()} for sizes in each]

    return Case(name, SUITE, fn, make, **more)


def _attend(mask: str, q: Any, kv: Any) -> Any:
    return jax.nn.dot_product_attention(q, kv, -kv, **_MASKS[mask](q), implementation="cudnn")


def cases() -> Iterator[Case]:
    products = [("i8", "i8", kind) for kind in ("int8", "int32", "float32")] + [
        ("u8", "i8", "int32"),
        ("i16", "i16", "int32"),
    ]
    for (left, right, kind), terms in ((each, terms) for each in products for terms in (64, 2048)):
        fn = functools.partial(lambda x, w, kind: lax.dot(x, w, preferred_element_type=kind), kind=kind)
        yield _case(
            f"product_{left}_{right}_{kind}_{terms}", fn, {"x": f"{left}[b,{terms}]", "w": f"{right}[{terms},32]"}
        )
    for own, kind in (("i8", "int8"), ("i8", "int32"), ("u8", "uint8"), ("i16", "int16"), ("i32", "int32")):
        fn = functools.partial(
            lambda x, w, kind: lax.conv(x, w, (1, 1), "SAME", preferred_element_type=kind), kind=kind
        )
        yield _case(f"convolution_{own}_{kind}", fn, {"x": f"{own}[b,8,12,12]", "w": f"{own}[4,8,3,3]"})
    for name in ALGORITHMS[:1] + ALGORITHMS[3:5]:  # JAX on the CPU has no answer for the others.
        fn = functools.partial(lambda x, w, name: lax.dot(x, w, precision=name), name=name)
        yield _case(f"algorithm_{name}", fn, {"x": "f32[b,256]", "w": "f32[256,64]"})
    for how in ("portable", "fused"):
        for mask in _MASKS:
            yield _case(f"attention_{how}_{mask}", functools.partial(_attend, mask), _ATTENTION, attention=how)

    def unguarded(x: Any) -> Any:
        y = jnp.log(x + 2)
        return lax.max(x, y), lax.min(x, y), lax.clamp(-1.0, y, 1.0), y.max(1), lax.cummin(y, 1), lax.erf(y)

    yield _case("nan_without_guards", unguarded, {"x": "f32[b,s]"})
