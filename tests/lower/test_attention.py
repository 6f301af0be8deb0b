"""cuDNN attention, on a host that has none. The kernel itself cannot run here, so only its form is tested."""

import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.nn import functions

import jaxship
from helpers import DEFAULT, NEWEST, OLDEST, assert_close, call, cli, export, long, module_of, quick, randn, write
from jaxship.formats import SavedModel, stored
from jaxship.hlo import branches, cost, cudnn, parsing
from jaxship.jax_compat import mlir
from jaxship_versions import Stamp, all_targets, find_target
from passes import cuda_branch
from tools.probe import measure, programs

INPUTS = {"q": "bf16[b,t,4,8]", "kv": "bf16[b,s,2,8]", "n": "i32[b]"}
REQUEST = {"q": randn(2, 5, 4, 8), "kv": randn(2, 6, 2, 8), "n": np.int32([3, 5])}
OPTIONS = {
    "grouped": lambda q, kv, n: {},
    "causal": lambda q, kv, n: {"is_causal": True, "scale": 0.5},
    "lengths": lambda q, kv, n: {"query_seq_lengths": n, "key_value_seq_lengths": n + 1, "is_causal": True},
    "mask": lambda q, kv, n: {"mask": (jnp.arange(kv.shape[1]) < n[:, None])[:, None, None]},
    "bias": lambda q, kv, n: {"bias": jnp.sin(jnp.arange(kv.shape[1]) + jnp.arange(4.0)[:, None, None])},
    "window": lambda q, kv, n: {"local_window_size": (2, 0)},
    "residual": lambda q, kv, n: {"return_residual": True},
}


def attend(name, implementation="cudnn"):
    def fn(q, kv, n):
        return jax.nn.dot_product_attention(q, kv, -kv, **OPTIONS[name](q, kv, n), implementation=implementation)

    return fn


def expected(fn):
    result = jax.jit(fn)(*(x.astype(jnp.bfloat16) if x.ndim > 1 else x for x in REQUEST.values()))
    return jax.tree.map(lambda x: np.float32(x), result)


def kernels(path, platform):
    module = module_of(path)
    running = branches.reachable(module, ("cuda", "cpu"), platform)
    return [op for op in module.custom_calls(cudnn.PLAIN_CALL, cudnn.BIASED_CALL) if op in running], module


@pytest.mark.parametrize("name", OPTIONS)
def test_it_becomes_plain_operations_by_default(name):
    result = export(attend(name), INPUTS, target=OLDEST)
    assert "portable_attention" in result.passes and "--attention fused" in result.notices[0]
    for branch in ("cpu", "cuda"):
        assert_close(call(result, REQUEST, branch=branch), expected(attend(name, "xla")), 3e-2)


@pytest.mark.parametrize(
    ("name", "operands", "mask"),
    [
        ("grouped", 3, "NO_MASK"),
        ("causal", 3, "CAUSAL"),
        ("lengths", 5, "PADDING_CAUSAL"),
        *(long(name, 4, "NO_MASK") for name in ("mask", "bias", "window")),
    ],
)
def test_the_kernel_is_on_the_cuda_branch_alone_and_gets_static_shapes(name, operands, mask):
    result = export(attend(name), INPUTS, attention="fused", buckets=False)
    assert len(kernels(result, "cuda")[0]) == 1 and not kernels(result, "cpu")[0] and jaxship.check(result)
    assert "fused_attention" in result.passes and "portable_attention" not in result.passes
    assert_close(call(result, REQUEST), expected(attend(name, "xla")), 3e-2)

    (found,) = stored.modules(SavedModel(result))
    module, cuda = parsing.parse(found), Stamp(9, ("cuda", "other"), ())
    cost.specialize(module, stored.StoredModule("", b"", cuda, ()), [x.shape for x in REQUEST.values()])
    refined = type(module)(mlir.refine_shapes(module.mlir))
    (op,) = refined.custom_calls(cudnn.BIASED_CALL if operands == 4 else cudnn.PLAIN_CALL)
    assert len(op.operands) == len(op.attributes["operand_layouts"]) == operands
    assert [str(x.type) for x in op.results] == ["tensor<2x4x5x8xbf16>", "tensor<0xui8>"]
    assert operands != 4 or (op.operands[3].type.shape[2:], str(op.operands[3].type.element_type)) == ([5, 6], "bf16")
    assert json.loads(op.attributes["backend_config"].value)["cudnn_fmha_backend_config"]["mask_type"] == mask


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "residual"])
@pytest.mark.parametrize("mapped", [False, True])
@quick
def test_the_kernels_operands_mean_the_same_attention(name, mapped, monkeypatch):
    def call_with(implementation):
        fn = attend(name, implementation)
        return (lambda q, kv, n: jax.vmap(fn, (0, None, None))(jnp.stack([q, -q]), kv, n)) if mapped else fn

    monkeypatch.setitem(REQUEST, "kv", REQUEST["kv"][:, :5])
    _, region = cuda_branch.fused(call_with("cudnn"), INPUTS | {"kv": "bf16[b,t,2,8]"})
    assert len(cuda_branch.kernels(region)) == 1
    assert_close(cuda_branch.run(region, *REQUEST.values()), expected(call_with("xla")), 3e-2)


