"""Running a stored model's probes in a real TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from jaxship.core import Array, JaxshipError, notices
from jaxship.core.names import warmup_signature
from jaxship.formats import Probe, SavedModel, layout
from jaxship.runtime import branches
from jaxship.runtime.process import Runtime, RuntimeFailure, Session, TensorFlow
from jaxship.verification.judging import judge_answers
from jaxship.verification.report import Outcome
from jaxship.verification.synthetic import synthetic_probes

_CUDNN_ATTENTION = "__cudnn$fmha"
"""How the names of cuDNN's attention kernels begin."""


def start(model: SavedModel, runtime: Runtime) -> TensorFlow:
    """Start a TensorFlow process that can run the model. On the CPU, that holds whatever the model's platforms."""
    any_platform = False
    if runtime.gpu:
        branches.require_cuda(model.stamps())
    elif "cpu" not in branches.platforms(model):
        any_platform = True
        first_platform = branches.platforms(model)[0]
        notices.log(f"the model is not for the CPU, so this runs its {branches.label(first_platform)}")
    return runtime.for_model(model).start(any_platform=any_platform)


def warm_up(model: SavedModel, session: Session) -> None:
    """Send the model its warmup requests, as a server does before it takes traffic."""
    for probe in model.records(layout.WARMUP):
        _send(model, session, probe)


def unanswered_probes(model: SavedModel) -> list[Probe]:
    """The requests to replay on a model that has no recorded probes: a few for each signature."""
    aliases = model.manifest.aliases if model.manifest else {}
    probes = []
    for name, info in model.signatures.items():
        if name in aliases or info.view_of:
            continue
        if info.takes_synthetic:
            probes += synthetic_probes(model, name)
        else:
            probes += synthetic_probes(model, warmup_signature(name))
    if not probes:
        raise JaxshipError(f"{model.folder} has no signature to call")
    return probes


def replay(model: SavedModel, probes: Sequence[Probe], runtime: Runtime, reference: str = "JAX") -> list[Outcome]:
    """Run the probes on each platform's branch of the model, or on a GPU on CUDA's alone."""
    if runtime.gpu:
        with start(model, runtime) as process:
            return _replay_branch(model, probes, process, "cuda", reference)

    platforms = branches.platforms(model)
    runtime = runtime.for_model(model)
    outcomes = []
    with contextlib.ExitStack() as stack:
        # The CPU's branch runs with the platform check on, and the others share a process that has it off.
        # Both start before either is used, so that they load TensorFlow side by side.
        processes = {}
        for any_platform in {platform != "cpu" for platform in platforms}:
            processes[any_platform] = stack.enter_context(runtime.start(any_platform=any_platform))

        for platform in platforms:
            any_platform = platform != "cpu"
            for outcome in _replay_branch(model, probes, processes[any_platform], platform, reference):
                if any_platform and _failed_at_a_device_kernel(model, outcome):
                    message = f"its custom call needs a real {platform} device"
                    outcome = dataclasses.replace(outcome, status="skipped", message=message, out_of_tolerance=False)
                outcomes.append(outcome)
    return outcomes


def _send(model: SavedModel, session: Session, probe: Probe) -> dict[str, Array]:
    return session.call(model.meta.signature_def[probe.signature], probe.inputs)


def _failed_at_a_device_kernel(model: SavedModel, outcome: Outcome) -> bool:
    """Whether a GPU's branch failed on the CPU at a custom call that only its own device has.

    TensorFlow's status code does not say which operation failed, so this looks for the call's name in its message.
    """
    if outcome.status != "failed":
        return False
    kernels = {_CUDNN_ATTENTION}
    for stamp in model.stamps():
        kernels.update(stamp.trusted_custom_calls)
    return any(kernel in outcome.message for kernel in kernels)


def _replay_branch(
    model: SavedModel, probes: Sequence[Probe], process: TensorFlow, platform: str, reference: str
) -> list[Outcome]:
    """The outcomes of one platform's branch. After a crash, the model is loaded again for the next signature."""
    try:
        version = process.version
    except RuntimeFailure:
        version = "unknown"
    runtime = process.runtime

    with contextlib.ExitStack() as stack:
        if runtime.gpu:
            label = platform
            folder = model.folder
        else:
            label = branches.label(platform)
            folder = stack.enter_context(branches.view(model, platform))
        session: Session | None = None

        def call(probe: Probe) -> Mapping[str, Array]:
            nonlocal session
            if session is None or not session.alive:
                session = stack.enter_context(process.load(folder))
            return _send(model, session, probe)

        blank = Outcome(runtime.target, version, signature="", branch=label, status="ran", device=runtime.device_name)
        return judge_answers(model, probes, call, blank, reference, tf32=bool(runtime.gpu))
