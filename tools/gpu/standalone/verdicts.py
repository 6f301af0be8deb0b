"""Judging TensorFlow's outputs against JAX's answers."""

from collections.abc import Sequence

import numpy as np

from tools.gpu.standalone.process import Arrays, Entry, Machine, TensorFlow

RIGHT = "right"
WITHIN_TF32 = "right within TF32"
WRONG = "wrong"
FAILED_LATE = "failed late"


def check(case: Entry, tensorflow: TensorFlow, machine: Machine) -> Entry:
    """The worst verdict on a case's requests."""
    model = tensorflow.load(case["model"])
    found = of_requests(tensorflow, model, [machine.arrays(name) for name in case["requests"]])
    tensorflow.unload(model)
    return found


def of_requests(tensorflow: TensorFlow, model: Entry, requests: Sequence[Arrays]) -> Entry:
    verdicts = []
    for arrays in requests:
        outputs, _ = tensorflow.run(model, arrays)
        verdicts.append(verdict(outputs, arrays))
    return worst(verdicts)


def worst(verdicts: Sequence[Entry]) -> Entry:
    return max(verdicts, key=lambda found: [RIGHT, WITHIN_TF32, WRONG].index(found["status"]))


def verdict(outputs: Arrays, arrays: Arrays) -> Entry:
    """Each output has two bounds beside JAX's answer: the CPU's, and one that allows for TF32."""
    status = RIGHT
    for name, found in outputs.items():
        wanted = arrays[f"out/{name}"]
        if found.shape != wanted.shape:
            return {"status": WRONG, "detail": f"{name} has shape {found.shape}, not {wanted.shape}"}
        is_far = _is_past(arrays[f"loose/{name}"], found, wanted)
        if is_far.any():
            return {"status": WRONG, "detail": f"{name}: {found[is_far][:3]}, but JAX gives {wanted[is_far][:3]}"}
        if _is_past(arrays[f"tight/{name}"], found, wanted).any():
            status = WITHIN_TF32
    return {"status": status}


def _is_past(bound: np.ndarray, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        is_same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        distance = np.abs(found.astype(complex) - wanted)
        return ~is_same & ~(np.isfinite(distance) & (distance < bound))
