"""The DLRM example on `tf.Example`s, beside orbax-export with preprocessing written by hand in TensorFlow.

The peer gets its best: the whole model in one compiled function, ids and numbers stacked into one array each, and the
history padded to one length, so that each number of rows compiles once. That is done before any timing.
Only ours returns a key with each score.
"""

import contextlib
import dataclasses
import json
import math
import shutil
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxship
from benchmarks import measure
from examples import dlrm
from jaxship.core.compare import compare
from jaxship.formats import SavedModel, examples
from jaxship.runtime.process import Session
from jaxship.verification import replay
from tools import docs, peer_settings

CLIENTS = 32
ROWS = (1, 256)
_ENTRIES = 50_000
_SIGNATURE = "examples"
_PEER = "orbax-export"
_OURS = {"jaxship": {}, "jaxship --host-weights": {"host_weights": "tables"}}
_BUCKETS = {"b": [1, 8, 16, 32, 64, 128, 256], "h": [dlrm.LONGEST_HISTORY]}
_TURNS = 3
_LARGE_TABLE_BYTES = 2**32
_PEAK_MEMORY = """
import sys
from benchmarks import ranker
ranker.export(ranker.Path(sys.argv[1]), sys.argv[2], host_weights="tables")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""

Request = Mapping[str, np.ndarray]


def export(folder: Path, out: Path | str, **options: Any) -> Path:
    """Export the checkpoint in `folder` as its recipe does."""
    model = dataclasses.replace(dlrm.model, params=jaxship.load_params(folder / "model.safetensors"))
    vocabulary = {name: folder / f"{name}.txt" for name in dlrm.CATEGORIES} | {"history": folder / "c1.txt"}
    options |= {"vocabulary": vocabulary, "tf_example": True, "pass_through": {"key": "string[b]"}}
    return Path(jaxship.export(model, out, buckets=_BUCKETS, **options).path)


def request(rows: int, seed: int = 0) -> Request:
    """Records with random values, and histories of any length."""
    rng = np.random.default_rng(seed)

    def values(name: str, count: int) -> np.ndarray:
        return np.array([f"{name}-{number}".encode() for number in rng.integers(0, _ENTRIES, count)], object)

    records = []
    for _ in range(rows):
        features = {name: values(name, 1) for name in (*dlrm.CATEGORIES, "key")}
        features |= {name: rng.exponential(10, 1).astype(np.float32) for name in dlrm.NUMBERS}
        features["history"] = values("c1", int(rng.integers(0, dlrm.LONGEST_HISTORY + 1)))
        records.append(examples.encode(features))
    return {"examples": np.array(records, object)}


def sections(setup: measure.Setup) -> dict[str, str]:
    """Latency, throughput, and the memory of an export."""
    weights = setup.scratch / "weights"
    dlrm.write_checkpoint(weights, _ENTRIES)
    paths = exported(weights, setup)
    with contextlib.ExitStack() as stack:
        callers = {}
        for label, path in paths.items():
            saved = SavedModel(path)
            session = stack.enter_context(setup.runtime(setup.targets[0]).start()).load(saved.folder)
            replay.warm_up(saved, session)
            callers[label] = _Caller(session, saved.meta.signature_def[_SIGNATURE])
        latencies = [_latencies(callers, request(rows), setup) for rows in ROWS]
        loads = _under_load(callers, setup.seconds)

    table = []
    for label in paths:
        cells = [f"{each[label] * 1e3:.2f} ms ({each[label] / each[_PEER]:.2f})" for each in latencies]
        rate, slow = loads[label]
        table.append([label, *cells, f"{rate:,.0f} ({rate / loads[_PEER][0]:.2f})", f"{slow * 1e3:.1f} ms"])
    header = ["Exporter", *(f"Latency of {rows}" for rows in ROWS), f"Rows a second, {CLIENTS} clients", "Their 99th"]
    return {"ranker": f"{docs.table(header, table)}\n\n{_memory(weights, paths, setup.scratch)}"}


def exported(weights: Path, setup: measure.Setup) -> dict[str, Path]:
    """Each contender's model, for the first target."""
    target = setup.targets[0]
    paths = {}
    for number, (label, options) in enumerate(_OURS.items()):
        paths[label] = export(weights, setup.scratch / f"ours-{number}", target=target, **options)
    platform = "cuda" if setup.device == "gpu" else "cpu"
    measure.process(["-m", "benchmarks.ranker", weights, setup.scratch / f"ranker-{_PEER}", platform], setup.scratch)
    paths[_PEER] = measure.runnable("ranker", _PEER, target, setup.scratch)
    return paths


@dataclasses.dataclass(frozen=True)
class _Caller:
    """A loaded model's signature for records."""

    session: Session
    signature: Any


def _latencies(callers: Mapping[str, _Caller], sent: Request, setup: measure.Setup) -> dict[str, float]:
    answers = {label: each.session.call(each.signature, sent) for label, each in callers.items()}
    for label, answer in answers.items():
        mismatch = compare({"click": answer["click"]}, answers[_PEER], {}, _PEER).mismatch
        if mismatch and setup.device == "cpu":
            raise RuntimeError(f"{label}: {mismatch}")

    def timer(caller: _Caller) -> Any:
        return lambda repeat: caller.session.time(caller.signature, sent, repeat)[1]

    return measure.in_turns({label: timer(caller) for label, caller in callers.items()}, setup.seconds)


