"""The room of a size: how long an axis is made, so that it holds every true size that is padded to these inputs.

A size that grows with the padded variables is its own room. One that may shrink, such as `512 - s`, gets a bound.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

import jax

from jaxship.capture.boundary import SYMBOLIC
from jaxship.core.dims import Size
from jaxship.jax_compat import dimensions, jaxprs
from jaxship.jax_compat.dimensions import Factor, Term


class NoBound(Exception):
    """A size divides by something whose sign is not known."""


class _Range(NamedTuple):
    """The least and the most that a size can truly be."""

    low: Size
    high: Size


class Rooms:
    """The rooms of one program's sizes. The variable `rows`, if there is one, is taken to be 1."""

    def __init__(self, padded: Set[str], rows: str | None = None) -> None:
        self.padded = frozenset(padded)
        self.rows = rows
        self._ranges: dict[Size, _Range] = {}
        self._rooms: dict[Size, Size] = {}

    def is_padded(self, size: object) -> bool:
        """Whether a size may be smaller than its room."""
        return not self.padded.isdisjoint(dimensions.variables(size))

    def of(self, size: Size) -> Size:
        if not dimensions.is_symbolic(size):
            return size
        if size not in self._rooms:
            self._rooms[size] = self._range(self.for_one_row(size)).high
        return self._rooms[size]

    def of_shape(self, shape: Iterable[Size]) -> tuple[Size, ...]:
        return tuple(self.of(size) for size in shape)

    def for_one_row(self, size: Size) -> Size:
        """A size with 1 for the number of rows."""
        if self.rows not in dimensions.variables(size):
            return size
        return dimensions.evaluate(size, lambda name: 1 if name == self.rows else symbol(name, size), SYMBOLIC)

    def _range(self, size: Size) -> _Range:
        if not self.is_padded(size):
            return _Range(size, size)
        if size not in self._ranges:
            self._ranges[size] = self._range_of_sum(size)
        return self._ranges[size]

    def _range_of_sum(self, size: Size) -> _Range:
        terms = dimensions.terms(size)
        ranges = [self._range_of_term(term, size) for term in terms]
        by_terms = _Range(sum(each.low for each in ranges), sum(each.high for each in ranges))
        padded_terms = [term for term in terms if self.is_padded(term.size)]
        if by_terms.high == size or len(padded_terms) < 2:
            return by_terms
        # Terms may cancel once a choice is moved outwards, as when `s - max(s - 3, 0)` becomes `min(3, s)`.
        for term in padded_terms:
            if len(term.factors) == 1 and term.factors[0].operands and term.factors[0].name in ("max", "min"):
                return self._range_of_choice(size - term.size, term)
        return by_terms

    def _range_of_choice(self, rest: Size, term: Term) -> _Range:
        """The range of `rest + term`, where the term is a multiple of a maximum or a minimum."""
        (choice,) = term.factors
        first, second = (self._range(rest + term.coefficient * operand) for operand in choice.operands)
        takes_the_larger = (choice.name == "max") == (term.coefficient > 0)
        choose = jaxprs.max_dim if takes_the_larger else jaxprs.min_dim
        return _Range(choose(first.low, second.low), choose(first.high, second.high))

    def _range_of_term(self, term: Term, within: Size) -> _Range:
        if not self.is_padded(term.size):
            return _Range(term.size, term.size)
        low, high = functools.reduce(_product, [self._range_of_factor(factor, within) for factor in term.factors])
        if term.coefficient > 0:
            return _Range(term.coefficient * low, term.coefficient * high)
        return _Range(term.coefficient * high, term.coefficient * low)

    def _range_of_factor(self, factor: Factor, within: Size) -> _Range:
        if not factor.operands:
            variable = symbol(factor.name, within)
            return _Range(1 if factor.name in self.padded else variable, variable)
        first, second = map(self._range, factor.operands)
        function = getattr(SYMBOLIC, factor.name)
        if factor.name in ("max", "min") or not any(map(self.is_padded, factor.operands)):
            return _Range(function(first.low, second.low), function(first.high, second.high))

        is_positive = jaxprs.surely(lambda: second.low > 0)
        if not is_positive and not jaxprs.surely(lambda: second.high < 0):
            raise NoBound
        if factor.name == "mod":
            return _Range(0, second.high - 1) if is_positive else _Range(second.low + 1, 0)
        if self.is_padded(factor.operands[1]):
            return _over_corners(function, first, second)
        if is_positive:
            return _Range(first.low // second.low, first.high // second.low)
        return _Range(first.high // second.low, first.low // second.low)


def symbol(name: str, beside: Size) -> Size:
    """The variable of this name in the scope of a symbolic size."""
    (variable,) = jax.export.symbolic_shape(name, scope=beside.scope)
    return variable


def at_least(size: Size, least: Size) -> Size:
    """The larger of two sizes, in the simplest form that JAX can prove."""
    if jaxprs.surely(lambda: size >= least):
        return size
    return jaxprs.max_dim(size, least)


def _product(first: _Range, second: _Range) -> _Range:
    if jaxprs.surely(lambda: first.low >= 0 and second.low >= 0):
        return _Range(first.low * second.low, first.high * second.high)
    return _over_corners(lambda left, right: left * right, first, second)


def _over_corners(function: Callable[[Size, Size], Size], first: _Range, second: _Range) -> _Range:
    """The range of a function that is monotonic in each argument, in whichever direction."""
    corners = list(itertools.starmap(function, itertools.product(first, second)))
    return _Range(functools.reduce(jaxprs.min_dim, corners), functools.reduce(jaxprs.max_dim, corners))
