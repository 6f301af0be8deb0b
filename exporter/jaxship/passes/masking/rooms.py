"""The room of a size: how long an axis is made, so that it holds every true size that is padded to these inputs.

A size that grows with the padded variables is its own room. One that may shrink, such as `512 - s`, gets a bound.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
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


class _Addend(NamedTuple):
    """A size, times the distances of some factors from the ends of their ranges."""

    coefficient: Size
    distances: tuple[int, ...]
    """The place of each of those factors in a list."""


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
        by_terms = self._range_of_polynomial(terms, size)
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

    def _range_of_polynomial(self, terms: Sequence[Term], within: Size) -> _Range:
        """The range of a sum of products, whose factors may be negative, as `-h // 2` is in the size of an image.

        Each padded factor is written as one end of its range, plus or minus a distance. Once that is multiplied out,
        each product of distances lies between 0 and the product of their widths. So no two sizes need to be compared,
        which takes JAX a time that is exponential in their depth.
        """
        factors = list(dict.fromkeys(factor for term in terms for factor in term.factors))
        ranges = [self._range_of_factor(factor, within) for factor in factors]
        coefficients: dict[tuple[int, ...], Size] = defaultdict(int)  # By the factors whose distances they multiply.
        for term in terms:
            addends = [self._addends(place, ranges[place]) for place in map(factors.index, term.factors)]
            for chosen in itertools.product(*addends):
                places = sorted(place for addend in chosen for place in addend.distances)
                coefficients[tuple(places)] += term.coefficient * math.prod(addend.coefficient for addend in chosen)

        low = high = coefficients.pop(())
        for distances, coefficient in coefficients.items():
            widest = math.prod(ranges[place].high - ranges[place].low for place in distances)
            positive_part = at_least(coefficient, 0)
            high += positive_part * widest
            low += (coefficient - positive_part) * widest
        return _Range(low, high)

    def _addends(self, place: int, of_factor: _Range) -> list[_Addend]:
        """A factor as an end of its range, and its distance from there. An end that no padding moves is preferred."""
        low, high = of_factor
        if low == high:
            return [_Addend(low, ())]
        if self.is_padded(low):
            return [_Addend(high, ()), _Addend(-1, (place,))]
        return [_Addend(low, ()), _Addend(1, (place,))]

    def _range_of_factor(self, factor: Factor, within: Size) -> _Range:
        if not factor.operands:
            variable = symbol(factor.name, within)
            return _Range(1 if factor.name in self.padded else variable, variable)
        first, second = map(self._range, factor.operands)
        function = getattr(SYMBOLIC, factor.name)
        if factor.name in ("max", "min") or not any(map(self.is_padded, factor.operands)):
            return _Range(function(first.low, second.low), function(first.high, second.high))

        is_positive = jaxprs.surely(lambda: second.low > 0)
        if not is_positive and jaxprs.surely(lambda: factor.operands[1] >= 0):  # No true divisor is 0.
            second = _Range(at_least(second.low, 1), at_least(second.high, 1))
            is_positive = True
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


def _over_corners(function: Callable[[Size, Size], Size], first: _Range, second: _Range) -> _Range:
    """The range of a function that is monotonic in each argument, in whichever direction."""
    corners = list(itertools.starmap(function, itertools.product(first, second)))
    return _Range(functools.reduce(jaxprs.min_dim, corners), functools.reduce(jaxprs.max_dim, corners))
