"""Buckets and warmup."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxship
from helpers import DEFAULT, SPREAD, TINY, assert_close, call, cli, export, line_of, long, quick, randn, runtime, write
from jaxship.formats import layout, scratch
from jaxship.formats.graph import set_attrs
from jaxship.formats.reader import SavedModel
from jaxship.passes import masking
from jaxship.runtime.process import Runtime, RuntimeFailure
from jaxship.verification import replay
from jaxship_versions.targets import all_targets, find_target

MASKED = {"x": "f32[b,s]", "mask": "bool[b,s]"}


def masked_mean(x, mask):
    return {"mean": (x * mask).sum(1) / jnp.maximum(mask.sum(1), 1), "doubled": jnp.repeat(x, 2, 1)}


def warmup(path):
    return SavedModel(path).records(layout.WARMUP)


@pytest.mark.parametrize("target", SPREAD)
def test_clients_send_any_size_and_get_jaxs_answer(target):
    result = export(masked_mean, MASKED, target=target, buckets={"s": [8, 4, 8], "b": [2]}, constraints=["s <= 9"])
    for shape in ((1, 1), (2, 4), (1, 5), (3, 9)):
        x, mask = randn(*shape), randn(*shape, seed=1) > -1
        assert_close(call(result, x=x, mask=mask), masked_mean(x, mask))
    assert [probe.inputs["x"].shape for probe in warmup(result)] == [(2, 4), (2, 8), (2, 8), (2, 4)]
    with pytest.raises(RuntimeFailure, match="input mask must be"):
        call(result, x=randn(1, 2), mask=np.ones((1, 3), bool))


def compiled_shapes(path, requests, target=DEFAULT):
    """How many programs XLA has compiled after warmup, and after these requests too, which must get JAX's answer."""
    model = SavedModel(path)
    cache = Path("cache").absolute()
    runtime = Runtime(find_target(target).release, compilation_cache=cache).for_model(model)
    with runtime.start() as process:
        session = process.load(model.folder, for_warmup=True)
        replay.warm_up(model, session)
        warm = len(list(cache.glob("*.pb")))
        for arrays, expected in requests:
            assert_close(session.call(model.meta.signature_def["serving_default"], arrays), expected)
    return warm, len(list(cache.glob("*.pb")))


def centered(x):
    return {"centered": x - x.mean(1, keepdims=True), "last": x[:, -1]}


@pytest.mark.parametrize("batching", [True, long(False)])
def test_with_no_flag_no_request_inside_the_bounds_compiles(batching):
    result = export(centered, {"x": "f32[b,s]"}, constraints=["s <= 100", "b <= 40"], batching=batching)
    shapes = [(1, 1), (40, 100), (33, 17), *np.random.default_rng(0).integers(1, (41, 101), (40, 2))]
    warm, later = compiled_shapes(result, [({"x": randn(*shape)}, centered(randn(*shape))) for shape in shapes])
    assert 20 <= warm == later <= 28 and result.padding == {"b": "proved", "s": "masked"}


def test_nor_does_one_of_many_rows_that_overrides_a_default():
    inputs = {"x": "f32[b,s]", "scale": "f32[]"}
    model = jaxship.Model(lambda x, scale: x.sum(1) * scale, inputs=inputs, defaults={"scale": 1})
    result = jaxship.export(model, "m", buckets={"b": [1, 4], "s": [4, 8]})
    arrays = [randn(*shape) for shape in [(1, 3), (3, 8), (5, 2), (23, 7)]]
    requests = [({"x": x, "scale": np.float32(3)}, 3 * x.sum(1)) for x in arrays]
    assert compiled_shapes(result, requests) == (4, 4)


@pytest.mark.long
@pytest.mark.parametrize("target", [each.name for each in all_targets() if each.safe_batching])
def test_a_lone_request_a_batch_and_a_chunk_share_one_compile(target):
    result = export(centered, {"x": "f32[b,4]"}, target=target, buckets={"b": [2]})
    requests = [({"x": randn(rows, 4)}, centered(randn(rows, 4))) for rows in (1, 1, 3, 40)]
    assert compiled_shapes(result, requests, target) == (1, 1)


