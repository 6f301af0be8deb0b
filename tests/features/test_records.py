import concurrent.futures
import contextlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxship
from helpers import SPREAD, assert_close, call, cli, cli_json, export, randn, runtime
from jaxship.formats import SavedModel
from jaxship.runtime.process import Runtime, RuntimeFailure
from jaxship.serve import trial_server
from jaxship.serve.host import Host
from jaxship.verification import replay

ITEMS = ["a", "b", "c"]
PARAMS = {"items": randn(4, 3), "bias": randn(3)}
INPUTS = {"item": "i32[b]", "age": "i32[b]", "seen": "i32[b,h]", "times": "f32[b,h,2]", "scale": "f32[]"}


def record(**features):
    import tensorflow as tf

    example = tf.train.Example()
    for name, values in features.items():
        feature = example.features.feature[name]
        for value in values:
            lists = {str: feature.bytes_list, int: feature.int64_list, float: feature.float_list}
            lists[type(value)].value.append(value.encode() if isinstance(value, str) else value)
    return example.SerializeToString()


def rank(params, item, age, seen, times, scale):
    steps = params["items"][seen] * times[..., :1] + times[..., 1:]
    mean = jnp.tanh(steps + 1).sum(1) / jnp.maximum(seen.shape[1], 1)
    logits = scale * (mean + jnp.take(params["items"], item, axis=0)) + params["bias"] * age[:, None]
    return {"score": logits.sum(-1), "kinds": jax.nn.softmax(logits)}


def alone(row):
    def ids(words):
        return np.array([ITEMS.index(word) + 1 if word in ITEMS else 0 for word in words], np.int32)

    times = np.float32(row.get("times", [])).reshape(1, -1, 2)
    return rank(PARAMS, ids(row["item"]), np.int32(row.get("age", [7])), ids(row.get("seen", []))[None], times, 2.0)


def row(length, **more):
    seen = [["c", "?", "a"][step % 3] for step in range(length)]
    return {"item": ["b"], "seen": seen, "times": randn(2 * length).tolist(), "key": [2**62 + length], **more}


