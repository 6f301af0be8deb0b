"""What the user's Python asks about a symbolic size. JAX answers as if the size were unlike any number.

To JAX, `n == 1` is false, `if n % 8:` is true, and `n` is in no dict. Here each such question is recorded, and can be
given the other answer. JAX and the frameworks are mostly written for symbolic sizes, so of their questions only those
about a remainder are recorded, as when a pooling layer rounds up.
"""

import contextlib
import contextvars
import dis
import enum
import functools
import numbers
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxship.core import user_code
from jaxship.core.dims import Size
from jaxship.core.user_code import Line
from jaxship.jax_compat import dimensions, jaxprs, stand_ins

_SUBSCRIPTS = ("BINARY_SUBSCR", "BINARY_OP")
_SET_BUILDERS = ("BUILD_SET", "SET_ADD", "SET_UPDATE")
_SET_OPERATORS = ("&", "^")
_LOOKUP_METHODS = frozenset({"get", "pop", "setdefault", "getitem", "__getitem__", "contains", "__contains__"})
_SET_METHODS = frozenset({"issubset", "issuperset", "isdisjoint", "intersection", "difference"})

# The parts of JAX whose results depend on a remainder. The others ask about one only to check a shape.
_JAX_SOURCES = os.path.join(os.path.dirname(jax.__file__), "_src")
_JAX_LIBRARIES = tuple(os.path.join(_JAX_SOURCES, *path) for path in (["numpy"], ["scipy"], ["lax", "fft.py"]))


class _Use(enum.Enum):
    """Why a size is hashed."""

    LOOKUP = enum.auto()
    STORE = enum.auto()
    SET = enum.auto()
    """A set of sizes is being built, to see how many differ."""
    CALL = enum.auto()
    """A call remembers its arguments, as `jit` and `lru_cache` do."""


@dataclass(frozen=True)
class Question:
    """Whether an expression in the sizes is zero."""

    expression: Size
    line: Line


@dataclass
class Asked:
    """What one run of the function has asked. Expressions are keyed by their text."""

    answers: Mapping[str, bool]
    """Which expressions are taken to be zero. Any other is taken not to be."""
    questions: dict[str, Question] = field(default_factory=dict)
    """In the order in which they were first asked."""
    lookups: dict[str, Line] = field(default_factory=dict)
    """The sizes that were looked up in a dict or a set. Its keys cannot be seen, so there is no question to answer."""
    stored: set[str] = field(default_factory=set)
    """The sizes that the function has itself stored in a dict, as a cache does."""


_asked = contextvars.ContextVar[Asked]("asked")
# It is part of the key of JAX's caches, so that an inner `jit` is traced again for other answers.
_answers_key = jax.make_user_context(())


@contextlib.contextmanager
def recorded(answers: Mapping[str, bool]) -> Iterator[Asked]:
    asked = Asked(answers)
    token = _asked.set(asked)
    hooks: dict[str, stand_ins.StandIn] = {
        stand_ins.SIZE_EQUALS: _equal,
        stand_ins.SIZE_TRUTH: _truth,
        stand_ins.SIZE_HASH: _hash,
    }
    try:
        with stand_ins.replaced_by(hooks), _answers_key(tuple(answers.items())):
            yield asked
    finally:
        _asked.reset(token)


def _equal(own: Callable[[Size, Any], bool], size: Size, other: Any) -> bool:
    if own(size, other):
        return True
    frame = _users_frame(size)
    if frame is None:
        return False
    if jax.export.is_symbolic_dim(other) and other.scope is size.scope:
        return _is_zero(size - other, frame)
    if isinstance(other, numbers.Real) and float(other).is_integer():
        return _is_zero(size - int(float(other)), frame)
    return False


def _truth(own: Callable[[Size], bool], size: Size) -> bool:
    frame = _users_frame(size)
    return own(size) if frame is None else not _is_zero(size, frame)


def _is_zero(expression: Size, frame: types.FrameType) -> bool:
    if not jax.export.is_symbolic_dim(expression):
        return bool(expression == 0)
    if jaxprs.surely(lambda: expression >= 1) or jaxprs.surely(lambda: expression <= -1):
        return False
    if str(expression).startswith("-"):
        expression = -expression
    asked = _asked.get()
    asked.questions.setdefault(str(expression), Question(expression, _line(frame)))
    return asked.answers.get(str(expression), False)


def _hash(own: Callable[[Size], int], size: Size) -> int:
    frame = _users_frame()
    if frame is None:
        return own(size)
    asked = _asked.get()
    use = _use_of_hash(frame.f_code, frame.f_lasti)
    if use is _Use.STORE:
        asked.stored.add(str(size))
    elif use is _Use.LOOKUP:
        asked.lookups.setdefault(str(size), _line(frame))
    elif use is _Use.SET:
        return 0  # All sizes collide, so that the set asks whether two are equal.
    # What a cache of the user's has learnt under some answers must not be found under others.
    return hash((own(size), *asked.answers.items()))


@functools.lru_cache(1024)
def _use_of_hash(code: types.CodeType, offset: int) -> _Use:
    """By the instruction at this offset, and by the others of its line."""
    instructions = list(dis.get_instructions(code))
    current = [each for each in instructions if each.offset <= offset][-1]
    if current.opname == "STORE_SUBSCR":
        return _Use.STORE
    if current.opname in _SUBSCRIPTS:
        return _Use.LOOKUP
    same_line = [each for each in instructions if _lines(each) & _lines(current)]
    if any(map(_searches, same_line)):
        return _Use.LOOKUP
    names = {each.argval for each in same_line if each.opcode in dis.hasname}
    return _Use.SET if current.opname in _SET_BUILDERS or names & {"set", "frozenset"} else _Use.CALL


def _lines(instruction: dis.Instruction) -> set[int]:
    place = instruction.positions
    first = (place and place.lineno) or 0
    return set(range(first, ((place and place.end_lineno) or first) + 1))


def _searches(instruction: dis.Instruction) -> bool:
    if instruction.opcode in dis.hasname:
        return instruction.argval in _LOOKUP_METHODS | _SET_METHODS
    return instruction.opname == "CONTAINS_OP" or instruction.argrepr in _SET_OPERATORS


def _users_frame(tested: Size | None = None) -> types.FrameType | None:
    """The frame that has called one of the hooks, if it is of the user's code or of a package that is no framework.

    Where a remainder is `tested`, it may also be of a framework, or of JAX's array functions.
    """
    frame = sys._getframe(2 + stand_ins.FRAMES)
    if frame.f_code.co_name == "__ne__" and frame.f_back:
        frame = frame.f_back
    file = frame.f_code.co_filename
    if _is_the_users(file) or (_is_a_library(file) and _is_a_remainder(tested)):
        return frame
    return None


@functools.cache
def _is_a_library(file: str) -> bool:
    return user_code.distance(file) is not None or file.startswith(_JAX_LIBRARIES)


def _is_a_remainder(size: Size | None) -> bool:
    if not dimensions.is_symbolic(size):
        return False
    first, *others = dimensions.terms(size)
    return not others and any(factor.operands and factor.name == "mod" for factor in first.factors)


@functools.cache
def _is_the_users(file: str) -> bool:
    return user_code.distance(file) in (0, 1)


def _line(frame: types.FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno)
