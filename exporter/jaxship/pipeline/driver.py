"""The driver: the stages in their order, for every source and every output.

Model ------ compile -- check --+-- package --+-- write, verify, publish --> Release
                                +-------------|-- serialize ---------------> SingleFile
                                +-------------|----------------------------> IN_MEMORY
SavedModel -- rewrite, judge ------ package --+
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, overload

from jaxship.core import progress
from jaxship.core.model import Model
from jaxship.core.notices import Notices
from jaxship.core.options import CompileOptions
from jaxship.formats import SavedModel
from jaxship.pipeline import publishing, retargeting
from jaxship.pipeline.publishing import ExportResult, Release
from jaxship_versions.options import ExportOptions

if TYPE_CHECKING:
    from jaxship.lower.compiled import Compiled
    from jaxship.pipeline.features import Features
    from jaxship.pipeline.single_file import SingleFile
    from jaxship.pipeline.text import Text


class InMemory(enum.Enum):
    """The output that writes nothing, for a caller who builds a graph around the modules itself."""

    IN_MEMORY = enum.auto()


IN_MEMORY = InMemory.IN_MEMORY


@dataclass(frozen=True)
class Job:
    """What the stages need to know, all of it resolved and checked before the first one runs."""

    options: ExportOptions
    compile_options: CompileOptions
    text: Text | None = None
    notices: Notices = field(default_factory=Notices)
    features: Features | None = None


@overload
def run(source: Model, output: Release | SingleFile, job: Job) -> ExportResult: ...
@overload
def run(source: SavedModel, output: Release, job: Job) -> ExportResult: ...
@overload
def run(source: Model, output: InMemory, job: Job) -> Compiled: ...
def run(source: Model | SavedModel, output: Release | SingleFile | InMemory, job: Job) -> ExportResult | Compiled:
    """Take `source` through the stages to `output`. If one of them raises, nothing has been published."""
    options = job.options
    settings = job.compile_options.settings

    if isinstance(source, SavedModel):
        assert isinstance(output, Release)
        rewritten = retargeting.rewrite(source, settings, job.notices)
        artifact = retargeting.package(source, rewritten, settings.target, output, job.notices)
        return publishing.publish(artifact, output, job.notices)

    # A stored model's modules are rewritten in a child process, so only the way from here on waits for JAX to load.
    import jax

    from jaxship.pipeline import checking, compiling, packaging

    compile_options = job.compile_options
    if not isinstance(output, Release):  # Only our own graph pads and joins.
        compile_options = dataclasses.replace(compile_options, pads=False, joins=False)

    # Weights are folded and warmup requests made while they are written, so 64 bits must hold to the end.
    with jax.enable_x64(True) if options.x64 else contextlib.nullcontext():
        with progress.if_slow("tracing and lowering"):
            compiled = compiling.compile_model(source, compile_options, job.notices, job.text, job.features)
        with progress.if_slow("checking the program"):
            checked = checking.check(
                compiled, options.examples, options.tolerance, allow_non_finite=options.allow_non_finite
            )
        if isinstance(output, Release):
            with progress.if_slow("planning buckets and asking JAX for answers"):
                artifact = packaging.package(checked, compile_options, output, options, job.notices)
            return publishing.publish(artifact, output, job.notices)
        checked.read_variables()
        if isinstance(output, InMemory):
            return compiled
        return output.publish(compiled, job.notices)
