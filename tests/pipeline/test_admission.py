"""What stops a checkpoint before it is published."""

import json
import os

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxship
from helpers import TINY, cli, cli_json, export, quick, randn, write
from jaxship.formats.storage.bases import destination
from jaxship.formats.storage.destination import Overtaken
from jaxship.pipeline import publishing

PARAMS = {"w": randn(4, 4), "b": randn(4), "unused": np.float32([np.nan])}
X = {"x": np.ones((2, 4), "f4")}


def version(fn=lambda p, x: {"y": x @ p["w"].T + p["b"]}, spec="f32[n,4]", changed=None, **options):
    return export(fn, {"x": spec}, PARAMS | (changed or {}), **options)


def rejected(kind, text, *arguments, **options):
    before = destination(options.get("base", "m")).numbers()
    with pytest.raises(jaxship.JaxshipError, match=text) as caught:
        version(*arguments, **options)
    assert caught.value.kind == kind and destination(options.get("base", "m")).numbers() == before


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.complex64])
@pytest.mark.parametrize("options", [{}, {"weights_dtype": "int8"}, {"examples": [X]}, {"format": "stablehlo"}])
@quick
def test_nan_in_a_weight_is_named(dtype, options):
    bad = {"w": np.where(np.eye(4, k=3), np.nan, PARAMS["w"]).astype(dtype)}
    rejected("non_finite", "NaN in weight 'w'", changed=bad, **options)
    assert not os.path.exists("m") and version(changed=bad, allow_non_finite=True, **options)


@quick
def test_nan_that_folding_makes_is_found():
    rejected("non_finite", "'b:sqrt', which is computed", lambda p, x: x * jnp.sqrt(p["b"]), changed={"b": -X["x"][0]})


@quick
def test_nan_that_folding_makes_and_where_discards_is_no_fault():
    for fn in (
        lambda p, x: jnp.where(x > 0, x + jnp.log(p["b"]), 0),
        lambda p, x: x + jnp.nan_to_num(jnp.log(p["b"]) + x),
    ):
        assert "fold_weights" in version(fn, changed={"b": np.float32([-1, 2, 2, 2])}).passes


@quick
@pytest.mark.parametrize(
    "options", [{}, {"weights_dtype": "int8"}, {"format": "stablehlo"}, {"examples": [{"i": [1]}]}]
)
@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_a_weight_that_has_overflowed_is_named_even_if_few_requests_reach_it(options, infinity):
    table = randn(900, 32)
    table[777, 3] = infinity
    with pytest.raises(jaxship.JaxshipError, match="infinity in weight 'table'") as caught:
        export(lambda p, i: jax.nn.standardize(p["table"][i]), {"i": "i32[b]"}, {"table": table}, **options)
    assert caught.value.kind == "non_finite" and not os.path.exists("m")


@quick
def test_an_infinity_that_is_a_mask_or_a_bound_is_no_fault():
    limits = {"b": np.float32([0, 1, 2, np.inf])}
    assert version(lambda p, x: jnp.minimum(x, p["b"]), changed=limits)
    assert version(lambda p, x: jax.nn.softmax(x - p["b"]), changed=limits)
    assert version(lambda p, x: jnp.log(jnp.minimum(x, p["b"]) - 5), changed=limits)  # NaN of the inputs' own making.


SMALL = np.float32([1, np.nan, 3, 4])


@quick
@pytest.mark.parametrize(
    ("fn", "scale", "words"),
    [
        (lambda p, x: x * p["scale"], np.nan, "NaN in weight 'scale'"),
        (lambda p, x: jnp.where(x > 0, x, x * p["scale"]), np.nan, "NaN in weight 'scale'"),
        (lambda p, x: jax.lax.fori_loop(0, 2, lambda _, y: y + float("nan"), x).argmax(1), 1.0, "constant NaN"),
        (lambda p, x: jnp.where(x > float("nan"), x, 0), 1.0, "constant NaN"),
        (lambda p, x: x + SMALL, 1.0, "closes over"),
        (lambda p, x: jax.jit(lambda y: y + SMALL * np.nan)(x), 1.0, "constant NaN"),
        (lambda p, x: jax.nn.softmax(x * p["scale"]), np.inf, "infinity in a constant"),
        (lambda p, x: jax.nn.softmax(x + np.nan_to_num(SMALL, nan=np.inf)), 1.0, "infinity in a constant"),
    ],
)
def test_a_python_float_or_a_small_array_that_has_diverged_is_found(fn, scale, words):
    rejected("non_finite", words, fn, changed={"scale": float(scale)})
    assert version(fn, changed={"scale": float(scale)}, allow_non_finite=True)


@quick
def test_nan_that_marks_a_gap_is_no_fault():
    def fn(p, x):
        def carry_forward(last, y):
            return y, jnp.where(jnp.isnan(last), y, last)

        lagged = jnp.concatenate([jnp.full_like(x[:, :1], jnp.nan), x[:, 1:]], 1)
        marked = jnp.where(x > 0, x, jnp.nan), jnp.where(x > 0, x, x * jnp.nan)
        return lagged, marked, x.var(1), jnp.nanmedian(x, 1), jax.lax.scan(carry_forward, jnp.nan, x[0])[1]

    assert version(fn)
    assert version(lambda p, x: x.std(), changed={"best loss": float("nan")})


