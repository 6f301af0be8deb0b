"""A processor's errors, with their cause and the user's line, which TensorFlow buries in its own messages."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from jaxship.core import JaxshipError, user_code
from jaxship.core.user_code import Line

_REASON_LENGTH = 300
_AUTOGRAPH_RECORD = "ag_error_metadata"
_GENERATED_FILE = "__autograph_generated_file"
_STACK_LINE = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)


def in_tracing(error: BaseException) -> JaxshipError:
    """What was raised while TensorFlow traced a processor, as an error of ours.

    AutoGraph runs a converted copy of the code. It records the original lines on the exception, and then raises a new
    one, whose message is a traceback.
    """
    record = getattr(error, _AUTOGRAPH_RECORD, None)
    while error.__context__ is not None and hasattr(error.__context__, _AUTOGRAPH_RECORD):
        error = error.__context__
    if isinstance(error, JaxshipError):
        return error
    failure = user_code.failure("cannot trace the processor", error)
    if record is not None:
        failure.location = _location([Line(frame.filename, frame.lineno) for frame in record.translated_stack])
    return failure


def in_running(error: tf.errors.OpError) -> JaxshipError:
    """An op's failure on a request, as an error of ours. Its message starts with the stack that made the op."""
    stack = [Line(file, int(number)) for file, number in _STACK_LINE.findall(error.message)]
    # The reason is the last line, apart from those that name a node in `[[...]]`.
    lines = [line.strip() for line in error.message.splitlines() if line.strip() and "[[" not in line]
    return JaxshipError(f"the processor fails: {lines[-1][:_REASON_LENGTH]}", location=_location(stack[::-1]))


def definition_of(function: Callable[..., Any]) -> str | None:
    """The user's line at which a function is defined, if it is theirs."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return None
    return _location([Line(code.co_filename, code.co_firstlineno)])


def _location(innermost_first: list[Line]) -> str | None:
    line = user_code.user_line(line for line in innermost_first if _GENERATED_FILE not in line.file)
    return str(line) if line else None
