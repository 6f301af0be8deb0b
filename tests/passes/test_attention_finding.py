"""Attention is found however it is spelled. The kernel cannot run here, so what cuDNN documents stands in for it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import assert_close, call, export, long, module_of, quick, randn
from jaxship.hlo import branches, cudnn
from jaxship_versions import all_targets
from passes import cuda_branch

BF16 = jnp.bfloat16
X = 2 * randn(3, 5, 32)
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 0, 1, 1, 1]], bool)
INPUTS = {"x": "f32[b,s,32]", "mask": "bool[b,s]"}

ON_ONE_DEVICE = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.P())


def on_cuda(fn, params=None):
    """The kernels in a function after the passes, and its answer when they are run."""
    _, region = cuda_branch.fused(fn, INPUTS, params)
    return cuda_branch.kernels(region), cuda_branch.run(region, X, MASK)


def heads(x, dtype=BF16):
    q = x.reshape(*x.shape[:2], 4, 8).astype(dtype)
    return q, jnp.flip(q, -1), jnp.sin(q)


def by_hand(adjust, softmax=jax.nn.softmax, dtype=BF16):
    def fn(x, mask):
        q, k, v = heads(x, dtype)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=np.float32) / jnp.sqrt(8)
        weights = softmax(adjust(scores, mask[:, None, None]))
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(dtype), v).astype(np.float32)

    return fn


def own_softmax(scores):
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def causal(scores):
    return jnp.arange(scores.shape[-1]) <= jnp.arange(scores.shape[-1])[:, None]


def slopes(scores):
    return jnp.arange(4.0)[:, None, None] * (jnp.arange(scores.shape[-1]) + 3000.0)


def with_matmul(x, mask):
    q, k, v = (each.swapaxes(1, 2) for each in heads(x))
    scores = (q @ k.swapaxes(-1, -2)).astype(np.float32) * 8**-0.5
    return jax.nn.softmax(jnp.where(mask[:, None, None], scores, -1e9)) @ v


def keys_first(x, mask):
    q, k, v = heads(x / 2)
    weights = jax.nn.softmax(jnp.einsum("bkhd,bqhd->kbqh", k, q), axis=0)
    return jnp.einsum("bkhd,kbqh->dqbh", v, weights).astype(np.float32)


def grouped(implementation):
    def fn(x, mask):
        q, k, v = heads(x)
        options = {"mask": mask[:, None, None], "is_causal": True, "implementation": implementation}
        return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], **options).astype(np.float32)

    return fn


def jaxs_own(key_heads=4, **options):
    def fn(x, mask):
        q, k, v = heads(x / 2)
        given = {name: option(mask) if callable(option) else option for name, option in options.items()}
        return jax.nn.dot_product_attention(q, k[:, :, :key_heads], v[:, :, :key_heads], **given).astype(np.float32)

    return fn


def one_key_head(x, mask):
    q, k, v = heads(x / 2)
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]))
    return jnp.einsum("bhqk,bkd->bqhd", weights, v[:, :, 0]).astype(np.float32)


def merged_groups(x, mask):
    """As in Gemma, and in Flax's own layer if it has dropout."""
    q, k, v = heads(x / 2)
    b, s = mask.shape
    scores = jnp.einsum("bqhgd,bkhd->bqhgk", q.reshape(b, s, 2, 2, 8), k[:, :, :2]).reshape(b, s, 4, s)
    scores += jnp.sin(jnp.arange(4, dtype=BF16)[:, None] * jnp.arange(s, dtype=BF16))
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -1e30)).reshape(b, s, 2, 2, s)
    return jnp.einsum("bqhgk,bkhd->bqhgd", weights, v[:, :, :2]).astype(np.float32)


def values_for_each_head(x, mask):
    q, k, v = heads(x / 2)
    b, s = mask.shape
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q.reshape(b, s, 2, 2, 8), k[:, :, :2])
    scores += jnp.arange(2, dtype=BF16)[:, None, None] * jnp.arange(s, dtype=BF16) / 4
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores.reshape(b, 4, s, s), -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).astype(np.float32)


