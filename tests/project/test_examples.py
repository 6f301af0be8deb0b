"""The pretrained examples, against JAX and against what their original PyTorch models answer."""

import json
import os

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from helpers import ROOT, SPREAD, assert_close, beside_impatient_clients, call, cli, cli_json, send, serving
from jaxship.formats import layout
from jaxship.formats.reader import SavedModel

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


TOKENS = ["--input", "ids=i32[b,s]", "--input", "mask=i32[b,s]", "--constraint", "s <= 512"]


def data(name):
    return json.loads((EXAMPLES / f"data/{name}.json").read_text())


def arrays(values):
    return {key: np.array(value) for key, value in values.items()}


def assert_gives_the_reference(name, tolerance, *flags):
    answer = cli_json("run", "m", EXAMPLES / f"data/{name}_request.json", *flags)
    assert_close(arrays(answer), arrays(data(f"{name}_reference")), tolerance)


def over_rest(texts):
    with serving("m") as url:
        status, answer = send(f"{url}:predict", {"instances": texts})
    assert status == 200, answer
    return answer["predictions"]


def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    flags = ["--params", hf_hub_download(name, "model.safetensors"), *TOKENS, "--target", SPREAD[0], "--verify"]
    cli(
        "export",
        f"{EXAMPLES}/minilm.py:embed",
        "-o",
        "m",
        *flags,
        "--tokenizer",
        hf_hub_download(name, "tokenizer.json"),
    )
    for target in SPREAD:
        for probe in SavedModel("m").records(layout.PROBES):
            found = call("m", probe.inputs, target=target, signature=probe.signature)
            assert np.abs(found["embedding"] - probe.outputs["embedding"]).max() < 1e-5
    assert_gives_the_reference("minilm", 1e-5, "--signature", "ids")
    found = over_rest(["Ship it.", "The server is a year behind."])
    assert_close(np.array(found), np.array(data("minilm_reference")["embedding"]))


def test_batched_minilm_answers_text_beside_impatient_clients():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    flags = ["--params", hf_hub_download(name, "model.safetensors"), *TOKENS, "--bucket", "b=1,8", "--bucket", "s=16"]
    flags += ["--tokenizer", hf_hub_download(name, "tokenizer.json")]
    cli("export", f"{EXAMPLES}/minilm.py:embed", "-o", "m", *flags)
    assert b"BatchFunction" in SavedModel("m").file(layout.GRAPH).read_bytes()
    texts = ["Ship it.", "The server is a year behind."]
    expected = np.array(data("minilm_reference")["embedding"])
    orders = [[0], [1], [1, 0], [0, 1, 0]] * 25
    with beside_impatient_clients("m", {"text": np.array([b"Too late."], object)}) as post:
        responses = post([{"instances": [texts[row] for row in order]} for order in orders])
    for order, response in zip(orders, responses, strict=True):
        assert_close(np.array(response["predictions"]), expected[order])


def test_the_classifier_returns_its_label():
    wanted = ["model.safetensors", "vocab.txt", "config.json", "tokenizer_config.json"]
    files = [hf_hub_download("distilbert/distilbert-base-uncased-finetuned-sst-2-english", name) for name in wanted]
    folder = os.path.dirname(files[0])
    flags = ["--params", f"{folder}/model.safetensors", *TOKENS, "--tokenizer", folder]
    cli("export", f"{EXAMPLES}/sentiment.py:classify", "-o", "m", *flags, "--labels", f"label={folder}/config.json")
    found, reference = over_rest(data("sentiment_request")["text"]), data("sentiment_reference")
    assert [each["label"] for each in found] == reference["label"] == ["POSITIVE", "NEGATIVE"]
    assert_close(np.array([each["score"] for each in found]), np.array(reference["score"]))


def test_resnet18_takes_jpeg_bytes():
    cli(
        "export",
        f"{EXAMPLES}/resnet18.py:model()",
        "-o",
        "m",
        "--platform",
        "cpu",
        "--verify",
        "--example",
        EXAMPLES / "data/resnet18_request.json",
    )
    assert_gives_the_reference("resnet18", 1e-4)


def test_distilgpt2_continues_a_prompt():
    file = hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    cli("export", f"{EXAMPLES}/distilgpt2.py:model()", "-o", "m", "--tokenizer", file, "--decode", "tokens")
    expected = map(tokenizers.Tokenizer.from_file(file).compile().decode, data("distilgpt2_reference")["tokens"])
    assert over_rest(["The capital of France is", "Compilers are"]) == list(expected)


@pytest.mark.long
def test_the_examples_in_8_bits():
    def answer(name, source, *flags):
        request = EXAMPLES / f"data/{name}_request.json"
        cli("export", f"{EXAMPLES}/{name}.py:{source}", "-o", name, "--weights-dtype", "int8", *flags)
        return arrays(cli_json("run", name, request)), arrays(data(f"{name}_reference"))

    weights = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    found, reference = answer("minilm", "embed", "--params", weights, *TOKENS)
    assert (found["embedding"] * reference["embedding"]).sum(1).min() > 0.995
    assert SavedModel("minilm").file(layout.DATA).stat().st_size < 0.3 * os.path.getsize(weights)
    found, reference = answer("resnet18", "model()", "--example", EXAMPLES / "data/resnet18_request.json")
    np.testing.assert_array_equal(found["classes"][:, 0], reference["classes"][:, 0])
    found, reference = answer("distilgpt2", "model()")
    # The second prompt's fifth token is a near tie: 0.002 lies between its two best logits.
    np.testing.assert_array_equal(found["tokens"].flat[:20], reference["tokens"].flat[:20])
