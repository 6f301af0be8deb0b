"""The primitives whose values at the edges need a lowering of ours, in the releases that get them wrong without."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxship
from helpers import DEFAULT, OLDEST, SPREAD, call, export, module_of, quick, runtime
from jaxship.formats.reader import SavedModel
from jaxship.jax_compat import lowering
from tools.conformance import edges, runner

CASES = {case.name: case for case in edges.cases()}


@pytest.mark.parametrize("name", ["erf", "digamma", "lgamma", "clamp", "min", "reduce_max", "cummin", "scatter_max"])
def test_edges_give_jaxs_answer(name):
    question = runner.Question(CASES[f"{name}_usual_edges"])
    model = SavedModel(export(question.case.fn, question.specs, target=OLDEST, half_io=True))
    assert question.grade(model, runtime(OLDEST)) == (runner.RIGHT, "")


@pytest.mark.parametrize("name", ["erf_narrow", "convert_element_type_usual"])
def test_narrow_types_run_on_the_oldest_target(name):
    question = runner.Question(CASES[f"{name}_edges"])
    model = SavedModel(export(question.case.fn, question.specs, target=OLDEST, half_io=True))
    assert question.grade(model, runtime(OLDEST)) == (runner.RIGHT, "")


def test_a_branch_returns_bfloat16_beside_its_float32_copy():
    def both(x):
        return x, jax.jit(lambda y: y.astype(np.float32))(x)

    def fn(x):
        half, whole = lax.cond(
            x.sum() > 0, lambda y: both(y * 2), lambda y: (-y, y * np.float32(2)), x.astype(jnp.bfloat16)
        )
        return half * whole

    result = export(fn, {"x": "f32[b]"}, target=OLDEST)
    assert call(result, x=np.float32([1, 3]))["output_0"].tolist() == [4, 36]
    assert "widen_by_bits" in result.passes


def test_erf_keeps_nan_on_the_default_target():
    assert np.isnan(call(export(lax.erf, {"x": "f32[b]"}, target=DEFAULT), x=np.float32([np.nan]))["output_0"])


@quick
def test_the_judge_of_edges_takes_each_element_alone():
    request, expected = {"float32": np.float32([[1], [2], [3]])}, {"float32": np.float32([1e30, 1e-30, np.nan])}
    for wrong in ([1e30, 0, np.nan], [1e30, 1e-30, 0], [np.inf, 1e-30, np.nan]):
        assert edges.mismatch({"float32": np.float32(wrong)}, expected, request)
    assert edges.mismatch(expected, expected, request) is None


@quick
def test_a_gpu_and_integers_get_no_guard():
    def fn(x):
        return lax.erf(x.astype(np.float32)).max(), jnp.maximum(x, x[::-1])

    assert "propagate_nan" not in export(fn, {"x": "f32[2]"}, platforms="cuda").passes
    assert not module_of(export(lambda x: fn(x)[1], {"x": "i32[2]"})).ops("stablehlo.select")


@quick
def test_a_plain_product_has_no_branch_on_the_platform():
    assert not module_of(export(lambda x: x @ x, {"x": "f32[2,2]"})).ops("stablehlo.case")


@pytest.mark.parametrize("target", ["tf-2.16", "tf-2.17"])
def test_float8_is_rounded_and_overflows(target):
    def fn(x):
        narrow = x.astype(jnp.float8_e4m3fn)
        return (narrow + narrow).astype(np.float32)

    found = call(export(fn, {"x": "f32[b]"}, target=target), x=np.float32([1.06, 400]))
    np.testing.assert_array_equal(found["output_0"], [2, np.nan])


@pytest.mark.parametrize(
    ("dtype", "platforms", "computed"), [("f16", "cpu", "f32"), ("f32", "cpu", "f64"), ("f32", "cpu,tpu", "f32")]
)
@quick
def test_lgamma_is_computed_one_size_up_where_there_is_one(dtype, platforms, computed):
    module = module_of(export(lax.lgamma, {"x": f"{dtype}[2]"}, platforms=platforms))
    own = lowering.has_own_rule(lax.lgamma_p, "cpu")
    assert {str(op.results[0].type.element_type) for op in module.ops("stablehlo.log")} == {computed if own else "f32"}


@quick
def test_a_narrow_product_keeps_jaxs_rule_for_each_platform():
    assert module_of(export(lambda x: x @ x, {"x": "f16[2,2]"})).ops("stablehlo.case")


@quick
def test_a_function_exported_for_one_platform_is_called_only_with_its_check_off():
    def calling(checks):
        inner = jax.export.export(jax.jit(jnp.sin), platforms=["cpu"], disabled_checks=checks)(np.float32([1, 2]))
        return export(inner.call, {"x": "f32[2]"})

    assert module_of(calling([jax.export.DisabledSafetyCheck.platform()])).ops("stablehlo.sine")
    with pytest.raises(jaxship.JaxshipError, match="platform"):
        calling([])


def test_clamp_keeps_its_bounds_and_nan():
    result = export(lambda x: lax.clamp(0.0, x, 1.0), {"x": "f32[4]"}, platforms="cpu")
    np.testing.assert_array_equal(call(result, x=np.float32([-1, 0.5, 2, np.nan]))["output_0"], [0, 0.5, 1, np.nan])


@pytest.mark.parametrize("target", SPREAD)
def test_a_bitcast_to_another_width_has_a_symbolic_shape(target):
    def fn(x):
        pieces = lax.bitcast_convert_type(x, jnp.uint8)
        halves = lax.bitcast_convert_type(x, jnp.int16)
        return pieces, halves, lax.bitcast_convert_type(pieces[..., ::-1], jnp.int32), x.view(jnp.int8).view(x.dtype)

    x = np.float32([[1.5, -2e30, np.inf], [-0.0, 3e-20, -7]])
    result = export(fn, {"x": "f32[b,s]"}, target=target)
    assert "bitcast_by_shifts" in result.passes
    for found, wanted in zip(call(result, x=x).values(), fn(jnp.asarray(x)), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
