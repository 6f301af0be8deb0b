"""TensorFlow in a child process, called with the models and the requests of a bundle."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxship.runtime import gpu, worker
from jaxship.runtime.child import Child, Died

Entry: TypeAlias = dict[str, Any]
"""A part of the plan or of the results, as JSON."""
Arrays: TypeAlias = Mapping[str, np.ndarray]

_BFLOAT16 = 14  # TensorFlow's number for the type.
_TIMEOUT_SECONDS = 120


class Failed(Exception):
    """TensorFlow gave an error, crashed or hung."""


class Machine(NamedTuple):
    """Where a bundle runs."""

    bundle: Path
    package: Path
    """The folder of TensorFlow's libraries."""
    device: str
    xla_flags: Sequence[str]

    @property
    def has_a_gpu(self) -> bool:
        return self.device == "gpu"

    def arrays(self, name: str) -> Arrays:
        """One of the bundle's requests, with JAX's answer and its bounds."""
        return dict(np.load(self.bundle / name))


class TensorFlow:
    """A process, which is started again after a crash. `cache` is a folder for what XLA compiles."""

    def __init__(self, machine: Machine, cache: str = "") -> None:
        self._bundle = machine.bundle
        self._libraries = [str(machine.package / f"libtensorflow_{name}.so.2") for name in ("framework", "cc")]
        self._environment = _environment(machine, cache)
        self.child: Child | None = None
        self._loaded: dict[str, Entry] = {}

    def ask(self, blobs: Sequence[bytes] = (), **message: Any) -> worker.Reply:
        if not self.child or not self.child.alive:
            self._loaded.clear()
            self.child = Child(["-I", "-S", worker.__file__, *self._libraries], self._environment)
        try:
            reply, results = self.child.exchange(message, list(blobs), _TIMEOUT_SECONDS)
        except Died as died:
            raise Failed(f"TensorFlow {'hung' if died.hung else 'crashed'}: {died.log[-400:]}") from None
        if "error" in reply:
            raise Failed(reply["error"][:600])
        return reply, results

    def close(self) -> None:
        if self.child:
            self.child.close()

    def device_types(self) -> list[str]:
        """The kinds of device that it has found. There are none if it fails to look."""
        try:
            reply, _ = self.ask(do="devices")
        except Failed:
            return []
        return reply["types"]

    def load(self, model: Entry) -> Entry:
        reply, _ = self.ask(do="load", path=str(self._bundle / model["path"]))
        return model | {"handle": reply["model"]}

    def unload(self, model: Entry) -> None:
        self.ask(do="unload", model=model["handle"])

    def keep_only(self, models: Sequence[Entry]) -> list[Entry]:
        """These models, loaded, and no others. One that the last row had keeps the shapes that it has compiled."""
        self.ask(do="version")  # Starts the process again, if it has crashed.
        for path in set(self._loaded) - {model["path"] for model in models}:
            self.unload(self._loaded.pop(path))
        for model in models:
            if model["path"] not in self._loaded:
                self._loaded[model["path"]] = self.load(model)
        return [self._loaded[model["path"]] for model in models]

    def run(self, model: Entry, arrays: Arrays, repeat: int = 1) -> tuple[Arrays, list[float]]:
        """The outputs, and the seconds that each call took."""
        feeds = _feeds(model, arrays)
        reply, blobs = self.ask(_blobs(model, arrays), do="run", **_ends(model), feeds=feeds, repeat=repeat)
        outputs = {}
        for (name, fetch), header, blob in zip(model["fetches"].items(), reply["outputs"], blobs):
            if header["dtype"] != fetch["dtype"]:
                raise Failed(f"output {name!r} has TensorFlow dtype {header['dtype']}, not {fetch['dtype']}")
            if header["dtype"] == _BFLOAT16:
                flat = (np.frombuffer(blob, np.uint16).astype(np.uint32) << 16).view(np.float32)
            else:
                flat = np.frombuffer(blob, arrays[f"out/{name}"].dtype)
            outputs[name] = flat.reshape(header["shape"])
        return outputs, reply["seconds"]

    def traffic(self, model: Entry, requests: Sequence[Arrays], clients: int = 1, seconds: float = 0) -> Entry:
        """Have clients send requests. Each of the `answers` has an index, its seconds, and whether it passed."""
        blobs = [blob for each in requests for blob in _blobs(model, each)]
        feeds = [_feeds(model, each) for each in requests]
        reply, _ = self.ask(blobs, do="traffic", **_ends(model), requests=feeds, clients=clients, seconds=seconds)
        return reply


def _environment(machine: Machine, cache: str) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in ("TF_XLA_FLAGS", "XLA_FLAGS")}
    if machine.has_a_gpu:
        environment |= gpu.environment(machine.package)
    else:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if cache:
        environment["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={cache}"
    environment["XLA_FLAGS"] = " ".join([*machine.xla_flags, environment.get("XLA_FLAGS", "")]).strip()
    return environment


def _ends(model: Entry) -> Entry:
    return {"model": model["handle"], "fetches": [fetch["tensor"] for fetch in model["fetches"].values()]}


def _feeds(model: Entry, arrays: Arrays) -> list[Entry]:
    return [feed | {"shape": arrays[f"in/{name}"].shape} for name, feed in model["feeds"].items()]


def _blobs(model: Entry, arrays: Arrays) -> list[bytes]:
    return [arrays[f"in/{name}"].tobytes() for name in model["feeds"]]
