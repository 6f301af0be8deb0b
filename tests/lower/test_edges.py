"""The primitives whose values at the edges need a lowering of ours, in the releases that get them wrong without."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from helpers import DEFAULT, OLDEST, call, export, module_of, quick, runtime
from jaxship.formats.reader import SavedModel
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
        assert edges.mismatch({"float32": np.float32(wrong)}, expected, request, "cpu")
    assert edges.mismatch(expected, expected, request, "cpu") is None


@quick
def test_a_gpu_and_integers_get_no_guard():
    def fn(x):
        return lax.erf(x.astype(np.float32)).max(), jnp.maximum(x, x[::-1])

    assert "propagate_nan" not in export(fn, {"x": "f32[2]"}, platforms="cuda").passes
    assert not module_of(export(lambda x: fn(x)[1], {"x": "i32[2]"})).ops("stablehlo.select")


@quick
def test_a_plain_product_has_no_branch_on_the_platform():
    assert not module_of(export(lambda x: x @ x, {"x": "f32[2,2]"})).ops("stablehlo.case")
