"""Which release of TF Serving can run some models, and whether on a GPU."""

from collections.abc import Callable, Sequence

from jaxship.core import JaxshipError, notices
from jaxship.core.problems import Verdict
from jaxship.formats import SavedModel
from jaxship_versions import PLATFORM_CHECK
from jaxship_versions.targets import DEFAULT_TARGET, Target, all_targets, find_target, oldest_target

Check = Callable[..., Verdict]
"""`jaxship.check`, which lives in a higher layer."""


def choose_server(
    models: Sequence[SavedModel], named: Target | None, gpu: bool | None, check: Check
) -> tuple[Target, bool]:
    """The target to serve on, and whether with a GPU. `named` and `gpu` are the user's choices, or None.

    By default it is the newest target that any model was made for, with a GPU if that and every model can use one.
    """
    made_for = [find_target(model.manifest.target) for model in models if model.manifest]
    target = named or max(made_for, key=all_targets().index, default=find_target(DEFAULT_TARGET))
    if gpu is None:
        can_use_a_gpu = target.serving_gpu and all(_is_for(model, "cuda") for model in models)
        needs_a_gpu = not all(_is_for(model, "cpu") for model in models)
        gpu = can_use_a_gpu or needs_a_gpu
    if gpu:
        _require_gpu(models, target)
    else:
        _require_cpu(models)

    candidates = [target]
    if named is None and len(made_for) < len(models):
        # Another exporter's model names no target, so newer ones are tried until one fits.
        candidates += all_targets()[all_targets().index(target) + 1 :]
    platform = "cuda" if gpu else "cpu"
    chosen = _first_that_fits(models, candidates, platform, check)
    if not chosen.image.exists:
        notices.log(
            f"no TF Serving image is known for {chosen.name}; check that it exists, or export for an older target"
        )
    return chosen, gpu


def _require_cpu(models: Sequence[SavedModel]) -> None:
    for model in models:
        if not _is_for(model, "cpu"):
            raise JaxshipError(
                f"{model.folder} is not for platform cpu, so it cannot run on a CPU image",
                fix="pass --gpu, or add the platform with jaxship retarget --platform cpu",
            )


def _require_gpu(models: Sequence[SavedModel], target: Target) -> None:
    for model in models:
        if not _is_for(model, "cuda"):
            raise JaxshipError(
                f"{model.folder} is not for platform cuda, so it cannot run on a GPU image",
                fix="pass --cpu, or add the platform with jaxship retarget --platform cuda",
            )
    if not target.serving_gpu:
        first = oldest_target(lambda candidate: candidate.serving_gpu)
        assert first, "the table of targets has releases that serve on a GPU"
        raise JaxshipError(
            f"TF Serving has no XLA for the GPU in {target.name}; the first with it is {first.name}",
            fix=f"serve on the CPU with --cpu, or pass --target {first.name}",
        )


def _first_that_fits(models: Sequence[SavedModel], candidates: Sequence[Target], platform: str, check: Check) -> Target:
    """The first candidate that can run every model. If none can, the error is the last one's refusal."""
    refusal = None
    for candidate in candidates:
        refusal = _refusal(models, candidate, platform, check)
        if refusal is None:
            return candidate
    raise JaxshipError(refusal)


def _refusal(models: Sequence[SavedModel], target: Target, platform: str, check: Check) -> str | None:
    """Why the target cannot run one of the models, or None if it can run them all."""
    for model in models:
        if model.manifest and model.manifest.target == target.name:
            continue  # It was judged when it was exported.
        verdict = check(model.folder, target=target.name, platforms=platform)
        if not verdict.ok:
            return f"{model.folder}: {verdict}"
    return None


def _is_for(model: SavedModel, platform: str) -> bool:
    """Whether TensorFlow's platform check lets every module of the model run on a platform."""
    for stamp in model.stamps():
        if stamp.platforms and platform not in stamp.platforms and not stamp.disables(PLATFORM_CHECK):
            return False
    return True