def _under_load(callers: Mapping[str, _Caller], seconds: float) -> dict[str, tuple[float, float]]:
    """Each contender's rate on requests of one row, and the 99th percentile of their latency."""
    requests = [request(1, seed) for seed in range(256)]
    rates: dict[str, list[float]] = {label: [] for label in callers}
    times: dict[str, list[float]] = {label: [] for label in callers}
    for label, caller in list(callers.items()) * _TURNS:
        answers, elapsed = caller.session.traffic(caller.signature, requests, CLIENTS, seconds)
        if not all(is_answered for *_, is_answered in answers):
            raise RuntimeError(f"{label} failed a request")
        rates[label].append(len(answers) / elapsed)
        times[label] += [taken for _, taken, _ in answers]
    return {label: (statistics.median(rates[label]), float(np.percentile(times[label], 99))) for label in callers}


def _memory(weights: Path, paths: Mapping[str, Path], scratch: Path) -> str:
    large = scratch / "large"
    shutil.copytree(weights, large)
    _enlarge_tables(large / "model.safetensors")
    seconds, printed = measure.process(["-c", _PEAK_MEMORY, large, scratch / "ours-large"], scratch)
    usual, enlarged = map(_device_mib, (paths["jaxship --host-weights"], scratch / "ours-large"))
    return (
        f"With 4 GiB of tables and `--host-weights`, the export takes {seconds:.0f} s and at most "
        f"{int(printed.split()[-1]) / 1024:.0f} MiB. The variables that go to the device take {enlarged:.1f} MiB, as "
        f"against {usual:.1f} MiB with the usual tables, and {_device_mib(paths['jaxship']):.1f} MiB without the flag."
    )


def _enlarge_tables(file: Path) -> None:
    """Replace a checkpoint by a sparse file of zeros, in which the tables are far longer."""
    rows = _LARGE_TABLE_BYTES // (4 * dlrm.WIDTH * len(dlrm.CATEGORIES)) + 1
    header = {}
    offset = 0
    for name, weight in jaxship.load_params(file).items():
        shape = [rows, dlrm.WIDTH] if name.startswith("tables.") else list(weight.shape)
        end = offset + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        out.truncate(out.tell() + offset)


def _device_mib(path: Path) -> float:
    saved = SavedModel(path)
    on_the_host = saved.signatures[_SIGNATURE].host_weights
    return float(sum(entry.size for name, entry in saved.variables.items() if name not in on_the_host) / 2**20)


def _with_orbax(folder: Path, out: str, platform: str) -> None:
    import tensorflow as tf
    from orbax.export import ExportManager, JaxModule, ServingConfig
    from safetensors.numpy import load_file

    tables = {}
    for name in dlrm.CATEGORIES:
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(
            str(folder / f"{name}.txt"), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER, value_index_offset=1
        )
        tables[name] = tf.lookup.StaticHashTable(lines, 0)
    features = {name: tf.io.FixedLenFeature([], tf.string, "") for name in dlrm.CATEGORIES}
    features |= {name: tf.io.FixedLenFeature([], tf.float32, 0.0) for name in dlrm.NUMBERS}
    features["history"] = tf.io.RaggedFeature(tf.string)

    def preprocess(records: Any) -> dict[str, Any]:
        parsed = tf.io.parse_example(records, features)
        history = tf.ragged.map_flat_values(tables["c1"].lookup, parsed["history"])
        return {
            "ids": tf.cast(tf.stack([tables[name].lookup(parsed[name]) for name in dlrm.CATEGORIES], 1), tf.int32),
            "numbers": tf.stack([parsed[name] for name in dlrm.NUMBERS], 1),
            "history": tf.cast(history.to_tensor(-1, shape=[None, dlrm.LONGEST_HISTORY]), tf.int32),
        }

    def apply(params: Any, inputs: Mapping[str, Any]) -> Any:
        is_seen = (inputs["history"] >= 0)[..., None]
        interest = (params["tables.c1"][inputs["history"]] * is_seen).sum(1) / jnp.maximum(is_seen.sum(1), 1)
        vectors = [params[f"tables.{name}"][inputs["ids"][:, place]] for place, name in enumerate(dlrm.CATEGORIES)]
        return {"click": dlrm.score(params, inputs["numbers"], [*vectors, interest])}

    module = JaxModule(
        load_file(folder / "model.safetensors"),
        apply,
        input_polymorphic_shape=dict.fromkeys(("ids", "numbers", "history"), "b, _"),
        jax2tf_kwargs={"native_serialization_platforms": [platform]},
    )

    config = ServingConfig(
        _SIGNATURE,
        input_signature=[tf.TensorSpec([None], tf.string, "examples")],
        tf_preprocessor=preprocess,
        extra_trackable_resources=list(tables.values()),
    )
    ExportManager(module, [config]).save(f"{out}/1")


if __name__ == "__main__":
    with peer_settings.best():
        _with_orbax(Path(sys.argv[1]), *sys.argv[2:])