def ranker(base, items=ITEMS, **options):
    file = Path(base).with_suffix(".txt")
    file.write_text("\n".join(items))
    model = jaxship.Model(rank, PARAMS, INPUTS, ["h <= 8"], defaults={"age": 7, "scale": 2.0})
    return jaxship.export(
        model,
        base,
        vocabulary={"item": file, "seen": file},
        tf_example=True,
        pass_through={"key": "i64[b]", "item": "string[b]"},
        buckets={"b": [4], "h": [8]},
        host_weights="items",
        **options,
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return ranker(tmp_path_factory.mktemp("ranker") / "m")


@contextlib.contextmanager
def sender(path):
    model = SavedModel(path)
    with runtime(model.manifest.target).load(model.folder) as session:
        replay.warm_up(model, session)
        yield lambda records: session.call(
            model.meta.signature_def["examples"], {"examples": np.array(records, object)}
        )


def check(send, rows):
    answer = send([record(**each) for each in rows])
    assert answer.pop("key").tolist() == [each["key"][0] for each in rows]
    assert answer.pop("item").tolist() == [each["item"][0].encode() for each in rows]
    assert_close(answer, jax.tree.map(lambda *parts: np.concatenate(parts), *map(alone, rows)))


def test_each_row_gets_its_own_answer_and_a_bad_record_fails_only_its_request(exported):
    assert SavedModel(exported).signatures["examples"].batched == "b"
    good = [[row(3), row(0), row(8, age=[1], item=["?"])], [row(0)], [{"item": ["a"], "key": [-1]}], [row(3)] * 9]
    bad = {
        "Could not parse": b"\xff\xff",
        "item.* is required": record(key=[1]),
        "h <= 8": record(**row(9)),
        "feature times": record(**row(2, times=[1.0, 2.0])),
        "outside the range": record(**row(1, age=[2**40])),
    }

    def refuse(message):
        with pytest.raises(RuntimeFailure, match=message):
            send([record(**row(1)), bad[message]])

    with sender(exported) as send, concurrent.futures.ThreadPoolExecutor(8) as pool:
        work = [pool.submit(check, send, rows) for rows in good] + [pool.submit(refuse, each) for each in bad]
        for each in work:
            each.result()


def test_the_trial_server_regresses_and_classifies(exported):
    rows = [row(3), row(0)]
    examples = [{name: values for name, values in each.items() if name != "item"} for each in rows]
    with contextlib.closing(Host(Path(exported.path).parent, Runtime())) as host:
        client = trial_server.application("m", host, 2**20).test_client()

        def post(method, signature, **body):
            return client.post(f"/v1/models/m:{method}", json={"signature_name": signature, **body})

        scores = post("regress", "regress", examples=examples, context={"item": "b"}).json["results"]
        assert_close(np.float32(scores), np.concatenate([alone(each)["score"] for each in rows]))
        (pairs,) = post("classify", "classify", examples=rows[:1]).json["results"]
        assert_close(np.float32([score for _, score in pairs]), alone(rows[0])["kinds"][0])
        assert post("regress", "examples", examples=rows).status_code == 400
        assert post("regress", "regress", examples=[{"item": [1, "a"]}]).status_code == 400
        for signature in ("serving_default", "examples", "regress"):
            body = cli("inspect", exported.path, "--request", "--signature", signature).stdout
            assert client.post("/v1/models/m:predict", data=body).status_code == 200
    assert "m:regress" in cli("inspect", exported.path, "--openapi").stdout


@pytest.mark.long
@pytest.mark.parametrize("release", SPREAD)
def test_it_verifies_on_stand_ins_and_on_records(release):
    result = ranker("m", target=release, verify=True, examples=[{"examples": [row(2), row(0)]}])
    cli("verify", result.path)
    for signature in ("serving_default", "examples", "regress"):
        assert cli_json("bench", result.path, "--signature", signature, "--seconds", 0.1)


@pytest.mark.long
def test_a_length_that_may_not_be_zero_fails_each_empty_row():
    def largest(seen):
        return seen.max(1)

    with pytest.raises(jaxship.JaxshipError, match="h >= 1"):
        export(largest, {"seen": "f32[b,h]"}, tf_example=True)
    result = export(largest, {"seen": "f32[b,h]"}, constraints=["h >= 1"], tf_example=True)
    records = np.array([record(seen=[-1.0]), record(seen=[-3.0, -2.0]), record()], object)
    assert call(result, examples=records[:2], signature="examples")["output_0"].tolist() == [-1, -2]
    with pytest.raises(RuntimeFailure, match="h >= 1"):
        call(result, examples=records, signature="examples")


@pytest.mark.long
def test_a_preprocessor_hands_a_value_to_the_postprocessor():
    import tensorflow as tf

    Path("v.txt").write_text("a\nb")
    before = jaxship.tf.Processor(lambda word: {"id": tf.strings.lower(word), "word": word}, {"word": "string[b]"})
    after = jaxship.tf.Processor(lambda outputs: {"echo": outputs["word"] + "!", "y": outputs["y"]})
    model = jaxship.Model(lambda id: {"y": id * 2}, inputs={"id": "i32[b]"}, preprocess=before, postprocess=after)
    options = {"vocabulary": {"id": "v.txt"}, "pass_through": {"key": "u64[b]"}, "buckets": {"b": [2]}}
    result = jaxship.export(model, "m", tf_example=True, **options)
    answer = call(result, examples=np.array([record(word=["B"], key=[-1])], object), signature="examples")
    assert {name: x.tolist() for name, x in answer.items()} == {"echo": [b"B!"], "y": [4], "key": [2**64 - 1]}


def test_a_row_that_would_be_empty_alone_stops_the_export():
    import tensorflow as tf

    parse = jaxship.tf.Processor(
        lambda x: tf.io.parse_example(x, {"h": tf.io.RaggedFeature(tf.int64)})["h"].to_tensor(), {"x": "string[b]"}
    )
    model = jaxship.Model(lambda history: history.sum(1), None, {"history": "i64[b,h]"}, preprocess=parse)
    with pytest.raises(jaxship.JaxshipError, match=r"(?s)row 2 of example 1.*h >= 0"):
        jaxship.export(model, "m", examples=[{"x": [record(h=[1, 2]), record()]}])


@pytest.mark.long
def test_bad_records_under_load_fail_no_neighbour(exported):
    requests = [{"examples": np.array([record(**row(length))], object)} for length in range(9)]
    requests.append({"examples": np.array([b"\xff\xff"], object)})
    model = SavedModel(exported)
    with runtime().load(model.folder) as session:
        answers, _ = session.traffic(model.meta.signature_def["examples"], requests, 16, 1)
    assert {(index < 9, is_answered) for index, _, is_answered in answers} == {(True, True), (False, False)}


@pytest.mark.long
def test_pythons_loader_gives_the_same_answer(exported):
    import tensorflow as tf

    signature = tf.saved_model.load(str(exported.path)).signatures["examples"]

    def send(records):
        return {name: x.numpy() for name, x in signature(examples=tf.constant(records)).items()}

    for _ in range(6):  # Alone, through the queue, and around it.
        check(send, [row(3), row(0)])


@pytest.mark.long
def test_the_publish_checks_pass_the_same_model_and_stop_another_vocabulary():
    ranker("m")
    ranker("m", max_drift=1e-4, fail_on_breaking=True)
    with pytest.raises(jaxship.JaxshipError, match="vocabulary of input"):
        ranker("m", ["b", "a", "c"], max_drift=1e-4)


@pytest.mark.long
def test_records_may_hold_text_for_a_tokenizer():
    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ship", "it"]))
    Path("v.txt").write_text("x\ny")

    def total(ids, user):
        return {"total": ids.sum(1) * 1.0 + ids.shape[1] + 100 * user, "best": user % 2}

    options = {"tokenizer": "vocab.txt", "vocabulary": {"user": "v.txt"}, "labels": {"best": ["even", "odd"]}}
    options |= {"pass_through": {"key": "string[b]"}, "tf_example": True, "buckets": {"b": [2], "s": [8]}}
    result = export(total, {"ids": "i32[b,s]", "user": "i32[b]"}, constraints=["s <= 8"], verify=True, **options)
    records = [record(text=["ship it"], user=["y"], key=["k"]), record(text=["it"], user=["x"], key=["l"])]
    answer = call(result, examples=np.array(records, object), signature="examples")
    expected = {"total": [220, 114], "best": [b"even", b"odd"], "key": [b"k", b"l"]}
    assert {name: x.tolist() for name, x in answer.items()} == expected


@pytest.mark.long
@pytest.mark.parametrize("options", [{"no_buckets": True}, {"buckets": {"b": [2], "h": [2], "k": [2]}}])
def test_two_lengths_and_an_output_along_one_survive_retargeting(options):
    def attend(table, seen, liked):
        logits = table[seen * 7 % 4].sum(-1) * (1 + table[liked].sum((1, 2)))[:, None]
        return {"weights": jnp.exp(logits) / jnp.exp(logits).sum(1, keepdims=True)}

    table = PARAMS["items"] / 4
    inputs = {"seen": "i64[b,h]", "liked": "i32[b,k]"}
    result = export(attend, inputs, table, tf_example=True, host_weights="*", target="tf-2.17", **options)
    result = jaxship.retarget(result.path, "newer", target="tf-2.18")
    rows = [{"seen": [1, 2, -7, 4, 5], "liked": []}, {"seen": [3], "liked": [2, -1, 9]}, {"seen": [], "liked": [0]}]
    answer = call(result, examples=np.array([record(**each) for each in rows], object), signature="examples")
    for weights, each in zip(answer["weights"], rows, strict=True):
        expected = jax.jit(attend)(table, np.int32([each["seen"]]), np.int32([each["liked"]]))["weights"][0]
        assert_close(weights, np.pad(expected, (0, 5 - len(expected))))