def test_past_the_last_bucket_shapes_grow_with_the_logarithm_of_the_size():
    result = export(jnp.mean, {"x": "f32[n]"}, buckets={"n": [8]})
    sizes = range(9, 2000, 13)
    assert compiled_shapes(result, [({"x": randn(n)}, randn(n).mean()) for n in sizes]) == (1, 1 + 14)


def buckets_of(inputs, constraints=(), fn=lambda *xs: [-x for x in xs], **options):
    return SavedModel(export(fn, inputs, constraints=constraints, **options)).signatures["serving_default"].buckets


@quick
@pytest.mark.parametrize(
    ("spec", "constraints", "expected"),
    [
        ("f32[b,s]", ["s <= 512"], {"b": [1, 4, 8, 32], "s": [16, 32, 64, 128, 256, 384, 512]}),
        ("f32[b,s]", ["s <= 50", "b <= 3"], {"b": [1, 2, 3], "s": [8, 12, 16, 24, 32, 50]}),
        ("f32[b,h,w,3]", [], {"b": [1, 4, 16], "h": [128, 256, 512], "w": [128, 256, 512]}),
        (
            "f32[b,s,t,u,v]",
            ["s <= 8", "t <= 8", "u <= 8", "v <= 8"],
            {"b": [1, 4, 16], "s": [4, 8], "t": [4, 8], "u": [4, 8], "v": [8]},
        ),
        ("f32[b,3]", ["b <= 10"], {"b": [1, 2, 3, 4, 6, 8, 10]}),
        ("f32[3,s]", ["100 <= s <= 700", "s % 25 == 0"], {"s": [100, 150, 200, 275, 400, 525, 700]}),
        ("f32[3,s]", ["s == 24 * k", "k <= 4"], {"s": [24, 48, 72, 96]}),
        ("f32[s,t]", ["t == 2 * s + 1", "2 * s <= 8"], {"s": [1, 2, 3, 4], "t": [3, 5, 7, 9]}),
        ("f32[b,4194304]", [], {"b": [1, 2, 3, 4, 6, 8, 12, 16]}),
    ],
)
def test_buckets_follow_the_bounds_the_constraints_and_memory(spec, constraints, expected):
    assert buckets_of({"x": spec}, constraints) == expected


@quick
def test_examples_become_buckets_and_a_flag_replaces_one_dimensions():
    inputs = {"x": "f32[b,h,w]"}
    assert buckets_of(inputs, examples=[randn(1, 224, 999)]) == {
        "b": [1, 4, 16],
        "h": [128, 224, 512],
        "w": [256, 512, 1024],
    }
    found = buckets_of({"x": "f32[b,s]"}, buckets={"s": [5, 7]})
    assert found["s"] == [5, 7] and found["b"][0] == 1 and len(found["b"]) > 4


@quick
def test_a_bound_is_not_reached_where_a_device_could_not_hold_it():
    result = export(lambda x: (x[:, None] * x[..., None]).sum(1), {"x": "f32[b,s]"}, constraints=["s <= 1000000"])
    shapes = {probe.inputs["x"].shape for probe in SavedModel(result).records(layout.WARMUP)}
    assert max(shapes, key=lambda shape: shape[::-1]) == (1, 16384)
    assert all(rows == 1 or 4 * rows * length**2 <= 2**28 for rows, length in shapes)


