"""Batching in the graph, in real TensorFlow and from many threads."""

import concurrent.futures

import jax.numpy as jnp
import numpy as np
import pytest

import jaxship
from helpers import DEFAULT, NEWEST, TINY, assert_close, call, cli, cli_json, export, quick, randn, runtime
from jaxship.formats import SavedModel, batch_function, early_requests, layout, scratch, stored
from jaxship.formats.graph import HOST, set_attrs
from jaxship.runtime.process import Runtime, RuntimeFailure
from jaxship_versions import all_targets

PARAMS = {"w": randn(3), "offset": np.arange(20, dtype=np.int32)}
OLDEST_SAFE = "tf-2.17"
BUCKETS = {"b": [1, 2, 4], "s": [4, 8]}


def network(params, x, mask, scale):
    return {"each": jnp.tanh(x[..., None] * params["w"] * scale), "total": (x * mask).sum(1) + params["offset"][7]}


def exported(**options):
    signatures = {"fixed": jaxship.Signature(lambda params, y: y * params["w"], {"y": "f32[b,3]"})}
    inputs = {"scale": "f32[]", "x": "f32[b,s]", "mask": "i64[b,s]"}
    model = jaxship.Model(network, PARAMS, inputs, defaults={"scale": 2.0}, signatures=signatures)
    return SavedModel(jaxship.export(model, "m", buckets=BUCKETS, **options))


def request(rows, length, seed=0):
    return {"x": randn(rows, length, seed=seed), "mask": np.ones((rows, length), np.int64)}


def queues(model):
    return [node for node in model.meta.graph_def.node if node.op == batch_function.OP]


@pytest.mark.parametrize("target", [target.name for target in all_targets()])
def test_every_client_gets_its_own_answer_and_a_bad_request_fails_alone(target):
    model = exported(target=target)
    good = [request(rows, length, seed) for seed in range(3) for rows in (1, 3, 11) for length in (1, 4, 5)]
    good += [request(2, 9), request(3, 4) | {"scale": np.array(-1, np.float32)}]
    bad = [
        request(0, 4),
        request(1, 3) | {"mask": np.ones((1, 2), np.int64)},
        request(1, 2) | {"mask": np.int64([[2**40, 1]])},
    ]

    def answer(arrays):
        try:
            return session.call(model.meta.signature_def["serving_default"], arrays)
        except RuntimeFailure as error:
            return str(error)

    with runtime(target).load(model.folder) as session, concurrent.futures.ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(answer, (bad + good) * 2))[-len(bad + good) :]
        assert_close(session.call(model.meta.signature_def["fixed"], {"y": randn(6, 3)}), randn(6, 3) * PARAMS["w"])
    assert all(words in found for words, found in zip(["x must be", "mask must be", "outside the range"], answers))
    for arrays, found in zip(good, answers[len(bad) :], strict=True):
        assert_close(found, network(PARAMS, **{"scale": 2.0} | arrays))


def counting(x):
    """Each row tells how many it ran with."""
    return x * 0 + x.shape[0]


@pytest.mark.parametrize("target", [OLDEST_SAFE, DEFAULT, NEWEST])
def test_requests_do_meet_and_only_in_the_shapes_that_warmup_covers(target, monkeypatch):
    monkeypatch.setattr("jaxship.analysis.rows.mixing", lambda *_: None)
    model = SavedModel(export(counting, {"x": "f32[b,s]"}, buckets=BUCKETS, target=target))
    warmups = model.records(layout.WARMUP)
    assert [p.inputs["x"].shape for p in warmups[:6]] == [(b, s) for b in (1, 2, 4) for s in (4, 8)]

    def rows(shape):
        return set(session.call(model.meta.signature_def["serving_default"], {"x": randn(*shape)})["output_0"].flat)

    with runtime(target).load(model.folder) as session:
        assert (rows((1, 3)), rows((3, 8)), rows((9, 2)), rows((3, 9))) == ({1}, {4}, {4, 1}, {4})
    for node in queues(model):  # Batches form by chance, unless they wait.
        set_attrs(node, batch_timeout_micros=60 * 10**6)
    pool = concurrent.futures.ThreadPoolExecutor(4)
    with scratch.written(model) as folder, runtime(target).load(folder) as session, pool:
        assert list(pool.map(rows, [(1, 5), (1, 6), (1, 7), (1, 8)])) == [{4}] * 4


