"""Searching for constraints or concrete sizes under which a function that failed does trace."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jaxship.capture import fixed_sizes
from jaxship.capture.size_branches import NeedsConcreteSize
from jaxship.core import RequestSpec, UsageError, dims, user_code
from jaxship.core.buckets import Buckets
from jaxship.core.dims import Constraint, Size
from jaxship.jax_compat import messages
from jaxship.jax_compat.messages import Comparison, SizeClues

Attempt: TypeAlias = Callable[..., Any]
"""Traces the function again: `attempt(extra_constraints, plan=None)`, or `attempt((), sizes)` with some sizes fixed."""

# The limits of the search for constraints.
_SEARCH_SECONDS = 10
_MAX_CANDIDATES = 40
_MAX_ADDED = 3
_MAX_FOLLOWED_UP = 3
_MAX_QUOTED_BOUNDS = 4

_LIKELY_A_MAXIMUM = 32  # A smaller bound is more likely a minimum.
_GENEROUS_BOUND = 4096
_OPPOSITES = {">=": "<", "<=": ">", ">": "<=", "<": ">="}

_USUAL_SIZES = (2, 1, 48)  # Many strides and numbers of heads divide the last.
_MAX_QUOTED_SIZES = 3
_SIZE_LIMIT = 10**6
_SIZES_UNDER_A_BOUND = 7  # How far past the least size a bound is tried. Each size costs a trace.


class NeedsBound(NotImplementedError):
    """One of our lowerings takes a symbolic size only if its constraints bound it."""

    def __init__(self, operation: str, length: Size, most: int) -> None:
        super().__init__(f"{operation} needs a bound on its length {length}, of at most {most}")
        self.variables = dims.variables(str(length))
        self.most = most


def constraints_that_mend(error: BaseException, request: RequestSpec, attempt: Attempt) -> list[Constraint]:
    """Constraints under which the function traces with symbolic sizes, or none."""
    if not _clues(error, request).variables:
        return []
    return _search(error, request, attempt, time.monotonic() + _SEARCH_SECONDS, given=[])


def variables_that_need_a_size(error: BaseException, request: RequestSpec, attempt: Attempt) -> list[str]:
    """The fewest variables that let the function trace once they are concrete, or none.

    They are found by trial, since an error may name a variable that is not to blame.
    """
    if not request.variables:
        return []
    quoted = [number for number in _clues(error, request).numbers if 0 < number < _SIZE_LIMIT]
    for size in dict.fromkeys([*_USUAL_SIZES, *quoted[:_MAX_QUOTED_SIZES]]):
        wishes = {name: [size] for name in request.variables}
        sizes = next(request.sizes(wishes), None)
        if sizes is None or not _traces_at(sizes, attempt):
            continue
        for name in request.variables:
            fewer = {other: value for other, value in sizes.items() if other != name}
            if fewer and _traces_at(fewer, attempt):
                sizes = fewer
        return [name for name in request.variables if name in sizes]
    return []


def bounds_that_work(names: Sequence[str], request: RequestSpec, attempt: Attempt) -> list[Constraint]:
    """The largest bounds under which these variables are traced size by size, if that works under small ones."""
    least = next(request.sizes({}))
    bounds = [Constraint(name, "<=", str(least[name] + _SIZES_UNDER_A_BOUND)) for name in names]
    bounded = RequestSpec(request.inputs, (*request.constraints, *bounds))
    for plan in fixed_sizes.plans(bounded, Buckets()):
        if plan.names != tuple(names):
            continue
        try:
            attempt(bounds, plan=plan)
        except Exception:
            continue
        count = int(fixed_sizes.MAX_TRACES ** (1 / len(names)))
        return [Constraint(name, "<=", str(least[name] + count - 1)) for name in names]
    return []


def _traces_at(sizes: Mapping[str, int], attempt: Attempt) -> bool:
    try:
        attempt((), sizes)
    except Exception:
        return False
    return True


def _clues(error: BaseException, request: RequestSpec) -> SizeClues:
    """What an error says about sizes. Ours have fields for it."""
    if isinstance(error, NeedsBound):
        return SizeClues(error.variables, [error.most])
    if isinstance(error, NeedsConcreteSize):
        constants = re.findall(r"\b\d+\b", " ".join(error.expressions))
        return SizeClues(error.variables, [int(number) for number in constants])
    return messages.size_clues(error, request.variables)


def _search(
    error: BaseException, request: RequestSpec, attempt: Attempt, deadline: float, given: Sequence[Constraint]
) -> list[Constraint]:
    """Add each candidate to `given` in turn. If none is enough, follow up those that led to another error."""
    candidates = dict.fromkeys(_candidates(_clues(error, request), request))
    leads = []
    for text in itertools.islice(candidates, _MAX_CANDIDATES):
        if time.monotonic() > deadline:
            return []
        try:
            constraints = [*given, *dims.parse_constraints(text)]
            RequestSpec(request.inputs, (*request.constraints, *constraints)).validate()
            attempt(constraints)
        except UsageError:
            continue
        except Exception as later:
            if not _is_the_same_failure(later, error):
                leads.append((later, constraints))
        else:
            return constraints
    for next_error, constraints in leads[:_MAX_FOLLOWED_UP]:
        if len(constraints) < _MAX_ADDED:
            found = _search(next_error, request, attempt, deadline, constraints)
            if found:
                return found
    return []


def _is_the_same_failure(first: BaseException, second: BaseException) -> bool:
    return user_code.line_of(first) == user_code.line_of(second) and str(first) == str(second)


def _candidates(clues: SizeClues, request: RequestSpec) -> Iterator[str]:
    """Constraints that might mend an error, the likeliest first."""
    numbers = list(dict.fromkeys(number for number in clues.numbers if number > 1))
    for name in clues.variables:
        if request.may_be_empty(name):
            yield f"{name} >= 1"
    for comparison in clues.comparisons:
        yield from _both_outcomes(comparison, max(numbers, default=0))
    for first, second in clues.minima:
        if first.isdecimal():
            yield f"{second} <= {first}"
        else:
            yield f"{first} <= {second}"
    for name, number in itertools.product(clues.variables, numbers[:_MAX_QUOTED_BOUNDS]):
        if clues.is_about_division:
            yield f"mod({name}, {number}) == 0"
        yield f"{name} >= {number}"
        yield f"{name} <= {number}"
    for first, second in itertools.permutations(clues.variables, 2):
        yield f"{first} <= {second}"
        yield f"{first} == {second}"
    for name in clues.variables:
        yield f"{name} >= 2"
    for name in clues.variables:
        yield f"{name} <= {_GENEROUS_BOUND}"


def _both_outcomes(comparison: Comparison, largest_number: int) -> list[str]:
    """The constraints that make a comparison true and false, the likelier first."""
    left, relation, right = comparison
    relations = [relation, _OPPOSITES[relation]]
    is_a_maximum = largest_number >= _LIKELY_A_MAXIMUM and not left.isdecimal()
    if relation.startswith("<") != is_a_maximum:
        relations.reverse()
    return [f"{left} {each} {right}" for each in relations]
