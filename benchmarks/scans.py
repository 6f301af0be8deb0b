"""Layers that are stacked under a scan, beside the same layers unrolled."""

import numpy as np

import jaxship
from benchmarks import made_up, measure
from jaxship.formats import SavedModel
from tools.docs import table

# The layers and their width: one stack for each way in which a scan is served.
_STACKS = ((12, 1024), (48, 1024), (96, 256))
_ROWS = (1, 16)


def sections(setup: measure.Setup) -> dict[str, str]:
    """Warm latency and the first request, which compiles, of the scan over those of the unrolled layers."""
    rows = []
    for target in dict.fromkeys([setup.targets[0], setup.targets[-1]]):
        for layers, width in _STACKS:
            rows.append([target, f"{layers} of {width} x {width}", *_compared(layers, width, target, setup)])
    header = ["Target", "Layers", "First request: ours, ratio", *(f"Batch {count}" for count in _ROWS)]
    return {"scans": table(header, rows)}


def _compared(layers: int, width: int, target: str, setup: measure.Setup) -> list[str]:
    stack = np.random.default_rng(0).standard_normal((layers, width, width), np.float32) / np.float32(width**0.5)
    inputs = {"x": f"f32[b,{width}]"}
    models = {
        "scanned": jaxship.Model(made_up.scanned, {"stack": stack}, inputs),
        "unrolled": jaxship.Model(made_up.unrolled, list(stack), inputs),
    }
    cells = []
    with setup.runtime(target).start() as process:
        loaded = {}
        for name, model in models.items():
            base = setup.scratch / f"{name}-{layers}"
            saved = SavedModel(jaxship.export(model, base, target=target, buckets=False))
            loaded[name] = process.load(saved.folder), saved
        for count in _ROWS:
            request = {"x": np.ones((count, width), np.float32)}
            calls = {name: measure.timer(session, saved, request) for name, (session, saved) in loaded.items()}
            if not cells:
                first = {name: call(1)[0] for name, call in calls.items()}
                cells.append(f"{first['scanned']:.2f} s, {first['scanned'] / first['unrolled']:.2f}")
            warm = measure.in_turns(calls, setup.seconds)
            cells.append(f"{1000 * warm['scanned']:.1f} ms, {warm['scanned'] / warm['unrolled']:.2f}")
    return cells
