"""Run a bundle, and print the results as JSON: python BUNDLE --tensorflow PATH

This file is the bundle's `__main__.py`. It needs Python, NumPy, TensorFlow's C++ libraries, and what lies beside it.
"""

import argparse
import collections
import contextlib
import functools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxship.runtime import gpu, worker
from jaxship.runtime.child import Child, Died
from jaxship_versions.errors import JaxshipError

_BFLOAT16, _TURNS, _TIMEOUT = 14, 8, 120
_DONE_BY = {"rewrites": 0.15, "conformance": 0.3, "kernels": 0.4, "latency": 0.7, "passes": 0.9}
"""The share of the time at which each part stops, so that none starves the next."""


class Failed(Exception):
    pass


class TensorFlow:
    """A process, which is started again after a crash."""

    def __init__(self, package: Path, device: str, flags: Sequence[str], cache: str = "") -> None:
        self._libraries = [str(package / f"libtensorflow_{name}.so.2") for name in ("framework", "cc")]
        self._environment = {k: v for k, v in os.environ.items() if k not in ("TF_XLA_FLAGS", "XLA_FLAGS")}
        self._environment |= gpu.environment(package) if device == "gpu" else {"CUDA_VISIBLE_DEVICES": ""}
        self._environment |= {"TF_XLA_FLAGS": f"--tf_xla_persistent_cache_directory={cache}"} if cache else {}
        self._environment["XLA_FLAGS"] = " ".join([*flags, self._environment.get("XLA_FLAGS", "")]).strip()
        self.child: Child | None = None
        self._loaded: dict[str, dict[str, Any]] = {}

    def ask(self, blobs: list[bytes] | None = None, **message: Any) -> worker.Reply:
        if not self.child or not self.child.alive:
            self._loaded.clear()
            self.child = Child(["-I", "-S", worker.__file__, *self._libraries], self._environment)
        try:
            reply, results = self.child.exchange(message, blobs or [], _TIMEOUT)
        except Died as died:
            raise Failed(f"TensorFlow {'hung' if died.hung else 'crashed'}: {died.log[-400:]}") from None
        if "error" in reply:
            raise Failed(reply["error"][:600])
        return reply, results

    def load(self, model: dict[str, Any], bundle: Path) -> dict[str, Any]:
        return model | {"handle": self.ask(do="load", path=str(bundle / model["path"]))[0]["model"]}

    def keep_only(self, models: Sequence[dict[str, Any]], bundle: Path) -> list[dict[str, Any]]:
        """These models, loaded, and no others. One that the last row had keeps the shapes that it has compiled."""
        self.ask(do="version")  # Starts the process again, if it has crashed.
        for path in set(self._loaded) - {model["path"] for model in models}:
            self.ask(do="unload", model=self._loaded.pop(path)["handle"])
        for model in models:
            if model["path"] not in self._loaded:
                self._loaded[model["path"]] = self.load(model, bundle)
        return [self._loaded[model["path"]] for model in models]

    def run(self, model: dict[str, Any], arrays: Any, repeat: int) -> tuple[dict[str, np.ndarray], list[float]]:
        reply, results = self.ask(
            _blobs(model, arrays), do="run", **_ends(model), feeds=_feeds(model, arrays), repeat=repeat
        )
        outputs = {}
        for (name, fetch), header, blob in zip(model["fetches"].items(), reply["outputs"], results):
            if header["dtype"] != fetch["dtype"]:
                raise Failed(f"output {name!r} has TensorFlow dtype {header['dtype']}, not {fetch['dtype']}")
            if header["dtype"] == _BFLOAT16:
                flat = (np.frombuffer(blob, np.uint16).astype(np.uint32) << 16).view(np.float32)
            else:
                flat = np.frombuffer(blob, arrays[f"out/{name}"].dtype)
            outputs[name] = flat.reshape(header["shape"])
        return outputs, reply["seconds"]

    def traffic(self, model: dict[str, Any], requests: list[Any], clients: int, seconds: float) -> dict[str, Any]:
        blobs, feeds = [b for each in requests for b in _blobs(model, each)], [_feeds(model, each) for each in requests]
        return self.ask(blobs, do="traffic", **_ends(model), requests=feeds, clients=clients, seconds=seconds)[0]


def _ends(model: dict[str, Any]) -> dict[str, Any]:
    return {"model": model["handle"], "fetches": [fetch["tensor"] for fetch in model["fetches"].values()]}


def _feeds(model: dict[str, Any], arrays: Any) -> list[dict[str, Any]]:
    return [feed | {"shape": arrays[f"in/{name}"].shape} for name, feed in model["feeds"].items()]


def _blobs(model: dict[str, Any], arrays: Any) -> list[bytes]:
    return [arrays[f"in/{name}"].tobytes() for name in model["feeds"]]


