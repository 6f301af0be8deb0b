"""`check`: whether a target can run a model as it stands."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jaxship.core import PathLike, notices
from jaxship.core.problems import Verdict, problem
from jaxship.formats import SavedModel, stored
from jaxship.hlo.gate import graph
from jaxship.pipeline import isolation
from jaxship.pipeline.replies import Judged
from jaxship_versions import Target, settings
from jaxship_versions.stamp import parse_platforms


def check(path: PathLike, *, target: str | None = None, platforms: str | Sequence[str] = ()) -> Verdict:
    """Judge a stored model for a target, without TensorFlow and without running it.

    Args:
        path: A version folder, a base folder for its newest version, a jax.export file, or a StableHLO file.
        target: The release that will run the model. By default, the target setting.
        platforms: Those that you will serve on. By default, every one that the model lists.
    """
    chosen = settings.resolve(target=target).target
    wanted: tuple[str, ...] = ()
    if platforms:
        wanted = parse_platforms([platforms] if isinstance(platforms, str) else platforms)
    file = stored.export_file(path)
    if file:
        return _judge_modules(file, chosen, wanted)
    return _judge_saved_model(SavedModel(path), chosen, wanted)


def _judge_saved_model(model: SavedModel, target: Target, platforms: Sequence[str]) -> Verdict:
    # Retargeting can remove queues and rewrite modules. It cannot mend the rest of the graph, or a damaged file.
    unmendable = graph.problems(model, target, platforms)
    if not unmendable:
        unmendable = [problem("broken_model", name) for name in model.damaged_files()]
    queues = graph.batching_problems(model, target)
    modules = _judge_modules(model.folder, target, platforms, has_other_problems=bool(queues))
    retarget_would_mend = modules.retarget_would_mend and not unmendable
    if not model.signatures and not unmendable:
        notices.log("the model has functions and no signature; TF Serving needs one, and jaxship retarget adds them")
    problems = (*unmendable, *queues, *modules.problems)
    return dataclasses.replace(modules, problems=problems, retarget_would_mend=retarget_would_mend)


def _judge_modules(path: Path, target: Target, platforms: Sequence[str], has_other_problems: bool = False) -> Verdict:
    judged = isolation.call(
        "check", Judged, path, target=target.name, platforms=platforms, has_other_problems=has_other_problems
    )
    for name in judged.trusted_custom_calls:
        notices.log(f"custom call {name!r} is taken on trust, because the model disables its check")
    return judged.verdict
