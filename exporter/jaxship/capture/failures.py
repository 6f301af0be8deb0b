"""Explaining why a function could not be traced or lowered, with a constraint that mends it where one does."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence

from jaxship.core import JaxshipError, RequestSpec, UsageError, dims, suggest, user_code
from jaxship.core.dims import Constraint

_SEARCH_SECONDS = 10
_MAX_CANDIDATES = 40


def explain(
    signature: str,
    error: BaseException,
    request: RequestSpec,
    attempt: Callable[[Sequence[Constraint]], object] | None = None,
    weight_names: Sequence[str] = (),
) -> JaxshipError:
    """`attempt` traces the function again under extra constraints."""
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
    elif involved:
        fix = f"this needs to know more about {' and '.join(involved)}; add a --constraint, or give a fixed size"
    return user_code.failure(f"cannot export signature {signature!r}", error, fix, hint)


def _mend(
    error: BaseException,
    message: str,
    involved: Sequence[str],
    request: RequestSpec,
    attempt: Callable[[Sequence[Constraint]], object],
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
