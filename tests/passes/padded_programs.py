"""Programs over x: f32[b,s,4] that work along s, by what they do, and a way to run them on poisoned padding."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxship
from helpers import randn
from jaxship.capture.trace import capture
from jaxship.ir import rewriting
from jaxship.jax_compat import any_size, exports
from jaxship.lower import lowerings
from jaxship.passes import masking

W = randn(4, 4)
KERNEL = randn(4, 4, 5, seed=1)
TABLE = randn(64, 4, seed=2)
POISONS = (np.nan, np.inf, -np.inf, 1e30, -3.0)


def wild(x):
    """Indices that are in range, out of range and negative."""
    return jnp.round(x * 5).astype(jnp.int32)


def convolved(width, stride=1, padding="SAME", **options):
    return lambda x: lax.conv_general_dilated(x.mT, KERNEL[..., :width], (stride,), padding, **options)


def pooled(initial, combine, width, stride, padding="SAME", **options):
    return lambda x: lax.reduce_window(x, initial, combine, (1, width, 1), (1, stride, 1), padding, **options)


def doubled_until_large(value):
    """It never ends for 0 or for a negative value."""
    return lax.while_loop(lambda state: state[0] < 9, lambda state: (state[0] * 2, state[1] + 1), (value, 0))[1]


def positive(x):
    """Above 0 for the values that tests send, and 0 for every poison."""
    return jnp.where((jnp.abs(x) < 9) & (x != -3), x * x + 0.1, 0)


def recurrent(reverse):
    def fn(x):
        def turn(state, row):
            return jnp.tanh(state @ W + row), state

        last, every = lax.scan(turn, x[:, 0], x.swapaxes(0, 1), reverse=reverse)
        return last, every.swapaxes(0, 1)

    return fn


def gram(x):
    return x @ x.mT / 4 + 2 * jnp.eye(x.shape[1])


def attention(x):
    return jax.nn.softmax(x @ W @ x.mT) @ x


def unpooled(*arguments):
    return jax.grad(lambda x: jnp.sin(pooled(*arguments)(x)).sum())


def routed(x):
    """Each position goes through one of four matrices."""

    def of_a_row(y):
        experts = y.argmax(-1)
        order = jnp.argsort(experts)
        matrices = KERNEL.transpose(2, 0, 1)[:4]
        return lax.ragged_dot(y[order], matrices, jnp.bincount(experts, length=4))[jnp.argsort(order)]

    return lax.map(of_a_row, x)


def ties(x):
    return jnp.where(x > 1, jnp.inf, jnp.where(x < -0.5, -jnp.inf, jnp.round(x)))


def with_nan(x):
    return jnp.where(x > 1, jnp.nan, jnp.where(x < -0.3, -jnp.array(jnp.nan), ties(x)))


def rowwise(fn):
    return lambda x: jax.vmap(fn)(x)


MAPPED = {
    "element-wise": lambda x: jnp.where(x > 0, jax.nn.gelu(x), jnp.clip(x, -1, 1)),
    "dense": lambda x: jax.nn.softmax(x @ W),
    "both sides of a product": lambda x: jnp.einsum("bsi,btj->btsji", x, x),
    "heads": lambda x: x.reshape(*x.shape[:2], 2, 2).transpose(0, 2, 1, 3).sum(1),
    "positions": lambda x: x + jnp.arange(x.shape[1])[:, None] + jnp.asarray(TABLE)[: x.shape[1]],
    "features": lambda x: (jnp.concatenate([x[..., 1:], x], -1), jnp.stack([x, x], 1), jnp.split(x, 2, -1)),
    "along features": lambda x: (jnp.sort(x), x[..., ::-1], lax.top_k(x, 2), x.argmax(-1), jnp.fft.fft(x)),
    "looked up": lambda x: jnp.asarray(W)[x.argmax(-1)] + jnp.take_along_axis(x, x.argmin(-1, keepdims=True), -1),
    "cumulative": lambda x: (x.cumsum(1), lax.cummax(x, 1), lax.cumlogsumexp(x, 1)),
    "all but the first": lambda x: (x[:, 1:], x[:, :-1], x[:, :2], jnp.diff(x, axis=1)),
    "in front": lambda x: (jnp.concatenate([x[:, :1], x], 1), jnp.pad(x, ((0, 0), (2, 0), (0, 1)))),
    "layers": lambda x: lax.scan(lambda c, w: (jnp.tanh(c @ w), None), x, jnp.stack([W, W]))[0],
    "loop": lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, x))[1],
    "branches": lambda x: lax.cond(W[0, 0] > 0, jax.checkpoint(jnp.sin), lambda y: y @ W, x),
    "keys": lambda x: jax.vmap(jax.vmap(lambda n: jax.random.normal(jax.random.key(n), (2,))))(x.argmax(-1)),
    "valid windows": pooled(0.0, lax.add, 2, 2, "VALID"),
}
MASKED = {
    "reduce_sum": lambda x: (x.sum(1), x.mean(1), x.var(1), wild(x).sum((1, 2))),
    "reduce_prod": lambda x: x.prod(1),
    "reduce_max": lambda x: ((x - 9).max(1), wild(x - 9).max(1), (x > 2).max(1), (x * 1j - 9).max(1)),
    "reduce_min": lambda x: ((x + 9).min(1), wild(x + 9).astype(jnp.uint8).min(1)),
    "reduce_and": lambda x: ((jnp.abs(x) < 2.9).all(1), lax.reduce_and(wild(x) | 6, (1,))),
    "reduce_or": lambda x: (~(jnp.abs(x) < 2.9)).any(1),
    "reduce_xor": lambda x: lax.reduce_xor(wild(x), (1,)),
    "argmax": lambda x: (x.argmax(1), jnp.minimum(x, -jnp.inf).argmax(1), with_nan(x).argmax(1)),
    "argmin": lambda x: (x.argmin(1), ties(x).argmin(1)),
    "reduce": lambda x: lax.reduce((x, x), (1.0, -9.0), lambda p, q: (p[0] + q[0], jnp.maximum(p[1], q[1])), (1,))[1],
    "cumsum": lambda x: lax.cumsum(x, 1, reverse=True),
    "cummin": lambda x: (lax.cummin(x, 1, reverse=True), lax.cumlogsumexp(x, 1, reverse=True)),
    "dot_general": lambda x: (attention(x), x.mT @ x),
    "dim_as_value": lambda x: (x / x.shape[1], x * (x.shape[1] // 2 + x.shape[1] % 3), jnp.int8(1) * x.shape[1] + x),
    "sort": lambda x: (jnp.sort(with_nan(x), 1), jnp.argsort(ties(x), 1), jnp.argsort(x, 1, descending=True)),
    "median": lambda x: jnp.median(x, 1),
    "top_k": lambda x: (lax.top_k(x.mT, 2), lax.top_k(ties(x).mT, 3), lax.top_k(wild(x).mT, 3)),
    "top_k with NaN": lambda x: lax.top_k(with_nan(x).mT, x.shape[1]),
    "approx_top_k": lambda x: (lax.approx_max_k(x, 2, 1), lax.approx_min_k(x, 2, 1)),
    "rev": lambda x: (jnp.flip(x, (1, 2)), x[:, ::-1]),
    "concatenate": lambda x: jnp.concatenate([x, x[:, :2], -x[:, 1:], x[:, :1]], 1),
    "tile": lambda x: (jnp.tile(x, (1, 3, 2)), jnp.tile(x[:, :2], (1, x.shape[1], 1))),
    "pad": lambda x: lax.pad(x, 7.0, [(0, 0, 0), (1, 2, 1), (0, 1, 0)]),
    "pad by the size": lambda x: (
        jnp.pad(x, ((0, 0), (0, 64 - x.shape[1]), (0, 0))),
        jnp.pad(x, ((0, 0), (64 - x.shape[1], 0), (0, 0)), constant_values=2),
        jnp.pad(x, ((0, 0), (0, -x.shape[1] % 4), (0, 0))),
    ),
    "pad by reflection": lambda x: jnp.pad(x, ((0, 0), (2, 2), (0, 0)), "reflect"),
    "slice": lambda x: (lax.slice_in_dim(x, x.shape[1] - 2, x.shape[1], axis=1), lax.slice_in_dim(x, 1, None, 2, 1)),
    "from the end": lambda x: (x[:, -1], x[:, -2:], x[:, x.shape[1] // 2 :], x[:, ::-2]),
    "split": lambda x: lax.split(x, (x.shape[1] - 1, 1), 1),
    "roll": lambda x: (jnp.roll(x, 2, 1), jnp.roll(x, -1, 1)),
    "reshape": lambda x: (x.mT.reshape(x.shape[0], -1), x.reshape(x.shape[0], 4, -1), x.reshape(x.shape[0], 2, -1, 2)),
    "reshape of two lengths": lambda x: (x @ (x + 1).mT).reshape(x.shape[0], -1),
    "conv_general_dilated": convolved(3),
    "strided convolution": convolved(5, 2),
    "convolution with gaps": convolved(2, 3),
    "dilated convolution": convolved(3, 2, rhs_dilation=(2,)),
    "transposed convolution": convolved(3, 1, [(2, 2)], lhs_dilation=(2,)),
    "convolution that looks ahead": convolved(4, 1, [(0, 3)]),
    "reduce_window_sum": pooled(0.0, lax.add, 3, 2),
    "reduce_window_max": pooled(-np.inf, lax.max, 2, 1),
    "reduce_window_min": pooled(np.inf, lax.min, 3, 3, window_dilation=(1, 2, 1)),
    "reduce_window": pooled(1.0, lambda p, q: p * q, 3, 1),
    "windows that start from no identity": lambda x: [pooled(1.0, lax.add, 3, stride)(x) for stride in (1, 2)],
    "select_and_gather_add": lambda x: (
        jax.jvp(pooled(-np.inf, lax.max, 3, 2), (x,), (jnp.sin(x),))[1],
        jax.jvp(pooled(np.inf, lax.min, 3, 1), (x,), (jnp.sin(x),))[1],
    ),
    "select_and_scatter_add": unpooled(-np.inf, lax.max, 2, 2, "VALID"),
    "gradient of strided windows": unpooled(-np.inf, lax.max, 3, 2),
    "gradient of windows with gaps": unpooled(np.inf, lax.min, 2, 3),
    "a window's own identity": lambda x: pooled(lax.optimization_barrier(1.0), lambda p, q: p * q, 3, 1)(x),
    "one whole window": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, x.shape[1], 1), (1, 1, 1), "VALID"),
    "one whole step": lambda x: [
        pooled(initial, lax.add, x.shape[1], x.shape[1], "VALID")(x) for initial in (0.0, 1.0)
    ],
    "a step that divides the size": lambda x: x[:, :: x.shape[1] // 3],
    "gather": rowwise(lambda y: [y.at[wild(y[:, 0])].get(mode=mode) for mode in ("clip", "fill", "promise_in_bounds")]),
    "gather along": lambda x: jnp.take_along_axis(x, wild(x).astype(jnp.int8), 1),
    "dynamic_slice": lambda x: (
        lax.dynamic_slice_in_dim(x, jnp.int32(W[0, 0] + 99), 2, 1),
        lax.dynamic_slice_in_dim(x, lax.optimization_barrier(jnp.uint32(4e9)), x.shape[1] - 1, 1),
        x + lax.dynamic_slice_in_dim(TABLE, jnp.int32(57), x.shape[1]),
    ),
    "windows by row": rowwise(lambda y: lax.dynamic_slice_in_dim(y, wild(y[0, 0]), y.shape[0] - 2)),
    "dynamic_update_slice": lambda x: (
        lax.dynamic_update_slice_in_dim(x, x[:, :2] * 2, jnp.int32(99), 1),
        lax.dynamic_update_slice_in_dim(x, x[:, 2:] * 2, jnp.int32(1), 1),
        lax.dynamic_update_slice_in_dim(jnp.ones((x.shape[0], 64, 4)), x, jnp.int32(58), 1),
    ),
    "scatter": lambda x: (
        x.at[:, -1].set(0),
        x.at[:, :-2].set(x[:, 2:]),
        jnp.ones_like(x, shape=(x.shape[0], 64, 4)).at[:, : x.shape[1]].set(x),
    ),
    "scatter-add": rowwise(lambda y: [y.at[wild(y[:, 0])].add(y, mode=mode) for mode in ("clip", "drop")]),
    "scatter-max": rowwise(lambda y: jax.ops.segment_max(y, wild(y[:, 0]), 3)),
    "scatter-mul": lambda x: x.at[:, 1:-1].multiply(x[:, 2:]),
    "updates by row": rowwise(lambda y: lax.dynamic_update_slice_in_dim(y, -y[2:], wild(y[0, 0]), 0)),
    "scan": recurrent(False),
    "scan backwards": recurrent(True),
    "associative scan": lambda x: lax.associative_scan(jnp.add, x, reverse=True, axis=1),
    "counted loop": lambda x: lax.fori_loop(0, x.shape[1], lambda index, y: y + x[:, index], x[:, 0]),
    "while": lambda x: jax.vmap(jax.vmap(doubled_until_large))(positive(x[..., 0])),
    "a loop on each turn": rowwise(lambda y: lax.map(doubled_until_large, positive(y[:, 0]))),
    "a loop in a counted loop": lambda x: (
        x
        + lax.fori_loop(0, x.shape[1], lambda index, total: total + doubled_until_large(1.0 * (x.shape[1] - index)), 0)
    ),
    "cond": lambda x: lax.cond(jnp.asarray(x.shape[1]) % 2 == 0, lambda: x.sum(1), lambda: x.max(1)),
    "python's branch": lambda x: x.sum(1) if x.shape[1] == 5 else -x.mean(1),
    "platforms": lambda x: lax.platform_dependent(x, cuda=lambda y: y.sum(1), default=lambda y: y.sum(1) + 0),
    "cholesky": lambda x: jnp.linalg.cholesky(gram(x)),
    "lu": lambda x: (jnp.linalg.solve(gram(x) + x[..., :1], x), jnp.linalg.slogdet(gram(x))[1]),
    "qr": lambda x: (jnp.linalg.qr(gram(x) + x[..., :1]), jnp.linalg.qr(x[..., :3])),
    "svd": lambda x: (jnp.linalg.pinv(x[..., :2]), jnp.linalg.pinv(x[..., :2].mT), jnp.linalg.svdvals(gram(x))),
    "triangular_solve": lambda x: jax.scipy.linalg.solve_triangular(gram(x), x),
    "igamma": lambda x: lax.igamma(x * x + 1, jnp.abs(x)),
    "gradient": lambda x: jax.grad(lambda y: attention(y).var(1).sum())(x),
    "searchsorted": rowwise(lambda y: jnp.searchsorted(jnp.sort(y[:, 0]), y[:, 1])),
}


class Masked:
    """A function of f32[b,s,4], masked along some of its variables, and run by JAX."""

    def __init__(self, fn, variables="bs", *, by_row=False, spec="f32[b,s,4]", constraints=("3 <= s <= 64",)):
        signature = jaxship.Signature(fn, {"x": spec}, constraints)
        self.trace = capture({"": signature}, None, print, half_io=False).traces[""]
        rows = masking.Rows("b", [True]) if by_row else None
        self.masked = masking.mask(self.trace.region, self.trace.inputs, list(variables), rows)
        self._compiled = {}

    def count(self, primitive):
        return sum(each.primitive.name == primitive for each in rewriting.walk(self.masked.region))

    def __call__(self, padded, **sizes):
        region = self.masked.region
        arguments = [padded, *(np.int32(sizes[name]) for name in self.masked.sizes)]
        if padded.shape not in self._compiled:
            weights = {source: source.read() for source in region.sources()}
            rules = lowerings.reference_rules()
            with any_size.standing_in():
                exported = exports.export(lambda *x: region.run(weights, x), region.input_specs(), ["cpu"], rules)
            self._compiled[padded.shape] = exports.compile_with_rules(exported.call, arguments, (), hurried=True)
        return [np.asarray(result) for result in self._compiled[padded.shape](*arguments)]


def poisoned(x, shape, poison):
    padded = np.full(shape, poison, x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def assert_starts_with(padded_results, expected):
    expected = jax.tree.leaves(expected)
    assert len(padded_results) == len(expected) > 0
    for got, wanted in zip(padded_results, map(np.asarray, expected)):
        assert got.dtype == wanted.dtype and got.ndim == wanted.ndim
        np.testing.assert_allclose(got[tuple(map(slice, wanted.shape))], wanted, rtol=2e-4, atol=2e-5, strict=True)


def answer(fn, x):
    """JAX's own, with no padding and no symbolic size."""
    return exports.compile_with_rules(fn, [x], (), hurried=True)(x)
