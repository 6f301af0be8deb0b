"""A real TensorFlow in another process: which one to start, the process itself, and a model loaded in it."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import os
import re
import signal
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np

from jaxship.core import Array, JaxshipError, PathLike, UsageError, dtypes
from jaxship.core.buckets import MAX_WARMUP_RECORDS
from jaxship.formats import SavedModel, early_requests, layout
from jaxship.formats.wire_pb2 import ConfigProto, OpList, RunOptions, SignatureDef
from jaxship.runtime import branches, install, linked_ops, worker
from jaxship.runtime import gpu as gpus
from jaxship.runtime.child import Child, Died
from jaxship_versions import all_targets, find_target, settings, version_tuple
from jaxship_versions.declarations import parse_choice

DEFAULT_TIMEOUT = 600.0
DEVICES = ("cpu", "gpu")

_SUMMARY_LENGTH = 600
_DROPPED_ERROR = "ERROR!!!! "
"""How BatchFunction logs an error that it does not pass on."""
_FATAL_LINE = re.compile(r"^.*(?:Check failed|LLVM ERROR|Error: |\bF\d{4} | F ).*", re.MULTILINE)
"""A line of the log that is worth quoting after a crash."""


class StatusCode(enum.IntEnum):
    """Those of TensorFlow's status codes that we tell apart."""

    CANCELLED = 1
    INVALID_ARGUMENT = 3
    NOT_FOUND = 5
    FAILED_PRECONDITION = 9
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13


class RuntimeFailure(JaxshipError):
    """TensorFlow refused, crashed or hung. `details` is its whole message, and `code` its status code."""

    def __init__(self, details: str, code: int = StatusCode.INTERNAL) -> None:
        super().__init__(_summary(details))
        self.details = details
        self.code = code


def _summary(details: str) -> str:
    """The line that says why, out of what can be pages of MLIR diagnostics."""
    for line in details.splitlines():
        if line.strip() and "root error(s) found" not in line:
            unnumbered = re.sub(r"^\(\d+\) ", "", line.strip())
            return unnumbered[:_SUMMARY_LENGTH]
    return "TensorFlow gave no reason"


@dataclass(frozen=True)
class Runtime:
    """Which TensorFlow to run in, on which device, and how long to wait for it."""

    release: str | None = None
    """A TensorFlow version. None stands for that of the target which the model at hand was made for."""
    installed: PathLike | None = None
    """An installed TensorFlow, in place of the release's own wheel."""
    timeout: float = DEFAULT_TIMEOUT
    """The seconds to wait for an answer before the process is taken to hang."""
    device: str = "cpu"
    """One of `DEVICES`."""
    compilation_cache: Path | None = None
    """A folder for XLA's persistent cache."""
    xla_flags: tuple[str, ...] | None = None
    """None stands for the target's own, which a deployed server gets too."""

    @classmethod
    def of(
        cls,
        target: str | None,
        installed: PathLike | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        device: str = "cpu",
    ) -> Self:
        """The runtime for a target and a device as the user names them."""
        release = None if target is None else find_target(target).release
        return cls(release, installed, timeout, parse_choice("the device", device, DEVICES))

    @functools.cached_property
    def gpu(self) -> gpus.Gpu | None:
        """The GPU to run on, or None for the CPU. Raises if one is asked for and is not there."""
        return gpus.find() if self.device == "gpu" else None

    @property
    def device_name(self) -> str:
        return self.gpu.name if self.gpu else "CPU"

    @property
    def target(self) -> str:
        """The name of the release's target, such as `tf-2.17`."""
        return "tf-{}.{}".format(*version_tuple(str(self.release)))

    def for_model(self, model: SavedModel) -> Runtime:
        """This runtime with a release: its own, or the one that the model was made for, or the project's."""
        if self.release:
            return self
        target = find_target(model.manifest.target) if model.manifest else settings.resolve().target
        return dataclasses.replace(self, release=target.release)

    def libraries(self) -> list[Path]:
        """TensorFlow's shared libraries, which are fetched if they are not here yet."""
        return install.libraries(str(self.release), self.installed, self.gpu)

    def start(self, *, any_platform: bool = False) -> TensorFlow:
        """Start the process. `any_platform` turns TensorFlow's platform check off, so that a GPU's branch runs."""
        environment = dict(os.environ)
        # Inherited flags could switch off the very checks that we are here to exercise.
        environment.pop("TF_XLA_FLAGS", None)
        xla_flags = list(self._xla_flags())
        if self.compilation_cache:
            environment["TF_XLA_FLAGS"] = f'--tf_xla_persistent_cache_directory="{self.compilation_cache}"'
        if self.gpu:
            environment |= gpus.environment(self.libraries()[0].parent)
            xla_flags.append(environment["XLA_FLAGS"])
        else:
            environment["TF_CPP_MIN_LOG_LEVEL"] = "2"
            environment["CUDA_VISIBLE_DEVICES"] = ""
            if any_platform:
                environment["TF_XLA_FLAGS"] = "--tf_xla_call_module_disabled_checks=platform"
                xla_flags.append("--xla_cpu_enable_fast_min_max=false")  # A GPU keeps NaN, with no guard.
        environment["XLA_FLAGS"] = " ".join(xla_flags).strip()
        return TensorFlow(self, environment)

    def _xla_flags(self) -> tuple[str, ...]:
        if self.xla_flags is not None:
            return self.xla_flags
        return find_target(self.target).xla_flags_for(gpu=bool(self.gpu))


