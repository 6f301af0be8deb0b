"""`--precision bfloat16` narrows what can do with eight bits, and is verified against the float32 function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxship
from helpers import assert_close, call, export, module_of, quick, randn
from jaxship.formats import SavedModel, layout
from jaxship.hlo import branches

P = {"a": randn(8, 8) / 3, "b": randn(8, 8, seed=1) / 3, "rates": np.float32(10000.0 ** -np.linspace(0, 1, 8))[None]}
INPUTS = {"x": "f32[b,8]", "n": "i32[b,8]"}


def product_types(fn):
    """The types of each product's operands and result."""
    module = module_of(export(fn, INPUTS, P, precision="bfloat16"))
    on_cuda = branches.reachable(module, ("cuda", "cpu"), "cuda")
    products = [op for op in module.ops("stablehlo.dot_general") if op in on_cuda]
    return sorted(f"{op.operands[0].type.element_type}>{op.results[0].type.element_type}" for op in products)


def carried(p, x, n):
    return lax.fori_loop(0, 2, lambda _, state: (state[0] + jnp.cos(state[1]), x @ p["a"]), (x, x))[0]


def with_own_gradient(p, x, n):
    layer = jax.custom_vjp(lambda w, x: x @ w)
    layer.defvjp(lambda w, x: (x @ w, None), lambda _, g: (None, g))
    return lax.fori_loop(0, 2, lambda _, x: jax.checkpoint(layer)(p["a"], x), x)


@pytest.mark.parametrize(
    ("fn", "types"),
    [
        (lambda p, x, n: jax.nn.gelu(x @ p["a"]) @ p["b"], ["bf16>bf16", "bf16>f32"]),
        (lambda p, x, n: jax.nn.softmax(x @ p["a"]) @ p["b"], ["bf16>f32", "bf16>f32"]),
        (lambda p, x, n: (x * n + p["a"][n[:, 0]]) @ p["b"], ["bf16>f32"]),
        (lambda p, x, n: p["a"][n[:, 0]] @ p["b"], ["bf16>f32"]),
        (lambda p, x, n: jnp.sin(n * p["rates"]) @ p["b"], ["bf16>f32"]),
        (with_own_gradient, ["bf16>bf16"]),
        (lambda p, x, n: x[:, :1] @ p["rates"], ["f32>f32"]),
        (lambda p, x, n: jax.jit(jnp.sin)(2 * (x @ p["a"]) @ p["b"]), ["f32>f32", "f32>f32"]),
        (lambda p, x, n: jnp.exp(1j * (x @ p["a"])).real, ["f32>f32"]),
        (lambda p, x, n: jnp.tanh(lax.complex(x, x @ p["a"])).real, ["f32>f32"]),
        (lambda p, x, n: (lax.complex(x @ p["a"], x) * jnp.exp(1j * n)).real @ p["b"], ["bf16>bf16", "bf16>f32"]),
        (lambda p, x, n: jnp.sin(((x @ p["a"]).argmax(1) > 0).cumsum() * p["rates"][0, 1]), ["bf16>f32"]),
        (carried, ["f32>f32"]),
        (lambda p, x, n: jnp.tanh((n / 2) @ p["a"]) @ p["b"], ["bf16>f32", "f32>f32"]),
        (lambda p, x, n: jnp.concatenate([x[:, 4:], n[:, 4:]], 1) @ p["a"], ["f32>f32"]),
        (lambda p, x, n: x @ (jnp.arange(64.0).reshape(8, 8) + 1000), ["f32>f32"]),
        (lambda p, x, n: lax.scan(lambda _, row: (None, row @ p["a"]), None, n + 0.5)[1], ["f32>f32"]),
        (lambda p, x, n: x / jnp.sqrt(jnp.vecdot(x, x))[:, None], ["f32>f32"]),
        (lambda p, x, n: x @ jnp.ones((8, 1)), ["f32>f32"]),
        (lambda p, x, n: (1.0 - (n > 0)).T @ x, ["f32>f32"]),
        (lambda p, x, n: jax.nn.one_hot(n, 8) @ p["a"] @ p["b"], ["bf16>bf16", "bf16>f32"]),
        (lambda p, x, n: jnp.concatenate([x[:, 4:], n[:, 4:] > 0], 1) @ p["a"], ["bf16>f32"]),
        (lambda p, x, n: jnp.float32(n > 0).cumsum(0) @ p["a"], ["f32>f32"]),
        (lambda p, x, n: (n * jnp.float32(x > 0)) @ p["a"], ["f32>f32"]),
        (lambda p, x, n: jnp.where(n > 0, n, x) @ p["a"], ["f32>f32"]),
        (lambda p, x, n: x.at[:, 0].set(n[:, 0]) @ p["a"], ["f32>f32"]),
    ],
)
@quick
def test_which_products_are_narrowed(fn, types):
    assert product_types(fn) == types


def test_rotary_angles_keep_their_positions_and_the_probes_hold_the_float32_answer():
    def fn(p, x, position):
        return (jnp.tanh(x @ p["a"]) * jnp.sin(position[:, None] @ p["rates"])) @ p["b"]

    request = {"x": randn(3, 8), "position": np.float32([1001, 2003, 3005])}
    inputs = {"x": "f32[b,8]", "position": "f32[b]"}
    result = export(fn, inputs, P, precision="bfloat16", examples=[request], verify=True)
    assert_close(call(result, request), fn(P, **request), 0.02)
    assert 0 < result.drift["output_0"] < 0.02
    for probe in SavedModel(result).records(layout.PROBES):
        assert_close(probe.outputs, jax.jit(fn)(P, **probe.inputs), 1e-5)


def test_verification_refuses_a_model_that_needs_the_lost_bits():
    def fn(p, x):
        return (x + 1000) @ p["a"] - 1000 * p["a"].sum(0)

    with pytest.raises(jaxship.JaxshipError, match="but JAX gives"):
        export(fn, {"x": "f32[2,8]"}, P, precision="bfloat16", verify=True)


@pytest.mark.long
def test_near_ties_that_bfloat16_decides_do_not_fail_verification():
    def fn(p, x):
        best = (jnp.tanh(x @ p["a"]) @ p["b"]).argmax(1)
        return best, p["a"][best]

    assert export(fn, {"x": "f32[512,8]"}, P, precision="bfloat16", verify=True).verification


@pytest.mark.long
def test_8_bit_weights_are_not_held_to_the_tolerance_of_bfloat16():
    def fn(w, x):
        return (x + 30) @ w - 30 * jnp.asarray(randn(64, 64).sum(0))

    result = export(fn, {"x": "f32[2,64]"}, randn(64, 64), precision="bfloat16", weights_dtype="int8", verify=True)
    assert result.drift["output_0"] > 1