@quick
@pytest.mark.parametrize("off", [{"buckets": False}, {"no_buckets": True}])
def test_they_can_be_turned_off(off):
    result = export(centered, {"x": "f32[b,s]"}, **off)
    info = SavedModel(result).signatures["serving_default"]
    assert not info.buckets and not info.batched and len(warmup(result)) == 1 and "mask_padding" not in result.passes


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize(
    ("inputs", "constraints", "shapes"),
    [
        ({"x": "f32[s]", "y": "f32[t]"}, ["s + t <= 40"], [(3, 5), (33, 7), (20, 20), (1, 39)]),
        ({"x": "f32[s]", "y": "f32[t]"}, ["t == 2*s + 1"], [(1, 3), (5, 11), (700, 1401)]),
        ({"x": "f32[s]", "y": "f32[t]"}, ["s == 4*k", "t <= 9"], [(4, 1), (20, 3), (36, 9)]),
        ({"x": "f32[s]", "y": "f32[s+t]"}, ["t >= 0"], [(3, 3), (5, 22)]),
        ({"x": "f32[s]", "y": "f32[9-s]"}, ["s <= 8"], [(1, 8), (5, 4)]),
    ],
)
def test_sizes_that_depend_on_each_other(inputs, constraints, shapes, target):
    def fn(x, y):
        return jnp.concatenate([x - x.mean(), y / y.shape[0]])

    result = export(fn, inputs, constraints=constraints, target=target, pad_values={"x": np.nan, "y": np.inf})
    for s, t in shapes:
        assert_close(call(result, x=randn(s), y=randn(t)), fn(randn(s), randn(t)))


@pytest.mark.parametrize("target", SPREAD)
def test_outputs_that_would_shrink_are_trimmed_from_more_room(target):
    def fn(x):
        return jnp.ones((x.shape[0], x.shape[1] % 8)), jnp.pad(x, ((0, 0), (0, -x.shape[1] % 3)), constant_values=5)

    result = export(fn, {"x": "f32[b,s]"}, buckets={"s": [4, 16]}, target=target)
    for shape in ((1, 3), (2, 7), (3, 8), (1, 21)):
        assert_close(call(result, x=randn(*shape)), fn(randn(*shape)))


def spectrum(x):
    return jnp.abs(jnp.fft.fft(x)).sum(1)


def test_a_dimension_with_no_rule_is_not_padded_and_its_line_is_named():
    result = export(spectrum, {"x": "f32[b,n]"}, constraints=["n <= 99"])
    (notice,) = result.notices
    assert result.padding == {"b": "proved"} and "Each new size compiles" in notice
    assert f"n is used by fft at {line_of(spectrum)}" in cli("inspect", "m").stdout
    assert_close(call(result, x=randn(3, 5)), spectrum(randn(3, 5)))
    with pytest.raises(jaxship.JaxshipError, match="cannot be padded along n") as raised:
        export(spectrum, {"x": "f32[b,n]"}, constraints=["n <= 99"], buckets={"n": [8]})
    assert raised.value.location.endswith(line_of(spectrum))


def test_new_shapes_are_refused_before_they_could_stop_the_server(monkeypatch):
    monkeypatch.setattr("jaxship.graph.shape_limit._MOST_SHAPES", 3)
    model = SavedModel(export(spectrum, {"x": "f32[b,n]"}, constraints=["n <= 99"], buckets={"b": [4]}))
    definition = model.meta.signature_def["serving_default"]
    with runtime().load(model.folder) as session:
        with pytest.raises(RuntimeFailure, match="must be"):
            session.call(definition, {"x": randn(9)})
        for shape in ((1, 2), (3, 2), (1, 3), (1, 4), (4, 3)):
            assert_close(session.call(definition, {"x": randn(*shape)}), spectrum(randn(*shape)))
        with pytest.raises(RuntimeFailure, match="compiled for 3 shapes"):
            session.call(definition, {"x": randn(1, 5)})
        assert_close(session.call(definition, {"x": randn(2, 4)}), spectrum(randn(2, 4)))


def by_python(x):
    return sum(index * x[:, index] for index in range(x.shape[1])) / x.shape[1]


