"""Masked programs give JAX's unpadded answer, whatever their padding holds."""

import functools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from analysis import generated
from helpers import assert_close, call, export, line_of, long, quick, randn
from jaxship.capture.boundary import SYMBOLIC
from jaxship.core import dims
from jaxship.jax_compat import dimensions
from jaxship.passes import masking
from jaxship.passes.masking import interpreter, mapping
from jaxship.passes.masking.rooms import Rooms
from passes.padded_programs import MAPPED, MASKED, POISONS, Masked, W, answer, assert_starts_with, poisoned, routed

PROGRAMS = MAPPED | MASKED


def check(fn, lengths=(5,), poisons=POISONS):
    program = Masked(fn)
    for length in lengths:
        x = randn(2, length, 4)
        expected = answer(fn, x)
        for poison in poisons:
            assert_starts_with(program(poisoned(x, (3, 8, 4), poison), b=2, s=length), expected)


def check_by_row(fn, lengths=(5, 8, 4)):
    program = Masked(fn, "s", by_row=True)
    rows = [randn(1, length, 4) for length in lengths]
    expected = [answer(fn, row) for row in rows]
    for poison in POISONS:
        results = program(np.concatenate([poisoned(row, (1, 8, 4), poison) for row in rows]), s=lengths)
        for index, alone in enumerate(expected):
            assert_starts_with([result[index : index + 1] for result in results], alone)


@pytest.mark.parametrize("name", PROGRAMS)
def test_poison_in_the_padding_changes_nothing(name):
    check(PROGRAMS[name])


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_at_every_size_of_a_bucket(name):
    check(PROGRAMS[name], (3, 4, 6, 7, 8))


USUAL_BY_ROW = (
    "dynamic_slice",
    "dot_general",
    "top_k with NaN",
    "strided convolution",
    "a loop in a counted loop",
    "cond",
    "scatter-add",
)


@pytest.mark.parametrize("name", [name if name in USUAL_BY_ROW else long(name) for name in PROGRAMS])
def test_each_row_has_its_own_size(name):
    check_by_row(PROGRAMS[name])


@quick
@pytest.mark.parametrize("name", MAPPED)
def test_what_is_only_mapped_over_is_left_as_it_is(name):
    program = Masked(MAPPED[name], "s")
    assert program.masked.region is program.trace.region and program.masked.sizes == ()


# Without their rule these would never end, which is what the rule prevents, or only take longer.
BROKEN = sorted(set(MASKED) & set(interpreter.RULES) - {"while", "igamma", "cholesky", "lu_pivots_to_permutation"})


@pytest.mark.parametrize("name", [name if name in ("reduce_max", "rev", "gather") else long(name) for name in BROKEN])
def test_the_poison_shows_when_a_rule_is_broken(name, monkeypatch):
    monkeypatch.setitem(interpreter.RULES, name, mapping.unchanged)
    with pytest.raises(AssertionError):
        check(MASKED[name])


def chain(seed):
    """A few of the programs, one after the other, with each one's results folded back into its input's shape."""
    draw = random.Random(seed)
    names = [name for name in PROGRAMS if name not in ("while", "a loop on each turn")]
    links = [PROGRAMS[name] for name in draw.sample(names, 3)]

    def fold(x, link):
        for y in jax.tree.leaves(link(x)):
            y = jnp.tanh(jnp.nan_to_num(jnp.real(y).astype(x.dtype)))
            x = x + (y if y.shape == x.shape else y.reshape(y.shape[0], -1).mean(1)[:, None, None])
        return 2 * jnp.sin(x)

    return lambda x: functools.reduce(fold, links, x)


@pytest.mark.parametrize("seed", [0, 1, *map(long, range(2, 60))])
def test_chains_of_rules(seed):
    (check_by_row if seed % 2 else check)(chain(seed))


@pytest.mark.parametrize("seed", [*range(6), *map(long, range(6, 200))])
def test_generated_programs_that_mix_their_rows(seed):
    fn = generated.program(seed)
    try:
        program = Masked(fn, "b", spec="f32[b,2,3,2]", constraints=())
    except masking.NoRule as refusal:
        assert refusal.operation.primitive.name.startswith("random_")
        return
    x = randn(3, *generated.ROW)
    expected = answer(fn, x)
    for poison in POISONS:
        assert_starts_with(program(poisoned(x, (5, *generated.ROW), poison), b=3), expected)


def through_a_ref(x):
    held = jax.new_ref(x)
    held[...] += 1.0
    return held[...]


@quick
@pytest.mark.parametrize(
    ("fn", "verb"),
    [
        (lambda x: jnp.fft.fft(x, axis=1), "used by fft"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape[1:]), "in the shape of a random draw"),
        (lambda x: jnp.linalg.eigvalsh(x @ x.mT), "used by eigh"),
        (lambda x: jnp.linalg.svd(x @ x.mT), "used by svd"),
        (lambda x: lax.conv(x.mT, x[:1].mT, (1,), "SAME"), "the size of a window"),
        (lambda x: x.at[:, 0].apply(lambda y: y * x.shape[1]), "used as a number inside scatter"),
    ],
)
def test_what_has_no_rule_is_named_with_its_line(fn, verb):
    with pytest.raises(masking.NoRule) as raised:
        Masked(fn, "s")
    assert "s" in raised.value.variables and raised.value.verb == verb
    assert os.path.basename(raised.value.operation.location) == line_of(fn, 0)


@quick
def test_a_ref_is_not_padded_but_may_hold_what_was_masked():
    with pytest.raises(masking.NoRule):
        Masked(through_a_ref, "s")

    def fn(x):
        total = jax.new_ref(jnp.zeros(()))
        total[...] = x.mean()
        return x + total[...]

    check(fn)


