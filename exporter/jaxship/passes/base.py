"""What a pass is, and what it is given."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from jaxship.core.notices import Notify
from jaxship.core.options import CompileOptions
from jaxship.ir.records import Program


@dataclass(frozen=True)
class Context:
    """What a pass may use besides the program."""

    options: CompileOptions
    notify: Notify
    """Tells the user something that stops nothing."""


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One transformation, from IR to IR."""

    name: str
    """What the result, the manifest and the files of a dump call it."""
    applies: Callable[[CompileOptions], bool]
    """Whether it runs under these options."""
    run: Callable[[Program, Context], Program]
    """The transformation. The first paragraph of its docstring describes the pass to users."""
    approximates: bool = False
    """Whether it is meant to change the answers. The export is then checked against the transformed program."""
    sets_precision: bool = False
    """Whether it changes the types that operations round to, on which the tolerances of checks depend."""
    regroups_weights: bool = False
    """Whether it joins or splits weights. It must come after every pass that changes their values."""
    listed: bool = True
    """False if it only changes how the IR holds the program, so that results and manifests leave it out."""

    @property
    def description(self) -> str:
        """What it does, for users."""
        docstring = inspect.getdoc(self.run) or ""
        first_paragraph = docstring.partition("\n\n")[0]
        return first_paragraph.replace("\n", " ")
