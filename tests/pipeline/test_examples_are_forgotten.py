"""An example is often real traffic. It checks the export, and reaches what is shipped only if that is asked for."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxship
from helpers import ROOT, assert_close, call, cli, cli_json, export, files, long, randn
from jaxship.formats import SavedModel, layout

SECRET = b"PATIENT-0042-SSN"
RECORD = {"x": np.frombuffer(SECRET, "u1")[None]}


def holders(folder):
    return sorted(Path(name).name for name, content in files(folder).items() if SECRET in content)


@pytest.mark.parametrize("options", [{}, {"verify": True}, {"verify": True, "buckets": {"b": [2]}, "max_drift": 0}])
@pytest.mark.long
def test_the_artifact_is_the_same_with_and_without_examples(options):
    def fn(x):
        return x.astype(jnp.float32).mean(1) * 1e-5

    plain, checked = (
        export(fn, {"x": "u8[b,s]"}, examples=each, base=str(len(each)), **options) for each in ([], [RECORD])
    )
    assert files(plain) == files(checked) and not holders(checked)
    assert not options or jaxship.verify(checked).outcomes[0].status == "passed"


def test_an_example_still_checks_the_export():
    def fn(x):
        return jax.lax.platform_dependent(x, cpu=jnp.abs, default=lambda y: jnp.where(y > 500, 0, jnp.abs(y)))

    with pytest.raises(jaxship.VerificationError):
        export(fn, {"x": "f32[b]"}, examples=[{"x": [1000.0]}], verify=True)


def test_stored_examples_warm_the_server_but_its_image_has_no_probes():
    result = export(lambda x: x.sum(1), {"x": "u8[b,16]"}, examples=[RECORD], verify=True, store_examples=True)
    assert holders(result) == ["jaxship_probes", "tf_serving_warmup_requests"]
    jaxship.deploy(["m", ROOT / "golden/formats/unguarded_batching"], "out")
    assert holders("out") == ["tf_serving_warmup_requests"] and not list(Path("out").rglob("jaxship_probes"))
    assert not any(SavedModel(copy).damaged_files() for copy in Path("out/image-models").iterdir())
    assert not SavedModel(result).damaged_files()
    assert (
        "no examples to store"
        in cli("export", ROOT / "examples/tiny.py:model", "-o", "t", "--store-examples", status=2).stderr
    )


def test_a_model_that_synthetic_inputs_do_not_suit_is_verified_on_its_examples_alone():
    example = {"a": np.eye(6, dtype=np.float32) + 0.1}
    result = export(
        lambda a: jnp.linalg.cholesky(a - 1.05 * jnp.eye(6)),
        {"a": "f32[6,6]"},
        examples=[example | {"a": 2 * example["a"]}],
        verify=True,
    )
    assert result.verification.outcomes[0].status == "passed" and "no stored probes" in result.notices[0]
    assert not SavedModel(result).has(layout.PROBES)


def parsing_model(weights):
    import tensorflow as tf

    def parse(record):
        return tf.ensure_shape(tf.io.parse_tensor(record[0], tf.int32), [None, None])

    processor = jaxship.tf.Processor(parse, {"record": "string[1]"})
    model = jaxship.Model(lambda w, ids: w[ids], weights, {"ids": "i32[b,s]"}, preprocess=processor)
    return model, {"record": [tf.io.serialize_tensor(np.frombuffer(SECRET, "u1").astype("i4")[None]).numpy()]}


@pytest.mark.parametrize("with_example", [True, long(False)])
def test_what_lies_behind_a_preprocessor_that_takes_no_synthetic_request_is_warmed(with_example):
    model, example = parsing_model(randn(300))
    options = {"buckets": {"b": [1, 2], "s": [16]}, "examples": [example] * with_example, "verify": True}
    result = jaxship.export(model, "m", **options)
    assert "only the function between them is warmed" in result.notices[0]
    saved = SavedModel(result)
    warmups = saved.records(layout.WARMUP)
    assert [probe.inputs["ids"].shape for probe in warmups] == [(1, 16), (2, 16), (2, 16), (1, 16)]
    assert_close(call(result, warmups[0].inputs, signature=warmups[0].signature), np.full((1, 16), randn(300)[1]))
    assert list(saved.signatures) == ["serving_default"]
    assert [(o.signature, o.status) for o in jaxship.verify(result).outcomes[:1]] == [
        ("serving_default (without its processors)", "passed")
    ]
    assert len(cli_json("bench", "m", "--seconds", 0.01)["shapes"]) == 2
    with pytest.raises(jaxship.JaxshipError, match="moved by"):
        jaxship.export(parsing_model(np.where(np.arange(300) == 299, 9, randn(300)))[0], "m", **options, max_drift=0.1)


@pytest.mark.long
def test_a_postprocessor_that_fails_on_synthetic_answers_does_not_fail_the_load():
    import tensorflow as tf

    checked = jaxship.tf.Processor(lambda outputs: tf.debugging.check_numerics(outputs["output_0"], "bad"))
    model = jaxship.Model(lambda x: jnp.log(x - 1), inputs={"x": "f32[b]"}, postprocess=checked)
    result = jaxship.export(model, "m", examples=[{"x": [5.0]}])
    for probe in SavedModel(result).records(layout.WARMUP):
        assert call(result, probe.inputs, signature=probe.signature)
    assert "only the function between them" in result.notices[0]
