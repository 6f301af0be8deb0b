"""Explaining why a function could not be traced or lowered, with a constraint that mends it where one does."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from jaxship.core import JaxshipError, RequestSpec, UsageError, dims, suggest, user_code
from jaxship.core.dims import Constraint

_SEARCH_SECONDS = 10
_MAX_CANDIDATES = 40

Attempt: TypeAlias = Callable[..., object]
"""Traces the function again: `attempt(extra_constraints)`, or `attempt((), sizes)` with concrete shapes."""


def explain(
    signature: str,
    error: BaseException,
    request: RequestSpec,
    attempt: Attempt | None = None,
    weight_names: Sequence[str] = (),
) -> JaxshipError:
    fix, hint = None, ""
    message = str(error).split("\nThis error arises")[0][:2000]
    involved = [name for name in request.variables if re.search(rf"(?<![\w-]){name}(?![\w\[])", message)]
    if isinstance(error, KeyError) and error.args:
        hint = suggest(str(error.args[0]), weight_names)
    elif isinstance(error, TypeError) and re.search(r"positional arguments?", message) and not user_code.line_of(error):
        fix = (
            f"it is called as fn(params, *inputs), or fn(*inputs) without params; its inputs are {list(request.inputs)}"
        )
    elif "TraceContextError" in type(error).__name__:
        fix = "the model updates its state; pass it as the function or as params, so that it is set to inference"
    elif involved and (constraint := attempt and _mend(error, message, involved, request, attempt)):
        fix = f"if it holds for every request, add --constraint '{constraint}'"
    elif involved and (not attempt or _traces_at_some_size(request, message, attempt)):
        fix = f"this needs to know more about {' and '.join(involved)}; add a --constraint, or give a fixed size"
    return user_code.failure(f"cannot export signature {signature!r}", error, fix, hint)


def _traces_at_some_size(request: RequestSpec, message: str, attempt: Attempt) -> bool:
    """A message may quote a symbolic shape though the dimension is not to blame."""
    quoted = [int(number) for number in re.findall(r"\b[1-9]\d{0,5}\b", message)[:3]]
    for size in dict.fromkeys([1, 2, 48, *quoted]):
        for sizes in itertools.islice(request.sizes({name: [size] for name in request.variables}), 1):
            with contextlib.suppress(Exception):
                attempt((), sizes)
                return True
    return False


def _mend(
    error: BaseException,
    message: str,
    involved: Sequence[str],
    request: RequestSpec,
    attempt: Attempt,
) -> Constraint | None:
    """The first candidate under which tracing succeeds, or else one that gets it to another line."""
    deadline, progress = time.monotonic() + _SEARCH_SECONDS, None
    for text in itertools.islice(dict.fromkeys(_candidates(message, involved, request)), _MAX_CANDIDATES):
        if time.monotonic() > deadline:
            break
        try:
            (candidate,) = dims.parse_constraints(text)
            RequestSpec(request.inputs, (*request.constraints, candidate)).validate()
            attempt([candidate])
        except UsageError:
            continue
        except Exception as later:
            if progress is None and user_code.line_of(later) != user_code.line_of(error):
                progress = candidate
        else:
            return candidate
    return progress


def _candidates(message: str, involved: Sequence[str], request: RequestSpec) -> Iterator[str]:
    numbers = list(dict.fromkeys(int(n) for n in re.findall(r"\b\d{1,9}\b", message) if int(n) > 1))
    for left, relation, right in re.findall(r"'([^']+)' (>=|<=|>|<) '([^']+)'", message):
        opposite = {">=": "<", "<=": ">", ">": "<=", "<": ">="}[relation]
        both = [f"{left} {relation} {right}", f"{left} {opposite} {right}"]
        # A small bound is most likely a minimum, and a large one a maximum.
        wanted = "<" if max(numbers, default=0) >= 32 and not left.isdecimal() else ">"
        yield from sorted(both, key=lambda text: wanted not in text)
    for first, second in re.findall(r"min\((\w+), (\w+)\)", message):
        yield f"{second} <= {first}" if first.isdecimal() else f"{first} <= {second}"
    for name, number in itertools.product(involved, numbers[:4]):
        if "divide" in message or "mod(" in message or "floordiv(" in message:
            yield f"mod({name}, {number}) == 0"
        yield from (f"{name} >= {number}", f"{name} <= {number}")
    for first, second in itertools.permutations(involved, 2):
        yield from (f"{first} <= {second}", f"{first} == {second}")
    yield from (f"{name} >= 2" for name in involved)
