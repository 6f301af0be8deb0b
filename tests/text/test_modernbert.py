"""The ModernBERT example, against what the model of `transformers` answers in PyTorch."""

import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import jaxship
from helpers import ROOT, cli

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"
NAME = "answerdotai/ModernBERT-base"


def test_modernbert_gives_the_published_models_embeddings():
    files = ["--params", hf_hub_download(NAME, "model.safetensors")]
    files += ["--tokenizer", hf_hub_download(NAME, "tokenizer.json")]
    shapes = ["--input", "ids=i32[b,s]", "--input", "mask=i32[b,s]", "--constraint", "s <= 128"]
    cli("export", f"{EXAMPLES}/modernbert.py:embed", "-o", "m", *files, *shapes, "--bucket", "b=2", "--bucket", "s=128")
    request = json.loads((EXAMPLES / "data/modernbert_request.json").read_text())
    reference = json.loads((EXAMPLES / "data/modernbert_reference.json").read_text())
    assert np.abs(jaxship.run("m", request)["embedding"] - reference["embedding"]).max() < 1e-5
