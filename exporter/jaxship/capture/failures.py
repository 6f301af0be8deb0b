"""Explaining why a function could not be traced or lowered, with advice that has been tried."""

import sys
from collections.abc import Sequence

from jaxship.capture import remedies, whole_sizes
from jaxship.capture.arguments import WrongArguments
from jaxship.capture.remedies import Attempt as Attempt
from jaxship.capture.size_branches import NeedsConcreteSize
from jaxship.core import JaxshipError, RequestSpec, suggest, user_code
from jaxship.core.dims import Constraint


class OutOfWays(Exception):
    """Every way to trace a signature has been tried."""


def explain(
    signature: str,
    error: BaseException,
    request: RequestSpec,
    attempt: Attempt,
    weight_names: Sequence[str] = (),
    at_fixed_sizes: Sequence[BaseException] = (),
) -> JaxshipError:
    """Turn what JAX or the function raised into an error of ours.

    Args:
        signature: The signature's name.
        error: What the first way raised.
        request: The signature's inputs and constraints.
        attempt: Does again what failed, to see whether a remedy works.
        weight_names: The keys of the weights, one of which a missing key may be a misspelling of.
        at_fixed_sizes: What was raised when the function was traced size by size.
    """
    message = f"cannot export signature {signature!r}"
    if isinstance(error, NeedsConcreteSize):
        fix = _size_advice(error, request, attempt, at_fixed_sizes) or "give a fixed size"
        return JaxshipError(message, detail=str(error), location=str(error.line), fix=fix)
    if isinstance(error, WrongArguments):
        fix = (
            f"it is called as fn(params, *inputs), or fn(*inputs) without params; its inputs are {list(request.inputs)}"
        )
        return user_code.failure(message, error.original, fix)
    if isinstance(error, KeyError) and error.args:
        return user_code.failure(message, error, hint=suggest(str(error.args[0]), weight_names))
    if _is_an_update_of_nnx_state(error):
        fix = "the model updates its state; pass it as the function or as params, so that it is set to inference"
        return user_code.failure(message, error, fix)
    advice = _constraint_advice(error, request, attempt) or _size_advice(error, request, attempt, at_fixed_sizes)
    return user_code.failure(message, error, advice)


def _is_an_update_of_nnx_state(error: BaseException) -> bool:
    flax_errors = sys.modules.get("flax.errors")
    return isinstance(error, getattr(flax_errors, "TraceContextError", ()))


def _constraint_advice(error: BaseException, request: RequestSpec, attempt: Attempt) -> str | None:
    constraints = remedies.constraints_that_mend(error, request, attempt)
    if not constraints:
        return None
    condition = "it holds" if len(constraints) == 1 else "they hold"
    return f"if {condition} for every request, add {_as_flags(constraints)}"


def _size_advice(
    error: BaseException, request: RequestSpec, attempt: Attempt, at_fixed_sizes: Sequence[BaseException]
) -> str | None:
    """What to do about a function that needs concrete sizes. None if those do not help."""
    names = remedies.variables_that_need_a_size(error, request, attempt)
    if not names:
        return None
    need = f"the function needs a concrete size for {' and '.join(names)}"
    in_integers = whole_sizes.advice(user_code.line_of(error))
    if in_integers:
        return in_integers
    if at_fixed_sizes:
        detail = user_code.failure("", at_fixed_sizes[-1]).detail
        return f"{need}, and with one trace for each size: {detail}"
    symbolic = "compute sizes with integer arithmetic, and loop with lax.scan or lax.fori_loop"
    bounds = remedies.bounds_that_work(names, request, attempt)
    if not bounds:
        return f"{need}; {symbolic}, or give a fixed size"
    return (
        f"{need}; {symbolic}. If requests have few sizes, give a bound, at most {_as_flags(bounds)}, "
        "and it is traced for each size"
    )


def _as_flags(constraints: Sequence[Constraint]) -> str:
    return " ".join(f"--constraint '{each}'" for each in constraints)