class TensorFlow(contextlib.AbstractContextManager["TensorFlow"]):
    """A runtime's process. It starts at once, and again after a crash, without its models."""

    def __init__(self, runtime: Runtime, environment: Mapping[str, str]) -> None:
        self.runtime = runtime
        self._environment = environment
        self._libraries = runtime.libraries()
        self._lock = threading.RLock()
        self.child = self._spawn()

    def __exit__(self, *_: object) -> None:
        self.child.close()

    @functools.cached_property
    def version(self) -> str:
        """What the libraries report, which must be the release that was asked for, up to its patch number."""
        reply, _ = self._exchange({"do": "version"})
        version: str = reply["version"]
        package = self._libraries[0].parent
        if Runtime(version).target != self.runtime.target:
            raise UsageError(f"the TensorFlow in {package} is {version}, not {self.runtime.target}")
        if self.runtime.gpu and not self._lists_a_gpu():
            raise gpus.unused(package, self.child.log())
        return version

    def load(self, folder: Path, *, cpu_devices: int = 1, for_warmup: bool = False) -> Session:
        """Load a SavedModel. On a GPU, it is loaded in such a way that it cannot run anywhere else.

        A graph that is spread over several `cpu_devices` passes tensors between them as it would to a GPU. A batched
        model sends its first requests around its queues. Unless it is loaded `for_warmup`, those are counted off here,
        so that every request takes the way of a warm server's clients.
        """
        try:
            model = SavedModel(folder)
        except JaxshipError:  # TensorFlow is left to say what is wrong with it.
            model = None
        if model:
            self._load_linked_ops(model)
        config = ConfigProto(device_count={"CPU": cpu_devices}).SerializeToString()
        with contextlib.ExitStack() as stack:
            if self.runtime.gpu:
                folder = stack.enter_context(branches.on_the_gpu(SavedModel(folder)))
            folder = folder.absolute()
            if layout.is_globbed(folder):  # TensorFlow would take the path for a pattern.
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="jaxship-"))
                link = Path(scratch, "model")
                link.symlink_to(folder)
                folder = link
            reply, _ = self.request({"do": "load", "path": str(folder), "config": config.hex()})
        if model and not for_warmup:
            self._count_off_early_requests(model, reply["model"])
        return Session(self, reply["model"], reply["seconds"])

    def load_ops(self, libraries: Sequence[Path]) -> OpList:
        """Load those of some op libraries that fit this TensorFlow, and return every op that it then has."""
        _, (ops, _) = self.request({"do": "load_ops", "paths": [str(path) for path in libraries]})
        return OpList.FromString(ops)

    def request(self, message: worker.Message, blobs: Sequence[bytes] = ()) -> worker.Reply:
        """Send the worker a message and return its reply, starting it again first if it has crashed."""
        with self._lock:
            if not self.child.alive:
                self.child.close()
                self.child = self._spawn()
            _ = self.version  # The first use checks the release and the device.
        return self._exchange(message, blobs)

    def _count_off_early_requests(self, model: SavedModel, handle: int) -> None:
        for tensor in early_requests.tests(model.meta.graph_def):
            message = {"do": "run", "model": handle, "feeds": [], "fetches": [tensor], "repeat": 1}
            for _ in range(MAX_WARMUP_RECORDS):
                _, (is_early,) = self.request(message)
                if not any(is_early):
                    break

    def _load_linked_ops(self, model: SavedModel) -> None:
        """Give this TensorFlow the ops of a model that a server would have linked."""
        target = next((each for each in all_targets() if each.name == self.runtime.target), None)
        if target is None:  # The release is being measured.
            return
        used = linked_ops.used_by(model, target)
        if not used:
            return
        libraries = []
        for package in sorted(set(used.values())):
            libraries += linked_ops.libraries(package, target.op_wheels.get(package), self._libraries[0].parent)
        registered = {op.name for op in self.load_ops(libraries).op}
        linked_ops.require_loaded(used, registered, target)

    def _spawn(self) -> Child:
        # -I and -S keep this Python's packages out of the worker.
        return Child(["-I", "-S", worker.__file__, *map(str, self._libraries)], self._environment)

    def _lists_a_gpu(self) -> bool:
        try:
            reply, _ = self._exchange({"do": "devices"})
        except RuntimeFailure:
            return False
        return "GPU" in reply["types"]

    def _exchange(self, message: worker.Message, blobs: Sequence[bytes] = ()) -> worker.Reply:
        timeout = self.runtime.timeout + message.get("seconds", 0)
        try:
            reply, results = self.child.exchange(message, blobs, timeout)
        except Died as died:
            raise self._explain(died, timeout) from None
        if "error" not in reply:
            return reply, results
        reason = reply["error"]
        if reply["code"] == StatusCode.CANCELLED:
            reason = self._dropped_error() or reason
        raise RuntimeFailure(reason, reply["code"])

    def _explain(self, died: Died, timeout: float) -> RuntimeFailure:
        """The error for a worker that ended without an answer."""
        name = f"TensorFlow {self.runtime.release}"
        if died.hung:
            return RuntimeFailure(f"{name} hung: no answer in {timeout:g} s")
        how = signal.strsignal(-died.status) if died.status < 0 else f"exit status {died.status}"
        fatal_lines = _FATAL_LINE.findall(died.log)
        if fatal_lines:
            return RuntimeFailure(f"{name} crashed ({how}): {fatal_lines[-1]}")
        return RuntimeFailure(f"{name} crashed ({how})")

    def _dropped_error(self) -> str | None:
        """Why the latest batch failed. Its last request is only told that it was cancelled, and the rest is logged."""
        _, marker, logged = self.child.log().rpartition(_DROPPED_ERROR)
        if not marker:
            return None
        _, _, reason = logged.partition("}} ")  # The node's name comes first, in double braces.
        return reason


