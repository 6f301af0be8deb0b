"""The program as text, after each pass and stage."""

import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxship
from helpers import OLDEST, line_of, quick, randn
from jaxship.core.options import CompileOptions
from jaxship.core.problems import Refusal
from jaxship.hlo.stablehlo import Module
from jaxship.pipeline.compiling import compile_model, resolve_settings

pytestmark = quick
FOLDER = Path("dump")
INPUTS = {"x": "f32[b,4]"}
TABLE = randn(4, 4)


def layer(x, w):
    return jnp.tan(x @ (2 * w)), None


def layers(params, x):
    x = lax.scan(layer, x, params["stack"])[0]
    return lax.cond(x[0, 0] > 0, jax.nn.relu, lambda x: jax.jit(lambda x: x @ TABLE)(x).at[:, 0].add(1), x)


MODEL = jaxship.Model(layers, {"stack": randn(3, 4, 4)}, INPUTS)


def compiled(model=MODEL, folder=FOLDER):
    return compile_model(model, CompileOptions(resolve_settings(target=OLDEST), dump=folder), print)


def dumped():
    return {path.name: path.read_text() for path in sorted(FOLDER.iterdir())}


def stage(name):
    (path,) = FOLDER.glob(f"*-{name}.*")
    return path.read_text()


def test_there_is_a_numbered_file_for_each_pass_and_stage():
    compiled()
    assert [name.replace(".serving_default", "") for name in dumped()] == [
        "00-capture.txt",
        "01-drop_shardings.txt",
        "02-scan_indexed_layers.txt",
        "03-open_control_flow.txt",
        "04-restack_layers.txt",
        "05-unroll_blocks.txt",
        "06-lay_out_weights.txt",
        "07-fold_weights.txt",
        "08-absorb_transposes.txt",
        "09-flatten_weights.txt",
        "10-merge_products.txt",
        "11-unstack_layers.txt",
        "12-swap_operands.txt",
        "13-close_control_flow.txt",
        "14-widen_in_turn.txt",
        "15-pack_weights.txt",
        "16-lower.mlir",
        "17-rewrite.mlir",
        "18-judge.txt",
    ]
    assert "weight 'stack': float32[3,4,4]" in stage("capture")
    assert "weight 'stack:mul'" in stage("fold_weights")
    assert Module.from_text(stage("lower")).ops("stablehlo.tan")
    assert not Module.from_text(stage("rewrite")).ops("stablehlo.tan")
    assert f"{OLDEST} can run" in stage("judge")


def test_regions_are_indented_and_operations_have_their_lines():
    compiled()
    lines = stage("capture").splitlines()
    (scan,) = [line for line in lines if " = scan(" in line]
    (tan,) = [line for line in lines if " = tan(" in line]
    assert scan.startswith("  %") and "@'stack'" in scan
    assert tan.startswith("      %") and tan.endswith(line_of(layer, 1))
    assert "closed_over() weight='closed_over/1'" in stage("capture")


def test_the_text_is_the_same_each_time():
    compiled()
    first = dumped()
    jax.clear_caches()
    compiled()
    assert dumped() == first
    assert " at 0x" not in stage("capture")


def test_a_dump_changes_no_byte():
    plain = compiled(folder=None).entries["serving_default"]
    assert not FOLDER.exists()
    assert compiled().entries["serving_default"].judged.module == plain.judged.module


def test_any_signature_name_gives_files_of_its_own_inside_the_folder():
    names = ["../up", "a/b", "a_b", "A_b", "größe", "x" * 300, "x" * 301]
    compiled(jaxship.Model(jnp.sin, None, INPUTS, signatures=dict.fromkeys(names, jaxship.Signature(jnp.cos, INPUTS))))
    assert os.listdir() == [FOLDER.name]
    assert len({path.name.lower() for path in FOLDER.glob("00-capture.*")}) == len(names) + 1


def test_a_new_dump_removes_the_old_one_and_nothing_else():
    compiled(jaxship.Model(jnp.sin, None, INPUTS, signatures={"old": jaxship.Signature(jnp.cos, INPUTS)}))
    shutil.copy(FOLDER / "00-capture.old.txt", FOLDER / "00-capture.kept.txt")
    (FOLDER / "01-notes.txt").write_text("mine")
    compiled()
    assert [name for name in dumped() if "serving_default" not in name] == ["00-capture.kept.txt", "01-notes.txt"]


def test_a_file_of_the_users_is_not_overwritten():
    FOLDER.mkdir()
    (FOLDER / "00-capture.serving_default.txt").write_text("mine")
    with pytest.raises(jaxship.JaxshipError, match="cannot write the dump"):
        compiled()
    assert dumped() == {"00-capture.serving_default.txt": "mine"}


def test_a_refused_model_leaves_its_dump():
    def unknown(x):
        return jax.ffi.ffi_call("unknown_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    with pytest.raises(Refusal):
        compiled(jaxship.Model(unknown, None, {"x": "f32[4]"}))
    assert "cannot run" in stage("judge") and "unknown_kernel" in stage("judge")
