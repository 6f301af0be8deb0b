"""`verify` and `run`: a stored model in real TensorFlow."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxship.api.retarget import retarget
from jaxship.core import Array, PathLike, UsageError, notices
from jaxship.formats import Probe, SavedModel, function_signatures, layout, stored
from jaxship.formats import inputs as request_inputs
from jaxship.runtime.process import DEFAULT_TIMEOUT, Runtime, RuntimeFailure
from jaxship.verification import accepted_requests, replay
from jaxship.verification.client import predict_url, replay_on_server
from jaxship.verification.report import Outcome, Verification, VerificationError
from jaxship_versions import all_targets
from jaxship_versions.stamp import split_list

_RETARGETED = "TensorFlow loads only SavedModels, so this runs the one that jaxship retarget would write"


def verify(
    path: PathLike,
    *,
    targets: str | Sequence[str] = (),
    tensorflow: PathLike | None = None,
    url: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    device: str = "cpu",
) -> Verification:
    """Replay a model's recorded probes in real TensorFlow, and compare with the answers that JAX gave at export.

    Args:
        path: A version folder, or a base folder for its newest version. For a jax.export file or a StableHLO
            file, what `retarget` would write is run.
        targets: The releases to run in, or "all". By default, the one that the model was exported for.
        tensorflow: An installed TensorFlow to use instead of fetching one.
        url: A running server's REST address to send the probes to instead.
        timeout: Seconds to wait for each load or request.
        device: "cpu" runs every platform's branch on the CPU. "gpu" runs the CUDA branch on a GPU, or fails.
    """
    file = stored.export_file(path)
    if file is not None:
        if url is not None or timeout != DEFAULT_TIMEOUT:
            raise UsageError(f"--url and --timeout need a SavedModel, and {file} is none", fix="retarget it first")
        return _verify_file(file, _target_names(targets), tensorflow, device)
    with _saved_model(path) as model:
        probes = model.records(layout.PROBES) or replay.unanswered_probes(model)
        if url is not None:
            if targets or tensorflow or device != "cpu":
                raise UsageError("--url names a running server, so it takes no --target, --tensorflow or --device")
            return Verification(tuple(replay_on_server(model, probes, predict_url(url, model, path), timeout)))
        runtimes = [Runtime.of(name, tensorflow, timeout, device) for name in _target_names(targets)]
        if not runtimes:
            runtimes = [Runtime.of(None, tensorflow, timeout, device)]
        outcomes: list[Outcome] = []
        for runtime in dict.fromkeys(runtimes):
            outcomes += _replay(model, probes, runtime)
    return Verification(tuple(outcomes))


def _replay(model: SavedModel, probes: Sequence[Probe], runtime: Runtime) -> list[Outcome]:
    """Replay the probes. If they are made up for another exporter's model and it fails, find some that it takes."""
    outcomes = replay.replay(model, probes, runtime)
    knows_its_sizes = model.has(layout.PROBES) or any(info.accepted for info in model.signatures.values())
    if knows_its_sizes or not any(outcome.status == "failed" for outcome in outcomes):
        return outcomes
    try:
        taken = accepted_requests.answered(model, probes, runtime, notices.log)
    except RuntimeFailure:
        return outcomes
    return replay.replay(model, [Probe(probe.signature, probe.inputs) for probe in taken], runtime)


def _verify_file(file: Path, targets: Sequence[str], tensorflow: PathLike | None, device: Any) -> Verification:
    """Compare what `retarget` would write for each target with the file's own answers."""
    notices.log(_RETARGETED)
    outcomes: list[Outcome] = []
    chosen: Sequence[str | None] = targets or [None]
    for target in dict.fromkeys(chosen):
        with tempfile.TemporaryDirectory(prefix="jaxship-") as scratch:
            try:
                result = retarget(file, scratch, target=target, verify=True, tensorflow=tensorflow, device=device)
                verification = result.verification
            except VerificationError as error:
                verification = error.verification
        assert verification is not None
        outcomes += verification.outcomes
    return Verification(tuple(outcomes))


@contextlib.contextmanager
def _saved_model(path: PathLike, target: str | None = None) -> Iterator[SavedModel]:
    """The model at `path`, in a form that a session can call. A file is retargeted to `target` for that."""
    if stored.export_file(path) is not None:
        notices.log(_RETARGETED)
        with tempfile.TemporaryDirectory(prefix="jaxship-") as scratch:
            yield SavedModel(retarget(path, scratch, target=target))
        return
    model = SavedModel(path)
    model.files()  # It refuses a folder whose files are not safe to give to TensorFlow.
    with function_signatures.callable_form(model, notices.log) as callable_model:
        yield callable_model


def _target_names(given: str | Sequence[str]) -> list[str]:
    """The targets that `given` names: one by one, separated by commas, or as "all"."""
    items = [given] if isinstance(given, str) else given
    names = []
    for item in items:
        if "," in item:
            names += split_list([item])
        else:
            names.append(item)  # One name may hold a space, as in "tensorflow 2.17".
    if len(names) == 1 and names[0].strip().lower() == "all":
        return [target.name for target in all_targets()]
    return names


def run(
    path: PathLike,
    inputs: Any = None,
    *,
    signature: str | None = None,
    target: str | None = None,
    tensorflow: PathLike | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    device: str = "cpu",
) -> dict[str, Array]:
    """Call a model in real TensorFlow, and return its outputs by name.

    Args:
        path: A version folder, or a base folder for its newest version. For a jax.export file or a StableHLO
            file, what `retarget` would write is run.
        inputs: Arrays by name, or a .npy, .npz or JSON file. A sole input needs no name.
        signature: The signature to call. By default, `serving_default`.
        target: The release to run in. By default, the one that the model was exported for.
        tensorflow: An installed TensorFlow to use instead of fetching one.
        timeout: Seconds to wait for the load, and for the request.
        device: "cpu" or "gpu". On the CPU, a model that is not for it runs its first platform's branch.
    """
    with _saved_model(path, target) as model:
        given = request_inputs.load({} if inputs is None else inputs)
        name = model.signature(request_inputs.signature_of(given, signature))
        info = model.signatures[name]
        arrays = request_inputs.conform(given, info.request, info.optional)
        with replay.start(model, Runtime.of(target, tensorflow, timeout, device)) as process:
            return process.load(model.folder).call(model.meta.signature_def[name], arrays)