@pytest.mark.parametrize("spec", ["f32[b,s]", "f32[b,3]"])
def test_warmup_requests_that_overlap_compile_every_shape_once(spec, tmp_path):
    buckets = {name: sizes for name, sizes in BUCKETS.items() if name in spec}
    model = SavedModel(export(jnp.tanh, {"x": spec}, buckets=buckets, platforms="cpu"))
    requests = model.records(layout.WARMUP)
    shapes = len(requests) // 2
    assert queues(model) and early_requests.warms_side_by_side(model.meta.graph_def)

    def send(probe):
        answer = session.call(model.meta.signature_def[probe.signature], probe.inputs)
        assert_close(answer, np.tanh(probe.inputs["x"]))

    cached = Runtime(compilation_cache=tmp_path / "cache").for_model(model)
    with cached.start() as process, concurrent.futures.ThreadPoolExecutor(shapes) as pool:
        session = process.load(model.folder, for_warmup=True)
        for one_round in (requests[:shapes], requests[shapes:]):
            list(pool.map(send, one_round))
            assert len(list(tmp_path.glob("cache/*.pb"))) == shapes


def test_a_request_of_many_rows_is_answered():
    x = randn(5000, 2)
    assert_close(call(export(jnp.negative, {"x": "f32[b,2]"}, buckets={"b": [2]}), x=x), -x)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint32", "int16", "bfloat16", "complex64"])
def test_every_type_can_be_merged_and_split(dtype):
    x = (randn(70, 2) > 0).astype(jnp.dtype(dtype))
    result = export(lambda x: x[:, ::-1], {"x": f"{dtype}[b,2]"}, buckets={"b": [4]}, half_io=True, target=OLDEST_SAFE)
    assert queues(SavedModel(result))
    for rows in (x[:7], x):  # In the queue, and in chunks.
        np.testing.assert_array_equal(call(result, x=rows)["output_0"], rows[:, ::-1], strict=True)


def test_a_batch_never_breaks_a_constraint():
    result = export(jnp.negative, {"x": "f32[b,s]"}, constraints=["b * s <= 16"], buckets=BUCKETS)
    assert [list(node.attr["allowed_batch_sizes"].list.i) for node in queues(SavedModel(result))] == [[1, 2, 4], [1, 2]]
    for shape in ((3, 5), (2, 7), (16, 1)):
        assert_close(call(result, x=randn(*shape)), -randn(*shape))


@quick
def test_the_weights_stay_on_the_device_and_all_else_on_the_cpu():
    model = exported()
    running = [node for owner, node in stored.reachable(model, ["serving_default"]) if not owner]
    unpinned = {node.op for node in running if node.device != HOST}
    assert unpinned == {"BatchFunction", "StatefulPartitionedCall", "VarHandleOp", "ReadVariableOp"}
    # The default, the float weight's handle, and the value of the int32 one, which is on the host anyway.
    assert sorted(queues(model)[0].attr["Tcaptured"].list.type) == [1, 3, 20]


def test_every_command_and_pythons_loader_understand_it():
    import tensorflow as tf

    first, arrays = exported(verify=True, target="2.17"), request(3, 5)
    expected = network(PARAMS, **arrays, scale=2.0)
    assert not first.has(layout.BATCHING) and jaxship.check(first.folder, target=NEWEST)
    assert jaxship.inspect(first.folder)["signatures"]["fixed"]["batched"] == "b"
    assert "in the graph" in cli("inspect", "m").stdout
    moved = jaxship.retarget(first.folder, "moved", target=DEFAULT, verify=True)
    assert len(queues(SavedModel(moved))) == 3 and not jaxship.diff(first.folder, moved).breaking
    other = export(lambda y: y + 1, {"y": "f32[b,3]"}, buckets={"b": [1, 2, 4]}, base="other")
    ours, theirs = (tf.saved_model.load(str(path)).signatures for path in (first.folder, other.path))
    assert_close(theirs["serving_default"](y=tf.ones((1, 3))), np.full((1, 3), 2.0))
    assert_close(ours["serving_default"](**arrays, scale=2.0), expected)
    assert_close(ours["fixed"](y=tf.ones((1, 3))), PARAMS["w"][None])