class TimedAnswer(NamedTuple):
    """How one request fared under load."""

    request: int
    """Its index among the requests that the clients go round."""
    seconds: float
    ok: bool


class Session(contextlib.AbstractContextManager["Session"]):
    """A model that is loaded in a TensorFlow process. Leaving the block unloads it."""

    def __init__(self, tensorflow: TensorFlow, handle: int, load_seconds: float) -> None:
        self._tensorflow = tensorflow
        self._child = tensorflow.child
        self._handle: int | None = handle
        self.load_seconds = load_seconds

    def __exit__(self, *_: object) -> None:
        if self.alive:
            self._tensorflow.request({"do": "unload", "model": self._handle})
            self._handle = None

    @property
    def alive(self) -> bool:
        """Whether the model is still loaded: it has not been unloaded, and its process has not crashed."""
        return self._handle is not None and self._child.alive

    def call(self, signature: SignatureDef, inputs: Mapping[str, Array], *, deadline_ms: int = 0) -> dict[str, Array]:
        """Run a SignatureDef once. A deadline cancels it as a client's does in TF Serving; 0 is none."""
        outputs, _ = self.time(signature, inputs, 1, deadline_ms=deadline_ms)
        return outputs

    def time(
        self, signature: SignatureDef, inputs: Mapping[str, Array], repeat: int, *, deadline_ms: int = 0
    ) -> tuple[dict[str, Array], list[float]]:
        """Run a SignatureDef `repeat` times. Returns the last answer, and the seconds that each run took."""
        options = RunOptions(timeout_in_ms=deadline_ms).SerializeToString()
        message = {"do": "run", "feeds": _feeds(signature, inputs), "repeat": repeat, "options": options.hex()}
        reply, blobs = self._ask(signature, message, _blobs(inputs))
        ran = msgspec.convert(reply, _RunReply)
        outputs = {}
        for name, header, blob in zip(sorted(signature.outputs), ran.outputs, blobs):
            outputs[name] = _to_array(header, blob)
        return outputs, ran.seconds

    def traffic(
        self, signature: SignatureDef, requests: Sequence[Mapping[str, Array]], clients: int, seconds: float
    ) -> tuple[list[TimedAnswer], float]:
        """Have `clients` threads go round the requests. Returns their answers, and the seconds that it took in all."""
        feeds = []
        blobs = []
        for inputs in requests:
            feeds.append(_feeds(signature, inputs))
            blobs += _blobs(inputs)
        message = {"do": "traffic", "requests": feeds, "clients": clients, "seconds": seconds}
        reply, _ = self._ask(signature, message, blobs)
        return [TimedAnswer(*answer) for answer in reply["answers"]], reply["seconds"]

    def _ask(self, signature: SignatureDef, message: worker.Message, blobs: Sequence[bytes]) -> worker.Reply:
        """Send a message about this model, which fetches the signature's outputs in the order of their names."""
        if not self.alive:
            raise RuntimeFailure("the model was lost when TensorFlow crashed")
        fetches = [signature.outputs[name].name for name in sorted(signature.outputs)]
        return self._tensorflow.request(message | {"model": self._handle, "fetches": fetches}, blobs)


