"""Whole programs with symbolic shapes, of the kinds that people serve."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax

from jaxship.capture import boundary
from jaxship.core import samples
from tools.conformance.case import Case

CASES: dict[str, Case] = {}


def program(*inputs: str, constraints: tuple[str, ...] = (), x64: bool = False) -> Callable[[Any], Any]:
    specs = {f"x{index}": spec for index, spec in enumerate(inputs)}

    def make() -> Any:
        request = boundary.parse_inputs(specs, constraints, half_io=True).request
        return specs, [
            samples.seeded(request, sizes, seed=seed) for seed, sizes in enumerate(samples.varied_sizes(request))
        ]

    def register(fn: Any) -> Any:
        CASES[fn.__name__] = Case(fn.__name__, "programs", fn, make, constraints, x64=x64)
        return fn

    return register


def cases() -> Iterator[Case]:
    return iter(CASES.values())


@functools.cache
def weight(*shape: int, seed: int = 0) -> np.ndarray:
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) / np.sqrt(shape[-2] if len(shape) > 1 else 1)
    return values.astype(np.float32)


def _block(x: Any, keys: Any, values: Any, mask: Any) -> Any:
    scores = jnp.einsum("bqd,bkd->bqk", x @ weight(16, 16), keys) / 4
    x = x + jax.nn.softmax(jnp.where(mask, scores, -1e9)) @ values
    return x + jax.nn.gelu(jax.nn.standardize(x) @ weight(16, 32), approximate=False) @ weight(32, 16)


def _positive(a: Any) -> Any:
    return a @ jnp.conj(a.mT) + jnp.eye(a.shape[-1], dtype=a.dtype)


# Sequence models


@program("i32[b,s]", constraints=("s <= 32",))
def transformer(ids):
    x = jnp.asarray(weight(8, 16))[ids] + jnp.asarray(weight(32, 16))[: ids.shape[1]]
    return _block(x, x, x, jnp.tril(jnp.ones((ids.shape[1],) * 2, bool))) @ weight(8, 16).T


@program("i32[b,s]")
def generate_with_kv_cache(ids):
    length, table = ids.shape[1], jnp.asarray(weight(8, 16))
    cache = jnp.pad(table[ids], ((0, 0), (0, 4), (0, 0)))

    def step(state, position):
        cache, token = state
        x = table[token][:, None]
        cache = lax.dynamic_update_slice_in_dim(cache, x, position, 1)
        token = (_block(x, cache, cache, jnp.arange(length + 4) <= position)[:, 0] @ table.T).argmax(-1)
        return (cache, token), token

    return lax.scan(step, (cache, ids[:, -1]), length + jnp.arange(4))[1].T


@program("f32[b,s,4,8]")
def rotary_grouped_attention(q):
    angles = jnp.arange(q.shape[1])[:, None, None] * 10000.0 ** -(jnp.arange(4) / 4)
    first, second = jnp.split(q, 2, -1)
    q = jnp.concatenate(
        [first * jnp.cos(angles) - second * jnp.sin(angles), second * jnp.cos(angles) + first * jnp.sin(angles)], -1
    )
    return jax.nn.dot_product_attention(q, q[:, :, :2], q[:, :, 2:], is_causal=True)


@program("f32[b,s,8]")
def lstm(x):
    def cell(state, row):
        i, f, g, o = jnp.split(jnp.concatenate([row, state[0]], -1) @ weight(16, 32), 4, -1)
        memory = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(memory), memory), memory

    return lax.scan(cell, (jnp.zeros_like(x[:, 0]),) * 2, x.swapaxes(0, 1), reverse=True)


@program("f32[b,16,4]")
def state_space_scan(x):
    return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (jax.nn.sigmoid(x), x), axis=1)[1]


@program("f32[b,5,6]")
def beam_search(logits):
    def step(scores, row):
        best, index = lax.top_k((scores[..., None] + jax.nn.log_softmax(row)[:, None]).reshape(-1, 18), 3)
        return best, jnp.divmod(index, 6)

    return lax.scan(step, jnp.zeros_like(logits[:, 0, :3]).at[:, 1:].set(-1e4), logits.swapaxes(0, 1))


@program("bf16[b,16]")
def bfloat16_mlp(x):
    return jax.nn.silu(x @ weight(16, 32).astype(jnp.bfloat16)) @ weight(32, 16).astype(jnp.bfloat16)


@program("f16[b,16]")
def float16_softmax(x):
    return jax.nn.softmax(x @ weight(16, 32).astype(jnp.float16)), jnp.tan(x / 4), lax.erf(x)


@program("f32[b,16]")
def int8_matmul(x):
    quantized = jnp.clip(jnp.round(x * 16), -127, 127).astype(jnp.int8)
    return lax.dot(quantized, (weight(16, 32) * 99).astype(np.int8), preferred_element_type=jnp.int32)


# Sampling


@program("f32[b,12]", "u32[2]")
def nucleus_sampling(logits, seed):
    order = jnp.argsort(-logits)
    ranked = jnp.take_along_axis(logits, order, -1)
    kept = jnp.where(jnp.cumsum(jax.nn.softmax(ranked), -1) - jax.nn.softmax(ranked) < 0.9, ranked, -jnp.inf)
    return jnp.take_along_axis(order, jax.random.categorical(jax.random.wrap_key_data(seed), kept)[:, None], -1)


@program("f32[b,n]", constraints=("n >= 3",))
def top_k(x):
    return lax.top_k(x, 3), lax.top_k(x, x.shape[1] - 1), lax.approx_max_k(x, 2)


@program("f32[b,4]", "u32[2]")
def distributions(x, seed):
    keys = jax.random.split(jax.random.wrap_key_data(seed), 5)
    draws = jax.random.normal(keys[0], x.shape), jax.random.bernoulli(keys[1], 0.3, x.shape)
    return draws, jax.random.randint(keys[2], x.shape, 0, 9), jax.random.truncated_normal(keys[3], -1, 2, x.shape)


@program("f32[b,3]", "u32[b,2]")
def per_row_keys(x, seeds):
    def row(values, seed):
        key = jax.random.wrap_key_data(seed)
        return jax.random.permutation(key, values), jax.random.gamma(jax.random.fold_in(key, 1), 2.0)

    return jax.vmap(row)(x, seeds)


@program("f32[b,4]")
def diffusion_steps(x):
    def step(index, x):
        return (
            x
            - 0.1 * jnp.tanh(x @ weight(4, 4))
            + 0.1 * jax.random.normal(jax.random.fold_in(jax.random.key(0), index), x.shape)
        )

    return lax.fori_loop(0, 5, step, x)


# Mixtures of experts


@program("f32[b,16]")
def mixture_of_experts(x):
    gates, experts = lax.top_k(x @ weight(16, 4), 2)
    return jnp.einsum("bk,bd,bkde->be", jax.nn.softmax(gates), x, jnp.asarray(weight(4, 16, 8))[experts])


@program("f32[b,16]")
def experts_with_capacity(x):
    expert = (x @ weight(16, 4)).argmax(-1)
    slot = jnp.take_along_axis(jnp.cumsum(jax.nn.one_hot(expert, 4, dtype=jnp.int32), 0), expert[:, None], 1)[:, 0] - 1
    buffers = jnp.zeros((4, 2, 16)).at[expert, slot].set(x, mode="drop")
    return (buffers @ weight(4, 16, 8)).at[expert, slot].get(mode="fill", fill_value=0)


@program("f32[b,6,16]")
def ragged_experts(x):
    return lax.map(lambda rows: lax.ragged_dot(rows, jnp.asarray(weight(4, 16, 8)), jnp.array([1, 2, 0, 3])), x)


# Images and signals


@program("f32[b,h,w,3]", constraints=("h >= 4", "w >= 4"))
def convolutions(x):
    layout = ("NHWC", "HWIO", "NHWC")
    x = jax.nn.relu(lax.conv_general_dilated(x, weight(3, 3, 3, 4), (2, 2), "SAME", dimension_numbers=layout))
    x = lax.conv_general_dilated(x, weight(3, 3, 1, 4), (1, 1), "SAME", dimension_numbers=layout, feature_group_count=4)
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME").mean((1, 2))


@program("f32[b,3,8,8]")
def transposed_convolution(x):
    y = lax.conv(x, weight(4, 3, 3, 3), (1, 1), "VALID").transpose(0, 2, 3, 1)
    return lax.conv_transpose(y, weight(3, 3, 4, 2), (2, 2), "SAME")


@program("f32[b,6,6,2]")
def resize_and_warp(x):
    grid = [jnp.linspace(0.3, 4.6, 4)] * 2
    warped = jax.vmap(lambda image: jsp.ndimage.map_coordinates(image[..., 0], grid, order=1))(x)
    return [jax.image.resize(x, (x.shape[0], 9, 4, 2), method) for method in ("bilinear", "nearest", "cubic")], warped


@program("f32[b,6,4]")
def non_maximum_suppression(boxes):
    def suppress(rows):
        close = jnp.abs(rows[:, None] - rows).sum(-1) < 4
        return lax.fori_loop(
            0, 6, lambda i, keep: keep & ~(keep[i] & close[i] & (jnp.arange(6) > i)), jnp.ones(6, bool)
        )

    return jax.vmap(suppress)(boxes)


@program("f32[b,32]")
def spectrogram(x):
    frames = x[:, jnp.arange(0, 17, 8)[:, None] + jnp.arange(16)] * jnp.hanning(16)
    return jnp.log1p(jnp.abs(jnp.fft.rfft(frames))), jnp.fft.irfft(jnp.fft.rfft(x) * 1j), jsp.fft.dct(x)


@program("c64[b,4,6]")
def complex_fft(z):
    return jnp.fft.ifft2(jnp.fft.fft2(z) * jnp.exp(1j * jnp.angle(z))), jnp.tan(z), jnp.sqrt(z)


@program("f32[b,n]", constraints=("n >= 3",))
def filters(x):
    smooth = lax.conv(x[:, None], jnp.ones((1, 1, 3)), (1,), "VALID")
    return smooth, jnp.diff(x), jnp.roll(x, 2, 1), jnp.flip(x), jnp.pad(x, 1), jnp.tile(x, 2), x[:, ::2]


# Control flow


@program("f32[b,4]")
def branches(x):
    chosen = lax.switch((x.sum() > 0).astype(int), [jnp.sin, jnp.cos], x)
    return chosen, jax.vmap(lambda row: lax.cond(row[0] > 0, jnp.exp, jnp.negative, row))(x)


@program("f32[b]")
def newton_iteration(x):
    def root(a):
        return lax.while_loop(lambda y: jnp.abs(y * y - a) > 1e-5, lambda y: (y + a / y) / 2, a + 1)

    return jax.vmap(root)(x * x + 1)


@program("f32[b,4]")
def per_platform(x):
    return lax.platform_dependent(x, cpu=lambda y: y + y, default=lambda y: 2 * y)


@program("f32[b,2]")
def ode(x):
    from jax.experimental.ode import odeint

    return jax.vmap(
        lambda y: odeint(lambda y, t: y[::-1] * jnp.array([1.0, -1.0]), y, jnp.array([0.0, 1.0]), rtol=1e-6, atol=1e-6)
    )(x)


@program("f32[b,4]")
def debug_prints(x):
    jax.debug.print("{}", x.sum(), ordered=True)
    return lax.scan(lambda total, row: (jax.debug.callback(lambda _: None, row) or total + row, total), x[0], x)


@program("f32[b,4]")
def mutable_accumulator(x):
    total = jax.new_ref(jnp.zeros_like(x))
    lax.fori_loop(0, 3, lambda i, _: jax.ref.addupdate(total, ..., x * i), None)
    return total[...] + lax.empty(x.shape, x.dtype).size


# Statistics


@program("f32[b,7]")
def order_statistics(x):
    return (
        jnp.median(x, 1),
        jnp.percentile(x, jnp.array([10.0, 75.0]), 1),
        jnp.sort(x, 0),
        jnp.argsort(x, 0),
        lax.cummax(x, 0),
    )


@program("f32[b,n]")
def moments(x):
    return (
        x.var(1),
        jnp.cumsum(x, 1),
        jnp.cumprod(x, 0),
        jsp.special.logsumexp(x, 1),
        x.argmin(1),
        lax.cumlogsumexp(x, 1),
    )


@program("f32[b,4]")
def special_functions(x):
    p, s = jnp.abs(x) + 0.5, jsp.special
    hyperbolic = jnp.sinh(x), jnp.arcsinh(x), jnp.arccosh(p + 1), jnp.arctanh(x / 9), jnp.arccos(x / 9), jnp.tan(x / 4)
    return (
        s.gammaln(p),
        s.digamma(p),
        s.erfinv(x / 9),
        s.erfc(x),
        s.gammainc(p, p),
        s.i0e(x),
        s.ndtr(x),
        s.zeta(p + 1, p),
        hyperbolic,
    )


@program("f32[b,9]", "i32[b,9]")
def histograms(x, labels):
    counts = jax.vmap(lambda row: jnp.bincount(row, length=8))(labels)
    sums = jax.vmap(lambda row, ids: jax.ops.segment_sum(row, ids, 8))(x, labels)
    return (
        counts,
        sums,
        jax.vmap(lambda row: jnp.unique(row, size=5))(labels),
        jnp.searchsorted(jnp.linspace(-2, 2, 9), x),
    )


@program("f32[b,4]")
def interpolation(x):
    return (
        jnp.interp(x, jnp.linspace(-3, 3, 7), jnp.arange(7.0) ** 2),
        jnp.polyval(jnp.arange(3.0), x),
        jnp.cov(x.T, bias=True),
    )


@program("f64[b,4]", "i64[b]", x64=True)
def double_precision(x, n):
    return jnp.exp(x).sum(1) + (n << 40), jnp.linalg.solve(_positive(weight(4, 4).astype(float)), x.T)


# Indexing


@program("f32[b,6,3]", "i32[b,4]")
def mapped_indexing(x, indices):
    def row(values, index):
        window = lax.dynamic_slice(values, (index[0], 0), (2, 3))
        return (
            values[index % 6],
            values.at[index].add(1),
            values.at[index[1]].max(0),
            lax.dynamic_update_slice(values, window, (index[2], 0)),
        )

    return jax.vmap(row)(x, indices)


@program("f32[b,s,5]", "i32[b,s]")
def label_likelihood(logits, labels):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None] % 5, -1), logits[
        jnp.arange(logits.shape[0]), -1
    ]


@program("f32[b,n,d]", "u8[b,k]")
def nested_maps(x, indices):
    return jax.vmap(lambda rows, index: jax.vmap(lambda i: rows[i % rows.shape[0]])(index))(x, indices)


@program("f32[n,4]", "i32[e,2]")
def message_passing(nodes, edges):
    senders, receivers = (edges % nodes.shape[0]).T
    return jax.ops.segment_sum(nodes[senders] @ weight(4, 4), receivers, nodes.shape[0])


@program("f32[2*b,3]", "f32[b+1]")
def dimension_arithmetic(x, y):
    return x.reshape(-1, 6) * y[1:, None], jnp.concatenate([x[:, 0], y]) / x.shape[0]


# Gradients


@program("f32[b,16]")
def rematerialized_gradient(x):
    return jax.grad(lambda x: jax.checkpoint(lambda y: jnp.tanh(y @ weight(16, 32)))(x).sum())(x)


@program("f32[b,6,6,3]")
def saliency(x):
    def score(x):
        y = lax.conv_general_dilated(x, weight(3, 3, 3, 4), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return (lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") ** 2).sum()

    return jax.grad(score)(x)


@program("f32[b,s,8]")
def gradient_through_scan(x):
    return jax.grad(lambda x: lstm(x)[1].sum())(x)


@program("f32[b,5]")
def hessians(x):
    return jax.vmap(jax.hessian(lambda row: jsp.special.logsumexp(jnp.sort(row) * jnp.arange(5))))(x)


# Linear algebra


@program("f32[b,4,4]", "f32[b,4,2]")
def solves(a, y):
    a = a + 4 * jnp.eye(4)
    factors = jax.vmap(jsp.linalg.lu)(a)
    return jnp.linalg.solve(a, y), jnp.linalg.inv(a), jnp.linalg.det(a), jnp.linalg.slogdet(a), factors


@program("f32[n,3]", "f32[n]")
def gaussian_process(x, y):
    factor = jsp.linalg.cho_factor(jnp.exp(-((x[:, None] - x) ** 2).sum(-1)) + jnp.eye(x.shape[0]), lower=True)
    return jsp.linalg.cho_solve(factor, y), jnp.log(jnp.diagonal(factor[0])).sum()


@program("f32[b,n,n]")
def symbolic_matrices(a):
    p = _positive(a)
    return jnp.linalg.inv(p), jnp.linalg.eigvalsh(p), jnp.linalg.svd(a, compute_uv=False), jnp.linalg.qr(a)


@program("f32[b,3,3]")
def matrix_exponential(a):
    return jsp.linalg.expm(a / 2)


@program("f32[b,6,3]", "f32[b,6]")
def least_squares(a, y):
    return jnp.linalg.pinv(a), jax.vmap(lambda a, y: jnp.linalg.lstsq(a, y)[0])(a, y), jnp.linalg.matrix_rank(a)


@program("c64[b,3,3]")
def complex_factorizations(a):
    values, vectors = jnp.linalg.eigh(_positive(a))
    u, _, vh = jnp.linalg.svd(a)
    return (
        jnp.linalg.cholesky(_positive(a)),
        (vectors * jnp.sqrt(values)[:, None]) @ jnp.conj(vectors.mT),
        u @ vh,
        jnp.linalg.qr(a),
    )


@program("f32[b,3,3]")
def linear_algebra_gradients(a):
    def loss(a):
        p = _positive(a)
        parts = (
            jnp.linalg.cholesky(p),
            jnp.linalg.slogdet(p)[1],
            jnp.linalg.eigvalsh(p),
            jnp.linalg.svdvals(a),
            jnp.linalg.qr(p)[1],
        )
        return sum((part**2).sum() for part in parts) + jnp.linalg.inv(p).sum()

    return jax.grad(loss)(a)


@program("f32[b,n]", "f32[b,n,2]")
def spline_system(x, y):
    inner = jnp.arange(x.shape[1])
    return lax.linalg.tridiagonal_solve(jnp.where(inner > 0, x, 0), 6 + x, jnp.where(inner < x.shape[1] - 1, -x, 0), y)


@program("f32[b,4]")
def dot_algorithms(x):
    return jnp.dot(x, weight(4, 4), precision="F32_F32_F32"), jnp.dot(x, weight(4, 4), precision="highest")


@program("f32[b,8]")
def pallas_softmax(x):
    from jax.experimental import pallas

    def kernel(x_ref, out_ref):
        out_ref[...] = jax.nn.softmax(x_ref[...])

    return jax.vmap(pallas.pallas_call(kernel, jax.ShapeDtypeStruct((8,), x.dtype), interpret=True))(x)
