"""Models really written by jax2tf, orbax-export, Keras and jax.export: today's here, and old ones in golden/peers."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax
from jax.experimental import jax2tf

import jaxship
from helpers import (
    DEFAULT,
    NEWEST,
    OLDEST,
    ROOT,
    TINY,
    assert_close,
    call,
    cli,
    cli_json,
    export,
    files,
    long,
    node_of,
    python,
    randn,
)
from jaxship.formats import SavedModel
from jaxship.runtime.process import RuntimeFailure

PEERS = sorted(path.parent for path in (ROOT / "golden/peers").glob("*/*/case.npz"))
W, X = randn(4, 4), randn(3, 4)


def runs(path, target, inputs):
    try:
        return bool(call(path, inputs, target=target))
    except RuntimeFailure:
        return False


def save(fn, shape=(None, 4), path="peer/1", **options):
    module = tf.Module()
    module.w, module.notes = tf.Variable(W), tf.saved_model.Asset(__file__)
    converted = jax2tf.convert(fn, polymorphic_shapes=[None, "b, ..." if shape[0] is None else None], **options)
    module.serve = tf.function(
        lambda x: converted(module.w, x), input_signature=[tf.TensorSpec(shape, name="x")], autograph=False
    )
    tf.saved_model.save(module, path, signatures=module.serve)
    return path


def solve(w, x):
    return {"y": lax.erf(jnp.linalg.solve(w, x.T).T)}


@pytest.mark.parametrize("path", PEERS, ids=lambda path: f"{path.parent.name}/{path.name}")
@pytest.mark.long
def test_old_peers_are_judged_as_they_run_and_can_be_mended(path):
    case = np.load(path / "case.npz")
    inputs, expected = ({k.partition("/")[2]: case[k] for k in case if k.startswith(side)} for side in ("in/", "out/"))
    target = NEWEST if "0.4.13" in str(path) else OLDEST
    verdict = jaxship.check(path, target=target, platforms="cpu")
    assert verdict.ok == runs(path, target, inputs) and verdict.retarget_would_mend != verdict.ok
    assert_close(call(jaxship.retarget(path, "m", target=target, platforms="cpu"), inputs), expected, 2e-4)


def test_retarget_changes_the_modules_and_keeps_everything_else():
    source = save(solve)
    graph = Path(source, "saved_model.pb")
    graph.write_bytes(graph.read_bytes() + b"\xfa\x7f\x06future")
    before = files(source)
    verdict = cli("check", source, "--target", "2.18", status=1).stdout
    assert all(
        text in verdict
        for text in ("version 10", "lapack_sgetrf_ffi", "test_foreign.py:", "-o BASE --target tf-2.18 would mend")
    )
    result = cli_json("retarget", source, "-o", "m", "--target", OLDEST, "--verify")
    assert "not compared" in result["notices"][-1] and result["verification"]["outcomes"][0]["status"] == "ran"
    after = files("m/1")
    assert files(source) == before and "fingerprint.pb" in before and "fingerprint.pb" not in after
    assert all(after[name] == before[name] for name in before if name.startswith(("assets", "variables")))
    assert after["saved_model.pb"].endswith(b"future") and jaxship.check("m", target=OLDEST).ok
    assert_close(call("m", x=X), solve(W, X))
    loaded = tf.saved_model.load("m/1")
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(loaded.serve(X)["y"])
    assert_close(tape.gradient(total, loaded.w), jax.grad(lambda w: solve(w, X)["y"].sum())(W), 1e-4)


@pytest.mark.parametrize(("target", "expected"), [(DEFAULT, False), ("tf-2.19", True)])
def test_newer_bytecode_of_old_ops_is_judged_by_its_source_locations(target, expected):
    before = jax.config.jax_export_calling_convention_version
    jax.config.update("jax_export_calling_convention_version", 9)
    try:
        source = save(lambda w, x: x + w[0], (3, 4), with_gradient=False)
    finally:
        jax.config.update("jax_export_calling_convention_version", before)
    assert jaxship.check(source, target=target).ok == runs(source, target, {"x": X}) == expected


def test_verify_compares_with_the_original_where_it_runs():
    result = jaxship.retarget(save(lambda w, x: jnp.tan(x @ w / 9)), "m", target=OLDEST, verify=True)
    assert [outcome.status for outcome in result.verification.outcomes] == ["passed"] and not result.notices


def every_kernel(w, x):
    x = jnp.asarray(x)
    a = x[:, :, None] * w + 3 * jnp.eye(4)
    z = a + 1j * w
    positive = z @ jnp.conj(z.mT)
    u, s, vh = jnp.linalg.svd(z[:, :3], full_matrices=False)
    values, vectors = jnp.linalg.eigh(positive, UPLO="U")
    return {
        "lu": jnp.linalg.inv(z),
        "cholesky": jnp.linalg.cholesky(positive),
        "qr": jnp.linalg.qr(a[..., :3])[0],
        "svd": (u * jnp.sqrt(s)[:, None]) @ vh,
        "values": jnp.linalg.svdvals(a),
        "eigh": (vectors * jnp.sqrt(values)[:, None]) @ jnp.conj(vectors.mT),
        "right": lax.linalg.triangular_solve(z, z[:, :2], transpose_a=True, conjugate_a=True),
        "tridiagonal": lax.linalg.tridiagonal_solve(x.at[:, 0].set(0), x + 5, x.at[:, 3].set(0), a),
        "random": jax.random.uniform(jax.random.key(1), x.shape),
    }


@pytest.mark.parametrize(("platform", "shape"), [long("cpu", (None, 4)), ("cuda", (None, 4)), long("cuda", (3, 4))])
def test_jaxlibs_kernels_are_replaced_and_a_platform_added(platform, shape):
    source = save(every_kernel, shape, native_serialization_platforms=[platform], with_gradient=False)
    result = jaxship.retarget(source, "m", platforms=["cpu"])
    assert result.stamp.platforms == tuple(dict.fromkeys([platform, "cpu"])) and "portable_svd" in result.passes
    assert_close(call(result, x=X), every_kernel(W, X), 1e-4)


@pytest.mark.long
def test_check_is_for_the_platform_that_you_serve_on():
    def fn(w, x):
        return lax.platform_dependent(x, cpu=jnp.negative, cuda=lambda y: jnp.linalg.solve(w, y.T).T)

    source = save(fn, native_serialization_platforms=["cuda", "cpu"], with_gradient=False)
    assert [jaxship.check(source, target="max", platforms=p).ok for p in ("cpu", "cuda", "rocm")] == [
        True,
        False,
        False,
    ]
    assert runs(source, NEWEST, {"x": X})
    with pytest.raises(jaxship.Refusal, match="separate code for cuda and cpu"):
        jaxship.retarget(source, "m", platforms="rocm")


def test_disabled_checks_are_kept_unless_changed():
    export(jnp.negative, {"x": "f32[b]"}, disabled_checks="platform", base="source")
    for checks, expected in ((None, [b"platform"]), ("shape_assertions", [b"shape_assertions"]), ("none", [])):
        assert (
            node_of(jaxship.retarget("source", "m", disabled_checks=checks)).attr["disabled_checks"].list.s == expected
        )


def test_retarget_replaces_the_kernels_of_general_eigenproblems():
    def fn(w, x):
        a = w + x[0]
        (values, vectors), (form, basis) = jnp.linalg.eig(a), lax.linalg.schur(a)
        parts = jnp.abs(a @ vectors - vectors * values), jnp.abs(vectors), basis @ form @ basis.T
        return 1 + jnp.stack([*parts, lax.linalg.hessenberg(a)[0], lax.linalg.tridiagonal(a)[0]])

    result = jaxship.retarget(save(fn, with_gradient=False), "m", target=OLDEST)
    assert_close(list(call(result, x=X).values()), [fn(W, X)], 1e-4)


def test_what_retarget_cannot_mend():
    def fn(w, x):
        return jax.ffi.ffi_call("lapack_sgelsd_ffi", jax.ShapeDtypeStruct((4, 4), np.float32))(jnp.linalg.inv(w + x[0]))

    checks = [jax.export.DisabledSafetyCheck.custom_call("lapack_sgelsd_ffi")]
    source = save(fn, with_gradient=False, native_serialization_disabled_checks=checks)
    model = SavedModel(source)
    for _, node in model.call_modules():
        del node.attr["disabled_checks"].list.s[:]
    Path(source, "saved_model.pb").write_bytes(model.proto.SerializeToString())
    verdict = cli_json("check", source, "--target", "max", status=1)
    assert all(text in verdict["error"] for text in ("cannot mend", "has no rewrite", "once the other problems"))
    assert "run jaxship retarget" not in verdict["error"] and verdict["kind"] == "jaxlib_kernel"
    assert "lapack_sgelsd_ffi" in cli("retarget", source, "-o", "m", status=1).stderr and not Path("m").exists()
    assert "never changed" in cli("retarget", source, "-o", f"{source}/inside", status=2).stderr


def test_check_sees_tensorflow_ops_and_missing_files():
    module = tf.Module()
    module.decode = tf.function(
        lambda x: tf.raw_ops.DecodeWebP(contents=x), input_signature=[tf.TensorSpec([], tf.string)]
    )
    tf.saved_model.save(module, "peer/1", signatures=module.decode)
    assert [(p.kind, p.oldest_target) for p in jaxship.check("peer").problems] == [("tensorflow_op", "tf-2.20")]
    cli("export", TINY, "-o", "m")
    os.remove("m/1/variables/variables.index")
    assert [problem.kind for problem in jaxship.check("m").problems] == ["broken_model"]


def test_orbax_export():
    from orbax.export import ExportManager, JaxModule, ServingConfig

    module = JaxModule(
        {"w": W}, lambda p, x: {"y": jax.nn.gelu(x @ p["w"], approximate=False)}, input_polymorphic_shape="b, ..."
    )
    ExportManager(
        module, [ServingConfig("serving_default", input_signature=[tf.TensorSpec([None, 4], name="x")])]
    ).save("peer")
    assert not jaxship.check("peer").ok
    assert_close(call(jaxship.retarget("peer", "m"), x=X), {"y": jax.nn.gelu(X @ W, approximate=False)})


def test_keras():
    import keras

    model = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(2, "gelu")])
    model(X)
    model.export("peer", verbose=False)
    assert [module["signatures"] for module in jaxship.inspect("peer")["modules"] if module["signatures"]] == [
        ["serving_default", "serve"]
    ]
    assert_close(call(jaxship.retarget("peer", "m", target=OLDEST), x=X), model(X))


def test_inspect():
    report = cli_json("inspect", save(solve), "--size", "b=100", "--stablehlo")
    served, gradient = sorted(report["modules"], key=lambda module: not module["signatures"])
    assert report["signatures"]["serving_default"]["inputs"] == {"x": "f32[in0_0,4]"} and report["targets"] == []
    assert [(weight["shape"], weight["bytes"]) for weight in report["weights"]] == [([4, 4], 64)]
    assert (served["stamp"]["platforms"], served["custom_calls"]["lapack_sgetrf_ffi"], gradient["signatures"]) == (
        ["cpu"],
        1,
        [],
    )
    assert "func.func public @main" in served["stablehlo"] and served["cost"]["bytes_accessed"] > 1600


def test_cost_comes_from_the_lowering_where_nothing_compiles():
    def fn(x):
        return jax.ffi.ffi_call("mine", x)(x @ x)

    export(fn, {"x": "f32[8,8]"}, disabled_checks="custom_call:mine")
    export(lambda x: x @ x, {"x": "f32[n,n]"}, buckets=False)
    costs = [
        jaxship.inspect(path, sizes=sizes)["modules"][0]["cost"] for path, sizes in (("m/1", {}), ("m/2", {"n": 8}))
    ]
    assert [cost["source"] for cost in costs] == ["lowering", "executable"]
    assert [cost["flops"] for cost in costs] == pytest.approx([1024, 1024], abs=2)
    assert "--size n=N" in cli("inspect", "m", "--cost", status=2).stderr


def test_inspect_checks_hashes_and_needs_no_tensorflow():
    cli("export", TINY, "-o", "m")
    code = (
        "import sys, jaxship; print(jaxship.inspect('m')['targets'][0], jaxship.check('m').ok, 'tensorflow' in "
        "sys.modules)"
    )
    assert python(code).split() == [DEFAULT, "True", "False"]
    data = Path("m/1/variables/variables.data-00000-of-00001")
    data.write_bytes(data.read_bytes()[::-1])
    assert data.name in cli("inspect", "m", status=1).stderr


@pytest.mark.long
def test_jax_export_files_in():
    def fn(x, *, shift):
        return solve(W, x + shift)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4", constraints=["b >= 2"]), np.float32)
    Path("f.bin").write_bytes(jax.export.export(jax.jit(fn))(spec, shift=np.float32(0)).serialize())
    assert cli_json("inspect", "f.bin")["signatures"]["serving_default"]["inputs"] == {
        "input_0": "f32[b,4]",
        "shift": "f32[]",
    }
    assert cli_json("check", "f.bin", status=1)["retarget_would_mend"]
    cli("export", "f.bin", "-o", "m", "--target", OLDEST, "--verify")
    cli("retarget", "f.bin", "-o", "m")
    for path in ("m/1", "m/2"):
        assert_close(call(path, input_0=X, shift=np.float32(1)), fn(X, shift=1))


def test_an_old_jax_export_file():
    case = np.load(ROOT / "golden/peers/jax-0.4.38/linear_algebra/case.npz")
    cli("export", ROOT / "golden/peers/jax-0.4.38/linear_algebra.jaxexport", "-o", "m")
    assert_close(call("m", input_0=case["in/x"]), {name[4:]: case[name] for name in case if name != "in/x"}, 2e-4)


def test_jax_export_files_and_stablehlo_out():
    from examples.tiny import apply, params
    from jaxship.hlo.stablehlo import Module

    cli("export", TINY, "-o", "f.jaxexport", "--format", "jax-export")
    assert_close(jax.export.deserialize(bytearray(Path("f.jaxexport").read_bytes())).call(X), apply(params, X))
    assert jaxship.check("f.jaxexport").ok
    cli("export", TINY, "-o", "f.mlirbc", "--format", "stablehlo", "--target", OLDEST)
    assert b"StableHLO_v0.14.0" in Path("f.mlirbc").read_bytes() and Module.from_bytecode(
        Path("f.mlirbc").read_bytes()
    ).ops("stablehlo.dot_general")
    assert "never overwritten" in cli("export", TINY, "-o", "f.mlirbc", "--format", "stablehlo", status=1).stderr
