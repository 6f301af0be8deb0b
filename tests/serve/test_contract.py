"""`inspect --openapi` and `--request`, held against a real validator and against what the server does."""

import base64
import contextlib
from pathlib import Path

import jax.numpy as jnp
import jsonschema
import numpy as np
import openapi_spec_validator
import pytest

import jaxship
from helpers import ROOT, cli, cli_json, export, quick, write
from jaxship.formats import SavedModel, layout
from jaxship.runtime.process import Runtime
from jaxship.serve import trial_server
from jaxship.serve.host import Host

PREDICT = "/v1/models/m:predict"


def contract(path="m"):
    document = cli_json("inspect", path, "--openapi")
    openapi_spec_validator.validate(document)
    return document


def fits(document, part, body):
    schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
    return jsonschema.Draft202012Validator(schema).is_valid(body)


@contextlib.contextmanager
def agreeing(document):
    """A function that posts a body, checks that the contract foretold the outcome, and says if it was answered."""
    with contextlib.closing(Host(Path("m"), Runtime())) as host:
        client = trial_server.application("m", host, 2**20).test_client()
        for route in ("/v1/models/m", "/v1/models/m/metadata"):
            assert fits(document, document["paths"][route]["get"]["responses"]["200"], client.get(route).json)
        operation = document["paths"][PREDICT]["post"]

        def answers(body):
            response = client.post(PREDICT, json=body)
            assert fits(document, operation["responses"][str(response.status_code)], response.json), response.json
            assert fits(document, operation["requestBody"], body) == (response.status_code == 200), response.json
            return response.status_code == 200

        yield answers


def test_the_contract_takes_what_the_server_takes():
    def scaled(x, scale):
        return {"scaled": x * scale, "best": x.argmax(1)}

    signatures = {
        "sum / all": jaxship.Signature(lambda ids, keep: (ids * keep).sum(1), {"ids": "u8[b,2]", "keep": "bool[b,2]"}),
        "one": jaxship.Signature(jnp.negative, {"x": "i32[n]"}, ["n <= 2"]),
    }
    inputs = {"x": "f32[b,s]", "scale": "f32[]"}
    more = {"defaults": {"scale": 2}, "signatures": signatures, "aliases": {"same": "one"}}
    model = jaxship.Model(scaled, None, inputs, ["2 <= s <= 3"], **more)
    jaxship.export(model, "m", buckets=False, platforms="cpu")
    row = {"ids": [1, 2], "keep": [True, False]}
    good = [
        {"inputs": {"x": [[1, 2.5]], "scale": 1, "ignored": 0}},
        {"signature_name": "", "inputs": {"x": [[1, 2, 3]], "scale": 1}},
        {"signature_name": "sum / all", "instances": [row, row]},
        {"signature_name": "same", "instances": [1, 2]},
        {"signature_name": "one", "instances": [{"x": 1}]},
        {"signature_name": "one", "inputs": [1]},
    ]
    bad = [
        {"inputs": {"x": [[1, 2]]}},  # REST applies no default.
        {"inputs": {"x": [[1]], "scale": 1}},
        {"inputs": {"x": [[1, 2, 3, 4]], "scale": 1}},
        {"instances": [{"x": [1, 2], "scale": 1}]},
        {"instances": [row]},
        {"signature_name": "sum / all", "instances": [row | {"ids": [1, 256]}]},
        {"signature_name": "sum / all", "instances": [row | {"extra": 1}]},
        {"signature_name": "one", "instances": []},
        {"signature_name": "one", "instances": [1, 2, 3]},
        {"signature_name": "one", "inputs": [1.5]},
        {"signature_name": "one", "inputs": [1], "instances": [1]},
        {"signature_name": "other", "inputs": [1]},
    ]
    samples = [cli_json("inspect", "m", "--request", "--signature", name) for name in SavedModel("m").signatures]
    assert samples[0] == cli_json("inspect", "m", "--request") and samples[0]["inputs"]["scale"] == 2
    with agreeing(contract()) as answers:
        assert all(map(answers, good + samples)) and not any(map(answers, bad))


