"""A model with every signature traced, folded, lowered and judged. Nothing has been written yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from jaxship.capture.trace import Trace
from jaxship.core import Array, RequestSpec, Source, TensorSpec
from jaxship.core.problems import Problem
from jaxship.formats.meta_graph import MetaGraph
from jaxship.ir.records import Region
from jaxship.lower.program import JudgedModule, Lowered
from jaxship.passes.hosting import Fetching
from jaxship.passes.joining import Group
from jaxship.passes.variables import Variable
from jaxship_versions import Settings, Target

T = TypeVar("T")


class Stage(Protocol):
    """TensorFlow ops before or after the compiled function, from a `jaxship.tf.Processor`, a tokenizer or features."""

    @property
    def request(self) -> RequestSpec: ...

    @property
    def outputs(self) -> Mapping[str, TensorSpec]: ...

    @property
    def assets(self) -> Mapping[str, bytes]: ...

    @property
    def passed(self) -> Sequence[str]:
        """The inputs that reach the function as they are sent."""

    @property
    def ragged(self) -> Sequence[str]:
        """The dimensions along which the rows of its results differ in size.

        It gives each row's size under `names.row_sizes`, and the stage after the function is handed those too.
        """

    def problems(self, target: Target) -> list[Problem]: ...

    def add_to(self, meta: MetaGraph, tensors: Mapping[str, str], after: list[str]) -> dict[str, str]: ...

    def call(self, arrays: Mapping[str, Array]) -> dict[str, Array]: ...


@dataclass(frozen=True, kw_only=True)
class Interface:
    """One signature's function, with what the graph does around it."""

    trace: Trace
    defaults: Mapping[str, Array]
    """The values of the inputs that a request may leave out."""
    pre: Stage | None = None
    """What turns a request into the function's inputs."""
    post: Stage | None = None
    """What turns the function's outputs into the response."""
    bare_name: str | None = None
    """The name of a further public signature, which skips those stages."""
    fresh_key: str | None = None
    """An input that only the signature's seeded twin takes. Until the graph is made, it has a default."""
    fixed: Mapping[str, Array] = field(default_factory=dict)
    """The function's inputs that `pre` always gives the same value."""
    pre_fits: bool = False
    """Whether `pre` is known to turn each request that fits it into inputs that fit the function."""
    id_counts: Mapping[str, int] = field(default_factory=dict)
    """For each input that `pre` looks up, how many ids there are."""

    @property
    def bare_defaults(self) -> dict[str, Array]:
        """The defaults of the inputs that reach the function as they are sent."""
        if self.pre is None:
            return dict(self.defaults)
        passed = {name: value for name, value in self.defaults.items() if name in self.pre.passed}
        return {**passed, **self.fixed}

    @property
    def request(self) -> RequestSpec:
        """What clients send."""
        return self.pre.request if self.pre else self.trace.inputs.request

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """What clients receive."""
        return self.post.outputs if self.post else self.trace.outputs

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in (self.pre, self.post) if stage]

    @property
    def ragged(self) -> Sequence[str]:
        """The dimensions along which the rows of one request differ in size, so that each is computed at its own."""
        names = self.pre.ragged if self.pre else ()
        specs = self.trace.inputs.request.inputs.values()
        return [name for name in names if any(name in spec.variables and spec.dims[0] != 1 for spec in specs)]

    def for_the_response(self, outputs: Mapping[str, T], inputs: Mapping[str, T]) -> dict[str, T]:
        """What the stage after the function is given: its outputs, and whatever else the stage before it has made."""
        own = self.trace.inputs.request.inputs
        return {**{name: value for name, value in inputs.items() if name not in own}, **outputs}


@dataclass(frozen=True)
class Obstacle:
    """Why a dimension cannot be padded."""

    reason: str
    location: str | None = None
    """The user's `file:line`."""


@dataclass(frozen=True)
class Padding:
    """How a signature's module takes padded inputs."""

    region: Region
    """The masked program. It takes the function's inputs, and then `true_sizes`."""
    dimensions: Sequence[str]
    """The variables that may be padded."""
    true_sizes: Sequence[str]
    """Those of them whose padding the module masks. It only maps over the others."""
    rows: str | None
    """The batch dimension, if true sizes go by row. Its padding must then be copies of true rows."""
    obstacles: Mapping[str, Obstacle]
    """Why the other variables are not padded."""
    unbatchable: str | None
    """Why requests cannot be merged, in words that follow the signature's name. None if they can."""


@dataclass(frozen=True)
class Convention:
    """How arrays cross to a signature's module and back."""

    region: Region
    """What the module computes, from one array for each group of arguments to one for each group of results."""
    arguments: Sequence[Group]
    """The function's inputs, and then the true sizes."""
    results: Sequence[Group]


@dataclass(frozen=True, kw_only=True)
class Entry(Interface):
    """One compiled signature."""

    region: Region
    """The trace's region after the passes, for inputs that are not padded."""
    fetching: Fetching | None
    """The part of it that the host does, if it reads host tables. The module then takes other inputs."""
    padding: Padding
    convention: Convention
    lowered: Lowered
    judged: JudgedModule


@dataclass(frozen=True)
class Compiled:
    """A model whose modules the target can run."""

    settings: Settings
    entries: Mapping[str, Entry]
    """Its signatures, by name."""
    variables: Mapping[Source, Variable]
    """How each weight that the modules take is stored."""
    originals: Mapping[Source, str]
    """What the variables are read from, with the user's names."""
    passes: tuple[str, ...]
    """The names of the passes, lowerings and rewrites that changed the program."""
    aliases: Mapping[str, str]
    """Further names for signatures."""
    approximate: bool
    """Whether narrower weights or products make its answers differ a little from the function's."""

    @property
    def host_tables(self) -> list[Source]:
        """The weights that stay in host memory."""
        regions = [entry.fetching.host for entry in self.entries.values() if entry.fetching]
        return list(dict.fromkeys(source for region in regions for source in region.sources()))