def heads_in_the_batch(x, mask):
    b, s = mask.shape
    q, k, v = (each.swapaxes(1, 2).reshape(b * 4, s, 8) for each in heads(x / 2))
    scores = (q @ k.swapaxes(1, 2)).reshape(b, 4, s, s) + jnp.where(mask, 0, -1e9).astype(BF16)[:, None, None]
    return (jax.nn.softmax(scores.reshape(b * 4, s, s)) @ v).astype(np.float32)


def hidden_nan(x, mask):
    q, k, v = heads(x)
    k = jnp.where(mask[:, :, None, None], k, np.nan)
    return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None]).astype(np.float32)


def widened(x, mask):
    """As in Hugging Face's Llama, whose scores are float32 products of 16-bit heads."""
    import flax.linen as nn

    q, k, v = heads(x)
    bias = jnp.where(mask, 0, jnp.finfo(BF16).min)[:, None, None]
    weights = nn.dot_product_attention_weights(q, k, bias, dtype=np.float32).astype(BF16)
    return jnp.einsum("...hqk,...khd->...qhd", weights, v).astype(np.float32)


def divided_late(laid_out=lambda sums: jnp.moveaxis(sums, -2, 1)):
    """As in MaxText."""

    def fn(x, mask):
        q, k, v = heads(x / 2)
        b, s = mask.shape
        scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(b, s, 2, 2, 8), k[:, :, :2]).astype(np.float32)
        scores = jnp.where(mask[:, None, None, None], scores, -1e30)
        powers = jnp.exp(scores - scores.max(-1, keepdims=True))
        sums = laid_out(powers.sum(-1, keepdims=True)).reshape(b, s, 4, 1)
        return jnp.einsum("bkgts,bskd->btkgd", powers, v[:, :, :2]).reshape(b, s, 4, 8) / sums

    return fn


def one_row_divided_late(x, mask):
    """`@` takes away the axes of size 1."""
    q, k, v = (each.swapaxes(1, 2) for each in heads(x[:1] / 2))
    scores = (q @ k.swapaxes(-1, -2)).astype(np.float32)
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return powers.astype(BF16) @ v / powers.sum(-1, keepdims=True)


def one_query_for_all(x, mask):
    q, k, v = heads(x / 2)
    weights = jax.nn.softmax(jnp.where(mask[:, None], jnp.einsum("hd,bkhd->bhk", q[0, 0], k), -1e9))
    return jnp.einsum("bhk,bkhd->bhd", weights, v).astype(np.float32)


def made_outside_the_loop(x, mask):
    bias = jnp.where(mask, 0, -np.inf)[:, None, None]
    factor = jnp.sqrt(2.0) ** -1
    layer = by_hand(lambda s, m: s * factor + bias)
    return lax.scan(lambda x, _: (layer(x, mask).reshape(x.shape), None), x, length=2)[0]


def with_a_changing_scale(x, mask):
    def goes_on(state):
        return by_hand(lambda s, m: s * state)(x, mask).sum() > state

    def turn(_, state):
        return by_hand(lambda s, m: s * state[1])(state[0], mask).reshape(x.shape), state[1] * 2

    return lax.fori_loop(0, 2, turn, (x, 1.0))[0] + lax.while_loop(goes_on, lambda state: state * 2, 1.0)


def all_widened(x, mask):
    return jax.nn.dot_product_attention(*(each.astype(np.float32) for each in heads(x)))


def multiplied_by_the_mask(fill):
    def fn(x, mask):
        return by_hand(lambda s, m: jnp.where(m, s, fill), lambda s: jax.nn.softmax(s) * mask[:, None, None])(x, mask)

    return fn


masked = by_hand(lambda s, m: jnp.where(m, s, -1e9))


def softmax_where(x, mask):
    return by_hand(lambda s, m: s, lambda s: jax.nn.softmax(s, where=mask[:, None, None]))(x, mask)