def verdict(outputs: dict[str, np.ndarray], arrays: Any) -> dict[str, str]:
    """Each output has two bounds beside JAX's answer: the CPU's, and one that allows for TF32."""
    status = "right"
    for name, found in outputs.items():
        wanted = arrays[f"out/{name}"]
        if found.shape != wanted.shape:
            return {"status": "wrong", "detail": f"{name} has shape {found.shape}, not {wanted.shape}"}
        with np.errstate(all="ignore"):
            same = (found == wanted) | ((found != found) & (wanted != wanted))
            distance = np.abs(found.astype(complex) - wanted)
            tight, loose = (
                ~same & ~(np.isfinite(distance) & (distance < arrays[f"{b}/{name}"])) for b in ("tight", "loose")
            )
        if loose.any():
            return {"status": "wrong", "detail": f"{name}: {found[loose][:3]}, but JAX gives {wanted[loose][:3]}"}
        status = "right within TF32" if tight.any() else status
    return {"status": status}


def check(case: dict[str, Any], tensorflow: TensorFlow, bundle: Path) -> dict[str, str]:
    try:
        model = tensorflow.load(case["model"], bundle)
        requests = [np.load(bundle / name) for name in case["requests"]]
        verdicts = [verdict(tensorflow.run(model, arrays, 1)[0], arrays) for arrays in requests]
        tensorflow.ask(do="unload", model=model["handle"])
    except Failed as error:
        return {"status": "failed late", "detail": str(error)}
    return _worst(verdicts)


def _worst(verdicts: list[dict[str, str]]) -> dict[str, str]:
    return max(verdicts, key=lambda found: ["right", "right within TF32", "wrong"].index(found["status"]))


def time_row(row: dict[str, Any], usual: TensorFlow, without_flags: TensorFlow, bundle: Path) -> dict[str, Any]:
    """Contenders take turns. The ratio is the first one's median over the second's."""
    arrays = dict(np.load(bundle / row["request"]))
    times = collections.defaultdict(list)
    result = {}
    name = "loading"
    try:
        runs = {}
        for process, lacks_flags in ((usual, False), (without_flags, True)):
            own = {key: model for key, model in row["models"].items() if ("without_flags" in model) == lacks_flags}
            if own:
                loaded = process.keep_only(list(own.values()), bundle)
                runs |= {key: functools.partial(process.run, model, arrays) for key, model in zip(own, loaded)}
        for name, run in runs.items():
            outputs, (first, *_, last) = run(3)
            result[name] = {**verdict(outputs, arrays), "first_call_s": first, "repeat": math.ceil(0.05 / last)}
        for name in list(result) * _TURNS:
            times[name] += runs[name](result[name]["repeat"])[1]
    except Failed as error:
        return {"status": "failed late", "detail": f"{name}: {error}"}
    for name, own in result.items():
        own |= {"ms": 1000 * statistics.median(times[name]), "repeat": len(times[name]), **row["models"][name]["nodes"]}
    ours, *others = result.values()
    return {"status": ours["status"], **({"ratio": ours["ms"] / others[0]["ms"]} if others else {}), **result}


def under_load(row: dict[str, Any], bundle: Path, package: Path, device: str, flags: Sequence[str]) -> dict[str, Any]:
    """The batched model is started twice on one cache. The second process then serves all the contenders."""
    requests, warmup, mixed = ([dict(np.load(bundle / n)) for n in row[key]] for key in ("requests", "warmup", "mixed"))
    starts, rates, lone = [], collections.defaultdict(list), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        try:
            for _ in range(2):
                stack.close()
                tensorflow = TensorFlow(package, device, flags, cache)
                tensorflow.ask(do="devices")
                stack.callback(tensorflow.child.close)
                started, ours = time.perf_counter(), tensorflow.load(row["contenders"]["batched"], bundle)
                for arrays in warmup:
                    tensorflow.traffic(ours, [arrays], 1, 0)
                starts.append(time.perf_counter() - started)
            models = {
                name: ours if name == "batched" else tensorflow.load(m, bundle) for name, m in row["contenders"].items()
            }
            verdicts = [verdict(tensorflow.run(m, each, 1)[0], each) for m in models.values() for each in requests]
            for name, model in list(models.items()) * 3:
                found = tensorflow.traffic(model, requests, row["clients"], row["seconds"])
                rates[name].append(sum(ok for *_, ok in found["answers"]) / found["seconds"])
                lone[name] += [
                    each[1] for each in tensorflow.traffic(model, requests, 1, row["seconds"] / 4)["answers"]
                ]
            answers = tensorflow.traffic(ours, mixed, row["clients"], row["seconds"])["answers"]
        except Failed as error:
            return {"status": "failed late", "detail": str(error)}
    rate, alone = ({name: statistics.median(each) for name, each in found.items()} for found in (rates, lone))
    failed = sum(index < row["valid"] and not ok for index, _, ok in answers)
    return ({"status": "failed late"} if failed else _worst(verdicts)) | {
        "answers_per_second": rate,
        "over_jax2tf": rate["batched"] / rate["jax2tf"],
        "over_no_batching": rate["batched"] / rate["unbatched"],
        "lone_request_over_no_batching": alone["batched"] / alone["unbatched"],
        "valid_requests_failed_beside_bad_ones": failed,
        "start_seconds": dict(zip(("cold", "warm"), starts)),
        "warm_cache_over_cold": starts[1] / starts[0],
    }


