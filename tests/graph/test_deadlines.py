"""A client that gives up harms no other. A server turns its deadline into the same cancellation as here."""

import collections
import concurrent.futures
import contextlib
import time

import jax.numpy as jnp
import numpy as np
import pytest

import jaxship
from helpers import DEADLINE_EXCEEDED, DEFAULT, ROOT, assert_close, call, cli, export, quick, randn, runtime
from jaxship.formats import SavedModel, batch_function, layout, scratch
from jaxship.formats.graph import HOST, INT, Graph, set_attrs
from jaxship.formats.wire_pb2 import SignatureDef
from jaxship.graph.batching import answers
from jaxship.runtime.process import RuntimeFailure
from jaxship_versions import all_targets
from tools.probe.batching import isolates_requests

TARGETS = [target.name for target in all_targets()]


def slow(w, x):
    y = (jnp.tile(x[:, :1], 512) @ w @ w)[:, :1] + 0 * x
    return {"float": y, "integer": y[:, 0].astype(jnp.int32), "flag": y[:, 0] % 2 == 1}


def exported(target=DEFAULT, spec="f32[b,s]", buckets=(("b", [2, 4]), ("s", [2, 4]))):
    weight = np.eye(512, dtype=np.float32)
    return SavedModel(export(slow, {"x": spec}, weight, buckets=dict(buckets), platforms="cpu", target=target))


def nodes(model, op):
    return [node for node in model.meta.graph_def.node if node.op == op]


@contextlib.contextmanager
def loaded(model, devices=1, is_ever_idle=False):
    """With two devices, the module runs on the second, as it would on a GPU."""
    for node in model.meta.graph_def.node:
        waits_for = [name for name in node.input if name.startswith("^")]
        if node.op == "AssignVariableOp" and waits_for and not is_ever_idle:  # It notes that a request is answered.
            node.CopyFrom(type(node)(name=node.name, op="NoOp", input=waits_for, device=HOST))
        if not node.device and node.op in ("VarHandleOp", batch_function.OP, "StatefulPartitionedCall"):
            node.device = f"/device:CPU:{devices - 1}"
    with (
        scratch.written(model) as folder,
        runtime(model.manifest.target).load(folder, cpu_devices=devices) as session,
    ):
        yield session


def ask(session, model, number, rows, length=2, deadline_ms=0):
    """Every row of every request is different."""
    x = np.tile(np.arange(rows, dtype=np.float32)[:, None] + 100 * number, length)
    try:
        found = session.call(model.meta.signature_def["serving_default"], {"x": x}, deadline_ms=deadline_ms)
    except RuntimeFailure as error:
        return "gave up" if deadline_ms and error.code == DEADLINE_EXCEEDED else str(error)
    wanted = {"float": x, "integer": x[:, 0], "flag": x[:, 0] % 2 == 1}
    return "right" if all(np.array_equal(found[name], wanted[name]) for name in wanted) else "wrong"


@pytest.mark.parametrize("target", TARGETS)
def test_patient_clients_get_their_whole_answers_beside_impatient_ones(target):
    for devices in (1, 2):
        model = exported(target) if devices == 1 else SavedModel("m")

        def client(number, model=model):
            deadline_ms = 1 + number % 23 if number % 4 == 1 else 0
            return ask(session, model, number, (1, 2, 3, 1, 9)[number % 5], 1 + number % 3, deadline_ms)

        with loaded(model, devices, is_ever_idle=True) as session, concurrent.futures.ThreadPoolExecutor(16) as pool:
            outcomes = collections.Counter(pool.map(client, range(400)))
        assert set(outcomes) == {"right", "gave up"}, outcomes


@pytest.mark.long
@pytest.mark.parametrize("target", ["tf-2.20", "tf-2.21"])
def test_a_batch_that_ends_as_it_is_cancelled_does_not_crash_the_process(target):
    """On a busy machine, about one cancellation in a thousand begins just as its batch ends."""
    model = exported(target)

    def client(number):
        return ask(session, model, number % 1000, 1 + number % 3, deadline_ms=number % 2 * (1 + number % 23))

    with loaded(model, devices=2) as session, concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert set(pool.map(client, range(8000))) == {"right", "gave up"}


@quick
def test_the_functions_that_wait_for_another_device_end_by_testing_for_cancellation():
    ends = {}
    for function in exported().meta.graph_def.library.function:
        ops = {node.name: node.op for node in function.node_def}
        ends[function.signature.name.split()[0]] = [ops[name] for name in function.control_ret.values()]
    assert ends["jaxship_module_1_batch"] == ends["jaxship_module_1_chunks"] == ["QueueDequeueV2"]


@pytest.mark.long
@pytest.mark.parametrize("target", all_targets(), ids=TARGETS)
def test_a_release_is_batched_only_if_it_is_measured_to_be_safe(target):
    batched = bool(nodes(exported(target.name), batch_function.OP))
    assert batched == target.safe_batching == isolates_requests(runtime(target.name))


