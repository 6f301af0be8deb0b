"""Tracing a function whose Python branches on a symbolic size.

The function is traced once for each way to answer its questions about the sizes. If those traces are not all the same
program, they become the branches of a switch on the sizes. TensorFlow compiles for one shape at a time, and keeps one.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxship.capture import fixed_sizes, size_questions
from jaxship.capture.boundary import SYMBOLIC
from jaxship.capture.fingerprint import fingerprint
from jaxship.capture.size_questions import Question
from jaxship.core import JaxshipError, dims, user_code
from jaxship.core.dims import Dim, Size
from jaxship.core.user_code import Line
from jaxship.jax_compat import Jaxpr, jaxprs

MAX_TRACES = 64

Function: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], Mapping[str, Array]]
"""From weights and inputs to named outputs."""
Specs: TypeAlias = Sequence[jax.ShapeDtypeStruct]
Answers: TypeAlias = Mapping[str, bool]
"""For expressions in the sizes, whether each is zero."""


class NeedsConcreteSize(Exception):
    """The function depends on a size in a way that one symbolic program cannot follow."""

    def __init__(self, reason: str, expressions: Iterable[str], line: Line) -> None:
        super().__init__(reason)
        self.expressions = list(expressions)
        names = []
        for text in self.expressions:
            names += dims.variables(text)
        self.variables = list(dict.fromkeys(names))
        self.line = line


@dataclass(frozen=True)
class Traced:
    """One program that is right at every size."""

    closed: Jaxpr
    names: Sequence[str]
    """The names of its outputs."""


@dataclass(frozen=True)
class _Path:
    """The function's trace for the sizes that give these answers."""

    answers: Answers
    closed: Jaxpr
    names: Sequence[str]


def trace(function: Function, weights: Specs, inputs: Specs) -> Traced:
    explorer = _Explorer(function, weights, inputs)
    usual, *others = explorer.paths()
    if others:
        key = fingerprint(usual.closed)
        others = [path for path in others if fingerprint(path.closed) != key]
    if not others:
        return Traced(usual.closed, usual.names)
    closed = jax.make_jaxpr(functools.partial(_switch, usual, others, explorer.questions))(weights, inputs)
    return Traced(closed, usual.names)


def _switch(
    usual: _Path, others: Sequence[_Path], questions: Mapping[str, Question], weights: Any, inputs: Any
) -> list[Array]:
    index = jnp.int32(0)
    for number, path in enumerate(others, 1):
        agree = [(jnp.asarray(questions[text].expression) == 0) == answer for text, answer in path.answers.items()]
        index = jnp.where(jnp.stack(agree).all(), number, index)
    branches = [jaxprs.jaxpr_as_fun(path.closed) for path in (usual, *others)]
    return list(lax.switch(index, branches, *weights, *inputs))


