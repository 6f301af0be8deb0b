"""Which release of TF Serving can run some models, and whether on a GPU."""

from collections.abc import Callable, Sequence

from jaxship.core import JaxshipError
from jaxship.core.problems import Verdict
from jaxship.formats import SavedModel, stored
from jaxship_versions import PLATFORM_CHECK
from jaxship_versions.targets import DEFAULT_TARGET, Target, all_targets, find_target, oldest_target

Check = Callable[..., Verdict]
"""`jaxship.check`, which lives in a higher layer."""


def choose_server(
    models: Sequence[SavedModel], named: Target | None, gpu: bool | None, check: Check, *, in_an_image: bool
) -> tuple[Target, bool]:
    """The target to serve on, and whether with a GPU. `named` and `gpu` are the user's choices, or None.

    By default it is the newest target that any model was made for, with a GPU if that and every model can use one.
    A server `in_an_image` is the official one, which must exist and have what the models need.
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

    fused = []
    if gpu and in_an_image:
        fused = [model for model in models if stored.has_fused_attention(model)]
    candidates = [target]
    # Another exporter's model names no target, and a fused one may need a newer image than its own.
    if named is None and (len(made_for) < len(models) or fused):
        candidates += all_targets()[all_targets().index(target) + 1 :]
    if in_an_image:
        candidates = _with_an_image(candidates)
    if fused:
        candidates = _with_cudnn_attention(candidates, fused[0])
    platform = "cuda" if gpu else "cpu"
    return _first_that_fits(models, candidates, platform, check), gpu


def _with_an_image(candidates: Sequence[Target]) -> list[Target]:
    """The candidates that have an official image. Raises if none has."""
    kept = [candidate for candidate in candidates if candidate.image.exists]
    if not kept:
        *_, newest = (target for target in all_targets() if target.image.exists)
        raise JaxshipError(
            f"no TF Serving image is known to exist for {candidates[0].name}; the newest is for {newest.name}",
            fix=f"export or retarget the models with --target {newest.name}, and serve on that",
        )
    return kept


def _with_cudnn_attention(candidates: Sequence[Target], fused: SavedModel) -> list[Target]:
    """The candidates whose GPU image can run fused attention. Raises if none can."""
    kept = [candidate for candidate in candidates if candidate.image.runs_cudnn_attention]
    if not kept:
        image = candidates[0].image
        first = oldest_target(lambda target: target.image.runs_cudnn_attention)
        assert first, "the table of images has one that runs cuDNN's attention"
        raise JaxshipError(
            f"{fused.folder} has fused attention, which {image.name(gpu=True)} cannot run with its cuDNN {image.cudnn}",
            fix=f"pass --target {first.name} or --cpu, or export it with --attention portable",
        )
    return kept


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
