"""One mask serves a whole softmax, and what only looks like one keeps all of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import SPREAD, call, export, quick, randn
from passes.padded_programs import POISONS, Masked, answer, assert_starts_with, poisoned


def powers(x, axis=1):
    return jnp.exp(x - x.max(axis, keepdims=True))


def by_hand(x):
    terms = powers(x)
    return terms / terms.sum(1, keepdims=True)


def divided_late(x):
    terms = powers(x)
    return terms.mT @ jnp.tanh(x) / terms.sum(1)[..., None]


def scores_masked_again(x):
    largest = x.max(1, keepdims=True)
    return x.sum(1), jnp.exp(x - largest).sum(1)


def powers_masked_again(x):
    terms = powers(x)
    least = terms.min(1)
    weights = terms / terms.sum(1, keepdims=True)
    return least, weights.sum(1), weights.prod(1), weights.mT @ x


def shifted_twice_used(x):
    shifted = x - x.max(1, keepdims=True)
    return shifted.sum(1), jnp.exp(shifted).sum(1)


def over_a_square(x):
    """The maximum goes back along the other axis, which has the same size."""
    scores = x @ x.mT
    return jnp.exp(scores - scores.max(2)[:, None, :]).sum(2)


def squared(x):
    weights = jax.nn.softmax(x @ x.mT)
    return weights @ weights, weights.mT @ weights, weights.sum((1, 2))


ONE_MASK = {
    "of JAX": lambda x: jax.nn.softmax(x, 1).sum(1),
    "by hand": lambda x: by_hand(x).mT.sum(2),
    "in 16 bits": lambda x: jax.nn.softmax(x.astype(np.float16), 1).astype(np.float32).sum(1).round(1),
    "undivided": lambda x: powers(x).sum(1),
}
OTHERS = {
    "attention": lambda x: jax.nn.softmax(x @ jnp.tanh(x).mT) @ jnp.tanh(x),
    "divided late": divided_late,
    "squared": squared,
    "scores masked again": scores_masked_again,
    "powers masked again": powers_masked_again,
    "shifted and used twice": shifted_twice_used,
    "over a square": over_a_square,
    "another maximum": lambda x: jnp.exp(jnp.nan_to_num(x, posinf=9, neginf=-9) - x.max(1, keepdims=True)).sum(1),
    "another sum": lambda x: (powers(x) / (0 * x).sum(1, keepdims=True)).sum(1),
    "along another axis": lambda x: powers(x, 2).sum(1),
    "that may be empty": lambda x: jax.nn.softmax(x[:, 3:], 1).mT @ x[:, 3:],
    "changed afterwards": lambda x: (jax.nn.softmax(x, 1) + 1).sum(1),
    "as booleans": lambda x: (by_hand(x).astype(bool)).astype(np.float32).sum(1),
}


def with_odd_columns(length):
    """The second row has a column of minus infinity, and columns with one NaN, one infinity and one of minus that."""
    x = randn(2, length, 4)
    x[1, :, 0] = -np.inf
    x[1, 0, 1:] = np.nan, np.inf, -np.inf
    return x


@pytest.mark.parametrize("name", [*ONE_MASK, *OTHERS])
def test_the_answer_is_jaxs_whatever_the_scores_and_the_padding_hold(name):
    fn = (ONE_MASK | OTHERS)[name]
    program = Masked(fn)
    for length in (3, 5):
        x = with_odd_columns(length)
        expected = answer(fn, x)
        for poison in POISONS:
            assert_starts_with(program(poisoned(x, (3, 8, 4), poison), b=2, s=length), expected)


@quick
@pytest.mark.parametrize("name", ONE_MASK)
def test_only_the_scores_are_masked(name):
    assert Masked(ONE_MASK[name], "s").count("select_n") == 1


@quick
def test_attention_masks_its_scores_and_its_values():
    assert Masked(OTHERS["attention"], "s").count("select_n") == 2


@pytest.mark.parametrize("target", SPREAD)
def test_each_releases_exponential_makes_the_padding_zero(target):
    def fn(x):
        return jax.nn.softmax(x, 1).mT @ jnp.ones_like(x)

    result = export(fn, {"x": "f32[b,s,4]"}, target=target, pad_values={"x": np.nan})
    x = with_odd_columns(5)
    np.testing.assert_allclose(call(result, x=x)["output_0"], fn(x), rtol=1e-5)
