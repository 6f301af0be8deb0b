"""Many small inputs and outputs cross to the module as a few arrays, and the signature stays as it is."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxship
from helpers import SPREAD, assert_close, call, export, node_of, quick, randn
from jaxship.core.specs import parse_spec
from jaxship.formats import SavedModel
from jaxship.runtime.process import RuntimeFailure

INPUTS = {
    **{f"id{index}": "i64[b]" for index in range(12)},
    **{f"count{index}": "f32[b]" for index in range(12)},
    "vector": "f32[b,3]",
    "grid": "f32[b,2,2]",
    "history": "i32[b,h]",
    "ages": "i32[b,h,2]",
}


def ranker(*inputs):
    *scalars, vector, grid, history, ages = inputs
    total = sum((index + 1) * x for index, x in enumerate(scalars))
    scores = {f"score{index}": total + index for index in range(5)}
    return scores | {
        "grid": grid.mT,
        "vector": -vector,
        "mean": history.mean(1),
        "ages": ages[:, ::-1],
        "first": history,
    }


def request(rows, length):
    arrays = {}
    for seed, (name, text) in enumerate(INPUTS.items()):
        spec = parse_spec(text)
        arrays[name] = (9 * randn(*spec.shape({"b": rows, "h": length}), seed=seed)).astype(spec.dtype)
    return arrays


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize("options", [{}, {"batching": False}, {"buckets": False}])
def test_a_ranker_takes_a_few_arguments(target, options):
    result = export(ranker, INPUTS, target=target, **options)
    node = node_of(result)
    assert len(node.attr["Tin"].list.type) <= 4 and len(node.attr["Tout"].list.type) == 2
    assert sorted(SavedModel(result).signatures["serving_default"].inputs) == sorted(INPUTS)
    arrays = request(3, 5)
    assert_close(call(result, arrays), ranker(*map(jnp.asarray, arrays.values())), 1e-4)
    with pytest.raises(RuntimeFailure, match="input grid must be"):
        call(result, arrays | {"grid": randn(3, 4)})


def test_inputs_with_defaults_are_joined_and_still_tell_requests_apart():
    inputs = {"x": "f32[b]", "p": "f32[]", "q": "f32[2]", "r": "f32[]", "flag": "bool[]"}
    defaults = {"p": 1, "q": [2, 3], "r": 4, "flag": True}
    model = jaxship.Model(lambda x, p, q, r, flag: x * p + q[1] * r * flag, inputs=inputs, defaults=defaults)
    result = jaxship.export(model, "m", buckets={"b": [2]}, verify=True)
    assert len(node_of(result).attr["Tin"].list.type) == 3 and SavedModel(result).manifest.batching == "enabled"
    assert_close(call(result, x=randn(3)), randn(3) + 12)
    assert_close(call(result, x=randn(3), r=np.float32(0)), randn(3))


@quick
def test_a_few_arrays_and_large_ones_cross_as_they_are():
    assert "join_small_arrays" not in export(lambda *xs: xs, dict.fromkeys("pqrs", "f32[b]")).passes
    assert "join_small_arrays" not in export(lambda *xs: xs, dict.fromkeys("pqrst", "f32[b,2000]")).passes
    assert "join_small_arrays" in export(lambda *xs: xs, dict.fromkeys("pqrst", "f32[b]")).passes