SPELLINGS = {
    "plain": by_hand(lambda s, m: s),
    "where": masked,
    "small fill": by_hand(lambda s, m: jnp.where(~m, -1e4, s), own_softmax),
    "infinite fill": by_hand(lambda s, m: jnp.where(m, s, -np.inf)),
    "added": by_hand(lambda s, m: s + (1 - m) * -1e9),
    "added least": by_hand(lambda s, m: s + jnp.where(m, 0, np.finfo("f4").min), dtype=np.float16),
    "added small": by_hand(lambda s, m: s - (1 - m) * 1e4),
    "two masks": by_hand(lambda s, m: jnp.where(causal(s), jnp.where(m, s, -1e9), -1e30)),
    "fill and added": by_hand(lambda s, m: jnp.where(causal(s), s, -1e4) - 1e4 * (1 - m)),
    "bias and mask": by_hand(lambda s, m: jnp.where(m & causal(s), s + slopes(s), -1e30) / 2),
    "softmax where": softmax_where,
    "matmul": with_matmul,
    "keys first": keys_first,
    "grouped": grouped("xla"),
    "own, bare": jaxs_own(),
    "own, bare groups": jaxs_own(2),
    "own, one key head": jaxs_own(1),
    "own, scaled": jaxs_own(scale=0.3),
    "own, causal": jaxs_own(is_causal=True),
    "own, bias": jaxs_own(bias=lambda m: m[:, None, None].astype(BF16)),
    "own, window": jaxs_own(local_window_size=1),
    "own, key lengths": jaxs_own(key_value_seq_lengths=lambda m: m.sum(1)),
    "own, both lengths": jaxs_own(query_seq_lengths=lambda m: m.sum(1), key_value_seq_lengths=lambda m: m.sum(1)),
    "own, mapped": lambda x, m: jax.vmap(jaxs_own(), (1, None))(jnp.stack([x, -x], 1), m),
    "one key head": one_key_head,
    "merged groups": merged_groups,
    "values for each head": values_for_each_head,
    "heads in the batch": heads_in_the_batch,
    "flat rows": by_hand(lambda s, m: s, lambda s: jax.nn.softmax(s.reshape(-1, s.shape[-1])).reshape(s.shape)),
    "maximum twice": by_hand(lambda s, m: s - lax.stop_gradient(s.max(-1, keepdims=True))),
    "sharded": by_hand(lambda s, m: lax.with_sharding_constraint(s, ON_ONE_DEVICE)),
    "hidden NaN": hidden_nan,
    "masked again": multiplied_by_the_mask(-1e9),
    "NaN masked again": multiplied_by_the_mask(-np.inf),
    "widened": widened,
    "divided late": divided_late(),
    "one row divided late": one_row_divided_late,
    "one query for all": one_query_for_all,
    "clipped": by_hand(lambda s, m: jnp.clip(jnp.where(m, s, -np.inf), -1e8, 1e8)),
    "logarithm": by_hand(lambda s, m: s + jnp.log(m.astype(np.float32))),
    "made outside the loop": made_outside_the_loop,
    "flash on a TPU": lambda x, m: lax.platform_dependent(x, m, tpu=grouped("xla"), default=masked),
    "mapped": lambda x, m: jax.vmap(jax.jit(masked), (0, None))(jnp.stack([x, -x]), m),
    "in a loop": lambda x, m: lax.fori_loop(0, 2, lambda _, x: masked(x, m).reshape(x.shape), x),
}
USUAL = ("where", "bias and mask", "merged groups", "own, bare", "divided late", "made outside the loop")


@pytest.mark.parametrize("name", [name if name in USUAL else long(name) for name in SPELLINGS])
@quick
def test_the_kernel_gives_jaxs_answer_also_in_a_wholly_masked_row(name):
    kernels, answer = on_cuda(SPELLINGS[name])
    assert len(kernels) == 1
    assert_close(answer, jax.jit(SPELLINGS[name])(X, MASK), 4e-2)


@pytest.mark.long
def test_large_scores_show_through_the_bias_of_a_late_position():
    def fn(x, mask):
        q = 8 * jax.nn.one_hot(jnp.arange(x.shape[1]), 8, dtype=BF16)
        weights = jax.nn.softmax(q @ q.T + jnp.asarray(2048, BF16))
        return (weights @ x[0, :, :8].astype(BF16)).astype(np.float32)

    kernels, answer = on_cuda(fn)
    assert len(kernels) == 1
    assert_close(answer, jax.jit(fn)(X, MASK), 4e-2)


