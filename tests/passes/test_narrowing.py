"""Weights in 8 bits, and products at another precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxship
from helpers import OLDEST, assert_close, call, export, module_of, quick, randn, variables
from jaxship.formats import SavedModel

GRADES = np.geomspace(1e-3, 1e3, 96).astype("f4")
PARAMS = {"w": randn(96, 64) * GRADES[:, None], "b": randn(96), "small": randn(64, 8), "stack": randn(3, 64, 64) / 8}
PARAMS |= {"k": randn(96, 64, 1, 1) * GRADES[:, None, None, None], "gain": randn(64, 64)}
X = randn(5, 64)


@pytest.mark.parametrize(
    ("fn", "scales", "fold"),
    [
        (lambda p, x: (x @ p["w"].T + p["b"] * GRADES) / GRADES, [(1, 96)], True),
        (lambda p, x: x @ p["w"].T / GRADES, [(96, 1)], False),
        (lambda p, x: jnp.einsum("bi,hki->bhk", x, p["w"].reshape(8, 12, 64)) / GRADES.reshape(8, 12), [(96, 1)], True),
        (lambda p, x: lax.conv(x[..., None, None], p["k"], (1, 1), "SAME")[..., 0, 0] / GRADES, [(1, 1, 1, 96)], True),
        (lambda p, x: p["w"][x.argmax(1)] / jnp.asarray(GRADES)[x.argmax(1), None], [(96, 1)], True),
        (lambda p, x: lax.scan(lambda x, w: (x @ w, None), x, p["stack"])[0], [(3, 1, 64)], True),
        (lambda p, x: lax.fori_loop(0, 2, lambda _, x: x @ p["gain"] / 8, x), [(1, 64)], True),
        (lambda p, x: p["gain"][x.argmax(1)] @ p["gain"].T, [], True),
        (lambda p, x: x @ p["small"] + (x[:, None] * p["gain"]).sum((1, 2))[:, None], [], True),
    ],
)
@pytest.mark.long
def test_each_output_channel_has_a_scale(fn, scales, fold):
    result = export(fn, {"x": "f32[b,64]"}, PARAMS, weights_dtype="INT8", fold=fold, verify=True, examples=[{"x": X}])
    stored, exact = variables(result), jax.jit(fn)(PARAMS, X)
    assert [x.shape for name, x in stored.items() if name.endswith(":scale")] == scales
    assert sum(x.dtype == np.int8 for x in stored.values()) == len(scales)
    error = np.abs(call(result, x=X)["output_0"] - exact).max()
    assert error < 0.02 * np.abs(exact).max()
    assert result.drift == ({"output_0": pytest.approx(error, rel=0.05)} if scales else {})
    module = module_of(result)
    products = [*module.ops("stablehlo.dot_general"), *module.ops("stablehlo.convolution")]
    assert all(str(value.type.element_type) == "f32" for op in products for value in op.operands)


@pytest.mark.parametrize("odd", [np.inf, 1e4])
@quick
def test_a_weight_with_outliers_is_left_alone(odd):
    w = randn(512, 16)
    w[0] = odd
    result = export(lambda w, x: x @ w, {"x": "f32[b,512]"}, w, weights_dtype="int8", allow_non_finite=True)
    assert "outliers" in result.notices[0] and not any(":scale" in name for name in SavedModel(result).variables)


def network(p, x):
    x = lax.scan(lambda x, w: (jax.nn.softmax(x @ w) * 8, None), x @ p["gain"] / 8, p["stack"])[0]
    exact = jnp.dot(x, p["small"], precision="highest")
    return {"y": lax.conv(x[..., None, None], p["k"], (1, 1), "SAME")[..., 0, 0] / GRADES, "z": exact}


@pytest.mark.parametrize("target", [OLDEST, "max"])
def test_products_in_bfloat16_and_the_rest_in_float32(target):
    result = export(network, {"x": "f32[b,64]"}, PARAMS, precision="bfloat16", verify=True, target=target)
    module = module_of(result)

    def types(name, part):
        return sorted({str(getattr(op, part)[0].type.element_type) for op in module.ops(f"stablehlo.{name}")})

    assert types("dot_general", "operands") == ["bf16", "f32"] and types("convolution", "operands") == ["bf16"]
    assert types("exponential", "operands") == types("reduce", "operands") == ["f32"]
    assert 0 < result.drift["y"] < 0.2
    assert [name for name, x in variables(result).items() if x.itemsize == 4 and x.ndim > 1] == ["small"]
    assert_close(call(result, x=X), network(PARAMS, X), 0.1)


@quick
def test_the_highest_precision_reaches_every_product_and_keeps_the_tight_bound():
    default, highest = (export(network, {"x": "f32[b,64]"}, PARAMS, precision=p) for p in ("default", " Highest"))
    module = module_of(highest)
    products = [op for name in ("dot_general", "convolution") for op in module.ops(f"stablehlo.{name}")]
    assert len(products) == 4 and all("HIGHEST" in str(op.attributes["precision_config"]) for op in products)
    assert [bool(SavedModel(m).signatures["serving_default"].loosened_on_a_gpu) for m in (default, highest)] == [
        True,
        False,
    ]
    with pytest.raises(jaxship.UsageError, match="did you mean 'bfloat16'"):
        export(network, {"x": "f32[b,64]"}, PARAMS, precision="bfloat")
