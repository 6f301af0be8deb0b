"""What the isolated child answers to each of `stored_tasks`."""

from msgspec import Struct

from jaxship.core.problems import Problem, Verdict
from jaxship.formats.inspection import ModuleInfo
from jaxship.formats.manifest import SignatureInfo
from jaxship_versions import Stamp


class Described(Struct, frozen=True):
    """What a stored model's modules hold."""

    modules: list[ModuleInfo]
    signature: SignatureInfo | None
    """The inputs and outputs of a jax.export file or a StableHLO file. A SavedModel's are in its graph."""


class Judged(Struct, frozen=True):
    """The gate's verdict on a stored model's modules, and the custom calls that it took on trust."""

    verdict: Verdict
    trusted_custom_calls: list[str]


class Rewritten(Struct, frozen=True):
    """For each stored module, in order, its new stamp and bytecode."""

    stamps: list[Stamp]
    modules: list[bytes]
    passes: tuple[str, ...]
    notices: list[str]
    problems: list[Problem]
    signature: SignatureInfo | None = None
    """The inputs and outputs of a file's module. A SavedModel's are in its graph."""


class Failure(Struct, frozen=True):
    """A `JaxshipError` on its way to the parent."""

    usage: bool
    """Whether it is a `UsageError`."""
    message: str
    detail: str = ""
    location: str | None = None
    fix: str | None = None