@pytest.mark.long
def test_a_call_for_cudnn_gets_one_kernel_and_a_bias_that_its_heads_share():
    for implementation in ("cudnn", "xla"):
        (kernel,), answer = on_cuda(grouped(implementation))
        query, key, _, bias = kernel.inputs
        assert (query.shape[2], key.shape[2], bias.shape[1]) == (4, 2, 1)
        assert_close(answer, jax.jit(grouped("xla"))(X, MASK), 4e-2)


@pytest.mark.long
@pytest.mark.parametrize("position", range(4), ids=["query", "key", "value", "mask"])
def test_a_call_for_cudnn_is_fused_whichever_operand_is_mapped(position, capsys):
    def fn(x, mask, implementation="cudnn"):
        operands = [*heads(x), mask[:, None, None]]

        def attend(mapped):
            q, k, v, visible = [mapped if index == position else each for index, each in enumerate(operands)]
            return jax.nn.dot_product_attention(q, k, v, mask=visible, implementation=implementation)

        return jax.vmap(jax.jit(attend))(jnp.stack([operands[position], operands[position][::-1]])).astype(np.float32)

    kernels, answer = on_cuda(fn)
    assert len(kernels) == 1 and "became plain" not in capsys.readouterr().out
    assert_close(answer, fn(X, MASK, "xla"), 4e-2)


@pytest.mark.long
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, m: grouped("cudnn")(x[:, :1], m[:, :1]),
        jaxs_own(mask=lambda m: m[:, None, None], scale=-1.0, implementation="cudnn"),
        jax.grad(lambda x, m: grouped("cudnn")(x, m).sum()),
        jax.grad(lambda x, m: jaxs_own(implementation="cudnn")(x, m).sum()),
    ],
    ids=["one key", "negative scale", "gradient", "gradient without a mask"],
)
def test_a_call_for_cudnn_that_stays_plain_gets_a_notice(fn):
    result = export(fn, INPUTS, target="tf-2.20")
    (notice,) = [each for each in result.notices if "became plain operations" in each]
    assert "test_attention_finding.py:" in notice and "fused_attention" not in result.passes


@pytest.mark.long
def test_a_call_for_cudnn_with_a_mask_is_padded_and_batched():
    result = export(grouped("cudnn"), INPUTS, attention="fused", verify=True)
    assert "fused_attention" in result.passes and result.padding == {"b": "proved", "s": "masked"}
    assert_close(call(result, x=X, mask=MASK), jax.jit(grouped("xla"))(X, MASK), 4e-2)


def flax_linen():
    import flax.linen as nn

    layer = nn.MultiHeadDotProductAttention(4, dtype=BF16)
    return lambda p, x, m: layer.apply(p, x / 2, mask=nn.make_attention_mask(m, m)), layer.init(jax.random.key(0), X)


def flax_nnx():
    from flax import nnx

    graph, state = nnx.split(nnx.MultiHeadAttention(4, 32, dtype=BF16, decode=False, rngs=nnx.Rngs(0)))
    return lambda p, x, m: nnx.merge(graph, p)(x / 2, mask=m[:, None, None]), state


def equinox():
    import equinox as eqx

    layer = eqx.nn.MultiheadAttention(4, 32, dtype=BF16, key=jax.random.key(0))
    leaves, rest = eqx.partition(layer, eqx.is_array)
    leaves, structure = jax.tree.flatten(leaves)

    def fn(p, x, m):
        layer = eqx.combine(structure.unflatten(p), rest)
        return jax.vmap(lambda x, m: layer(x, x, x, m[:, None] & m))(x.astype(BF16), m)

    return fn, leaves


def haiku():
    import haiku as hk

    def attend(x, m):
        layer = hk.MultiHeadAttention(4, 8, w_init=hk.initializers.VarianceScaling())
        return layer(*[x.astype(BF16) / 2] * 3, m[:, None, None])

    transformed = hk.without_apply_rng(hk.transform(attend))
    return transformed.apply, transformed.init(jax.random.key(0), X, MASK)