class _Explorer:
    def __init__(self, function: Function, weights: Specs, inputs: Specs) -> None:
        self._function = function
        self._weights = weights
        self._inputs = inputs
        self.questions: dict[str, Question] = {}

    def paths(self) -> list[_Path]:
        """The path of JAX's own answers, and then the others on which the function gives a result."""
        pending: list[Answers] = []
        usual = self._trace(self._function, {}, pending)
        paths = [usual]
        for _ in range(MAX_TRACES):
            if not pending:
                return paths
            if path := self._other_path(usual, pending.pop(), pending):
                paths.append(path)
        line = list(self.questions.values())[-1].line
        reason = f"Python's tests of {', '.join(self.questions)} have over {MAX_TRACES} outcomes"
        raise NeedsConcreteSize(reason, self.questions, line)

    def _trace(self, function: Function, given: Answers, pending: list[Answers]) -> _Path:
        """Adds to `pending` each way in which a later answer could have been another, even if the function fails."""
        names: list[str] = []

        def listed(weights: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
            outputs = function(weights, inputs)
            names.extend(outputs)
            return list(outputs.values())

        answers = dict(given)
        with size_questions.recorded(given) as asked:
            try:
                closed = jax.make_jaxpr(listed)(self._weights, self._inputs)
            finally:
                self.questions |= asked.questions
                for text in asked.questions:
                    if text not in answers:
                        other = answers | {text: True}
                        if _may_hold(other):
                            pending.append(other)
                        answers[text] = False
        for text, line in asked.lookups.items():
            if text not in asked.stored:
                reason = f"{text} is looked up in a dict or a set, where JAX finds no symbolic size"
                raise NeedsConcreteSize(reason, [text], line)
        return _Path(answers, closed, names)

    def _other_path(self, usual: _Path, given: Answers, pending: list[Answers]) -> _Path | None:
        """None if the function itself turns these sizes down, so that there is no answer to give."""
        try:
            path = self._trace(self._function, given, pending)
            if _outputs(path) == _outputs(usual):
                return path
            reason = "the outputs have other names, shapes or types"
        except (JaxshipError, NeedsConcreteSize):
            raise
        except Exception as error:
            if user_code.is_raised_by_the_user(error):
                return None
            reason = user_code.failure("", error).detail
        zeros = [text for text, is_zero in given.items() if is_zero]
        known: dict[str, Dim] = {**_equal_variables(given), **_fixed(given)}
        if known:  # The branch may rely on what it has tested, as `x.squeeze(0)` does.
            try:
                return self._trace(functools.partial(self._at_known_sizes, usual, known), given, pending)
            except Exception as error:
                reason = user_code.failure("", error).detail
        line = self.questions[zeros[-1]].line
        where = " and ".join(f"{text} == 0" for text in zeros)
        raise NeedsConcreteSize(f"Python takes another path where {where}, and there {reason}", zeros, line)

    def _at_known_sizes(
        self, usual: _Path, known: Mapping[str, Dim], weights: Sequence[Array], inputs: Sequence[Array]
    ) -> dict[str, Array]:
        """The function on inputs whose shapes say what is known, with outputs of the usual shapes."""
        outputs = self._function(weights, [fixed_sizes.fitted(x, _at(x.shape, known)) for x in inputs])
        wanted = [(name, _at(shape, known), dtype) for name, shape, dtype in _outputs(usual)]
        if [(name, x.shape, x.dtype) for name, x in outputs.items()] != wanted:
            raise TypeError("the outputs have other names, shapes or types")
        return {name: fixed_sizes.fitted(outputs[name], shape) for name, shape, _ in _outputs(usual)}


def _outputs(path: _Path) -> list[tuple[str, tuple[Size, ...], Any]]:
    return [(name, aval.shape, aval.dtype) for name, aval in zip(path.names, path.closed.out_avals)]


def _at(shape: Sequence[Size], known: Mapping[str, Dim]) -> tuple[Size, ...]:
    """A shape, with numbers or other variables in place of some of its variables."""
    sizes = []
    for size in shape:
        if jax.export.is_symbolic_dim(size):
            values = {}
            for name in dims.variables(str(size)):
                (values[name],) = jax.export.symbolic_shape(str(known.get(name, name)), scope=size.scope)
            size = dims.evaluate(str(size), values, SYMBOLIC)
        sizes.append(size)
    return tuple(sizes)


def _equal_variables(answers: Answers) -> dict[str, str]:
    """For the variables that these answers make equal to another, that other."""
    equal = {}
    for text, is_zero in answers.items():
        names = dims.variables(text)
        if is_zero and len(names) == 2 and text == " - ".join(names):
            equal[names[0]] = names[1]
    return equal


def _fixed(answers: Answers) -> dict[str, int]:
    """The variables that these answers leave one size for, as `n - 3` does by being zero."""
    fixed = {}
    for text, is_zero in answers.items():
        names = dims.variables(text)
        if is_zero and len(names) == 1 and dims.is_linear(text):
            offset = dims.evaluate(text, {names[0]: 0})
            slope = dims.evaluate(text, {names[0]: 1}) - offset
            fixed[names[0]] = -offset // slope
    return fixed


def _may_hold(answers: Answers) -> bool:
    """False if the answers surely contradict each other. A path that no size takes would only cost a trace."""
    fixed = _fixed(answers)
    for text, is_zero in answers.items():
        if set(dims.variables(text)) <= set(fixed) and (dims.evaluate(text, fixed) == 0) != is_zero:
            return False
    return True
