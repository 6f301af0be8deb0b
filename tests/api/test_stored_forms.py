"""StableHLO files, early bytecode and models without signatures; and that `check` and `retarget` always agree."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf
from stored_cases import CASES, DOUBLE, X, early_bytecode, exported, per_platform, written
from tensorflow.compiler.tf2xla.python import xla

import jaxship
from helpers import DEFAULT, NEWEST, OLDEST, ROOT, assert_close, call, cli, export, long
from jaxship.formats import SavedModel
from jaxship.verification import accepted_requests

USUAL = ("resources", "export for two devices")
GOLDEN = sorted(path.parent for path in (ROOT / "golden").rglob("saved_model.pb"))
GOLDEN += sorted((ROOT / "golden").rglob("*.jaxexport"))


def agreed(path, target=DEFAULT):
    """The copy that `retarget` writes, or its refusal, either of which `check` must have foretold."""
    verdict = jaxship.check(path, target=target)
    try:
        result = jaxship.retarget(path, "m", target=target)
    except jaxship.JaxshipError as error:
        assert not verdict.ok and not verdict.retarget_would_mend and error.fix and not Path("m/1").exists()
        return error
    assert verdict.ok or verdict.retarget_would_mend
    return result


@pytest.mark.parametrize("name", [name if name in USUAL else long(name) for name in CASES])
def test_check_foretells_what_retarget_makes_of_a_file(name):
    case = written(name)
    result = agreed("model")
    if case.refusal:
        assert isinstance(result, jaxship.Refusal) and case.refusal in str(result)
        return
    answer = call(result, case.inputs)
    assert_close(answer, case.outputs)
    for key, expected in case.outputs.items():
        assert expected.dtype.kind == "f" or np.array_equal(answer[key], expected)


@pytest.mark.long
@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: str(path.relative_to(ROOT / "golden")))
def test_check_foretells_what_retarget_makes_of_a_frozen_model(path):
    result = agreed(path, OLDEST)
    assert isinstance(result, jaxship.Refusal) or jaxship.check(result, target=OLDEST).ok


@pytest.mark.long
def test_every_command_takes_a_stablehlo_file():
    case = written("JAX's text")
    report = jaxship.inspect("model", sizes={"b": 2})
    assert report["signatures"]["serving_default"]["inputs"] == {"input_0": "f32[in0_0,3]", "input_1": "f32[]"}
    assert NEWEST in report["targets"] and OLDEST not in report["targets"] and report["modules"][0]["cost"]["flops"]
    assert [outcome.status for outcome in jaxship.verify("model").outcomes] == ["passed", "passed"]
    assert_close(jaxship.run("model", case.inputs), case.outputs)
    assert "jaxship retarget" in cli("export", "model", "-o", "m", status=1).stderr


@pytest.mark.long
def test_named_platforms_say_which_branch_is_whose():
    Path("model").write_bytes(exported(per_platform, ("cpu", "cuda")).mlir_module_serialized)
    result = jaxship.retarget("model", "m", platforms="cpu,cuda")
    inputs = {"x": X, "shift": np.float32(0)}
    assert_close(call(result, inputs), -X)
    assert_close(call(result, inputs, branch="cuda"), np.sin(X))


@pytest.mark.long
def test_our_own_stablehlo_comes_back():
    export(lambda x: {"y": jnp.max(x, 1)}, {"x": "f32[b,3]"}, base="model", format="stablehlo")
    assert jaxship.check("model").ok
    result = jaxship.retarget("model", "m", platforms="cpu", verify=True)
    assert_close(call(result, input_0=X), {"y": X.max(1)})


@pytest.mark.long
def test_a_mistake_in_the_text_is_given_its_line():
    Path("model").write_text(DOUBLE.replace("%x, %x", "%x, %z"))
    assert "line 2: use of undeclared SSA value" in cli("check", "model", status=1).stderr
    Path("model").write_text(DOUBLE.replace("add %x, %x : ", "custom_call @mine(%x) : (tensor<4x3xf32>) -> "))
    assert [problem.location for problem in jaxship.check("model").problems] == ["model:2"]


@pytest.mark.parametrize("target", [DEFAULT, long(OLDEST), long(NEWEST)])
def test_early_bytecode_is_judged_as_it_runs(target):
    case = early_bytecode()
    wanted = list(case.outputs.values())
    types = {"Tout": [y.dtype for y in wanted], "Sout": [y.shape for y in wanted], "platforms": ["CPU"]}
    module = tf.Module()
    module.f = tf.function(
        lambda x: xla.call_module([], version=6, module=case.content, function_list=[], **types)[0] + x,
        autograph=False,
        input_signature=[tf.TensorSpec([], name="x")],
    )
    tf.saved_model.save(module, "peer", signatures=module.f)
    assert_close(call("peer", x=np.float32(0), target=target), wanted[0])
    assert jaxship.check("peer", target=target).ok


def save_functions():
    """Functions and no signature, as DeePMD-kit writes. The variables have one name, and different values."""
    module = tf.Module()
    module.scale = tf.Variable(2.0, name="w")
    module.inner = tf.Module()
    module.inner.shift = tf.Variable(5.0, name="w")
    offsets = tf.constant([1.0, 2.0, 3.0])
    square = jax2tf.convert(lambda x: x**2, polymorphic_shapes=["b, 3"])

    def energy(x, extra):
        return {"b": square(x) * module.scale + offsets, "a": extra["z"] * module.inner.shift - extra["y"]}

    specs = [tf.TensorSpec([None, 3]), {"z": tf.TensorSpec([], name="z"), "y": tf.TensorSpec([], name="y")}]
    module.inner.energy = tf.function(energy, autograph=False, input_signature=specs)
    module.cutoff = tf.function(lambda: tf.constant(6.0), autograph=False, input_signature=[])
    module.grow = tf.function(lambda: module.scale.assign_add(1.0), autograph=False, input_signature=[])
    tf.saved_model.save(module, "peer")


@pytest.mark.long
def test_functions_without_a_signature_are_mended_and_can_be_served():
    save_functions()
    verdict = jaxship.check("peer")
    assert verdict.retarget_would_mend and {problem.signature for problem in verdict.problems} == {"inner.energy"}
    result = jaxship.retarget("peer", "m")
    assert (
        list(SavedModel(result).signatures) == ["cutoff", "inner.energy"] and "changes a variable" in result.notices[0]
    )
    expected = {"a": np.float32(14), "b": 2 * X**2 + np.float32([1, 2, 3])}
    assert_close(call(result, x=X, y=np.float32(1), z=np.float32(3), signature="inner.energy"), expected)
    loaded = tf.saved_model.load("m/1")
    assert_close(loaded.inner.energy(X, {"y": 1.0, "z": 3.0}), expected)


@pytest.mark.long
def test_functions_without_a_signature_are_run_and_compared():
    save_functions()
    assert jaxship.run("peer", signature="cutoff", target=NEWEST) == {"output_0": 6}
    assert [outcome.status for outcome in jaxship.verify("peer", targets=NEWEST).outcomes] == ["ran", "ran"]
    result = jaxship.retarget("peer", "m", verify=True)
    assert [outcome.status for outcome in result.verification.outcomes] == ["passed", "passed"]
    assert [module["signatures"] for module in jaxship.inspect("peer")["modules"]].count(["inner.energy"]) == 1


@pytest.mark.long
def test_sizes_are_found_that_the_original_takes():
    module = tf.Module()
    convert = jax2tf.convert(jnp.sin, polymorphic_shapes=["b, 9"], with_gradient=False)
    module.cell = tf.function(
        lambda box: convert(tf.reshape(box, [tf.shape(box)[0], 9])),
        autograph=False,
        input_signature=[tf.TensorSpec([None, None, None])],
    )
    tf.saved_model.save(module, "peer")
    assert jaxship.verify("peer", targets=NEWEST).ok and not jaxship.verify("peer", targets=OLDEST).ok
    module.picky = tf.function(lambda x: tf.reshape(x, [77]), autograph=False, input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(module, "peer")
    result = jaxship.retarget("peer", "m", verify=True)
    assert [(outcome.signature, outcome.status) for outcome in result.verification.outcomes] == [("cell", "passed")]
    assert "[3, 3, 3]" in result.notices[-2] and "'picky' is not verified" in result.notices[-1]


def test_only_an_output_that_is_rounding_noise_gets_a_slack():
    outputs = {"noise": np.float64([1e-15, 0]), "small": np.float64([1e-15, 0]), "jumps": np.float64([1, 0])}
    nudged = {"noise": np.float64([0, -1e-15]), "small": outputs["small"], "jumps": np.float64([0, 1])}
    slack = accepted_requests._rounding_noise(outputs, nudged)
    assert list(slack) == ["noise"] and slack["noise"].max() < 1e-14


@pytest.mark.long
def test_a_model_with_nothing_to_call_is_damaged():
    shutil.copytree(ROOT / "golden/custom_calls/Qr/1", "peer")
    model = SavedModel("peer")
    model.meta.signature_def.clear()
    Path("peer/saved_model.pb").write_bytes(model.proto.SerializeToString())
    assert "a signature or a function to call" in str(agreed("peer"))
