"""The GPU command with the CPU for a device: a bundle runs with NumPy alone, and notices what is wrong."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import models
from helpers import DEFAULT
from jaxship import load_params
from jaxship.runtime.process import Runtime
from jaxship_versions import find_target
from tools.conformance import for_gpus
from tools.gpu import parts
from tools.gpu.bundle import Bundle

NUMPY_ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["jax", "ml_dtypes", "msgspec", "google", "tensorflow"]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.long
def test_a_bundle_runs_elsewhere_and_tells_right_from_wrong_from_late():
    bundle = Bundle(Path("bundle").absolute(), find_target(DEFAULT), "cpu")
    names = ["product_i8_i8_int32_64", "attention_fused_mask", "nan_without_guards", "algorithm_BF16_BF16_F32_X3"]
    checks = dict(parts.checks([case for case in for_gpus.cases() if case.name in names], bundle))
    (bundle.folder / checks[names[0]]["model"]["path"] / "saved_model.pb").write_bytes(b"damaged")
    for label, factor in (("near", 1.003), ("far", 1.1)):
        arrays = dict(np.load(bundle.folder / checks[names[3]]["requests"][1]))
        arrays |= {
            "out/output_0": arrays["out/output_0"] * np.float32(factor),
            "loose/output_0": 100 * arrays["tight/output_0"],
        }
        np.savez(bundle.folder / f"{label}.npz", **arrays)
        checks[label] = checks[names[3]] | {"requests": [f"{label}.npz"]}
    factored = dict(itertools.islice(parts.factorizations(bundle, [(2, 8, 8)]), 2))
    bundle.finish({"rewrites": checks, "kernels": dict(parts.attention(bundle, 8)), "linalg": factored})
    package = Runtime.of(DEFAULT).libraries()[0].parent
    done = subprocess.run(
        [sys.executable, "-c", NUMPY_ALONE, bundle.folder, "--tensorflow", package], capture_output=True
    )
    result = json.loads(done.stdout)
    expected = dict(zip([*names, "near", "far"], ["failed late", *["right"] * 3, "right within TF32", "wrong"]))
    assert {name: found["status"] for name, found in result["rewrites"].items()} == expected
    assert (done.returncode, result["ok"], result["device"]) == (1, False, "CPU")
    assert result["counts"]["linalg"] == {"right": 2}
    assert result["counts"]["kernels"] == {"right": 2}
    for row in result["kernels"].values():
        assert row["ratio"] == row["fused"]["ms"] / row["portable"]["ms"]


@pytest.mark.slow
@pytest.mark.parametrize("name", models.PRETRAINED)
def test_random_weights_have_the_real_shapes(name, tmp_path):
    real, made = load_params(models.weights_file(name, tmp_path)), models._shapes(name)
    assert {key: real[key].shape for key in made} == made
