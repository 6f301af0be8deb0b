"""A tied embedding is multiplied from the left on the CPU, in loops too, and gives the same answers."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import NEWEST, SPREAD, assert_close, call, export, module_of, quick, randn
from jaxship.hlo import branches

WORDS, WIDTH = 1500, 8
PARAMS = {"table": randn(WORDS, WIDTH)}
INPUTS = {"ids": "i32[b,s]"}


def generate(p, ids):
    def step(hidden, _):
        logits = jnp.einsum("bqd,vd->bqv", hidden, p["table"])
        return p["table"][logits.argmax(-1)], logits[:, 0, :3]

    hidden = p["table"][ids]
    _, later = lax.scan(step, hidden.mean(1, keepdims=True), None, length=3)
    return {"every": hidden @ p["table"].T, "later": later.transpose(1, 0, 2)}


def sides_of_the_table(result, platform):
    """For each product with the table on one platform's branch, which operand it is."""
    module = module_of(result)
    reachable = branches.reachable(module, ("cuda", "cpu"), platform)
    products = [op for op in module.ops("stablehlo.dot_general") if op in reachable]
    return [[x.type.shape for x in op.operands].index([WORDS, WIDTH]) for op in products]


@quick
def test_only_the_cpu_of_a_release_that_would_rearrange_the_table_has_it_on_the_left():
    result = export(generate, INPUTS, PARAMS)
    assert "swap_operands" in result.passes
    assert sides_of_the_table(result, "cpu") == [0, 0]
    assert sides_of_the_table(result, "cuda") == [1, 1]
    for options in ({"target": NEWEST}, {"platforms": "cuda"}, {"fold": False}):
        assert "swap_operands" not in export(generate, INPUTS, PARAMS, **options).passes


@quick
def test_a_matrix_that_can_be_stored_transposed_is_not_swapped():
    assert "swap_operands" not in export(lambda p, x: x @ p["table"].T, {"x": f"f32[b,{WIDTH}]"}, PARAMS).passes


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize("branch", ["cpu", "cuda"])
def test_both_branches_give_the_answer_of_jax(target, branch):
    ids = np.int32([[3, 1400, 7], [0, 99, 12]])
    result = export(generate, INPUTS, PARAMS, target=target)
    assert_close(call(result, ids=ids, branch=branch), generate({"table": jnp.asarray(PARAMS["table"])}, ids))


def test_infinities_and_nan_come_through():
    def scores(p, x):
        return x @ p["table"].T + p["table"][x[:, 0].astype(int), :1]

    x = randn(3, WIDTH) * 0
    x[:, 1] = [np.nan, np.inf, 1e30]
    result = export(scores, {"x": f"f32[b,{WIDTH}]"}, PARAMS)
    assert "swap_operands" in result.passes
    assert_close(call(result, x=x), scores(PARAMS, x))
