"""`bench` sends the sizes that clients would, and `inspect` says what padding them costs."""

import jax.numpy as jnp
import pytest

from helpers import cli, cli_json, export, quick, write
from jaxship.core import samples
from jaxship.formats import SavedModel, layout, stored_buckets
from jaxship.formats.manifest import SignatureInfo
from jaxship.serve import bench_requests
from jaxship.serve.compiles import CompileCounter


def mix(inputs, constraints=(), **options):
    model = SavedModel(export(jnp.negative, inputs, None, constraints, platforms="cpu", **options))
    probes = bench_requests.mixed(model, "serving_default", {})
    request = model.signatures["serving_default"].request
    return model, probes, [samples.sizes_of(probe.inputs, request) for probe in probes]


@quick
def test_the_mix_is_the_same_with_buckets_and_without_and_only_one_compiles():
    inputs = {"x": "f32[b,s]"}
    constraints = ["s <= 512", "mod(s, 2) == 0"]
    plain, plain_probes, plain_sizes = mix(inputs, constraints, buckets=False)
    bucketed, probes, sizes = mix(inputs, constraints, buckets={"b": [1], "s": [64, 512]})
    lengths = {each["s"] for each in sizes}
    assert sizes == plain_sizes and len(lengths) > 100 and max(lengths) > 480
    assert CompileCounter(bucketed, "serving_default").count(probes) == 0
    warm = {probe.inputs["x"].shape for probe in plain.records(layout.WARMUP)}
    sent = {probe.inputs["x"].shape for probe in plain_probes}
    assert CompileCounter(plain, "serving_default").count(plain_probes) == len(sent - warm) > 100


@quick
def test_rows_vary_when_nothing_else_can():
    _, _, sizes = mix({"x": "f32[n,3]"}, ["n >= 400"], buckets=False)
    assert len({each["n"] for each in sizes}) > 16


@quick
def test_loose_bounds_make_no_request_that_memory_cannot_hold():
    _, probes, _ = mix({"x": "f32[b,h,w,3]"}, ["h <= 100000", "w <= 100000"], buckets=False)
    assert len(probes) > 8 and max(probe.inputs["x"].nbytes for probe in probes) <= 2**26


def test_texts_are_of_every_length_that_the_function_takes():
    vocabulary = write("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\nthe\n")
    counts = []
    for buckets in (False, {"b": [1], "s": [8, 40]}):
        options = {"tokenizer": vocabulary, "buckets": buckets}
        model = SavedModel(export(lambda ids: ids + 1, {"ids": "i32[b,s]"}, None, ["s <= 40"], **options))
        probes = bench_requests.mixed(model, "serving_default", {})
        assert {len(probe.inputs["text"][0].split()) for probe in probes} == set(range(1, 39))
        counts.append(CompileCounter(model, "serving_default").count(probes))
    assert counts[0] > 30 and counts[1] == 0


@quick
def test_a_shape_that_is_warmed_twice_is_timed_once():
    model, _, _ = mix({"x": "f32[b]"}, buckets={"b": [1, 4]})
    file = model.folder / layout.WARMUP
    file.write_bytes(2 * file.read_bytes())
    assert [len(probe.inputs["x"]) for probe in bench_requests.by_shape(model, ["serving_default"], {})] == [1, 4]


@pytest.mark.long
def test_a_long_warmup_shows_progress():
    export(jnp.negative, {"x": "f32[b]"}, None, ["b <= 8"], buckets={"b": range(1, 9)})
    assert "warming up: 0 of" in cli("bench", "m", "--clients", 1, "--seconds", 0.01).stderr


def test_clients_wait_for_compiles_and_the_report_counts_them():
    export(jnp.negative, {"x": "f32[b,s]"}, None, ["s <= 512"], buckets=False)
    report = cli_json("bench", "m", "--clients", 2, "--seconds", 0.05)
    assert report["shapes"] > 100 and 0 < report["compiles"] <= report["requests"]
    assert "no warmup request" in report["compiles_counted_as"]


@pytest.mark.parametrize(
    ("inputs", "constraints", "buckets", "dimensions", "total"),
    [
        ({"x": "f32[b,s]"}, [], {"b": [1, 8], "s": [16, 32, 128]}, {"b": 4, "s": 128 / 33}, 512 / 33),
        ({"x": "f32[s,s]"}, ["mod(s, 8) == 0"], {"s": [16, 48]}, {"s": 2}, 4),
        ({"x": "f32[s]", "y": "f32[t]"}, [], {"s": [1, 4], "t": [1, 6]}, {"s": 2, "t": 3}, 3),
        ({"x": "f32[s]"}, [], {"s": [64]}, {"s": 1}, 1),
    ],
)
@quick
def test_the_worst_waste(inputs, constraints, buckets, dimensions, total):
    info = SignatureInfo(inputs=inputs, constraints=constraints, optional=[], output_types={}, buckets=buckets)
    waste = stored_buckets.worst_waste(info, info.request)
    assert waste.dimensions == pytest.approx(dimensions) and waste.total == pytest.approx(total)


@quick
def test_sizes_past_the_last_bucket_are_rounded_up_too():
    more = {"buckets": {"s": [8, 16]}, "overflow": {"s": [64, 128]}}
    info = SignatureInfo(inputs={"x": "f32[s]"}, constraints=[], optional=[], output_types={}, **more)
    assert [stored_buckets.padded(info, {"s": size})["s"] for size in (9, 17, 65, 129)] == [16, 64, 128, 129]
    assert stored_buckets.worst_waste(info, info.request).total == pytest.approx(64 / 17)


@quick
def test_inspect_shows_the_buckets_and_the_worst_waste():
    export(jnp.negative, {"x": "f32[b]"}, None, ["b <= 8"], buckets={"b": [1, 8]})
    lines = [" ".join(line.split()) for line in cli("inspect", "m").stdout.splitlines()]
    assert {
        "serving_default buckets b 1, 8; a request with more rows is split",
        "serving_default worst waste b 4.00 times",
    } <= set(lines)