def test_convert_runs_the_same_check():
    with pytest.raises(jaxship.JaxshipError, match="NaN in weight"):
        jaxship.tf.convert(lambda x: x + np.tile(SMALL, (8, 1)))(X["x"][0])
    assert np.isnan(jaxship.tf.convert(lambda x: x + SMALL, allow_non_finite=True)(X["x"][0])[1])


@quick
def test_answers_to_examples_are_finite_or_masked():
    first = jnp.arange(4) > 0
    for fn in (lambda p, x: x / (x - 1), lambda p, x: jnp.log(jax.nn.softmax(x) * first), lambda p, x: jnp.sqrt(-x)):
        rejected("non_finite", "'output_0' .* not finite on example 1", fn, examples=[X])
    assert version(lambda p, x: jnp.where(first, x, -jnp.inf), examples=[X])
    assert version(lambda p, x: x + p["b"], changed={"b": np.float32([0, 0, -np.inf, 0])}, examples=[X])


@quick
def test_a_breaking_version_is_not_published():
    version(fail_on_breaking=True)
    rejected("breaking", "clients of version 1 would break.*\n.*now fails", spec="f32[3,4]", fail_on_breaking=True)
    assert version(changed={"b": randn(4, seed=1)}, fail_on_breaking=True).model_version == 2
    os.remove("m/2/saved_model.pb")
    rejected("previous_version", "cannot compare with version 2", fail_on_breaking=True)


@pytest.mark.parametrize("base", ["m", "memory://models/drift"])
@pytest.mark.long
def test_drift_names_the_output_and_the_weights(base):
    version(max_drift=0, base=base)
    moved = {"b": PARAMS["b"] + np.float32(0.5), "w": PARAMS["w"] * np.float32(1.00001)}
    text = r"version 1, output 'y' .* moved by 0.5, .* 0.4\n.*most: 'b' by \d\d.*'w:transpose' by 0.00%"
    rejected("drift", text, changed=moved, max_drift=0.4, base=base)
    version(changed=moved, max_drift=0.6, base=base)
    assert cli_json("diff", f"{base}/1", f"{base}/2", "--max-drift", 0.4, status=1)["kind"] == "drift"
    assert "error" not in cli_json("diff", f"{base}/1", f"{base}/2", "--max-drift", 0.6)


def test_drift_is_measured_on_the_examples_and_never_assumed():
    version(lambda p, x: {"y": x})
    far = {"fn": lambda p, x: {"y": jnp.where(x > 500, 0, x)}, "max_drift": 0.1}
    rejected("drift", "moved by 1e\\+03", **far, examples=[{"x": 1000 * X["x"]}])
    rejected("drift", "cannot be measured", lambda p, x: {"z": x}, max_drift=1)
    rejected("usage", "from 0 up", max_drift=float("nan"))


@pytest.mark.parametrize("base", ["m", "memory://models/race"])
@pytest.mark.parametrize("number", [None, 9])
@quick
def test_an_export_that_is_overtaken_is_held_against_the_newcomer(base, number, monkeypatch):
    base, hold, raced = f"{base}{number}", publishing._hold_against, []
    version(spec="f32[3,4]", base=base)

    def overtaken(*arguments):
        hold(*arguments)
        if not raced:
            raced.append(True)
            version(base=base, fail_on_breaking=True)

    monkeypatch.setattr(publishing, "_hold_against", overtaken)
    with pytest.raises(jaxship.JaxshipError, match="clients of version 2 would break"):
        version(spec="f32[3,4]", base=base, fail_on_breaking=True, model_version=number)
    assert destination(base).numbers() == [1, 2]
    with pytest.raises(Overtaken), destination(base).opened(1, weights=True) as folder:
        destination(base).publish(folder, number, [1])


@pytest.mark.parametrize(
    ("arguments", "status", "kind"),
    [
        (["export", "bad.py:fn", "-o", "m", "--input", "x=f32[2]"], 1, "callback"),
        (["export", TINY], 2, "usage"),
        (["export", TINY, "-o", "m", "--max-drift", "far"], 2, "usage"),
        (["export", TINY, "-o", "bad.py/m"], 1, "failure"),
        (["targets", "--nonsense"], 2, "usage"),
        *(([name, "nowhere"], 2, "usage") for name in ("verify", "run", "inspect", "check", "bench")),
    ],
)
@quick
def test_every_failure_is_one_json_object(arguments, status, kind):
    write("bad.py", "import jax\ndef fn(x):\n    return jax.pure_callback(abs, x, x)")
    result = cli(*arguments, "--json", status=status)
    found = json.loads(result.stdout)
    assert list(found) == ["error", "kind", "location", "fix"] and found["kind"] == kind and result.stderr
    assert kind != "callback" or (found["location"].endswith("bad.py:3") and "JAX operations" in found["fix"])


@quick
def test_a_report_of_a_failure_is_that_one_object():
    write(f"{version().path}/assets.extra/tf_serving_warmup_requests", "changed")
    for command in ("inspect", "check", "versions"):
        assert cli_json(command, "m", status=1)["kind"] == "broken_model"
    assert cli_json("versions", "m", status=1)["fix"] == "jaxship rollback m"


@quick
def test_nan_in_a_weight_that_is_stored_as_its_bits():
    weight = {"b": np.float32([0, 1, np.nan, 2]).astype(ml_dtypes.float8_e4m3fn)}
    rejected("non_finite", "weight 'b'", lambda p, x: x + p["b"].astype(np.float32), changed=weight)
