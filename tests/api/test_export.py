import collections
import hashlib
import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxship
from helpers import (
    ROOT,
    SPREAD,
    TINY,
    assert_close,
    call,
    cli,
    cli_json,
    export,
    files,
    line_of,
    module_of,
    node_of,
    python,
    quick,
    randn,
    variables,
    write,
)
from jaxship.formats.stored import bytecode_version
from jaxship.runtime.process import RuntimeFailure
from jaxship_versions.targets import all_targets, version_tuple


def dense(params, x):
    return jax.nn.gelu(x @ params["w"] + params["b"], approximate=False)


PARAMS = {"w": randn(4, 3), "b": randn(3)}


@pytest.mark.parametrize("target", all_targets(), ids=lambda t: t.name)
def test_every_target_gives_jaxs_answer_under_a_true_stamp(target):
    result = export(dense, {"x": "f32[b,4]"}, PARAMS, target=target.name)
    assert_close(call(result, x=randn(5, 4)), dense(PARAMS, randn(5, 4)))
    node = node_of(result)
    assert (node.attr["version"].i, node.attr["platforms"].list.s) == (target.highest_version, [b"CUDA", b"CPU"])
    assert set(node.attr) <= target.op_attributes
    assert version_tuple(bytecode_version(node.attr["module"].s)) <= version_tuple(target.bytecode_version)
    assert ("jax.global_constant" in module_of(result).text()) == (target.highest_version >= 9)


@pytest.mark.parametrize("version", range(6, 11))
def test_every_serialization_version(version):
    result = export(dense, {"x": "f32[2,4]"}, PARAMS, target="max", serialization_version=version)
    assert node_of(result).attr["version"].i == version
    assert ("use_shardy_partitioner" in node_of(result).attr) == (version == 10)
    assert_close(call(result, x=randn(2, 4)), dense(PARAMS, randn(2, 4)))


def test_version_6_needs_the_users_own_opt_out():
    with pytest.raises(jaxship.Refusal, match="--disable-check shape_assertions"):
        export(dense, {"x": "f32[b,4]"}, PARAMS, serialization_version=6)
    assert not Path("m").exists()
    result = export(dense, {"x": "f32[b,4]"}, PARAMS, serialization_version=6, disabled_checks=["shape_assertions"])
    assert not module_of(result).custom_calls("shape_assertion")
    assert_close(call(result, x=randn(3, 4)), dense(PARAMS, randn(3, 4)))


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize("disabled", ["none", "platform", "shape_assertions", "custom_call:mine"])
def test_disabling_one_check_leaves_the_others_on(disabled, target):
    options = {"target": target, "disabled_checks": [disabled]}

    def outcome(action):
        try:
            action()
        except (RuntimeFailure, jaxship.Refusal) as error:
            return str(error)
        return "passes"

    def custom(name):
        return lambda x: jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype), custom_call_api_version=1)(x)

    cuda_only = export(jnp.negative, {"x": "f32[b]"}, platforms=["cuda"], **options)
    bounded = export(jnp.negative, {"x": "f32[b]"}, constraints=["b <= 2"], **options)
    assert node_of(bounded).attr["disabled_checks"].list.s == [disabled.encode()] * (disabled != "none")
    for check, failure, action in (
        ("platform", "not among the platforms", lambda: call(cuda_only, x=randn(2))),
        ("shape_assertions", "b <= 2", lambda: call(bounded, x=randn(3))),
        ("custom_call:mine", "custom call 'mine'", lambda: export(custom("mine"), {"x": "f32[2]"}, **options)),
        ("never", "custom call 'other'", lambda: export(custom("other"), {"x": "f32[2]"}, **options)),
    ):
        assert ("passes" if check == disabled else failure) in outcome(action)


def test_rocm_and_tpu_on_request():
    result = export(lambda x: jnp.linalg.inv(x), {"x": "f32[b,3,3]"}, platforms=["tpu", "rocm", "cpu"])
    assert node_of(result).attr["platforms"].list.s == [b"TPU", b"ROCM", b"CPU"]
    for branch in ("tpu", "rocm", "cpu"):
        assert_close(call(result, x=randn(2, 3, 3), branch=branch), np.linalg.inv(randn(2, 3, 3)), 1e-4)


