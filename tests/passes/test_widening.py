"""On the CPU a narrow weight is widened apart from its product, and in its turn where the release would start early."""

import jax.numpy as jnp
import numpy as np
import pytest

from helpers import DEFAULT, NEWEST, SPREAD, assert_close, call, export, long, module_of, quick, randn
from jaxship_versions import find_target

WEIGHT = randn(80, 512) / 9
X = randn(1, 80)
INPUTS = {"x": "f32[b,80]"}
NARROW = {
    "int8": (WEIGHT, {"weights_dtype": "int8"}, "i8"),
    "float16": (WEIGHT, {"weights_dtype": "float16"}, "f16"),
    "bfloat16": (WEIGHT, {"weights_dtype": "bfloat16"}, "bf16"),
    "given in float16": (WEIGHT.astype(np.float16), {}, "f16"),
}


def branches_around(op):
    count = 0
    while op.name != "func.func":
        op = op.parent
        count += op.name == "stablehlo.case"
    return count


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize("name", [name if name == "int8" else long(name) for name in NARROW])
def test_the_product_has_a_branch_of_its_own(name, target):
    weight, options, element = NARROW[name]
    result = export(lambda w, x: x @ w.astype(np.float32), INPUTS, weight, target=target, **options)
    module = module_of(result)
    in_turn = find_target(target).starts_work_early
    assert {branches_around(op) for op in module.ops("stablehlo.dot_general")} == {1 + in_turn}
    if in_turn:
        widenings = [
            op for op in module.ops("stablehlo.convert") if str(op.operands[0].type).endswith(f"512x{element}>")
        ]
        assert max(map(branches_around, widenings)) == 1
    for branch in ("cpu", "cuda"):
        assert_close(call(result, x=X, branch=branch), X @ WEIGHT, 4e-2)


@quick
def test_what_gains_nothing_is_left_alone():
    def passes(inputs=INPUTS, target=DEFAULT, **options):
        return export(lambda w, x: x @ w, inputs, WEIGHT, target=target, **options).passes

    assert "widen_in_turn" not in passes(target=NEWEST)
    assert "widen_in_turn" not in passes(weights_dtype="int8", platforms="cuda")
    assert "widen_in_turn" not in passes({"x": "f32[b,2,80]"}, weights_dtype="int8")
    assert "widen_in_turn" in passes({"x": "f32[b,2,80]"}, NEWEST, weights_dtype="int8")


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_padded_rows_and_a_table_that_is_cut_to_the_length(dtype):
    def fn(params, x):
        hidden = jnp.tanh(x @ params["w"])
        return jnp.einsum("bsd,sk->bdk", hidden, params["table"][: x.shape[1]].astype(np.float32)).mean(1)

    params = {"w": WEIGHT, "table": randn(80, 512).astype(np.float16)}
    options = {"weights_dtype": dtype, "target": NEWEST, "pad_values": {"x": np.nan}}
    result = export(fn, {"x": "f32[b,s,80]"}, params, ["s <= 80"], **options)
    assert "widen_in_turn" in result.passes and result.padding == {"b": "proved", "s": "masked"}
    assert_close(call(result, x=randn(3, 5, 80)), fn(params, randn(3, 5, 80)), 2e-2)
