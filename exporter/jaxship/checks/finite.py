"""A checkpoint that has diverged is not published: no NaN in a weight, and no answer that an infinity has spoiled."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np

from jaxship.analysis import indexing
from jaxship.analysis.non_finite import Constants
from jaxship.core import Array, Source, dtypes, samples
from jaxship.core.coverage import Coverage
from jaxship.core.problems import Rejection
from jaxship.core.regrouped import Joined
from jaxship.core.sources import Bits
from jaxship.ir import builder, opened
from jaxship.lower.compiled import Compiled
from jaxship.passes.variables import Variable
from jaxship.reference.answers import Arrays
from jaxship.reference.trials import Trials

_FIX = "export another checkpoint; if the values are meant, pass --allow-non-finite"
_NAMES_SHOWN = 3


class FiniteCheck:
    """The check of one model. Reading the weights is left to whoever writes them, so a sound model is read once."""

    def __init__(self, compiled: Compiled, signatures: Mapping[str, Trials]) -> None:
        self._compiled = compiled
        self._signatures = signatures
        self._weights_checked = False

    def require_finite_program(self) -> None:
        """Look at the constants, such as Python's floats and small arrays, and at the answers to the examples."""
        for trials in self._signatures.values():
            trace = trials.entry.trace
            constants = Constants(trace.expanded)
            if trace.nan_parameters and constants.uses_of_nan:
                _reject(f"NaN in {_listed(trace.nan_parameters)}", constants.uses_of_nan[0].location)
            if constants.arrays_with_nan:
                _reject("NaN in an array that the function closes over", constants.arrays_with_nan[0].location)
            if constants.spoiled:
                output = list(trace.outputs)[constants.spoiled[0]]
                _reject(f"output {output!r} is computed from a constant NaN", constants.uses_of_nan[0].location)
            for number, example in enumerate(trials.given, 1):
                fault = self._fault(trials, trials.answer(example), f"example {number}")
                if fault:
                    self._require_no_nan_in_weights()
                    _reject(fault)
            if constants.uses_of_infinity:
                self._require_harmless_infinity(trials, "a constant", constants.uses_of_infinity[0].location)

    def watched(self, variable: Variable) -> Source:
        """A variable's values, which are checked as they are read."""
        if isinstance(variable.source, Joined):
            return variable.source.with_leaves(_Watched(self, part) for part in variable.parts)
        return _Watched(self, variable)

    def look_into(self, variable: Variable, *, has_nan: bool) -> None:
        """Judge a variable that is not finite: the checkpoint's fault, a mask, or something that `where` discards."""
        if not self._weights_checked:
            self._weights_checked = True
            self._require_no_nan_in_weights()
            infinite = self._weights_where(np.isinf)
            if infinite:
                for trials in self._signatures.values():
                    self._require_harmless_infinity(trials, _listed(infinite))
        if not has_nan:
            return
        for region in variable.origin_regions:
            if Constants(builder.expanded(opened.closed(region)), [variable.origin]).spoiled:
                _reject(f"variable {variable.name!r}, which is computed from weights alone, holds NaN")

    def _weights_where(self, test: np.ufunc) -> list[str]:
        """The names of the weights that have an element for which `test` holds."""
        names = []
        for source, name in self._compiled.originals.items():
            if dtypes.is_inexact(source.dtype) and any(test(chunk).any() for chunk in source.chunks()):
                names.append(name)
        return names

    def _require_no_nan_in_weights(self) -> None:
        names = self._weights_where(np.isnan)
        if names:
            _reject(f"NaN in {_listed(names)}")

    def _require_harmless_infinity(self, trials: Trials, holder: str, location: str | None = None) -> None:
        """Reject an infinity that has overflowed, and is no mask or bound: answers are finite only without it."""
        for request in _covering_requests(trials):
            answer = trials.reference.answer(request, hurried=True)
            if not self._fault(trials, answer, "a synthetic request"):
                continue
            without = trials.reference.answer_without_infinities(request)
            spoiled = {name: np.where(np.isfinite(without[name]), x, 0) for name, x in _floats(answer).items()}
            fault = self._fault(trials, spoiled, "a synthetic request")
            if fault:
                _reject(f"infinity in {holder}, so that {fault}", location)

    def _fault(self, trials: Trials, answer: Arrays, request: str) -> str | None:
        """What is not finite in an answer, in words. `request` says what it is the answer to."""
        for name, output in _floats(answer).items():
            bad = output[~np.isfinite(output)]
            if not bad.size:
                continue
            # Minus infinity beside finite values is a mask, if the function or a weight has one to give.
            looks_masked = bad.size < output.size and (bad == -np.inf).all()
            if looks_masked and self._has_a_mask:
                continue
            where = f"output {name!r} of signature {trials.name!r} is not finite on {request}"
            return f"{where}: {bad.size} of {output.size} values, such as {bad[0]}"
        return None

    @functools.cached_property
    def _has_a_mask(self) -> bool:
        """Whether a constant or a weight holds minus infinity."""
        if any(Constants(entry.trace.expanded).masks for entry in self._compiled.entries.values()):
            return True
        for source in self._compiled.originals:
            if dtypes.is_float(source.dtype) and any((chunk == -np.inf).any() for chunk in source.chunks()):
                return True
        return False


class _Watched(Source):
    """A variable's values. Reading them tells the check of the first NaN, and of the first infinity without one."""

    def __init__(self, check: FiniteCheck, variable: Variable) -> None:
        super().__init__(variable.name, variable.source.shape, variable.source.dtype)
        self._look = functools.partial(check.look_into, variable)
        self._stored = variable.source

    def chunks(self) -> Iterator[Array]:
        seen = set()
        for chunk in self._stored.chunks():
            values = chunk.view(self._stored.source.dtype) if isinstance(self._stored, Bits) else chunk
            if not _is_finite(values):
                has_nan = bool(np.isnan(values).any())
                if has_nan not in seen:
                    seen.add(has_nan)
                    self._look(has_nan=has_nan)
            yield chunk


def _is_finite(chunk: Array) -> bool:
    if not dtypes.is_inexact(chunk.dtype) or not chunk.size:
        return True
    with np.errstate(invalid="ignore"):
        if chunk.dtype == np.float32:  # The extremes need no second array.
            return math.isfinite(chunk.max()) and math.isfinite(chunk.min())
        return bool(np.isfinite(chunk).all())


def _floats(answer: Arrays) -> dict[str, Array]:
    return {name: x for name, x in answer.items() if dtypes.is_inexact(x.dtype)}


def _covering_requests(trials: Trials) -> Iterator[Arrays]:
    """Requests to the JAX function that read every row of its tables."""
    trace = trials.entry.trace
    request = trace.inputs.request
    sizes = samples.varied_sizes(request)[0]
    template = samples.seeded(request, sizes, gentle=True) | trials.entry.bare_defaults
    coverage = Coverage(request, trace.outputs, indexing.index_ranges(trace), template)
    return itertools.chain([template], coverage.at_largest_sizes(), *coverage.sweeps())


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        shown += f" and {len(names) - _NAMES_SHOWN} more"
    return f"weights {shown}" if len(names) > 1 else f"weight {shown}"


def _reject(detail: str, location: str | None = None) -> NoReturn:
    rejection = Rejection("non_finite", detail, _FIX)
    rejection.location = location
    raise rejection