def test_nested_and_named_inputs_and_outputs(target):
    pair = collections.namedtuple("pair", "low high")

    def fn(z, batch, unused):
        return {"sum": z - batch["b"][1], "more": {"pair": pair(batch["a"], 3), "list": [z, None, z.shape[0]]}}

    result = export(
        fn,
        {"z": "f32[n]", "batch": {"b": ["i8[]", "f32[n]"], "a": jax.ShapeDtypeStruct((2,), bool)}, "un used": "u16[m]"},
        target=target,
    )
    outputs = call(
        result,
        {
            "z": randn(3),
            "batch.b.0": np.int8(1),
            "batch.b.1": randn(3, seed=1),
            "batch.a": [True, False],
            "un used": np.ones(7, np.uint16),
        },
    )
    assert_close(
        outputs,
        {
            "sum": randn(3) - randn(3, seed=1),
            "more.pair.low": np.array([True, False]),
            "more.pair.high": 3,
            "more.list.0": randn(3),
            "more.list.2": 3,
        },
    )
    assert set(call(export(lambda x: (x, {"k": x}), {"x": "f32[]"}), x=np.float32(1))) == {"output_0", "output_1.k"}


def test_signatures_share_one_set_of_weights(target):
    model = jaxship.Model(
        dense,
        PARAMS | {"unused": randn(99), "text": np.array(["a"]), "config": "relu"},
        {"x": "f32[b,4]"},
        signatures={"back/ward": jaxship.Signature(lambda p, y: y @ p["w"].T, {"y": "f32[n,3]"})},
        aliases={"predict": "serving_default"},
    )
    result = jaxship.export(model, "m", target=target)
    assert set(variables(result)) == {"w", "b"}
    assert_close(call(result, y=randn(2, 3), signature="back/ward"), randn(2, 3) @ PARAMS["w"].T)
    assert_close(call(result, x=randn(2, 4), signature="predict"), dense(PARAMS, randn(2, 4)))


def test_bytes_are_reproducible_and_hold_no_local_path(tmp_path):
    code = (
        "import sys; from jaxship_cli.main import main; main(standalone_mode=False); assert 'tensorflow' not in "
        "sys.modules"
    )
    for seed, folder in enumerate(("first", "second")):
        Path(folder).mkdir()
        shutil.copy(ROOT / "examples/tiny.py", folder)
        arguments = "export", "tiny.py:model", "-o", "m", "--model-version", 5 + seed, "--bucket", "b=2,4", "--verify"
        python(code, *arguments, cwd=folder, env=os.environ | {"PYTHONHASHSEED": str(seed)})
    written = files("first/m/5")
    assert written == files("second/m/6")
    assert not any(
        text.encode() in content
        for text in (str(tmp_path), str(ROOT), "tiny.py", "site-packages")
        for content in written.values()
    )
    manifest = json.loads(written.pop("assets.extra/jaxship.json"))
    assert (manifest["format_version"], manifest["target"]) == (1, "tf-2.18")
    assert manifest["files"] == {
        name: {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)} for name, data in written.items()
    }


@pytest.mark.parametrize(
    ("fn", "fix"),
    [
        (lambda x: x + jnp.ones(512)[: x.shape[0]], "s <= 512"),
        (lambda x: x.reshape(-1, 4), "mod(s, 4) == 0"),
        (lambda x: jax.lax.top_k(x, 5), "s >= 5"),
        (lambda x: x if x.shape[0] > 8 else 1 / 0, "s >= 9"),
    ],
)
@quick
def test_a_symbolic_failure_names_the_line_and_a_constraint_that_works(fn, fix):
    with pytest.raises(jaxship.JaxshipError) as raised:
        export(fn, {"x": "f32[s]"})
    assert line_of(fn, 0) in str(raised.value) and f"--constraint '{fix}'" in str(raised.value)
    assert export(fn, {"x": "f32[s]"}, constraints=[fix]).model_version == 1


