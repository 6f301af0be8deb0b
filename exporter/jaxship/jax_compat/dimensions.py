"""The structure of JAX's symbolic sizes: sums of terms, which are products of factors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax._src.export.shape_poly import _DimExpr, _DimTerm

from jaxship.core.dims import Arithmetic, Size


class Factor(NamedTuple):
    """A variable, or a function of two sizes."""

    name: str
    """The variable's name, or else "floordiv", "mod", "max" or "min"."""
    operands: tuple[Size, ...]
    """Empty for a variable."""


class Term(NamedTuple):
    """A number times some factors. A factor is repeated for each of its powers."""

    coefficient: int
    factors: list[Factor]
    size: Size
    """The whole term, as a size."""


def is_symbolic(size: object) -> bool:
    return isinstance(size, _DimExpr)


def variables(size: object) -> frozenset[str]:
    """The names in a size. Anything that is not a symbolic size has none."""
    if not isinstance(size, _DimExpr):
        return frozenset()
    return frozenset(size._get_vars())


def terms(size: Size) -> list[Term]:
    """The terms whose sum is a symbolic size."""
    found = []
    for term, coefficient in size._sorted_terms:
        whole = _plain(_DimExpr(((term, coefficient),), size.scope))
        found.append(Term(coefficient, _factors(term), whole))
    return found


def evaluate(size: Size, variable: Callable[[str], Size], arithmetic: Arithmetic) -> Size:
    """A size computed from other values of its variables, which `variable` gives by name."""
    if not is_symbolic(size):
        return size
    addends = []
    for term in terms(size):
        values = []
        for factor in term.factors:
            if factor.operands:
                operands = [evaluate(operand, variable, arithmetic) for operand in factor.operands]
                values.append(getattr(arithmetic, factor.name)(*operands))
            else:
                values.append(variable(factor.name))
        if term.coefficient != 1 or not values:
            values.append(term.coefficient)
        addends.append(functools.reduce(lambda left, right: left * right, values))
    return functools.reduce(lambda left, right: left + right, addends)


def _factors(term: _DimTerm) -> list[Factor]:
    factors = []
    for factor, power in term._factors:
        operands = tuple(_plain(operand) for operand in factor.operands)
        factors += [Factor(factor.var or factor.operation, operands)] * power
    return factors


def _plain(size: Size) -> Size:
    """A size as an integer, if it is a constant in symbolic form."""
    return int(size) if size._is_constant else size
