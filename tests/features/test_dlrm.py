import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxship
from examples import dlrm
from helpers import ROOT, assert_close, cli, send, serving


@pytest.mark.long
def test_the_guide_goes_from_the_checkpoint_to_a_request():
    shutil.copy(ROOT / "pyproject.toml", ".")
    shutil.copytree(ROOT / "examples", "examples")
    dlrm.write_checkpoint(Path("weights/dlrm"), entries=100)
    cli("export", "dlrm", "--bucket", "b=2")

    (body,) = re.findall(r":regress -d '(.*?)'", (ROOT / "docs/rankers.md").read_text(), re.DOTALL)
    with serving("models/dlrm") as url:
        status, response = send(f"{url}:regress", body.encode())
    params = load_file("weights/dlrm/model.safetensors")

    def click(c1, history):
        columns = {name: np.zeros(1, np.int32) for name in dlrm.CATEGORIES + dlrm.NUMBERS}
        columns |= {"c1": np.int32([c1]), "c2": np.int32([40]), "n1": np.float32([3]), "history": np.int32([history])}
        return dlrm.apply(params, *columns.values())["click"]

    assert status == 200
    assert_close(np.float32(response["results"]), np.concatenate([click(7, [3, 9]), click(8, [])]))
    assert jaxship.inspect("models/dlrm")["signatures"]["examples"]["outputs"] == {
        "click": "f32[b]",
        "key": "string[b]",
    }
