"""How far near ties may move an answer. A right model can round an activation, or pick a token, the other way."""

from collections.abc import Mapping

import numpy as np

from jaxship.core import Array, dtypes
from jaxship.core.compare import Tolerances, distances
from jaxship.lower.compiled import Entry
from jaxship.reference.answers import Arrays, Reference

_SEEDS = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6)
_MARGIN = 2  # The runtime's way through the ties is one more draw, which may lie further out than ours.
_NEGLIGIBLE = 0.1  # Of an element's tolerance.


def slack(
    entry: Entry, reference: Reference, request: Arrays, errors: Mapping[str, float], tolerances: Tolerances
) -> dict[str, Array]:
    """For each of a signature's outputs that near ties reach on this request, how far each element may move.

    `errors` are by output of the JAX function: the relative error to assume in the floats on its way.
    """
    facts = dict(zip(entry.trace.outputs, reference.decisions.outputs))
    errors = {name: error for name, error in errors.items() if facts[name].decided}
    if not errors:
        return {}
    inputs = entry.pre.call(request) if entry.pre else request

    def answer(seed: int) -> dict[str, Array]:
        runs = {error: reference.nudged(inputs, seed, error) for error in set(errors.values())}
        outputs = dict(plain)
        outputs.update({name: runs[error][name] for name, error in errors.items()})
        return entry.post.call(entry.for_the_response(outputs, inputs)) if entry.post else outputs

    plain = reference.nudged(inputs, 0, 0.0)
    still = entry.post.call(entry.for_the_response(plain, inputs)) if entry.post else plain
    moves = {name: np.zeros(x.shape) for name, x in still.items()}
    for seed in _SEEDS:
        for name, x in answer(seed).items():
            if x.shape == still[name].shape:
                moves[name] = np.maximum(moves[name], distances(x, still[name]))
    found = {}
    for name, moved in moves.items():
        # TensorFlow's ops may mix the function's outputs.
        chosen = any(fact.chosen for fact in facts.values()) if entry.post else facts[name].chosen
        room = _room(still[name], moved, chosen, tolerances, name)
        if room.any():
            found[name] = room.astype(np.float32)
    return found


def _room(x: Array, moved: Array, chosen: bool, tolerances: Tolerances, name: str) -> Array:
    """The slack of each element of the output `x`, from how far it was seen to move.

    One that did not move gets none. One that is `chosen`, as a token is, may otherwise be anything.
    """
    if not dtypes.is_inexact(x.dtype):
        return np.where(moved > 0, np.inf if chosen else _MARGIN * moved, 0)
    with np.errstate(all="ignore"):
        reached = moved > _NEGLIGIBLE * tolerances[name].around(x.astype(complex))
    # What a tie does to one element of a vector says little of another's, but their largest move does.
    largest = np.where(np.isfinite(moved), moved, 0).max(-1, keepdims=True, initial=0) if x.ndim else moved
    return np.where(reached | np.isinf(moved), _MARGIN * np.maximum(moved, largest), 0)
