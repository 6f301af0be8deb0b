"""The ways to capture a function, in the order in which they are tried, and the loop that tries them.

1. With symbolic sizes.
2. Size by size, for each set of variables that has few enough sizes.
3. On one device, straight after either of those has found a program that is written for several.
4. All of these again, on the arrays inside Flax's boxes, if the weights have any.

Each way returns a `Result` or a `Reason`. The first result wins, and the reasons make up the error if there is none.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from jaxship.capture import boxes, failures, fixed_sizes, one_device, unusable
from jaxship.capture.fixed_sizes import Plan
from jaxship.capture.size_branches import Traced
from jaxship.capture.tracing import Traceable
from jaxship.core import JaxshipError, RequestSpec, UsageError
from jaxship.core.buckets import Buckets
from jaxship.jax_compat import meshes


@dataclass(frozen=True)
class Way:
    """One way to capture a function."""

    plan: Plan | None = None
    """The sizes to trace it at, one by one. Without a plan, they stay symbolic."""
    on_one_device: bool = False
    """Whether to rewrite, for one device, the program that the way before has traced."""
    without_boxes: bool = False
    """Whether the function is given the arrays inside Flax's boxes."""

    def __str__(self) -> str:
        words = "with symbolic sizes"
        if self.plan:
            words = f"size by size for {' and '.join(self.plan.names)}"
        if self.on_one_device:
            words += " on one device"
        if self.without_boxes:
            words += " without Flax's boxes"
        return words


@dataclass(frozen=True)
class Result:
    """A program for one device, and how it was captured."""

    way: Way
    function: Traceable
    program: Traced


@dataclass(frozen=True)
class Raised:
    """JAX or the function raised an error, which it may not do at other sizes."""

    way: Way
    error: BaseException

    def __str__(self) -> str:
        return type(self.error).__name__


@dataclass(frozen=True)
class Refused:
    """We turned the function down, and would at any size."""

    way: Way
    error: JaxshipError

    def __str__(self) -> str:
        return "refused"


@dataclass(frozen=True)
class SeveralDevices:
    """The function was traced, but its program is written for several devices."""

    way: Way
    program: Traced

    def __str__(self) -> str:
        return "needs several devices"


Reason: TypeAlias = Raised | Refused | SeveralDevices
"""Why a way gave no result."""


@dataclass
class Subject:
    """The signature that is to be captured."""

    name: str
    request: RequestSpec
    buckets: Buckets
    params: object
    bind: Callable[[object], Traceable]
    """Binds the signature's function to `params`, or to another form of them."""

    def function(self, way: Way) -> Traceable:
        """The function, over the form of the weights that a way calls for. Each form is bound once."""
        return self._without_boxes if way.without_boxes else self._as_given

    @functools.cached_property
    def _as_given(self) -> Traceable:
        return self.bind(self.params)

    @functools.cached_property
    def _without_boxes(self) -> Traceable:
        return self.bind(boxes.opened(self.params))


def first_result(subject: Subject, spent: int = 0) -> Result:
    """Try each way in turn. `spent` is how many choices of sizes to skip, of which symbolic sizes are the first."""
    reasons: list[Reason] = []
    for way in _in_order(subject, spent):
        if not _applies(way, reasons):
            continue
        outcome = _run(way, subject, reasons)
        if isinstance(outcome, Result):
            return outcome
        reasons.append(outcome)
    if not reasons:
        raise failures.OutOfWays
    raise _report(subject, reasons)


def _in_order(subject: Subject, spent: int) -> Iterator[Way]:
    """List the ways. Nothing is worked out for one until those before it have failed."""

    def over_sizes(*, without_boxes: bool) -> Iterator[Way]:
        plans = itertools.chain([None], fixed_sizes.plans(subject.request, subject.buckets))
        for plan in itertools.islice(plans, spent, None):
            yield Way(plan, without_boxes=without_boxes)
            yield Way(plan, on_one_device=True, without_boxes=without_boxes)

    yield from over_sizes(without_boxes=False)
    if boxes.first_name(subject.params) is not None:
        yield from over_sizes(without_boxes=True)


def _applies(way: Way, reasons: Sequence[Reason]) -> bool:
    """Whether a way could succeed, given why the earlier ones did not."""
    last = reasons[-1] if reasons else None
    if way.on_one_device:
        return isinstance(last, SeveralDevices)
    if isinstance(last, Refused):
        has_other_weights = way.without_boxes != last.way.without_boxes
        return has_other_weights and not isinstance(last.error, UsageError)
    return True


def _run(way: Way, subject: Subject, reasons: Sequence[Reason]) -> Result | Reason:
    try:
        function = subject.function(way)
    except JaxshipError as error:
        return Refused(way, error)
    try:
        if way.on_one_device:
            return Result(way, function, _gathered(reasons[-1]))
        program = _trace(way, function)
    except JaxshipError as error:
        return Refused(way, error)
    except (Exception, SystemExit) as error:
        return Raised(way, error)
    if meshes.has_shard_map(program.closed):
        return SeveralDevices(way, program)
    return Result(way, function, program)


def _trace(way: Way, function: Traceable, as_numbers: Sequence[unusable.Unusable] = ()) -> Traced:
    limits = way.plan.limits if way.plan else ()
    return function.trace(limits, plan=way.plan, as_numbers=as_numbers)


def _gathered(reason: Reason) -> Traced:
    assert isinstance(reason, SeveralDevices)
    return dataclasses.replace(reason.program, closed=one_device.gathered(reason.program.closed))


def _report(subject: Subject, reasons: Sequence[Reason]) -> JaxshipError:
    """The error for a function that no way captures. It is about the weights as given, and lists what was tried."""
    as_given = [reason for reason in reasons if not reason.way.without_boxes]
    without_boxes = [reason for reason in reasons if reason.way.without_boxes]
    error = _explain(subject, as_given)
    lines = [error.detail] if error.detail else []
    if without_boxes:
        second = _explain(subject, without_boxes)
        lines.append(
            f"the file holds {boxes.first_name(subject.params)!r} as {{'value': array}}, "
            f"and without such boxes: {second.detail or second.message}"
        )
    if len(reasons) > 1:
        lines.append("tried: " + "; ".join(f"{reason.way} ({reason})" for reason in reasons))
    error.detail = "\n  ".join(lines)
    return error


def _explain(subject: Subject, reasons: Sequence[Reason]) -> JaxshipError:
    """Say why every way failed on one form of the weights."""
    if isinstance(reasons[-1], Refused):
        return reasons[-1].error
    first, *later = [reason for reason in reasons if isinstance(reason, Raised)]
    function = subject.function(first.way)
    blamed = None
    if not first.way.on_one_device:
        blamed = unusable.to_blame(first.error, function.unusable, functools.partial(_trace, first.way, function))
    if blamed:
        return blamed.refusal()
    later_errors = [reason.error for reason in later]
    error = failures.explain(subject.name, first.error, subject.request, function.trace, function.keys(), later_errors)
    error.__cause__ = first.error
    return error
