"""A right model passes --verify where rounding decides, and a wrong one still fails."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxship
from helpers import export, long, randn
from jaxship.formats import SavedModel, layout


def fake_int8(x):
    scale = jnp.abs(x).max(-1, keepdims=True) / 127.5
    return jnp.clip(jnp.round(x / scale), -128, 127) * scale


def elsewhere(x, change):
    """The CUDA branch stands for a compiler that rounds differently, or for a fault."""
    return lax.platform_dependent(x, cpu=lambda y: y, default=change)


def quantized(loop, fault, weights, x):
    def layer(x, w):
        x = fake_int8(x)
        return jnp.tanh(elsewhere(x @ w, lambda y: y * fault)), None

    return lax.scan(layer, x, weights)[0] if loop else functools.reduce(lambda y, w: layer(y, w)[0], weights, x)


@pytest.mark.parametrize("loop", [long(False), True])
def test_int8_activations_that_tie_in_rounding(loop):
    options = {"inputs": {"x": "f32[b,16,32]"}, "params": randn(6, 32, 32) / 5, "verify": True}
    result = export(functools.partial(quantized, loop, np.float32(1 + 3e-7)), **options)
    assert result.verification.outcomes[1].max_error > 1e-3 and "near ties" in result.verification.outcomes[1].message
    assert jaxship.verify(result).ok
    assert SavedModel(result).signatures["serving_default"].accepted["output_0"].relative == 1e-4
    with pytest.raises(jaxship.VerificationError):
        export(functools.partial(quantized, loop, 1.05), **options)


def test_what_no_tie_reaches_keeps_the_usual_tolerance():
    def fn(x):
        return jnp.concatenate([fake_int8(jnp.sin(x)), elsewhere(jnp.sin(x), lambda y: y * 1.001)], 1)

    with pytest.raises(jaxship.VerificationError):
        export(fn, {"x": "f32[b,32]"}, verify=True)


def decoder(loop, change):
    """Token 3 is followed by 5 or 6, which nearly tie. Each of those leads on in its own way."""

    def following(table, token):
        return elsewhere(jnp.tanh(table[token]) * 1.1, change).argmax(-1)

    def scanned(table, first):
        return lax.scan(lambda token, _: (following(table, token),) * 2, first, length=12)[1].T

    def until_full(table, first):
        def turn(state):
            return state[0] + 1, state[1].at[state[0]].set(following(table, state[1][state[0] - 1]))

        return lax.while_loop(lambda state: state[0] < 12, turn, (1, jnp.zeros(12, jnp.int32).at[0].set(first)))[1]

    return scanned if loop == "scan" else jax.vmap(until_full, (None, 0))


@pytest.mark.parametrize("loop", ["scan", "while"])
@pytest.mark.parametrize("gap", [long(0), 2e-7])
@pytest.mark.long
def test_greedy_decoding_where_two_tokens_nearly_tie(loop, gap):
    table = np.zeros((16, 16), np.float32)
    table[np.arange(16), [1, 2, 3, 5, 0, 7, 11, 8, 9, 10, 7, 12, 13, 14, 15, 11]] = 0.9
    table[3, 6] = 0.9 - gap
    options = {"inputs": {"first": "i32[b]"}, "params": table, "verify": True, "examples": [{"first": [0, 7]}]}
    result = export(decoder(loop, lambda y: y.at[..., 6].mul(1 + 1e-6)), **options, store_examples=True)
    assert result.verification.outcomes[1].max_error >= 1 and jaxship.verify(result).ok
    slack = SavedModel(result).records(layout.PROBES)[0].slack["output_0"]
    assert not slack[1].any() and not slack[0, :3].any() and np.isinf(slack[0, 4:]).all()
    for fault in (lambda y: y.at[..., 2].mul(-1), lambda y: y.at[..., 9].mul(-1)):  # Before the tie, and beside it.
        with pytest.raises(jaxship.VerificationError):
            export(decoder(loop, fault), **options)


def test_a_tie_passes_through_labels_and_narrow_weights():
    def fn(w, x):
        logits = jnp.tanh(x @ w)
        return {"label": elsewhere(logits, lambda y: y.at[:, 1].add(1e-6 * jnp.abs(y[:, 1]))).argmax(1)}

    w = np.tile(randn(8, 1).round(), 2) * np.float32([1, 1.0001])  # The columns are equal only once they are narrow.
    result = export(fn, {"x": "f32[b,8]"}, w, labels={"label": ["a", "b"]}, weights_dtype="bfloat16", verify=True)
    assert result.verification.outcomes[1].max_error == np.inf