@quick
def test_it_can_be_turned_off():
    result = cli_json("export", TINY, "-o", "m", "--bucket", "b=1,8", "--no-batching")
    assert not result["notices"] and not queues(SavedModel("m")) and "turned off" in SavedModel("m").manifest.batching


@pytest.mark.parametrize(
    ("fn", "inputs", "options", "reason"),
    [
        (jnp.fft.fft, {"x": "f32[b,s]"}, {"constraints": ["s <= 9"]}, "does not pad 's'"),
        (jnp.sum, {"x": "f32[b]"}, {}, "does not start with"),
        (jnp.add, {"x": "f32[b]", "y": "f32[]"}, {}, "'y' (f32[]), which does not start with"),
        (lambda x: x[:, None] * x, {"x": "f32[b]"}, {}, "depend on the size of the batch"),
        (lambda x: x - x.sum(0), {"x": "f32[b]"}, {}, "other rows"),
        (lambda x: x / jnp.abs(x).max(), {"x": "f32[b,9]"}, {}, "other rows"),
        (lambda x: x + jnp.arange(x.shape[0]), {"x": "f32[b]"}, {}, "its place"),
        (lambda x: x + jnp.arange(x.shape[0]) // 1000, {"x": "f32[b]"}, {}, "its place"),
        (lambda x: x[jnp.arange(x.shape[0]) % 8], {"x": "f32[b]"}, {}, "its place"),
        (lambda x: jnp.where(jnp.isnan(x), x[0], x), {"x": "f32[b]"}, {}, "other rows"),
        (lambda x: jnp.concatenate([x[:1], x[:-1]]), {"x": "i32[b]"}, {"examples": [{"x": [3]}]}, "other rows"),
        (jnp.negative, {"x": "f32[b]"}, {"target": "tf-2.16"}, "one client's deadline would fail the others"),
        (jnp.negative, {"x": "f32[b]"}, {"disabled_checks": "shape_assertions"}, "does not check shapes"),
    ],
)
@quick
def test_a_notice_says_why_it_is_not_possible(fn, inputs, options, reason):
    result = export(fn, inputs, buckets={"b": [4]}, **options)
    assert any(reason in notice for notice in result.notices) and not queues(SavedModel(result))


@pytest.mark.long
def test_buckets_behind_a_preprocessor_are_batched_and_warmed():
    import tensorflow as tf

    words = jaxship.tf.Processor(
        lambda text: tf.strings.length(tf.strings.split(text)).to_tensor(), {"text": "string[b]"}
    )
    named = jaxship.tf.Processor(lambda outputs: tf.strings.as_string(outputs["output_0"]))
    model = jaxship.Model(lambda ids: ids.sum(1), inputs={"ids": "i32[b,s]"}, preprocess=words, postprocess=named)
    saved = SavedModel(jaxship.export(model, "m", buckets=BUCKETS, examples=[{"text": ["a b"]}], verify=True))
    _, *inner = saved.records(layout.WARMUP)[:7]
    assert sorted(probe.inputs["ids"].shape for probe in inner) == [(b, s) for b in (1, 2, 4) for s in (4, 8)]
    assert list(saved.signatures) == ["serving_default"] and len(queues(saved)) == 2 * 2
    assert call(saved.folder, inner[0].inputs, signature=inner[0].signature)["output_0"].tolist() == [4]
    assert jaxship.run(saved.folder, {"text": ["ab cde", "f"]})["output_0"].tolist() == [b"5", b"1"]
    assert len(tf.saved_model.load(str(saved.folder)).signatures["serving_default"](text=["a"])) == 1
