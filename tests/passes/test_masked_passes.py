"""Masking, after the passes that change a program's products, weights and attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import assert_close, call, export, randn
from jaxship.passes import masking
from passes import cuda_branch
from passes.padded_programs import poisoned
from passes.test_attention_bias import ROUNDING
from passes.test_attention_finding import BF16, INPUTS, MASK, SPELLINGS, X, grouped, heads

pytestmark = pytest.mark.long


def on_cuda(fn, inputs, padded, sizes, rows=None):
    """The answer of the fused and masked program's CUDA branch."""
    trace, region = cuda_branch.fused(fn, inputs)
    masked = masking.mask(region, trace.inputs, list(sizes), rows)
    assert cuda_branch.kernels(masked.region)
    return cuda_branch.run(masked.region, *padded, *(np.int32(sizes[name]) for name in masked.sizes))


def asked_for(implementation, with_lengths=False, **options):
    def fn(x, mask):
        lengths = {"key_value_seq_lengths": mask.sum(1)} if with_lengths else {}
        result = jax.nn.dot_product_attention(*heads(x), implementation=implementation, **lengths, **options)
        return result.astype(np.float32)

    return fn


FOUND = ("plain", "where", "infinite fill", "bias and mask", "softmax where", "one key head", "in a loop")
ASKED = {
    "causal": {"is_causal": True},
    "window": {"is_causal": True, "local_window_size": (1, 0)},
    "lengths": {"with_lengths": True},
    "window and lengths": {"is_causal": True, "local_window_size": (1, 0), "with_lengths": True},
}
CASES = {
    **{name: (SPELLINGS[name], SPELLINGS[name]) for name in FOUND},
    **{name: (ROUNDING[name], ROUNDING[name]) for name in ("float16", "large float32 scores", "from the request")},
    **{name: (asked_for("cudnn", **options), asked_for("xla", **options)) for name, options in ASKED.items()},
    "grouped": (grouped("cudnn"), grouped("xla")),
}


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_sees_no_padding(name):
    fn, reference = CASES[name]
    padded = [poisoned(X, (4, 8, 32), np.nan), poisoned(MASK, (4, 8), True)]
    assert_close(on_cuda(fn, INPUTS, padded, {"b": 3, "s": 5})[:3, :5], jax.jit(reference)(X, MASK), 4e-2)


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_gives_each_row_its_own_length(name):
    fn, reference = CASES[name]
    lengths = np.array([5, 3, 3])
    is_real = np.arange(5) < lengths[:, None]
    padded = [np.where(is_real[..., None], X, np.nan), MASK | ~is_real]
    answer = on_cuda(fn, INPUTS, padded, {"s": lengths}, masking.Rows("b", [True, True]))
    for row, length in enumerate(lengths):
        own = np.s_[row : row + 1, :length]
        assert_close(answer[own], jax.jit(reference)(X[own], MASK[own]), 4e-2)


def test_the_pixels_of_a_padded_image_attend_with_their_own_heads():
    def fn(image, context):
        query, key = image.astype(BF16), context.astype(BF16)
        weights = jax.nn.softmax(jnp.einsum("hwnd,knd->nhwk", query, key, preferred_element_type=np.float32))
        return jnp.einsum("nhwk,knd->hwnd", weights.astype(BF16), jnp.sin(key)).astype(np.float32)

    image, context = randn(3, 3, 2, 8), randn(6, 2, 8)
    inputs = {"image": "f32[h,w,2,8]", "context": "f32[6,2,8]"}
    answer = on_cuda(fn, inputs, [poisoned(image, (4, 5, 2, 8), np.nan), context], {"h": 3, "w": 3})
    assert_close(answer[:3, :3], fn(image, context), 4e-2)


def test_heads_that_share_a_key_are_not_padded():
    def fn(query, key):
        query = query.reshape(1, 6, -1, 8).astype(BF16)
        return jax.nn.dot_product_attention(query, *[key.astype(BF16)] * 2, implementation="cudnn")

    with pytest.raises(masking.NoRule) as raised:
        on_cuda(fn, {"query": "f32[6,2,g,8]", "key": "f32[1,6,2,8]"}, [], {"g": 3})
    assert raised.value.verb == "the number of heads that share a key"


STACK = randn(3, 192, 192) / 14
CLOSED_OVER = randn(192, 192, seed=1) / 14


def layered(params, x):
    def layer(y, weight):
        return jnp.tanh(y @ weight + y.mean(1, keepdims=True)), None

    def recurrence(state, item):
        return jnp.tanh(state @ CLOSED_OVER + item), None

    y, _ = lax.scan(layer, x @ params["first"], params["stack"])
    return lax.scan(recurrence, y[:, -1], y.swapaxes(0, 1))[0]


@pytest.mark.parametrize(
    "options", [{}, {"weights_dtype": "int8"}, {"weights_dtype": "bfloat16"}, {"precision": "bfloat16"}]
)
def test_narrow_weights_in_and_around_loops(options):
    params = {"first": CLOSED_OVER.T.copy(), "stack": STACK}
    result = export(layered, {"x": "f32[b,s,192]"}, params, pad_values={"x": np.nan}, **options)
    assert result.padding == {"b": "proved", "s": "masked"}
    x = randn(3, 5, 192)
    assert_close(call(result, x=x), layered(params, x), 8e-2 if options else 1e-4)
