"""The parts that compare with the peers, as tables, and a chart. A ratio is ours over the better peer's in one run."""

import importlib.metadata
import os
import platform
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks import measure, models, narrow, traffic
from benchmarks.measure import PEERS, Setup
from tools.docs import table

_SERVED = [*models.PRETRAINED, "100 MiB", "Ranker"]
_MEMORY_IN_THE_CHART = ("MiniLM", "1 GiB")


def ratio(row: Mapping[str, Mapping[str, float]], key: str) -> float:
    return row["jaxship"][key] / min(row[peer][key] for peer in PEERS if peer in row)


def _pair(figures: Mapping[str, float], ours: str, theirs: str, unit: float) -> list[str]:
    return [f"{unit * figures[ours]:.1f} / {unit * figures[theirs]:.1f}", f"{figures[ours] / figures[theirs]:.2f}"]


def _remove_artifacts(name: str, setup: Setup) -> None:
    for artifact in setup.scratch.glob(f"{name}-*"):
        if artifact.is_dir():
            shutil.rmtree(artifact)


def machine(setup: Setup) -> dict[str, str]:
    """The processor and the versions."""
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    device = setup.runtime(setup.targets[0]).device_name
    packages = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "tensorflow-cpu", "orbax-export")]
    peers = " and ".join(measure.warm_bytecode(setup))
    described = (
        f"{os.cpu_count()} cores of an {processor}, serving on the {device}. Python {platform.python_version()}, "
        f"{', '.join(packages)}. The peers ran under JAX {peers}."
    )
    return {"machine": described}


def export(setup: Setup) -> dict[str, str]:
    """The time and the memory of each exporter's whole process."""
    measure.warm_bytecode(setup)
    everyone = ("jaxship", *PEERS)
    rows = []
    for name in setup.chosen(models.NAMES):
        found = measure.export(name, setup)
        _remove_artifacts(name, setup)
        seconds = " / ".join(f"{found[exporter]['seconds']:.1f}" for exporter in everyone)
        over_the_floor = found["jaxship"]["seconds"] / found["floor"]["seconds"]
        memory = " / ".join(f"{found[exporter]['mib']:.0f}" for exporter in everyone)
        time_cells = [seconds, f"{ratio(found, 'seconds'):.2f}", f"{over_the_floor:.2f}"]
        rows.append([name, *time_cells, memory, f"{ratio(found, 'mib'):.2f}"])
    header = ["Model", "Seconds: ours / jax2tf / orbax-export", "Ratio", "Over the floor", "Peak MiB", "Ratio"]
    return {"export": table(header, rows)}


def serve(setup: Setup) -> dict[str, str]:
    """Warm latency, and the time from a load to the first answer."""
    first_and_last = list(dict.fromkeys([setup.targets[0], setup.targets[-1]]))
    rows = []
    for name in setup.chosen(_SERVED):
        measure.export_peers(name, setup, *PEERS)
        for target in setup.targets if name == "MiniLM" else first_and_last:
            found = measure.serve(name, target, (1, 8), setup, setup.seconds)
            ours = found["jaxship"]
            warm = [f"{1000 * ours[key]:.1f} ms, {ratio(found, key):.2f}" for key in ("batch 1", "batch 8")]
            rows.append([name, target, *warm, f"{ours['first']:.2f} s, {ratio(found, 'first'):.2f}"])
        _remove_artifacts(name, setup)
    return {"serve": table(["Model", "Target", "Batch 1: ours, ratio", "Batch 8", "Load plus first answer"], rows)}


def under_load(setup: Setup) -> dict[str, str]:
    """MiniLM with many clients."""
    measure.export_peers("MiniLM", setup, "jax2tf")
    load = traffic.under_load(setup.targets[0], setup, setup.seconds)
    rows = [
        ["Answers a second, over jax2tf's", *_pair(load, "batched", "jax2tf", 1)],
        ["The same, over `--no-batching`", *_pair(load, "batched", "unbatched", 1)],
        ["A lone request in ms, over `--no-batching`", *_pair(load, "lone batched", "lone unbatched", 1000)],
        ["Seconds to start, with a warm cache over a cold one", *_pair(load, "warm start", "cold start", 1)],
        ["Valid requests that fail beside 10% bad ones", f"{load['valid failed']} of {load['valid']}", ""],
    ]
    return {"traffic": table(["What", "Measured", "Ratio"], rows)}


def narrowed(setup: Setup) -> dict[str, str]:
    """MiniLM with narrow weights and products, beside its float32 export."""
    flags = {"int8": "`--weights-dtype int8`", "bfloat16": "`--precision bfloat16`"}
    rows = []
    for target in setup.targets:
        for name, (size, cosine, *times) in narrow.narrowed(target, setup).items():
            rows.append([flags[name], target, f"{size:.2f}", f"{cosine:.4f}", *(f"{x:.2f}" for x in times)])
    return {"narrow": table(["With", "Target", "Size", "Cosine", "Latency at batch 1", "At batch 8"], rows)}


def other(setup: Setup) -> dict[str, str]:
    """Exports in a running process, and commands that should answer at once."""
    timings = measure.in_process(setup.scratch) | measure.commands(setup)
    return {"other": table(["What", "Seconds"], [[label, f"{seconds:.2f}"] for label, seconds in timings.items()])}


def _rows(page: str, section: str) -> list[list[str]]:
    """The cells of a generated table, without its header."""
    content = page.partition(f"<!-- generated: {section} -->\n")[2].partition("<!-- end -->")[0]
    return [line.strip("| ").split(" | ") for line in content.splitlines()[2:]]


def chart(page: str) -> str:
    """Bars of the ratios in the page's tables, with a line at the better peer."""
    exports = _rows(page, "export")
    bars = [(f"export time, {name}", float(time_ratio)) for name, _, time_ratio, *_ in exports]
    for name, *_, memory_ratio in exports:
        if name in _MEMORY_IN_THE_CHART:
            bars.append((f"export memory, {name}", float(memory_ratio)))
    for name, target, one_row, *_ in _rows(page, "serve"):
        bars.append((f"batch-1 latency, {name}, {target}", float(one_row.split()[-1])))
    left, unit, height = 290, 360, 20 * len(bars) + 36
    parts = [
        f'<rect width="760" height="{height}" fill="white"/><text x="{left + unit}" y="16" '
        'text-anchor="middle">the better peer</text>'
    ]
    for index, (label, value) in enumerate(bars):
        y = 28 + 20 * index
        parts.append(
            f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{escape(label)}</text>'
            f'<rect x="{left}" y="{y}" width="{unit * value:.0f}" height="15" '
            f'fill="{"#2a7ab0" if value <= 1 else "#c8553d"}"/>'
            f'<text x="{left + unit * value + 6:.0f}" y="{y + 12}">{value:.2f}</text>'
        )
    parts.append(f'<path d="M{left + unit} 22V{height - 4}" stroke="#555" stroke-dasharray="4"/>')
    body = "\n".join(parts)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" '
        f'font-size="13">\n{body}\n</svg>\n'
    )