@pytest.fixture
def project():
    write(
        "pkg/net.py",
        """
        import jaxship
        print("importing")
        def apply(params, x): return {"y": x @ params["dense.w"]}
        def make(): return jaxship.Model(lambda x: -x, inputs={"x": "f32[b]"})
        def crash(x): raise ValueError("no good")
        number = 3
    """,
    )
    write("broken.py", "x = 1\nimport missing_module")
    write("syntax.py", "def f(:")
    save_file({"dense.w": PARAMS["w"]}, "w.safetensors")
    np.savez("w.npz", **{"dense.w": PARAMS["w"], "names": np.array([{"never": "unpickled"}])})
    for name in ("w.safetensors", "w.npz"):
        Path(f"cut{Path(name).suffix}").write_bytes(Path(name).read_bytes()[:-9])
    Path("file").touch()


@pytest.mark.parametrize(("source", "weights"), [("pkg/net.py:apply", "w.safetensors"), ("pkg.net:apply", "w.npz")])
def test_command_line(project, source, weights, monkeypatch):
    monkeypatch.syspath_prepend(".")
    result = cli_json("export", source, "-o", "m", "--params", weights, "--input", " x = Float32[b, 4]")
    assert (result["path"], result["model_version"], result["target"]) == ("m/1", 1, "tf-2.18")
    assert_close(call("m", x=randn(2, 4))["y"], randn(2, 4) @ PARAMS["w"])
    assert "m/2" in cli("export", "pkg/net.py:make()", "-o", "m").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (f"{TINY} --target 2.81", 2, "newer than"),
        (f"{TINY} --disable-check shape_assertion", 2, "did you mean 'shape_assertions'"),
        (f"{TINY} --platform cude", 2, "did you mean 'cuda'"),
        (f"{TINY} --input x", 2, "NAME=DTYPE[DIMS]"),
        (f"{TINY} --input x=f32[b", 2, "input 'x'"),
        (f"{TINY} --input x=f32[b,5]", 1, "tiny.py:"),
        (f"{TINY} --model-version -1", 2, "whole number"),
        (f"{TINY} --example nothing.npz", 2, "does not exist"),
        (f"{TINY} -o file/m", 1, "cannot write to file/m"),
        (f"{TINY} -o file", 1, "not a folder"),
        ("pkg/nett.py:apply", 2, "did you mean 'net.py'"),
        ("pkg/net.py:aply", 2, "did you mean 'apply'"),
        ("pkg/net.py", 2, "file.py:name"),
        ("pkg/net.py:number", 2, "got int"),
        ("nopkg.net:apply", 2, "no module"),
        ("broken.py:f", 1, "broken.py:2  ModuleNotFoundError"),
        ("syntax.py:f", 1, "syntax.py:1  SyntaxError"),
        ("pkg/net.py:crash --input x=f32[]", 1, "net.py:6  ValueError: no good"),
        ("pkg/net.py:apply --input x=f32[b,4]", 1, "fn(params, *inputs)"),
        ("pkg/net.py:apply --params w.safetensor", 2, "did you mean 'w.safetensors'"),
        ("pkg/net.py:apply --params cut.safetensors", 1, "truncated"),
        ("pkg/net.py:apply --params cut.npz", 1, "truncated"),
    ],
)
@quick
def test_bad_input_gets_one_message_and_writes_nothing(project, arguments, status, message):
    result = cli("export", "-o", "out/m", *arguments.split(), status=status)
    assert message in result.stderr and result.stderr.count("error:") == 1
    assert not result.stdout and not Path("out").exists()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: None, "no arrays"),
        (lambda x: {"a": "text"}, "not an array"),
        (lambda x: {"a.b": x, "a": {"b": x}}, "both named"),
    ],
)
@quick
def test_outputs_that_a_signature_cannot_have(fn, message):
    with pytest.raises(jaxship.JaxshipError, match=message):
        export(fn, {"x": "f32[]"})


def test_a_flag_can_fix_a_dimension_that_the_model_constrains():
    write("net.py", 'import jaxship; model = jaxship.Model(abs, inputs={"x": "f32[b,s]"}, constraints=["s <= 9"])')
    cli("export", "net.py:model", "-o", "m", "--input", "x=f32[b,4]")
    assert_close(call("m", x=randn(2, 4)), abs(randn(2, 4)))