@pytest.mark.parametrize(
    ("options", "edges"), [({"constraints": ["s <= 5"]}, [1, 2, 3, 4, 5]), ({"buckets": {"s": [2, 5]}}, [2, 5])]
)
def test_a_function_that_is_traced_size_by_size_is_exact_between_buckets(options, edges):
    result = export(by_python, {"x": "f32[b,s]"}, verify=True, **options)
    assert SavedModel(result).signatures["serving_default"].buckets["s"] == edges
    for length in (1, 3, 4):
        assert_close(call(result, x=randn(3, length)), by_python(randn(3, length)))


@pytest.mark.parametrize("target", SPREAD)
def test_merged_requests_keep_their_own_lengths(target):
    def fn(x):
        return centered(jax.nn.softmax(x) * jnp.sort(x))

    model = SavedModel(
        export(fn, {"x": "f32[b,s]"}, buckets={"b": [4], "s": [8]}, pad_values={"x": np.nan}, target=target)
    )
    requests = [randn(1, length) for length in (1, 3, 6, 8)]
    for node in model.meta.graph_def.node:  # Batches form by chance, unless they wait.
        if node.op == "BatchFunction":
            set_attrs(node, batch_timeout_micros=60 * 10**6)
    with scratch.written(model) as folder, runtime(target).load(folder) as session, ThreadPoolExecutor(4) as pool:
        send = functools.partial(session.call, model.meta.signature_def["serving_default"])
        for x, answer in zip(requests, pool.map(send, [{"x": x} for x in requests])):
            assert_close(answer, fn(x))


@pytest.mark.parametrize("batching", [True, False])
def test_a_padded_row_keeps_no_loop_alive(batching):
    def exponent(x):
        return jax.lax.while_loop(lambda state: state[0] < 1, lambda state: (state[0] * 2, state[1] + 1), (x, 0))[1]

    result = export(lambda x: jax.lax.map(exponent, x), {"x": "f32[b]"}, buckets={"b": [4]}, batching=batching)
    assert call(result, x=np.float32([0.1, 0.3]))["output_0"].tolist() == [4, 2]


def test_verification_probes_both_edges_of_buckets():
    result = export(centered, {"x": "f32[b,s]"}, constraints=["s <= 512"], verify=True)
    shapes = [probe.inputs["x"].shape for probe in SavedModel(result).records(layout.PROBES)]
    assert shapes == [(5, 33), (8, 64), (1, 1), (1, 16)]
    rows = SavedModel(export(jnp.negative, {"x": "f32[b]"}, verify=True)).records(layout.PROBES)
    assert [len(probe.inputs["x"]) for probe in rows] == [5, 6, 1]


@quick
def test_the_result_the_manifest_and_the_command_say_what_is_masked():
    write("net.py", "def fn(x): return x.sum(1)")
    assert "padding: b proved, s masked" in cli("export", "net.py:fn", "-o", "m", "--input", "x=f32[b,s]").stdout
    assert SavedModel("m").signatures["serving_default"].padding == {"b": "proved", "s": "masked"}


@quick
def test_too_many_axes_leave_a_dimension_unpadded():
    assert "too many axes" in export(lambda x: x.reshape(-1, *[1] * 8), {"x": "f32[b]"}).notices[0]


@pytest.mark.parametrize("target", SPREAD)
@pytest.mark.parametrize("batching", [True, False])
def test_every_dtype_is_padded_and_trimmed_at_the_highest_rank(target, batching):
    names = (
        "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 complex128"
    )
    arrays = {name: np.arange(3).astype(jnp.dtype(name)) for name in names.split()}

    def fn(*inputs):
        return {name: x.reshape(-1, *[1] * 6) for name, x in zip(arrays, inputs)}

    inputs = {name: f"{name}[b]" for name in arrays}
    result = export(fn, inputs, buckets={"b": [4]}, target=target, x64=True, half_io=True, batching=batching)
    assert_close(call(result, arrays), fn(*arrays.values()), 0)


