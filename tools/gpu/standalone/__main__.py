"""Run a bundle, and print the results as JSON: python BUNDLE --tensorflow PATH"""

import argparse
import collections
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxship.runtime import gpu
from jaxship_versions.errors import JaxshipError
from tools.gpu.standalone import load, timing, under_jax, verdicts
from tools.gpu.standalone.process import Entry, Failed, Machine, TensorFlow

_DONE_BY = {"rewrites": 0.15, "conformance": 0.3, "kernels": 0.4, "latency": 0.7, "passes": 0.9}
"""The share of the time at which each part stops, so that none starves the next."""
_PACKAGE_FOLDERS = ("", "tensorflow/", "lib/python*/site-packages/tensorflow/")
_FAILURES = (verdicts.WRONG, verdicts.FAILED_LATE, "crashed")
_NOT_RUN = "not run"


def picture(bundle: Path, package: Path, seconds: float) -> dict[str, Any]:
    """Run every entry of the bundle's plan for which there is time."""
    started = time.monotonic()
    plan = json.loads((bundle / "plan.json").read_text())
    machine = Machine(bundle, package, plan["device"], plan["xla_flags"])
    usual = TensorFlow(machine)
    without_flags = TensorFlow(machine._replace(xla_flags=()))
    about = _about(usual, machine, plan["release"])

    parts: dict[str, dict[str, Entry]] = {}
    for part, entries in plan["parts"].items():
        deadline = started + seconds * _DONE_BY.get(part, 1)
        results = parts[part] = {}
        for name, entry in entries.items():
            if "status" in entry:  # It was not exported.
                results[name] = entry
            elif time.monotonic() > deadline:
                results[name] = {"status": _NOT_RUN}
            else:
                print(part, name, file=sys.stderr)
                results[name] = _result(entry, machine, usual, without_flags)
    run_seconds = round(time.monotonic() - started)
    return {**_summary(parts), "run_seconds": run_seconds, **about, **plan["about"], **parts}


def _about(tensorflow: TensorFlow, machine: Machine, release: str) -> dict[str, Any]:
    """What the bundle runs on. Raises unless that is its own release, on its own kind of device."""
    device = gpu.find().name if machine.has_a_gpu else "CPU"
    reply, _ = tensorflow.ask(do="version")
    version = reply["version"]
    if version.split(".")[:2] != release.split(".")[:2]:
        raise JaxshipError(f"the bundle is for TensorFlow {release}, and {machine.package} is {version}")
    if machine.has_a_gpu and "GPU" not in tensorflow.device_types():
        raise gpu.unused(machine.package, tensorflow.child.log())
    return {"device": device, "tensorflow": version, "xla_flags": machine.xla_flags}


def _result(entry: Entry, machine: Machine, usual: TensorFlow, without_flags: TensorFlow) -> Entry:
    try:
        if "contenders" in entry:
            return load.under_load(entry, machine)
        if "rounds" in entry:
            return load.after_warmup(entry, machine)
        if "models" not in entry:
            return verdicts.check(entry, usual, machine)
        result = timing.in_turns(entry, machine, usual, without_flags)
    except Failed as error:
        return {"status": verdicts.FAILED_LATE, "detail": str(error)}
    if machine.has_a_gpu and under_jax.can_time(entry):
        jax_ms = under_jax.milliseconds(entry, machine.arrays(entry["request"]))
        result["over_jax_jit"] = jax_ms and result["jaxship"]["ms"] / jax_ms
    return result


def _summary(parts: Mapping[str, Mapping[str, Entry]]) -> dict[str, Any]:
    counts = {}
    for part, results in parts.items():
        counts[part] = collections.Counter(each["status"] for each in results.values())
    in_all = sum(counts.values(), collections.Counter())
    has_failed = any(in_all[status] for status in _FAILURES) or "refused" in counts.get("rewrites", {})
    return {"ok": not has_failed, "complete": not in_all[_NOT_RUN], "counts": counts}


def _package_under(folder: Path) -> Path:
    for pattern in _PACKAGE_FOLDERS:
        for library in folder.absolute().glob(f"{pattern}libtensorflow_cc.so.2"):
            return library.parent
    raise JaxshipError(f"found no libtensorflow_cc under {folder}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tensorflow", required=True, type=Path, help="A virtual environment, or the package's folder."
    )
    parser.add_argument("--seconds", default=900, type=float, help="After this long, the rest is reported as not run.")
    given = parser.parse_args()
    try:
        result = picture(Path(__file__).absolute().parent, _package_under(given.tensorflow), given.seconds)
    except (JaxshipError, Failed) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(result, indent=1))
    return int(not result["ok"])


if __name__ == "__main__":
    sys.exit(main())
