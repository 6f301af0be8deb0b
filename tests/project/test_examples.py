"""The pretrained examples, against JAX and against what their original PyTorch models answer."""

import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from helpers import ROOT, SPREAD, assert_close, call, cli, cli_json
from jaxship.formats import layout
from jaxship.formats.reader import SavedModel

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def assert_gives_the_reference(name, tolerance):
    answer, reference = (
        cli_json("run", "m", EXAMPLES / f"data/{name}_request.json"),
        json.loads((EXAMPLES / f"data/{name}_reference.json").read_text()),
    )
    assert_close(
        {key: np.array(value) for key, value in answer.items()},
        {key: np.array(value) for key, value in reference.items()},
        tolerance,
    )


def test_minilm():
    weights = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    flags = [
        "--params",
        weights,
        "--input",
        "ids=i32[b,s]",
        "--input",
        "mask=i32[b,s]",
        "--constraint",
        "s <= 512",
        "--target",
        SPREAD[0],
    ]
    cli(
        "export",
        f"{EXAMPLES}/minilm.py:embed",
        "-o",
        "m",
        *flags,
        "--verify",
        "--example",
        EXAMPLES / "data/minilm_request.json",
    )
    for target in SPREAD:
        for probe in SavedModel("m").records(layout.PROBES):
            assert np.abs(call("m", probe.inputs, target=target)["embedding"] - probe.outputs["embedding"]).max() < 1e-5
    assert_gives_the_reference("minilm", 1e-5)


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


def test_distilgpt2_generates():
    cli("export", f"{EXAMPLES}/distilgpt2.py:model()", "-o", "m")
    assert_gives_the_reference("distilgpt2", 0)