class _TensorHeader(msgspec.Struct, frozen=True):
    """What the worker says of a tensor, whose bytes travel apart."""

    dtype: int
    shape: list[int]
    lengths: list[int] = []
    """For strings, the length of each element."""


class _RunReply(msgspec.Struct, frozen=True):
    """The worker's reply to `run`. Each output's bytes follow it."""

    outputs: list[_TensorHeader]
    seconds: list[float]


def _feeds(signature: SignatureDef, inputs: Mapping[str, Array]) -> list[worker.Message]:
    """A header for each input, which names the graph's tensor that it feeds."""
    feeds = []
    for name, array in inputs.items():
        feed = {"tensor": signature.inputs[name].name, "dtype": dtypes.to_enum(array.dtype), "shape": array.shape}
        if array.dtype == dtypes.STRING:
            feed["lengths"] = [len(item) for item in array.flat]
        feeds.append(feed)
    return feeds


def _blobs(inputs: Mapping[str, Array]) -> list[bytes]:
    """The bytes of each input, in the order of `_feeds`."""
    blobs = []
    for array in inputs.values():
        if array.dtype == dtypes.STRING:
            blobs.append(b"".join(array.flat))
        else:
            blobs.append(array.tobytes())
    return blobs


def _to_array(header: _TensorHeader, blob: bytes) -> Array:
    dtype = dtypes.from_enum(header.dtype)
    if dtype is None:
        raise RuntimeFailure(f"the model returns TensorFlow dtype {header.dtype}, which NumPy cannot hold")
    if dtype != dtypes.STRING:
        return np.frombuffer(bytearray(blob), dtype).reshape(header.shape)
    items = []
    start = 0
    for length in header.lengths:
        items.append(blob[start : start + length])
        start += length
    return np.array(items, dtype).reshape(header.shape)
