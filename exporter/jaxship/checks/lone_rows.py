"""A preprocessor may pad each row to the longest in its request, which hides a row that would be empty alone."""

from jaxship.core import JaxshipError, samples
from jaxship.reference.trials import Trials

_MOST_ROWS = 1024  # Of one example.


def require_served(trials: Trials) -> None:
    """Refuse a signature that would turn away a row of the user's examples, were it sent alone, as empty."""
    entry = trials.entry
    request = entry.request
    inner = entry.trace.inputs.request
    first_dims = {spec.dims[0] for spec in request.inputs.values() if spec.variables}
    hidden = [name for name in inner.variables if name not in (*request.variables, *entry.ragged)]
    hidden = [name for name in hidden if not inner.may_be_empty(name)]
    if len(first_dims) != 1 or not hidden:
        return
    for number, example in enumerate(trials.given, 1):
        with_rows = [name for name in example if request.inputs[name].variables]
        for row in range(min(len(example[with_rows[0]]), _MOST_ROWS)):
            alone = example | {name: example[name][row : row + 1] for name in with_rows}
            try:
                samples.sizes_of(alone, request)
                made = trials.preprocessed(alone)
            except JaxshipError:  # The signature is not meant for one row.
                continue
            sizes = inner.solve({name: made[name].shape for name in inner.inputs})
            for name in hidden:
                if sizes.get(name) == 0:
                    raise JaxshipError(
                        f"signature {trials.name!r} would refuse row {row + 1} of example {number} if it came alone",
                        detail=f"the preprocessor then gives {name} = 0, which takes the constraint {name} >= 0",
                        fix=f"add --constraint '{name} >= 0', or have the preprocessor pad to a length of 1 at least",
                    )
