"""Beside a large bias JAX rounds scores away, which cuDNN's kernel cannot do. Such requests get plain operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import assert_close, call, export, long, quick
from jaxship.ir import rewriting
from jaxship.passes.attention.bias import Bias, always_agrees
from jaxship.passes.attention.operands import Expression
from jaxship.passes.attention.steps import Kind, Step, scale
from passes import cuda_branch
from passes.test_attention_finding import BF16, INPUTS, MASK, SPELLINGS, X, heads

F16 = np.float16
F32 = np.float32


def attend(adjust, dtype, scores_dtype=None):
    def fn(x, mask):
        q, k, v = heads(x, dtype)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=scores_dtype)
        weights = jax.nn.softmax(adjust(scores, mask[:, None, None]).astype(F32))
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(dtype), v).astype(F32)

    return fn


def added(number):
    return lambda scores, mask: scores + (1 - mask).astype(scores.dtype) * number


def asked_for(implementation):
    def fn(x, mask):
        bias = jnp.where(mask, 0, -1e9)[:, None, None].astype(BF16)
        return jax.nn.dot_product_attention(*heads(2 * x), bias, implementation=implementation).astype(F32)

    return fn


ROUNDING = {
    "float16": attend(added(-1e4), F16),
    "float16's least": attend(added(np.finfo(F16).min), F16),
    "bfloat16": attend(added(-1e3), BF16),
    "large float32 scores": attend(lambda s, m: added(-1e9)(4 * s, m), BF16, F32),
    "narrowed afterwards": attend(lambda s, m: added(-1e3)(s, m).astype(BF16), BF16, F32),
    "above zero": attend(lambda s, m: s + (1 - m).astype(BF16) * 2048, BF16),
    "taken away again": attend(lambda s, m: s + (1 - m).astype(F16) * 2e4 - (1 - m).astype(F16) * 2e4, F16),
    "from the request": attend(lambda s, m: s + (m.sum(-1, keepdims=True) == 0) * s.shape[-1] * F16(-2000), F16),
}
NO_ROW_MASKED = MASK | (np.arange(5) == 2)


def answers_42(query, *_, **__):
    return [jnp.full_like(query, 42)]


def has_a_check(region):
    conds = [each for each in rewriting.walk(region) if each.primitive.name == "cond"]
    return any(not each.params.get("branches_platforms") for each in conds)


@pytest.mark.parametrize("name", [name if name == "float16" else long(name) for name in ROUNDING])
@quick
def test_a_row_whose_scores_jax_rounds_gets_jaxs_answer(name):
    fn = ROUNDING[name]
    _, region = cuda_branch.fused(fn, INPUTS)
    assert len(cuda_branch.kernels(region)) == 1
    assert_close(cuda_branch.run(region, X, MASK), jax.jit(fn)(X, MASK), 4e-2)


@pytest.mark.long
def test_so_does_one_in_a_call_for_cudnn():
    _, region = cuda_branch.fused(asked_for("cudnn"), INPUTS)
    assert len(cuda_branch.kernels(region)) == 1
    assert_close(cuda_branch.run(region, X, MASK), jax.jit(asked_for("xla"))(X, MASK), 4e-2)


@pytest.mark.long
@pytest.mark.parametrize("name", ["float16", "float16's least", "bfloat16", "large float32 scores", "from the request"])
def test_other_requests_get_the_kernel(name):
    _, region = cuda_branch.fused(ROUNDING[name], INPUTS)
    assert (cuda_branch.run(region, X / 2, NO_ROW_MASKED, kernel=answers_42) == 42).all()


@pytest.mark.long
def test_a_wholly_masked_row_gets_the_kernel_while_its_scores_are_too_small_to_show():
    _, region = cuda_branch.fused(SPELLINGS["added"], INPUTS)
    assert (cuda_branch.run(region, X / 2, MASK, kernel=answers_42) == 42).all()


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *("plain", "where", "infinite fill", "added least", "added small", "heads in the batch", "own, causal"),
        *("widened", "clipped", "logarithm", "made outside the loop"),
    ],
)
def test_the_usual_masks_need_no_check(name):
    _, region = cuda_branch.fused(SPELLINGS[name], INPUTS)
    assert cuda_branch.kernels(region) and not has_a_check(region)


@pytest.mark.long
def test_a_model_with_the_check_is_padded_and_batched_and_its_cpu_branch_is_plain():
    fn = ROUNDING["float16"]
    result = export(fn, INPUTS, target="tf-2.20", verify=True)
    assert "fused_attention" in result.passes and result.padding == {"b": "proved", "s": "masked"}
    assert [outcome.status for outcome in result.verification.outcomes] == ["passed", "skipped"]
    assert_close(call(result, x=X, mask=NO_ROW_MASKED), jax.jit(fn)(X, NO_ROW_MASKED), 4e-2)


NUMBERS = [0, 0, 0, 1, -3, 40, -300, 2048, -1e3, -1e4, -6e4, -1e7, -1e9, -1e30, -np.inf]
KEYS = 4


def random_steps(random, dtype):
    """Steps, each with an operand for one row."""
    steps = [Step(Kind.CAST, dtype)]
    operands = [None]
    for kind in random.choice([Kind.CAST, Kind.SCALE, Kind.BIAS, Kind.BIAS, Kind.KEEP], random.integers(1, 5)):
        own = steps[-1].dtype
        if kind is Kind.CAST:
            steps.append(Step(kind, np.dtype(random.choice([F32, dtype]))))
            operands.append(None)
        elif kind is Kind.SCALE:
            steps.append(Step(kind, own, random.choice([0.125, 0.3, 2])))
            operands.append(None)
        elif kind is Kind.BIAS:
            numbers = random.choice(NUMBERS, 2).astype(own)
            steps.append(Step(kind, own, 1.0, Expression(set(map(float, numbers)))))
            operands.append(random.choice(numbers, KEYS))
        else:
            steps.append(Step(kind, own, random.choice([-1e3, -1e4, -6e4, -np.inf]), Expression({0.0, 1.0})))
            operands.append(random.random(KEYS) < 0.5)
    return steps, operands


def softmax(scores):
    powers = np.exp(scores - scores.max())
    return powers / powers.sum()


def jaxs_weights(products, steps, operands):
    scores = products
    for step, operand in zip(steps, operands):
        if step.kind is Kind.SCALE:
            scores = scores * step.dtype.type(step.number)
        elif step.kind is Kind.BIAS:
            scores = scores + operand
        elif step.kind is Kind.KEEP:
            scores = np.where(operand, scores, step.dtype.type(step.number))
        scores = scores.astype(step.dtype)
    return softmax(scores.astype(np.float64))


@pytest.mark.parametrize("dtype", [np.dtype(F16), np.dtype(BF16)], ids=str)
@np.errstate(all="ignore")
def test_wherever_the_rule_lets_the_kernel_run_it_gives_jaxs_weights(dtype):
    random = np.random.default_rng(0)
    verdicts = []
    for _ in range(2000):
        steps, operands = random_steps(random, dtype)
        products = (random.uniform(-3, 3, KEYS) / scale(steps)).astype(dtype)
        if all(operand is None for operand in operands):
            continue
        bias = Bias(steps, operands, dtype, np)
        verdicts.append(bias.agrees(float(abs(products).max())))
        assert verdicts[-1] or not always_agrees(steps, dtype)
        if verdicts[-1]:
            scores = products.astype(np.float64) * scale(steps) * bias.is_heard
            weights = softmax(scores + bias.for_the_kernel().astype(np.float64))
            if not np.isfinite(bias.largest):
                weights[:] = np.nan
            np.testing.assert_allclose(weights, jaxs_weights(products, steps, operands), atol=4e-2)
    assert 0.5 < np.mean(verdicts) < 0.95
