"""--max-drift sees every row of a table and every way to call, and judges each output by its kind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxship
from helpers import cli, cli_json, export, long, quick, randn
from jaxship import Model, Signature

TABLE = randn(3000, 4)


def held_back(model, words, **options):
    with pytest.raises(jaxship.JaxshipError, match=words) as caught:
        jaxship.export(model, "m", platforms="cpu", **options)
    assert caught.value.kind == "drift"


def without_row(row):
    return np.where(np.arange(len(TABLE))[:, None] == row, 0, TABLE)


LOOKUPS = {
    "pooled": (lambda t, ids: t[ids].mean(1), {"ids": "i32[b,s]"}),
    "masked": (lambda t, ids, mask: (t[ids] * mask[..., None]).sum(1), {"ids": "i64[b,s]", "mask": "i32[b,s]"}),
    "hashed": (lambda t, ids: t[ids * 7 % 3000], {"ids": "i32[b]"}),
    "shifted": (lambda t, ids: t[ids - 100_000], {"ids": "i32[b]"}),
    "one at a time": (lambda t, i: jax.lax.dynamic_index_in_dim(t, i), {"i": "i32[]"}),
    "one-hot": (lambda t, ids: jax.nn.one_hot(ids, 3000) @ t, {"ids": "i32[b]"}),
    "columns": (lambda t, x: jnp.take(t, x[:, 0], 0) + jnp.take(t[:5], x[:, 1], 0), {"x": "i32[b,2]"}),
    "positions": (lambda t, x: x[..., None] + t[: x.shape[1]], {"x": "f32[b,s]"}, ["s <= 3000"]),
}


@pytest.mark.parametrize("name", [*list(LOOKUPS)[:3], *map(long, list(LOOKUPS)[3:])])
def test_one_lost_row_of_a_table_is_seen(name):
    fn, *inputs = LOOKUPS[name]
    for _ in range(2):
        jaxship.export(Model(fn, TABLE, *inputs), "m", platforms="cpu", max_drift=0)
    held_back(Model(fn, without_row(2345), *inputs), "moved by", max_drift=1e-3)


@pytest.mark.long
def test_the_examples_do_not_hide_the_rest_of_a_table_and_a_longer_one_is_no_drift():
    fn, inputs = LOOKUPS["pooled"]
    jaxship.export(Model(fn, TABLE, inputs), "m")
    held_back(Model(fn, without_row(2999), inputs), "moved by", max_drift=1e-3, examples=[{"ids": [[1, 2]]}])
    jaxship.export(Model(fn, np.concatenate([TABLE, -TABLE]), inputs), "m", max_drift=0)


def test_a_changed_default_is_seen():
    def model(scale):
        return Model(lambda x, scale: x * scale, inputs={"x": "f32[b]", "scale": "f32[]"}, defaults={"scale": scale})

    jaxship.export(model(1.0), "m")
    for examples in ([], [{"x": [1.0]}], [{"x": [1.0], "scale": 3.0}]):
        held_back(model(100.0), "moved by", max_drift=0.1, examples=examples)


def test_an_alias_that_leads_elsewhere_is_seen():
    def model(target):
        inputs = {"x": "f32[b]"}
        return Model(jnp.sin, inputs=inputs, signatures={"cos": Signature(jnp.cos, inputs)}, aliases={"wave": target})

    jaxship.export(model("cos"), "m")
    held_back(model("serving_default"), "signature 'wave' moved by", max_drift=0.1)


@pytest.mark.long
def test_a_fresh_key_is_compared_through_its_twin():
    def model(scale):
        return Model(lambda key, x: x + scale * jax.random.normal(key), inputs={"key": "key[]", "x": "f32[b]"})

    for _ in range(2):
        jaxship.export(model(1), "m", fresh_key="key", max_drift=0)
    held_back(model(2), "moved by", fresh_key="key", max_drift=0.01)


@pytest.mark.long
def test_integers_and_strings_drift_by_the_share_that_changes():
    def model(edge):
        return Model(
            lambda x: {"score": x - edge, "label": (x > edge) * 1, "id": (x > edge) * 900}, inputs={"x": "f32[b]"}
        )

    options = {"examples": [{"x": np.arange(10.0)}], "labels": {"label": ["low", "high"]}}
    jaxship.export(model(4.5), "m", **options)
    held_back(model(6.5), "output 'label' .* share of 0.2, .* 0.1", max_drift={"label": 0.1}, **options)
    held_back(model(6.5), "output 'score' .* moved by 2, .* 0.25", max_drift=0.25, **options)
    jaxship.export(model(6.5), "m", max_drift=[0.25, " score = 2.5"], **options)
    assert "error" not in cli_json("diff", "m/1", "m/2", "--max-drift", "0.5", "--max-drift", "score=3")
    assert "'score'" in cli_json("diff", "m/1", "m/2", "--max-drift", "score=1", status=1)["error"]


@pytest.mark.long
def test_items_that_nearly_tie_may_trade_places_but_no_others():
    def model(scores):
        def top(table, x):
            return dict(zip(("scores", "ids"), jax.lax.top_k(x * table, 2)))

        return Model(top, np.float32(scores), {"x": "f32[b,1]"})

    examples = [{"x": [[1.0]]}]
    jaxship.export(model([5, 4.999, 1, 0]), "m")
    held_back(model([4.999, 5, 1, 0]), "'ids'", max_drift={"ids": 0.1}, examples=examples)
    held_back(model([1, 0, 5, 4.999]), "'ids' .* share of 1", max_drift=0.1, examples=examples)
    jaxship.export(model([4.999, 5, 1, 0]), "m", max_drift=0.1, examples=examples)


@quick
@pytest.mark.parametrize(
    ("limits", "words"),
    [({"scor": 1}, "did you mean 'score'"), (["id=5"], "share that may change"), ([1, "2"], "two drift limits")],
)
def test_a_limit_that_would_check_nothing_is_an_error(limits, words):
    with pytest.raises(jaxship.UsageError, match=words):
        export(lambda x: {"score": x, "id": x.argmax()}, {"x": "f32[b]"}, max_drift=limits)


@quick
@pytest.mark.parametrize(
    ("old", "new", "breaking"),
    [
        (["b <= 64", "s <= 512"], ["b * s <= 4096"], True),
        (["b <= 64", "s <= 512"], ["b * s <= 32767"], True),
        (["b <= 64", "s <= 512"], ["b * s <= 32768"], False),
        (["b <= 64", "s <= 512"], ["b + s <= 575"], True),
        (["b <= 8", "s <= 8", "t <= 8"], ["b * s * t <= 511"], True),
        (["b + s <= 100"], ["b * s <= 2499"], True),
        (["b + s <= 100"], ["b * s <= 2500"], False),
        (["mod(s, 64) == 0", "s <= 1000", "b <= 2"], ["b * s <= 1900"], True),
        (["s <= 512", "t >= 500"], ["s <= t"], True),
        (["s <= 512", "t >= 512"], ["s <= t"], False),
        ([], ["b * s <= 1000000000"], True),
    ],
)
def test_a_new_constraint_between_dimensions_breaks_clients_unless_it_follows_from_the_old(old, new, breaking):
    for constraints in (old, old + new):
        export(jnp.negative, {"x": "f32[b,s,t]"}, constraints=constraints)
    cli("diff", "m/1", "m/2", "--no-run", status=int(breaking))
