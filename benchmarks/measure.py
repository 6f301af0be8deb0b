"""The measurements. Contenders take turns, so that a slow moment of the machine falls on all of them."""

import contextlib
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import jaxship
from benchmarks import exporters, models
from jaxship.core.compare import compare
from jaxship.formats import SavedModel
from jaxship.runtime.process import Runtime, Session

PEERS = ("jax2tf", "orbax-export")
_LOADS, _TURNS = 3, 12
# `python -m`, then the peak memory in KiB. A child's rusage would include its parent's.
_WITH_PEAK = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@dataclass(frozen=True)
class Setup:
    """What every part of the benchmark is given."""

    scratch: Path
    """An empty folder, which is removed after the part."""
    pythons: Sequence[str] = (sys.executable,)
    """Each peer is tried under the JAX of each, and its best figure counts."""
    device: str = "cpu"
    tensorflow: str | None = None
    targets: Sequence[str] = ("tf-2.18", "tf-2.22")
    """A part that needs only one takes the first."""
    models: Sequence[str] = ()
    """The models to measure. If there are none, each part takes its usual ones."""
    rounds: int = 3
    """How often a whole process is timed. The best time counts."""
    seconds: float = 1.5
    """How long each contender answers warm requests, for one figure."""

    def chosen(self, usual: Sequence[str]) -> list[str]:
        """Those of a part's usual models that are to be measured."""
        return [name for name in usual if not self.models or name in self.models]

    def contenders(self, *names: str) -> dict[str, str]:
        """Each one's Python, by a label that starts with its name and a space."""
        own = {name: self.pythons if name in PEERS else [sys.executable] for name in names}
        return {f"{name} {index}": python for name in names for index, python in enumerate(own[name])}

    def runtime(self, target: str) -> Runtime:
        return Runtime.of(target, self.tensorflow, device=self.device)


def _best(results: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float]]:
    """By exporter, from figures by contender."""
    best: dict[str, dict[str, float]] = {}
    for label, figures in results.items():
        own = best.setdefault(label.split()[0], {})
        own |= {key: min(value, own.get(key, math.inf)) for key, value in figures.items()}
    return best


def process(arguments: Sequence[object], scratch: Path, python: str = sys.executable) -> tuple[float, str]:
    """The seconds that a whole Python process takes, with bytecode caching on, and what it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment.setdefault("PYTHONPYCACHEPREFIX", str(scratch.parent / "jaxship-benchmark-bytecode"))
    started = time.perf_counter()
    done = subprocess.run([python, *map(str, arguments)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return time.perf_counter() - started, done.stdout


def warm_bytecode(setup: Setup) -> list[str]:
    """Returns each Python's version of JAX."""
    modules = (
        "jax, orbax.export, jaxship.api.export, jaxship.api.source, jaxship.pipeline.stored_tasks, jaxship_cli.export"
    )
    code = f"import {modules}, benchmarks.exporters; print(jax.__version__)"
    return [process(["-c", code], setup.scratch, python)[1].split()[-1] for python in setup.pythons]


def export(name: str, setup: Setup) -> dict[str, dict[str, float]]:
    """Each exporter's best wall time and peak memory. Its last artifact stays in the scratch folder."""
    scratch = setup.scratch
    runs = {}
    weights = models.weights_file(name, scratch)
    for turn in range(setup.rounds):
        for label, python in setup.contenders("jaxship", *exporters.EXPORTERS).items():
            out = scratch / f"{name}-{label}"
            shutil.rmtree(out, ignore_errors=True)
            out.unlink(missing_ok=True)
            os.sync()  # What an earlier contender left unwritten is not this one's to pay for.
            command = exporters.command(label.split()[0], name, weights, out, setup.device)
            seconds, printed = process(["-c", _WITH_PEAK, *command], scratch, python)
            runs[f"{label} {turn}"] = {"seconds": seconds, "mib": int(printed.split()[-1]) / 1024}
    return _best(runs)


def export_peers(name: str, setup: Setup, *peers: str) -> None:
    """Put these peers' artifacts into the scratch folder, unless they are there. `runnable` needs them."""
    weights = models.weights_file(name, setup.scratch)
    for label, python in setup.contenders(*peers).items():
        out = setup.scratch / f"{name}-{label}"
        if not out.exists():
            command = exporters.command(label.split()[0], name, weights, out, setup.device)
            process(["-m", *command], setup.scratch, python)


