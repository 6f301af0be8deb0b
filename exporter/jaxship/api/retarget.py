"""`retarget`: an existing model, rewritten and restamped for another target."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, Protocol

from jaxship.core import PathLike, UsageError
from jaxship.core.notices import Notices
from jaxship.core.options import CompileOptions
from jaxship.formats import SavedModel, stored
from jaxship.pipeline import driver, publishing, retargeting, stablehlo_files
from jaxship.pipeline.keywords import with_keywords
from jaxship.pipeline.publishing import ExportResult, Release
from jaxship_versions import Settings
from jaxship_versions.options import ExportOptions, RetargetOptions, SettingOptions
from jaxship_versions.settings import resolve

P = ParamSpec("P")


class _Retarget(Protocol[P]):
    """`retarget` as a type checker sees it, where `P` stands for the options."""

    def __call__(self, path: PathLike, base: PathLike, *args: P.args, **kwargs: P.kwargs) -> ExportResult: ...


def _keywords_of(record: Callable[P, RetargetOptions]) -> Callable[[Callable[..., ExportResult]], _Retarget[P]]:
    return with_keywords(record)


@_keywords_of(RetargetOptions)
def retarget(path: PathLike, base: PathLike, options: RetargetOptions) -> ExportResult:
    """Publish a copy of the model at `path` that `target` can run, as the next version under `base`.

    The model keeps its disabled checks unless you give others. With `verify`, the copy is compared with the recorded
    probes, or else with the original, in a release that can run it.

    Args:
        path: A SavedModel from any exporter, a jax.export file, or a StableHLO file. It is not changed.
        base: A folder, or an object store's URL.
    """
    settings = resolve(**options.keywords(SettingOptions))
    file = stored.export_file(path)
    if file is not None and stored.is_stablehlo(file):
        return _wrap(file, base, options, settings)
    if file is not None:
        return _export_again(file, base, options, settings)
    source = SavedModel(path)
    if Path(os.path.realpath(base)).is_relative_to(os.path.realpath(source.folder)):
        raise UsageError(f"{base} lies inside the model, and the source is never changed")
    job = driver.Job(ExportOptions(**options.keywords(RetargetOptions)), CompileOptions(settings))
    return driver.run(source, Release.of(base, job.options, settings.target), job)


def _wrap(file: Path, base: PathLike, options: RetargetOptions, settings: Settings) -> ExportResult:
    """Build a SavedModel around the module of a StableHLO file."""
    release = Release.of(base, ExportOptions(**options.keywords(RetargetOptions)), settings.target)
    notices = Notices()
    rewritten = retargeting.rewrite_modules(file, settings, notices)
    artifact = stablehlo_files.package(file, rewritten, settings.target, release, notices)
    return publishing.publish(artifact, release, notices)


def _export_again(file: Path, base: PathLike, options: RetargetOptions, settings: Settings) -> ExportResult:
    """Export the function that a jax.export file holds, since the file has no graph to copy."""
    # These import JAX, which retargeting a SavedModel does not need.
    from jaxship.api.export import export
    from jaxship.capture import exported
    from jaxship.hlo import parsing

    # This refuses what `check` says cannot be mended, in the same words. It also parses the file in a child first.
    retargeting.rewrite_modules(file, settings, notify=lambda _: None)
    function, module = parsing.read_export(file)
    own_stamp = module.stamp
    keywords = options.keywords(RetargetOptions)
    keywords["platforms"] = [*own_stamp.platforms, *retargeting.added_platforms(settings)]
    disabled_checks = retargeting.replaced_checks(settings)
    keywords["disabled_checks"] = own_stamp.disabled_checks if disabled_checks is None else disabled_checks
    return export(exported.model_of(function, file), base, x64=parsing.has_64_bits(function), **keywords)