@quick
@pytest.mark.parametrize(
    ("fn", "masks"),
    [
        (lambda x: jnp.tanh(jnp.exp(x) * 2 + x).sum(1), 1),
        (lambda x: (x.sum(1), (x * x).sum(1), (2 * x + x).mT.sum(2), x.mT @ x), 1),
        (lambda x: (x.sum(1), x.max(1), (x + 1).sum(1)), 3),
        (lambda x: (x @ W).sum(2), 0),
    ],
)
def test_a_mask_is_added_only_where_it_is_needed(fn, masks):
    assert Masked(fn, "s").count("select_n") == masks


@pytest.mark.long
def test_experts_take_only_true_positions():
    check(routed, (3, 5, 8))


@pytest.mark.long
def test_singular_vectors_stay_off_the_padding_where_columns_are_dependent():
    def fn(x):
        u, values, vh = jnp.linalg.svd(x.at[:, 1].set(x[:, 0]), full_matrices=False)
        return u.T @ u, (u * values) @ vh

    result = export(fn, {"x": "f32[n,3]"}, buckets={"n": [8]}, pad_values={"x": np.nan})
    for rows in (1, 2, 5):
        x = randn(rows, 3)
        assert_close(call(result, x=x), (np.eye(min(rows, 3)), x[:, [0, 0, 2]]))


@quick
def test_a_printed_scalar_does_not_keep_rows_from_having_their_own_sizes():
    def fn(x):
        jax.debug.print("{}", x.mean())
        return x.mean(1)

    assert Masked(fn, "s", by_row=True).masked.sizes == ("s",)


@quick
def test_a_size_has_64_bits_under_x64():
    def fn(x):
        return jnp.asarray(x.shape[1] ** 3)

    with jax.enable_x64(True):
        assert Masked(fn, "s", constraints=())(randn(1, 2048, 4), s=2000) == [2000**3]


@pytest.mark.long
def test_top_k_ranks_only_elements_however_much_room_its_count_has():
    def fn(x):
        return lax.top_k(x.mT - 9, x.shape[1] % 16)

    x = randn(1, 5, 4)
    program = Masked(fn, "s", constraints=["s % 16 <= s"])
    assert_starts_with(program(poisoned(x, (1, 8, 4), np.nan), s=5), answer(fn, x))


@quick
def test_the_rules_work_where_the_user_forbids_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert Masked(lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1), "s").masked.sizes == ("s",)


@quick
def test_a_branch_that_every_row_takes_stays_one_switch():
    def fn(x):
        def turn(y, choice):
            return lax.switch(choice, [jnp.sin, jnp.cos, jnp.tanh], y), None

        return lax.scan(turn, x, np.int32([2, 0]))[0].mean(1)

    assert Masked(fn, "s", by_row=True).count("cond") == 1
    check_by_row(fn, (5,))


@pytest.mark.long
@pytest.mark.parametrize(("edges", "levels"), [("SAME", 5), ("VALID", 2)])
def test_a_feature_map_is_flattened_with_no_more_room_than_its_bucket_gives(edges, levels):
    def fn(x):
        for _ in range(levels):
            x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2), (1, 2, 2), edges)
        return x.reshape(x.shape[0], -1)

    x = randn(1, 37, 70)
    padded = poisoned(x, (1, 96, 128), np.nan)
    results = Masked(fn, "hw", spec="f32[b,h,w]", constraints=("h >= 8", "w >= 8"))(padded, h=37, w=70)
    assert_starts_with(results, answer(fn, x))
    assert results[0].shape == jax.eval_shape(fn, padded).shape


SIZES = st.recursive(
    st.sampled_from(["s", "t", "n", "3"]),
    lambda sizes: st.one_of(
        st.builds("({} {} {})".format, sizes, st.sampled_from("+-*"), sizes),
        st.builds("{}({}, {})".format, st.sampled_from(["max", "min"]), sizes, sizes),
        st.builds("({} {} {})".format, sizes, st.sampled_from(["//", "%"]), st.sampled_from(["2", "3", "t", "-2"])),
    ),
    max_leaves=6,
)


@quick
@given(SIZES)
def test_a_room_holds_every_size_that_is_padded_to_it(text):
    size = dims.evaluate(text, dict(zip("stn", jax.export.symbolic_shape("s,t,n"))), SYMBOLIC)
    room = Rooms({"s", "t"}).of(size)
    for padded in ({"s": 4, "t": 6, "n": 2}, {"s": 7, "t": 1, "n": 9}):
        largest = dimensions.evaluate(room, padded.__getitem__, dims.INTEGERS)
        for s, t in np.ndindex(padded["s"], padded["t"]):
            assert dims.evaluate(text, padded | {"s": s + 1, "t": t + 1}) <= largest


@quick
def test_a_room_holds_a_quotient_whose_divisor_is_0_at_the_least_size():
    (s,) = jax.export.symbolic_shape("s")
    room = Rooms({"s"}).of(s // (s // 3))
    assert dimensions.evaluate(room, lambda _: 8, dims.INTEGERS) >= max(size // (size // 3) for size in range(3, 9))


@quick
def test_strided_windows_need_no_more_room_than_their_bucket_gives():
    def fn(x):
        for width, stride in ((2, 3), (5, 2), (3, 2)):
            x = lax.reduce_window(x, 0.0, lax.add, (1, width, 1), (1, stride, 1), "SAME")
        return x

    assert Masked(fn, "s")(randn(1, 48, 4), s=47)[0].shape == (1, 4, 4)