def runnable(name: str, label: str, target: str, scratch: Path) -> Path:
    """Where a peer's own artifact cannot run, it is retargeted, which folds nothing."""
    own, out = scratch / f"{name}-{label}", scratch / f"{name}-{label}-{target}"
    if label.startswith("jaxship"):
        model = exporters.jaxship_model(models.benchmark(name), models.weights_file(name, scratch))
        return Path(jaxship.export(model, out, target=target).path)
    if not out.exists() and not jaxship.check(own, target=target):
        jaxship.retarget(own, out, target=target)
    return out if out.exists() else own


def serve(name: str, target: str, batches: Sequence[int], setup: Setup, seconds: float) -> dict[str, dict[str, float]]:
    """The best load plus first answer, each in a new process, and the median warm latency at each batch size."""
    scratch = setup.scratch
    saved = {label: SavedModel(runnable(name, label, target, scratch)) for label in setup.contenders("jaxship", *PEERS)}
    results, calls = {label: {"first": math.inf} for label in saved}, {}
    info = saved["jaxship 0"].signatures["serving_default"]
    tolerances = info.loosened_on_a_gpu if setup.device == "gpu" else None
    with contextlib.ExitStack() as stack:
        for _ in range(_LOADS):
            stack.close()
            for label, model in saved.items():
                session = stack.enter_context(setup.runtime(target).start()).load(model.folder)
                signature = model.meta.signature_def["serving_default"]
                answer, (first,) = session.time(signature, models.benchmark(name).request(batches[0]), 1)
                results[label]["first"] = min(results[label]["first"], session.load_seconds + first)
                calls[label] = session, signature, answer
                if mismatch := compare(answer, calls["jaxship 0"][2], tolerances, "jaxship").mismatch:
                    raise RuntimeError(f"{label} on {name}: {mismatch}")
        for batch in batches:
            request, times = models.benchmark(name).request(batch), {label: [] for label in calls}
            slowest = max(session.time(signature, request, 2)[1][-1] for session, signature, _ in calls.values())
            for _ in range(_TURNS):
                for label, (session, signature, _) in calls.items():
                    times[label] += session.time(signature, request, max(1, int(seconds / _TURNS / slowest)))[1]
            for label, found in times.items():
                results[label][f"batch {batch}"] = statistics.median(found)
    for copy in scratch.glob(f"{name}-*-{target}"):
        shutil.rmtree(copy)
    return _best(results)


def in_turns(calls: Mapping[str, Callable[[int], Sequence[float]]], seconds: float) -> dict[str, float]:
    """Each contender's median seconds. A call answers that many requests, and returns the time that each took."""
    slowest = max(call(3)[-1] for call in calls.values())
    repeat = max(2, int(seconds / _TURNS / slowest))
    times: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(_TURNS):
        for label, call in calls.items():
            times[label] += call(repeat)
    return {label: statistics.median(found) for label, found in times.items()}


def timer(session: Session, saved: SavedModel, request: Mapping[str, np.ndarray]) -> Callable[[int], Sequence[float]]:
    """A call for `in_turns`, which sends a request to a loaded model's default signature."""
    signature = saved.meta.signature_def["serving_default"]
    return lambda repeat: session.time(signature, request, repeat)[1]


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def in_process(scratch: Path) -> dict[str, float]:
    """Seconds for an export in a running process; the best of three."""
    results = {}
    for name in ("24 layers", "240 layers"):
        model = exporters.jaxship_model(models.benchmark(name), models.weights_file(name, scratch))
        for platforms in ("cuda,cpu,rocm", "cpu,rocm,cuda", "rocm,cuda,cpu"):  # So that JAX lowers each anew.
            started = time.perf_counter()
            jaxship.export(model, scratch / "loop" / name, platforms=platforms)
            results[name] = min(results.get(name, math.inf), time.perf_counter() - started)
    return results


def commands(setup: Setup) -> dict[str, float]:
    """Seconds for a whole process of the command line; the best of three."""
    scratch = setup.scratch
    lines = {"jaxship --help": ["--help"]}
    if setup.chosen(["1 GiB"]):
        large = runnable("1 GiB", "jaxship", setup.targets[0], scratch)
        lines["jaxship inspect --no-hashes, 1 GiB"] = ["inspect", "--no-hashes", str(large)]
    return {
        label: min(process(["-m", "jaxship_cli", *arguments], scratch)[0] for _ in range(3))
        for label, arguments in lines.items()
    }
