"""The measurements. Contenders take turns, so that a slow moment of the machine falls on all of them."""

import contextlib
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxship
from benchmarks import exporters, models
from jaxship.core.compare import compare
from jaxship.formats.reader import SavedModel
from jaxship.runtime.process import Runtime

PEERS = ("jax2tf", "orbax-export")
_LOADS, _TURNS = 3, 12
# `python -m`, then the peak memory in KiB. A child's rusage would include its parent's.
_WITH_PEAK = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def process(arguments: Sequence[object], scratch: Path) -> tuple[float, str]:
    """The seconds that a whole Python process takes, with bytecode caching on, and what it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment.setdefault("PYTHONPYCACHEPREFIX", str(scratch.parent / "jaxship-benchmark-bytecode"))
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return time.perf_counter() - started, done.stdout


def warm_bytecode(scratch: Path) -> None:
    process(
        [
            "-c",
            "import orbax.export, jaxship.api.export, jaxship.api.source, jaxship.pipeline.stored_tasks, "
            " jaxship_cli.export, benchmarks.exporters",
        ],
        scratch,
    )


def export(name: str, scratch: Path, rounds: int) -> dict[str, dict[str, float]]:
    """Each exporter's best wall time and peak memory. Its last artifact stays in `scratch`."""
    weights, runs = models.weights_file(name, scratch), {exporter: [] for exporter in ("jaxship", *exporters.EXPORTERS)}
    for _ in range(rounds):
        for exporter, found in runs.items():
            out = scratch / f"{name}-{exporter}"
            shutil.rmtree(out, ignore_errors=True)
            out.unlink(missing_ok=True)
            os.sync()  # What an earlier contender left unwritten is not this one's to pay for.
            seconds, printed = process(["-c", _WITH_PEAK, *exporters.command(exporter, name, weights, out)], scratch)
            found.append((seconds, int(printed.split()[-1]) / 1024))
    return {
        exporter: {"seconds": min(s for s, _ in found), "mib": min(m for _, m in found)}
        for exporter, found in runs.items()
    }


def runnable(name: str, exporter: str, target: str, scratch: Path) -> Path:
    """Where a peer's own artifact cannot run, it is retargeted, which folds nothing."""
    own, out = scratch / f"{name}-{exporter}", scratch / f"{name}-{exporter}-{target}"
    if exporter == "jaxship":
        return Path(
            jaxship.export(
                exporters.jaxship_model(models.benchmark(name), models.weights_file(name, scratch)), out, target=target
            ).path
        )
    return own if jaxship.check(own, target=target) else Path(jaxship.retarget(own, out, target=target).path)


def serve(name: str, target: str, batches: Sequence[int], scratch: Path, seconds: float) -> dict[str, dict[str, float]]:
    """The best load plus first answer, each in a new process, and the median warm latency at each batch size."""
    saved = {exporter: SavedModel(runnable(name, exporter, target, scratch)) for exporter in ("jaxship", *PEERS)}
    results, calls = {exporter: {"first": math.inf} for exporter in saved}, {}
    with contextlib.ExitStack() as stack:
        for _ in range(_LOADS):
            stack.close()
            for exporter, model in saved.items():
                session = stack.enter_context(Runtime.of(target).start()).load(model.folder)
                signature = model.meta.signature_def["serving_default"]
                answer, (first,) = session.time(signature, models.benchmark(name).request(batches[0]), 1)
                results[exporter]["first"] = min(results[exporter]["first"], session.load_seconds + first)
                calls[exporter] = session, signature, answer
                if mismatch := compare(answer, calls["jaxship"][2], None, "jaxship").mismatch:
                    raise RuntimeError(f"{exporter} on {name}: {mismatch}")
        for batch in batches:
            request, times = models.benchmark(name).request(batch), {exporter: [] for exporter in calls}
            slowest = max(session.time(signature, request, 2)[1][-1] for session, signature, _ in calls.values())
            for _ in range(_TURNS):
                for exporter, (session, signature, _) in calls.items():
                    times[exporter] += session.time(signature, request, max(1, int(seconds / _TURNS / slowest)))[1]
            for exporter, found in times.items():
                results[exporter][f"batch {batch}"] = statistics.median(found)
    for copy in scratch.glob(f"{name}-*-{target}"):
        shutil.rmtree(copy)
    return results


def mixed_lengths(target: str, scratch: Path) -> dict[str, dict[str, float]]:
    """MiniLM after the load and warmup that a server does: the slowest of 20 requests, and the memory they add."""
    model = models.benchmark("MiniLM")
    ours = exporters.jaxship_model(model, models.weights_file("MiniLM", scratch))
    paths = {
        "jaxship": jaxship.export(ours, scratch / "buckets", target=target, buckets={"s": [16, 32, 64]}),
        "jax2tf": runnable("MiniLM", "jax2tf", target, scratch),
    }
    results = {}
    for exporter, path in paths.items():
        saved = SavedModel(path)
        with Runtime.of(target).start() as runtime:
            session, signature = runtime.load(saved.folder), saved.meta.signature_def["serving_default"]
            for request in [probe.inputs for probe in saved.records("assets.extra/tf_serving_warmup_requests")] or [
                model.request(1)
            ]:
                session.call(signature, request)
            before = _resident_mib(runtime.child.process.pid)
            times = [
                session.time(signature, model.request(1, length), 1)[1][0]
                for length in np.random.default_rng(0).integers(4, 65, 20)
            ]
            results[exporter] = {"slowest": max(times), "growth": _resident_mib(runtime.child.process.pid) - before}
    return results


def _resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def in_process(scratch: Path) -> dict[str, float]:
    """Seconds for an export in a running process, and for the model's next checkpoint; the best of three."""
    results = {}
    for name in ("24 layers", "240 layers"):
        model = exporters.jaxship_model(models.benchmark(name), models.weights_file(name, scratch))
        for platforms in ("cuda,cpu,rocm", "cpu,rocm,cuda", "rocm,cuda,cpu"):  # Each is lowered anew.
            for label in (name, f"{name}, next checkpoint"):
                started = time.perf_counter()
                jaxship.export(model, scratch / "loop" / name, platforms=platforms)
                results[label] = min(results.get(label, math.inf), time.perf_counter() - started)
    return results


def commands(scratch: Path, large: Mapping[str, Any]) -> dict[str, float]:
    lines = {"jaxship --help": ["--help"]}
    lines |= (
        {"jaxship inspect --no-hashes, 1 GiB": ["inspect", "--no-hashes", scratch / "1 GiB-jaxship"]}
        if "1 GiB" in large
        else {}
    )
    return {
        label: min(process(["-m", "jaxship_cli", *arguments], scratch)[0] for _ in range(3))
        for label, arguments in lines.items()
    }