@pytest.mark.long
def test_a_text_model_has_a_request_of_text():
    vocabulary = write("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\nship\n")
    options = {"tokenizer": vocabulary, "labels": {"label_bytes": ["no", "yes"]}, "buckets": {"b": [4], "s": [8]}}
    export(lambda ids: {"label_bytes": ids.max(1) % 2}, {"ids": "i32[b,s]"}, None, ["s <= 8"], **options)
    request = jaxship.inspect("m", request=True)
    assert [type(text) for text in request["inputs"]["text"]] == [str]
    with agreeing(contract()) as answers:
        assert answers(request) and answers(jaxship.inspect("m", request=True, signature="ids"))
        assert answers({"instances": ["ship", {"b64": base64.b64encode(b"it").decode()}]})
        assert not answers({"instances": [1]})


@pytest.mark.parametrize(("method", "results"), [("regress", [0.5]), ("classify", [[["cat", 0.5], ["dog", 0.5]]])])
@quick
def test_a_signature_of_examples_has_its_route(method, results):
    model = SavedModel(export(jnp.negative, {"x": "f32[b]"}, buckets=False))
    route = f"/v1/models/m/versions/{{version}}:{method}"
    assert route not in contract()["paths"]
    model.meta.signature_def[method].CopyFrom(model.meta.signature_def["serving_default"])
    model.meta.signature_def[method].method_name = f"tensorflow/serving/{method}"
    (model.folder / layout.GRAPH).write_bytes(model.proto.SerializeToString())

    document = contract()
    operation = document["paths"][route]["post"]
    body = {"context": {"user": "a"}, "examples": [{"x": [1.0, 2.0], "image": {"b64": "YQ=="}}]}
    assert fits(document, operation["requestBody"], body | {"signature_name": method})
    assert not fits(document, operation["requestBody"], body)
    assert fits(document, operation["responses"]["200"], {"results": results})
    assert not fits(document, operation["responses"]["200"], {"results": [results]})


@quick
def test_what_rest_cannot_carry_is_refused():
    export(jnp.negative, {"x": "f16[b]"}, half_io=True, buckets=False)
    for flag in ("--openapi", "--request"):
        assert "use gRPC" in cli("inspect", "m", flag, status=1).stderr
    assert "one document" in cli("inspect", "m", "--openapi", "--request", status=2).stderr


@pytest.mark.long
def test_a_decoder_has_a_request_only_if_an_example_was_stored():
    import tensorflow as tf

    def decode(png):
        images = tf.map_fn(lambda one: tf.io.decode_png(one, 1), png, fn_output_signature=tf.uint8)
        return {"x": tf.cast(tf.reshape(images, [-1, 4]), tf.float32)}

    preprocess = jaxship.tf.Processor(decode, {"png": "string[n]"})
    model = jaxship.Model(jnp.negative, None, {"x": "f32[b,4]"}, preprocess=preprocess)
    example = {"png": np.array([tf.io.encode_png(np.ones((2, 2, 1), np.uint8)).numpy()], object)}
    jaxship.export(model, "m", examples=[example], buckets=False)
    assert "--store-examples" in cli("inspect", "m", "--request", status=1).stderr
    jaxship.export(model, "m", examples=[example], store_examples=True, buckets=False)
    with agreeing(contract()) as answers:
        assert answers(cli_json("inspect", "m", "--request"))


@pytest.mark.long
def test_every_frozen_artifact_has_a_valid_contract():
    folders = [file.parent for file in ROOT.glob("golden/**/saved_model.pb") if "rewrites" not in file.parts]
    assert len(folders) > 10
    for folder in folders:
        document = contract(folder)
        operation = next(item["post"] for item in document["paths"].values() if "post" in item)
        signature = next(iter(SavedModel(folder).signatures))
        assert fits(document, operation["requestBody"], jaxship.inspect(folder, request=True, signature=signature))