@quick
def test_a_request_past_the_servers_limit_gets_a_message():
    with pytest.raises(jaxship.UsageError, match=r"38\.1 GiB"):
        export(jnp.negative, {"x": "f32[b,1024]"}, buckets={"b": [10_000_000]})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--bucket", "bb=1"], "did you mean 'b'"),
        (["--bucket", "b=0,2"], "positive"),
        (["--bucket", "b=two"], "DIM=N,N"),
        (["--bucket", "b=8", "--constraint", "b <= 4"], "breaks the constraint b <= 4"),
        (["--bucket", "b=" + ",".join(map(str, range(1, 1002)))], "1001 warmup requests"),
        (["--pad-value", "xx=1"], "no such input"),
        (["--bucket", "b=1", "--no-buckets"], "cannot go with"),
    ],
)
@quick
def test_bad_buckets(flags, message):
    assert message in cli("export", TINY, "-o", "m", *flags, status=2).stderr


@quick
def test_every_signature_is_warmed_from_its_example():
    signatures = {"other": jaxship.Signature(jnp.negative, {"y": "i32[n]"}, ["n >= 3"])}
    model = jaxship.Model(jnp.negative, inputs={"x": "f32[b,2]"}, signatures=signatures, aliases={"same": "other"})
    result = jaxship.export(
        model, "m", buckets={"b": [1, 3], "n": [3]}, examples=[{"x": [[1, 2], [3, 4]]}], store_examples=True
    )
    requests = [(probe.signature, *(x.tolist() for x in probe.inputs.values())) for probe in warmup(result)]
    assert (
        requests[:3]
        == requests[:2:-1]
        == [
            ("serving_default", [[1, 2]]),
            ("serving_default", [[1, 2], [3, 4], [1, 2]]),
            ("other", [1, 1, 1]),
        ]
    )


@pytest.mark.long
def test_the_forms_that_only_our_lowerings_take_at_a_symbolic_size():
    def fn(a):
        solved = jax.lax.linalg.tridiagonal_solve(a[0].at[0].set(0), 9 + a[1], a[2].at[-1].set(0), a)
        reflected = jax.lax.linalg.householder_product(a, a[0] / 9)
        return jax.scipy.linalg.hessenberg(a), jax.lax.linalg.tridiagonal(a + a.T)[1:3], solved, reflected

    result = export(fn, {"a": "f32[n,n]"}, constraints=["n >= 3"], buckets={"n": [8]}, pad_values={"a": np.nan})
    assert_close(call(result, a=randn(5, 5)), fn(jnp.asarray(randn(5, 5))), 1e-4)


def test_short_requests_have_larger_batches_than_long_ones(monkeypatch):
    def counting(x):
        """Each row tells how many it ran with."""
        return (x[:, :, None] * x[:, None, :]).sum(2) * 0 + x.shape[0]

    monkeypatch.setattr("jaxship.analysis.rows.mixing", lambda *_: None)
    monkeypatch.setattr("jaxship.passes.masking.mask", lambda region, *_: masking.Masked(region, ()))
    monkeypatch.setattr("jaxship.plans.buckets._USUAL_BYTES", 4 * 4 * 64 * 64)
    model = SavedModel(export(counting, {"x": "f32[b,s]"}, buckets={"s": [8, 40, 64]}))
    warm = {probe.inputs["x"].shape for probe in model.records(layout.WARMUP)}
    most_rows = {length: max(rows for rows, own in warm if own == length) for length in (8, 40, 64)}
    assert most_rows == {8: 32, 40: 8, 64: 4}

    with runtime().load(model.folder) as session:
        for length, most in most_rows.items():
            for rows in (3, 7, 20, 70):  # In the queue, and in chunks.
                answer = session.call(model.meta.signature_def["serving_default"], {"x": randn(rows, length)})
                batches = set(answer["output_0"].flat)
                assert {(batch, length) for batch in batches} <= warm and max(batches) >= min(rows, most)
        too_long = session.call(model.meta.signature_def["serving_default"], {"x": randn(9, 65)})
        assert set(too_long["output_0"].flat) == {12}