def under_jax(row: dict[str, Any], arrays: Any) -> float | None:
    """Milliseconds for the same request under `jax.jit`, from host to host, if JAX has a GPU here."""
    os.environ |= {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    times = []
    try:
        import jax

        x, function = arrays["in/x"], jax.jit(products if "algorithm" in row else factored, static_argnums=0)
        given = [row["algorithm"], jax.device_put(arrays["weight"])] if "algorithm" in row else [row["factored"]]
        for _ in range(20):
            started = time.perf_counter()
            np.asarray(function(*given, x)["y"])
            times.append(time.perf_counter() - started)
    except Exception as error:  # There is no JAX, or it cannot use the GPU, which each release says in its own way.
        print(f"not compared with jax.jit: {error}"[:200], file=sys.stderr)
        return None
    return 1000 * statistics.median(times)


def factored(name: str, x: Any) -> Any:
    """The whole factorization, of which only values that do not depend on signs are returned."""
    import jax
    import jax.numpy as jnp

    functions: dict[str, Any] = {
        "cholesky": jnp.linalg.cholesky,
        "lu": lambda a: jax.lax.linalg.lu(a)[0],
        "solve": lambda a: jnp.linalg.solve(a, a[..., :1]),
        "qr": jnp.linalg.qr,
        "eigh": jnp.linalg.eigh,
        "svd": jnp.linalg.svd,
    }
    return {"y": jnp.stack([jnp.abs(part).mean() for part in jax.tree.leaves(functions[name](x))])}


def products(algorithm: str, w: Any, x: Any) -> dict[str, Any]:
    """Large products between a small request and a small answer."""
    import jax

    y = x[:, None] * w[0]
    for _ in range(4):
        y = jax.lax.dot(y, w, precision=algorithm)
    return {"y": y.max(0)}


def picture(bundle: Path, package: Path, seconds: float) -> dict[str, Any]:
    started, plan = time.monotonic(), json.loads((bundle / "plan.json").read_text())
    on_gpu = plan["device"] == "gpu"
    tensorflow = TensorFlow(package, plan["device"], plan["xla_flags"])
    without_flags = TensorFlow(package, plan["device"], ())
    device, version = gpu.find().name if on_gpu else "CPU", tensorflow.ask(do="version")[0]["version"]
    if version.split(".")[:2] != plan["release"].split(".")[:2]:
        raise JaxshipError(f"the bundle is for TensorFlow {plan['release']}, and {package} is {version}")
    try:
        listed = tensorflow.ask(do="devices")[0]["types"]
    except Failed:
        listed = []
    if on_gpu and "GPU" not in listed:
        raise gpu.unused(package, tensorflow.child.log())
    result = {"device": device, "tensorflow": version, "xla_flags": plan["xla_flags"], **plan["about"]}
    for part, entries in plan["parts"].items():
        found = result[part] = {}
        for name, entry in entries.items():
            if "status" in entry or time.monotonic() > started + seconds * _DONE_BY.get(part, 1):
                found[name] = entry if "status" in entry else {"status": "not run"}
                continue
            print(part, name, file=sys.stderr)
            if "contenders" in entry:
                found[name] = under_load(entry, bundle, package, plan["device"], plan["xla_flags"])
            elif "models" in entry:
                found[name] = time_row(entry, tensorflow, without_flags, bundle)
            else:
                found[name] = check(entry, tensorflow, bundle)
            if on_gpu and "jaxship" in found[name] and {"algorithm", "factored"} & set(entry):
                ms = under_jax(entry, np.load(bundle / entry["request"]))
                found[name]["over_jax_jit"] = ms and found[name]["jaxship"]["ms"] / ms
    counts = {part: collections.Counter(each["status"] for each in result[part].values()) for part in plan["parts"]}
    ok = not any(count[status] for count in counts.values() for status in ("wrong", "failed late", "crashed"))
    ok = ok and not counts.get("rewrites", {}).get("refused")
    complete = not any(count["not run"] for count in counts.values())
    return {
        "ok": ok,
        "complete": complete,
        "counts": counts,
        "run_seconds": round(time.monotonic() - started),
        **result,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tensorflow", required=True, type=Path, help="A virtual environment, or the package's folder."
    )
    parser.add_argument("--seconds", default=900, type=float, help="After this long, the rest is reported as not run.")
    given = parser.parse_args()
    patterns = ("", "tensorflow/", "lib/python*/site-packages/tensorflow/")
    found = [
        path for pattern in patterns for path in given.tensorflow.absolute().glob(f"{pattern}libtensorflow_cc.so.2")
    ]
    try:
        if not found:
            raise JaxshipError(f"found no libtensorflow_cc under {given.tensorflow}")
        result = picture(Path(__file__).absolute().parent, found[0].parent, given.seconds)
    except (JaxshipError, Failed) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(result, indent=1))
    return int(not result["ok"])


if __name__ == "__main__":
    sys.exit(main())
