"""The checks that stop an export, whichever output it is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxship.checks import empty_sizes, lone_rows
from jaxship.checks.finite import FiniteCheck
from jaxship.core import JaxshipError, Source
from jaxship.features.parsing import ExampleParser
from jaxship.features.stages import links
from jaxship.lower.compiled import Compiled
from jaxship.reference.answers import Reference
from jaxship.reference.trials import Trials, trials_of


@dataclass(frozen=True)
class Checked:
    """A compiled model that has passed all that can be checked before its weights are read."""

    compiled: Compiled
    trials: Mapping[str, Trials]
    """For each signature, the means to answer requests with JAX."""
    variables: Mapping[Source, Source]
    """What to store for each weight. Reading one may still raise `Rejection`."""

    def read_variables(self) -> None:
        """Finish the checks, for an output that takes the weights from elsewhere."""
        for variable in self.variables.values():
            for _ in variable.chunks():
                pass


def check(
    compiled: Compiled, examples: Sequence[object] = (), tolerance: float | None = None, *, allow_non_finite: bool
) -> Checked:
    """Check the program now, and arrange for each weight to be checked as it is read, so that it is read only once."""
    trials_by_signature = trials_of(compiled, examples, tolerance)
    if allow_non_finite:
        variables = {source: variable.source for source, variable in compiled.variables.items()}
    else:
        finite = FiniteCheck(compiled, trials_by_signature)
        finite.require_finite_program()
        variables = {source: finite.watched(variable) for source, variable in compiled.variables.items()}
    for trials in trials_by_signature.values():
        if trials.entry.fetching and not trials.given:  # Nothing else may need the tables.
            blank = Reference(trials.entry, compiled, {}, blank_tables=True)
            _require_right_when_empty(Trials(trials.entry, blank, (), tolerance))
        else:
            _require_right_when_empty(trials)
        lone_rows.require_served(trials)
    return Checked(compiled, trials_by_signature, variables)


def _require_right_when_empty(trials: Trials) -> None:
    """The features of records may be empty without the user's saying so, which calls for another fix."""
    try:
        empty_sizes.require_right(trials)
    except JaxshipError as error:
        lengths = [
            name for stage in links(trials.entry.pre) if isinstance(stage, ExampleParser) for name in stage.ragged
        ]
        if not lengths:
            raise
        fix = f"handle an empty feature in the function, or refuse such records with --constraint '{lengths[0]} >= 1'"
        raise JaxshipError(error.message, detail=error.detail, location=error.location, fix=fix) from None