@pytest.mark.parametrize("target", all_targets(), ids=lambda target: target.name)
@quick
def test_the_kernel_is_written_only_with_fields_that_the_release_has(target):
    result = export(attend("causal"), INPUTS, attention="FUSED ", target=target.name)
    ops, _module = kernels(result, "cuda")
    assert bool(ops) == target.serving_gpu
    assert all(cudnn.fields(op) and cudnn.fields(op) <= target.attention_fields for op in ops)
    assert ("has cuDNN's call is" if ops else "tf-2.18 has it") in result.notices[0]


@pytest.mark.long
def test_what_the_kernel_does_not_take_stays_plain_and_gradients_work():
    def fn(x):
        def total(y):
            return jax.nn.dot_product_attention(y, y, y, implementation=implementation).astype(np.float32).sum()

        return total(x), total(x[..., :4].astype(jnp.bfloat16)), jax.grad(total)(x.astype(jnp.bfloat16))

    implementation = "cudnn"
    result = export(fn, {"x": "f32[b,3,2,8]"}, attention="fused", verify=True)
    assert not kernels(result, "cuda")[0] and "portable_attention" in result.passes
    implementation, x = "xla", randn(2, 3, 2, 8)
    assert_close(call(result, x=x), jax.tree.map(np.float32, fn(x)), 5e-2)


def test_verification_says_that_the_kernel_did_not_run_and_rows_can_be_padded():
    result = export(attend("lengths"), INPUTS, attention="fused", verify=True, buckets={"b": [4]})
    assert [outcome.status for outcome in result.verification.outcomes] == ["passed", "skipped"]
    assert result.padding == {"b": "proved", "s": "masked", "t": "masked"}


@quick
def test_a_source_file_may_call_its_model_while_it_is_imported():
    write(
        "model.py",
        """
        import jax, jax.numpy as jnp
        fn = jax.jit(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn"))
        fn(jnp.ones((1, 2, 1, 8), jnp.bfloat16))
        """,
    )
    assert (
        "fused_attention"
        in cli("export", "model.py:fn", "-o", "m", "--input", "x=bf16[1,2,1,8]", "--attention", "fused").stdout
    )
    assert "portable or fused" in cli("export", "model.py:fn", "-o", "m", "--attention", "flash", status=2).stderr


@quick
def test_jax_is_left_as_it_was_found_and_other_threads_see_no_change():
    own, inner, errors = functions.cudnn_dot_product_attention, jax.jit(attend("grouped")), []

    def outside():
        try:
            expected(inner)
        except RuntimeError as error:
            errors.append(str(error))

    def fn(q, kv, n):
        thread = threading.Thread(target=outside)
        thread.start()
        thread.join()
        return inner(q, kv, n)

    export(fn, {name: f"{'bf16' if x.ndim > 1 else 'i32'}{list(x.shape)}" for name, x in REQUEST.items()})
    outside()
    assert functions.cudnn_dot_product_attention is own and len(errors) == 2 and all("cuDNN" in e for e in errors)


@quick
def test_jaxs_own_call_is_refused_where_the_release_lacks_one_of_its_fields(monkeypatch, tmp_path):
    own = cudnn._config
    monkeypatch.setattr(cudnn, "_config", lambda *given: own(*given) | {"is_paged_attention": False})
    target = find_target(DEFAULT)
    measure.write(programs.CAPABILITIES["cudnn_attention"], tmp_path / "m", target.bytecode_version, 9, gpu=True)
    (problem,) = jaxship.check("m", target=DEFAULT).problems
    assert (problem.kind, problem.oldest_target) == ("kept_kernel", NEWEST) and jaxship.check("m", target=NEWEST)
    with pytest.raises(jaxship.Refusal, match=f"runs on {NEWEST}"):
        jaxship.retarget("m", "out", disabled_checks=f"custom_call:{cudnn.PLAIN_CALL}")


def test_attention_that_was_fused_unasked_is_not_moved_to_an_image_that_cannot_run_it():
    result = export(lambda x: jax.nn.dot_product_attention(x, x, x), {"x": "bf16[b,4,2,8]"}, target="tf-2.20")
    assert "fused_attention" in result.passes
    verdict = jaxship.check(result, target="tf-2.18")
    assert (verdict.problems[0].kind, verdict.problems[0].oldest_target) == ("old_cudnn", "tf-2.20")
    assert not verdict.retarget_would_mend
    assert "old_cudnn" not in [each.kind for each in jaxship.check(result, target="tf-2.18", platforms="cpu").problems]
    with pytest.raises(jaxship.Refusal, match=r"attention, in tensorflow/serving:2\.18.*gpu, needs cuDNN 9"):
        jaxship.retarget(result, "out", target="tf-2.18")
    assert jaxship.retarget(result, "out", target="tf-2.21").path