@pytest.mark.parametrize("rows", [1, 6])
def test_a_request_whose_batch_is_cancelled_runs_alone(rows):
    """Six rows are a batch that runs, and a piece in one that does not."""
    model = exported()
    for node in nodes(model, batch_function.OP):
        set_attrs(node, batch_timeout_micros=10**6)
    with loaded(model) as session, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert ask(session, model, 0, 4) == "right"
        patient = pool.submit(ask, session, model, 1, rows)
        time.sleep(0.3)
        assert ask(session, model, 2, 1, deadline_ms=1) == "gave up"
        assert patient.result() == "right"
    assert "ERROR!!!! " in runtime(DEFAULT).child.log()


def stored_pieces(model):
    """A signature that counts what the first output's table holds."""
    graph = Graph(model.meta.graph_def).host
    size = graph.call("LookupTableSizeV2", [nodes(model, "MutableHashTableV2")[0].name], INT)
    return SignatureDef(outputs={"size": {"name": f"{size.node}:0"}})


@pytest.mark.parametrize("collected", [True, False])
def test_answers_that_nobody_collects_do_not_pile_up(collected):
    model = exported(spec="f32[b,2]", buckets={"b": [4]})
    for node in () if collected else nodes(model, "LookupTableRemoveV2"):
        node.CopyFrom(type(node)(name=node.name, op="NoOp", device=HOST))
    count = stored_pieces(model)
    with loaded(model) as session:
        assert {ask(session, model, number, 1) for number in range(answers.KEPT_REQUESTS + 50)} == {"right"}
        assert session.call(count, {})["size"] == (0 if collected else answers.KEPT_REQUESTS + 1)


@pytest.mark.parametrize("spec", ["f32[b,2]", "f32[b,s]"])
def test_a_request_that_finds_the_model_idle_goes_around_the_queue(spec):
    model = exported(spec=spec, buckets={name: [4] for name in "bs" if name in spec})
    for node in nodes(model, "LookupTableRemoveV2"):  # So each request that is queued leaves a piece.
        node.CopyFrom(type(node)(name=node.name, op="NoOp", device=HOST))
    count = stored_pieces(model)
    with loaded(model, is_ever_idle=True) as session:
        assert {ask(session, model, number, 1 + number % 4) for number in range(20)} == {"right"}
        assert session.call(count, {})["size"] == 1  # The first, which has no answered request before it.
        assert ask(session, model, 0, 5) == "right"
        assert session.call(count, {})["size"] == 3


def test_the_queue_answers_requests_of_up_to_seven_batches_by_itself():
    model = exported(spec="f32[b,2]", buckets={"b": [4]})
    (chunks,) = (each for each in model.meta.graph_def.library.function if each.signature.name.endswith("_chunks"))
    next(node for node in chunks.node_def if node.op == "Minimum").op = "Mul"  # Chunks now go wrong.
    with loaded(model) as session, concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda n: ask(session, model, n, 1 + n % 29), range(200))) == {"right"}
        assert ask(session, model, 0, 30) != "right"


def test_the_cause_of_a_failed_batch_is_reported():
    model = exported(spec="f32[b,2]", buckets={"b": [4]})
    set_attrs(model.call_modules()[0][1], platforms=["TPU"])
    (model.folder / layout.GRAPH).write_bytes(model.proto.SerializeToString())
    with pytest.raises(RuntimeFailure, match="current platform CPU is not among"):
        call(model.folder, x=np.ones((1, 2), np.float32))


def test_a_batched_model_is_moved_to_an_unsafe_release_without_its_queues():
    model = exported()
    verdict = jaxship.check(model.folder, target="tf-2.16")
    assert [problem.kind for problem in verdict.problems if problem.signature is None] == ["batching"]
    assert verdict.retarget_would_mend
    moved = SavedModel(jaxship.retarget(model.folder, "moved", target="tf-2.16", verify=True))
    assert not nodes(moved, batch_function.OP) and "deadline" in moved.manifest.batching
    assert moved.signatures["serving_default"].batched is None
    with loaded(moved) as session:
        assert {ask(session, moved, 1, rows, 3) for rows in (1, 4, 11)} == {"right"}


def test_an_artifact_whose_queues_are_not_guarded_is_pointed_out_and_mended_by_retarget():
    old = ROOT / "golden/formats/unguarded_batching"
    assert jaxship.verify(old).ok and "one client's deadline" in cli("deploy", old, "-o", "out").stderr
    image = "out/image-models/unguarded_batching"
    assert not nodes(SavedModel(image), batch_function.OP) and not SavedModel(image).damaged_files()
    moved = jaxship.retarget(old, "moved", verify=True)
    assert not nodes(SavedModel(moved), batch_function.OP) and "export the model again" in moved.notices[0]
    for shape in ((1, 3), (7, 4), (3, 9)):
        for copy in (moved, image):
            assert_close(call(copy, x=randn(*shape)), call(old, x=randn(*shape)))
