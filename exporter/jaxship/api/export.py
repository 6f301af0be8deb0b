"""`export`: from a model to a published version."""

from collections.abc import Callable
from typing import ParamSpec, Protocol

from jaxship.core import PathLike, UsageError
from jaxship.core.model import Model
from jaxship.core.options import CompileOptions
from jaxship.pipeline import driver
from jaxship.pipeline.compiling import resolve_settings
from jaxship.pipeline.features import Features
from jaxship.pipeline.keywords import with_keywords
from jaxship.pipeline.publishing import ExportResult, Release, runtime_for
from jaxship.pipeline.single_file import SingleFile
from jaxship.pipeline.text import Text
from jaxship.runtime import branches
from jaxship_versions.options import ExportOptions, SettingOptions

P = ParamSpec("P")


class _Export(Protocol[P]):
    """`export` as a type checker sees it, where `P` stands for the options."""

    def __call__(self, model: Model, base: PathLike, *args: P.args, **kwargs: P.kwargs) -> ExportResult: ...


def _keywords_of(record: Callable[P, ExportOptions]) -> Callable[[Callable[..., ExportResult]], _Export[P]]:
    return with_keywords(record)


@_keywords_of(ExportOptions)
def export(model: Model, base: PathLike, options: ExportOptions) -> ExportResult:
    """Write `model` as the next numbered version under `base`, for the TensorFlow that `target` names.

        jaxship.export(model, "models/minilm", target="tf-2.18", verify=True)

    `target`, `serialization_version`, `platforms` and `disabled_checks` are settings. One that is left out comes from
    the environment, then `[tool.jaxship]`, then its default.

    Args:
        model: The function, with its weights and inputs.
        base: A folder, or an object store's URL. For the single-file formats, the file to write.

    Raises:
        Refusal: The target cannot run the model.
        JaxshipError: Anything else that is yours to mend. Nothing has been written.
    """
    if not isinstance(model, Model):
        raise UsageError(f"export takes a jaxship.Model(fn, params=..., inputs=...), not {type(model).__name__}")
    settings = resolve_settings(**options.keywords(SettingOptions))
    job = driver.Job(options, CompileOptions.of(options, settings), Text.of(options), features=Features.of(options))
    if options.format != "savedmodel":
        return driver.run(model, SingleFile.of(base, model, options, settings), job)
    if options.store_examples and not options.examples:
        raise UsageError("there are no examples to store", fix="add --example FILE, or leave out --store-examples")
    runtime = runtime_for(options, settings.target)
    if runtime and runtime.gpu:
        branches.require_cuda([settings.stamp])
    return driver.run(model, Release.of(base, options, settings.target), job)
