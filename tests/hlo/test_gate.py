import os

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback

import jaxship
from helpers import OLDEST, assert_close, call, cli, export, line_of, python, quick, write
from jaxship.hlo.gate.findings import Candidate
from jaxship.hlo.gate.judge import judge
from jaxship.hlo.stablehlo import Module
from jaxship_versions.stamp import Stamp
from jaxship_versions.targets import find_target


def problems(fn, spec="f32[3,3]", **options):
    with pytest.raises(jaxship.Refusal) as raised:
        export(fn, {"x": spec}, **options)
    assert not os.listdir()
    return raised.value.problems


@quick
def test_every_problem_is_reported_at_once_with_its_line():
    def fn(x):
        a = jax.pure_callback(np.sin, x, x)
        b = jax.ffi.ffi_call("other", x)(x)
        c = jax.ffi.ffi_call("mine", x)(x)
        d = x.astype(jnp.int4) + 1
        io_callback(print, None, x, ordered=True)
        e = jax.pure_callback(np.cos, x, x)
        return a, b, c, d, e

    found = {(p.kind, os.path.basename(p.location), p.oldest_target) for p in problems(fn)}
    assert found == {
        ("callback", line_of(fn, 1), None),
        ("custom_call", line_of(fn, 2), None),
        ("custom_call", line_of(fn, 3), None),
        ("element_type", line_of(fn, 4), "tf-2.19"),
        ("callback", line_of(fn, 5), None),
        ("callback", line_of(fn, 6), None),
    }


@quick
def test_the_command_line_exits_1_and_names_each_signature():
    write(
        "model.py",
        """
        import jax, jaxship
        def fn(x):
            return jax.lax.scan(lambda c, y: (jax.pure_callback(abs, y, y), c), x[0], x)
        model = jaxship.Model(fn, inputs={"x": "f32[b]"}, signatures={"other": jaxship.Signature(fn, {"x": "f32[2]"})})
    """,
    )
    message = cli("export", "model.py:model", "-o", "m", "--target", "2.17", status=1).stderr
    assert message.startswith(
        "error: tf-2.17 cannot run signature 'serving_default'\n  model.py:4  jax.pure_callback calls back"
    )
    assert "signature 'other'" in message and "fix: " in message and not os.path.exists("m")


@quick
def test_a_problem_on_one_platforms_branch():
    def fn(x):
        return jax.lax.platform_dependent(x, cpu=jnp.negative, cuda=jax.ffi.ffi_call("mine", x))

    assert ["(on cuda)" in problem.message for problem in problems(fn)] == [True]
    assert export(fn, {"x": "f32[3,3]"}, platforms="cpu").model_version == 1


@quick
def test_an_op_newer_than_the_target_names_the_oldest_that_has_it():
    def fn(x):
        numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
        return jax.lax.approx_max_k(x, x.shape[0]), jax.lax.scatter_add(x[0], jnp.zeros((1, 1), int), x[0, :1], numbers)

    (problem,) = problems(fn, "f32[b,b+2]", target=OLDEST, buckets=False)
    assert (os.path.basename(problem.location), problem.oldest_target) == (line_of(fn, 2), "tf-2.17")


@quick
def test_an_attribute_that_the_targets_stablehlo_lacks():
    module = Module.from_text("""
        func.func @main(%x: tensor<2xf16>) -> tensor<f32> {
          %zero = stablehlo.constant dense<0.0> : tensor<f32>
          %sum = stablehlo.reduce(%x init: %zero) across dimensions = [0] : (tensor<2xf16>, tensor<f32>) -> tensor<f32>
            reducer(%a: tensor<f32>, %b: tensor<f32>) {
              %c = stablehlo.add %a, %b : tensor<f32>
              stablehlo.return %c : tensor<f32>
            } loc("net.py":7:1)
          return %sum : tensor<f32>
        }
    """)
    (problem,), bytecode = vars(judge(Candidate(module, Stamp(8, ("cpu",), ())), find_target(OLDEST))).values()
    assert (problem.kind, problem.location, problem.oldest_target, bytecode) == ("too_new", "net.py:7", "tf-2.16", b"")


@quick
def test_a_refusal_does_not_reuse_another_functions_lines():
    def first(x):
        return x.astype(jnp.int4) + 1

    def second(x):
        return x.astype(jnp.int4) + 1

    export(first, {"x": "f32[3,3]"}, target="max", base="../other")
    assert os.path.basename(problems(second)[0].location) == line_of(second)


@pytest.mark.long
def test_library_error_callbacks_name_the_setting_that_removes_them():
    def solve(x):
        return diffrax.diffeqsolve(diffrax.ODETerm(lambda t, y, _: -y), diffrax.Euler(), 0, 1, 0.1, x).ys

    for fn in (solve, lambda x: equinox.error_if(x, x.sum() < 0, "negative")):
        for problem in problems(fn):
            assert "EQX_ON_ERROR=nan" in problem.fix and "test_gate.py" in problem.location
    code = """
        import diffrax, jaxship
        def solve(x):
            return diffrax.diffeqsolve(diffrax.ODETerm(lambda t, y, _: -y), diffrax.Euler(), 0, 1, 0.1, x).ys
        jaxship.export(jaxship.Model(solve, inputs={"x": "f32[2]"}), "m")
    """
    python(code, env=os.environ | {"EQX_ON_ERROR": "nan"})
    assert_close(call("m", x=np.ones(2, np.float32)), np.full((1, 2), 0.9**10))


@quick
def test_checkify_must_be_functionalized():
    def fn(x):
        checkify.check(x.sum() > 0, "negative")
        return x

    assert [problem.kind for problem in problems(fn)] == ["checkify"]


@quick
def test_a_mutable_array_from_outside_is_refused():
    counter = jax.new_ref(jnp.zeros(()))

    def fn(x):
        counter[...] += 1
        return x * counter[...]

    with pytest.raises(jaxship.JaxshipError, match="keeps no state"):
        export(fn, {"x": "f32[]"})