def keras_layer(dropout):
    import keras

    layer = keras.layers.MultiHeadAttention(4, 8, dropout=dropout, dtype="mixed_bfloat16")
    layer(X, X)
    others = [variable.value for variable in layer.non_trainable_variables]

    def fn(p, x, m):
        return layer.stateless_call(p, others, x, x, attention_mask=m[:, None] & m[:, :, None])[0]

    return fn, [variable.value for variable in layer.trainable_variables]


@pytest.mark.long
@pytest.mark.parametrize(
    "build", [flax_linen, flax_nnx, equinox, haiku, lambda: keras_layer(0.0), lambda: keras_layer(0.1)]
)
def test_each_frameworks_layer_is_fused_and_its_projections_are_merged(build):
    fn, params = build()
    kernels, answer = on_cuda(fn, params)
    assert len(kernels) == 1
    assert_close(np.float32(answer), np.float32(jax.jit(fn)(params, X, MASK)), 6e-2)
    assert "merge_products" in export(fn, INPUTS, params).passes


def with_its_weights(x, mask):
    kept = []
    return by_hand(lambda s, m: s, lambda s: kept.append(jax.nn.softmax(s)) or kept[0])(x, mask) + kept[0].max()


@pytest.mark.parametrize(
    "fn",
    [
        by_hand(lambda s, m: s, dtype=np.float32),
        by_hand(lambda s, m: 30 * jnp.tanh(s / 30)),
        by_hand(lambda s, m: jnp.where(m, s, 0)),
        by_hand(lambda s, m: s * m),
        by_hand(lambda s, m: s, lambda s: jax.nn.softmax(s, axis=-2)),
        by_hand(lambda s, m: s, lambda s: jax.nn.softmax(s) * causal(s)),
        by_hand(lambda s, m: s, lambda s: (e := jnp.exp(s - s.max(-1, keepdims=True))) / e.sum(-1)[:, :, None]),
        by_hand(lambda s, m: s, lambda s: jax.nn.softmax(s.reshape(*s.shape[:2], -1)).reshape(s.shape)),
        with_its_weights,
        by_hand(lambda s, m: jnp.clip(s, -5, 5)),
        by_hand(lambda s, m: jnp.minimum(s * 1e7, 1e7) / 1e7),
        divided_late(lambda sums: sums),
        divided_late(lambda sums: sums.transpose(0, 3, 2, 1, 4)),
        with_a_changing_scale,
        all_widened,
        lambda x, m: lax.platform_dependent(x, m, cpu=masked, default=lambda x, m: heads(x, np.float32)[0]),
    ],
)
@pytest.mark.long
def test_what_the_kernel_would_compute_otherwise_is_left_alone(fn):
    assert "find_attention" not in export(fn, INPUTS, attention="fused").passes


@quick
def test_by_default_it_is_fused_just_where_the_official_image_can_run_it():
    fused = [
        each.name for each in all_targets()[5:] if "find_attention" in export(masked, INPUTS, target=each.name).passes
    ]
    assert fused == ["tf-2.20", "tf-2.21"]
    for options in ({"attention": "portable"}, {"platforms": "cpu"}, {"disabled_checks": "platform"}):
        assert "find_attention" not in export(masked, INPUTS, target="tf-2.20", **options).passes
    assert any("Ampere" in notice for notice in export(grouped("cudnn"), INPUTS, target="tf-2.20").notices)


def test_float32_attention_fuses_under_bfloat16_products_and_the_cpu_keeps_its_operations():
    fn = by_hand(lambda s, m: jnp.where(m, s / math.pi, -1e9), dtype=np.float32)
    result = export(fn, INPUTS, precision="bfloat16", attention="fused")
    module = module_of(result)
    (kernel,) = module.custom_calls(cudnn.BIASED_CALL)
    assert [kernel in branches.reachable(module, ("cuda", "cpu"), name) for name in ("cuda", "cpu")] == [True, False]
    assert_close(call(result, x=X, mask=MASK), fn(X, MASK), 5e-2)
