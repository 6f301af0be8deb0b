"""Tensor specs such as `f32[b,128]`, and the specs of a request taken together."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxship.core import dims, dtypes
from jaxship.core.dims import INTEGERS, Arithmetic, Constraint, Dim, Size, Truth
from jaxship.core.dtypes import DType
from jaxship_versions.errors import JaxshipError, UsageError, suggest

_SPEC = re.compile(r"\s*(\w+)\s*(?:\[(.*)\]|\((.*)\))\s*", re.DOTALL)
_MAX_RANK = 64
_MAX_BOUND = 2**17
"""A variable with no upper bound below this counts as unbounded."""
_NAMELESS = ("?", "_", "none", "-1", "*", "...")
"""How other tools write an unknown dimension."""


@dataclass(frozen=True)
class TensorSpec:
    """The dtype and the dimensions of one input or output."""

    dtype: DType
    dims: tuple[Dim, ...]
    any_rank: bool = False
    """Whether even the rank is unknown, as it may be in another exporter's model or after a TensorFlow op."""

    def __str__(self) -> str:
        shape = "..." if self.any_rank else ",".join(map(str, self.dims))
        return f"{dtypes.short_name(self.dtype)}[{shape}]"

    @property
    def variables(self) -> list[str]:
        return _variables_of(self.dims)

    @property
    def known_sizes(self) -> list[int | None]:
        """The shape, with None for each symbolic dimension."""
        return [dim if isinstance(dim, int) else None for dim in self.dims]

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(dims.evaluate(dim, sizes) for dim in self.dims)

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        return math.prod(self.shape(sizes)) * self.dtype.itemsize


def _variables_of(dimensions: Sequence[Dim]) -> list[str]:
    """The names in some dimensions, in order and each once."""
    names = []
    for dim in dimensions:
        names += dims.variables(dim)
    return list(dict.fromkeys(names))


def parse_stored_spec(text: str) -> TensorSpec:
    """Parse any spec as `str` writes it, which includes one of unknown rank."""
    if text.endswith("[...]"):
        return TensorSpec(dtypes.parse_dtype(text.removesuffix("[...]")), (), any_rank=True)
    return parse_spec(text)


def split_spec(text: str) -> tuple[str, tuple[Dim, ...]]:
    """The dtype's name and the dimensions of `DTYPE[DIMS]`."""
    match = _SPEC.fullmatch(text)
    if not match:
        raise UsageError(f"{text[:80]!r} is not DTYPE[DIMS]; write f32[b,128], or f32[] for a scalar")
    parts = dims.split_commas(match[2] or match[3] or "")
    if not parts[-1]:  # A scalar, or a trailing comma.
        parts.pop()
    if len(parts) > _MAX_RANK:
        raise UsageError(f"a tensor has at most {_MAX_RANK} dimensions, not {len(parts)}")
    return match[1], tuple(parse_dim(part) for part in parts)


def parse_spec(text: str) -> TensorSpec:
    """Parse a spec as the user writes it, such as `f32[b,128]`."""
    name, shape = split_spec(text)
    return TensorSpec(dtypes.parse_dtype(name), shape)


def parse_dim(text: str) -> Dim:
    """Parse one dimension. An expression without a variable becomes its value."""
    if text.lower() in _NAMELESS:
        raise UsageError(f"dimension {text!r} needs a name, such as b; dimensions with one name have one size")
    if dims.variables(text):
        return text
    size = int(dims.evaluate(text, {}))
    if size < 0:
        raise UsageError(f"dimension {text!r} is negative")
    return size


@dataclass(frozen=True)
class RequestSpec:
    """The named inputs of a signature, and the constraints on their dimensions."""

    inputs: Mapping[str, TensorSpec]
    constraints: tuple[Constraint, ...] = ()

    @property
    def dims(self) -> list[Dim]:
        """The dimensions of all inputs, in order."""
        every: list[Dim] = []
        for spec in self.inputs.values():
            every.extend(spec.dims)
        return every

    @property
    def variables(self) -> list[str]:
        return _variables_of(self.dims)

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        """The size of a request's inputs together."""
        return sum(spec.nbytes(sizes) for spec in self.inputs.values())

    def validate(self) -> None:
        """Raise UsageError unless every variable follows from the inputs' shapes, and some request is valid."""
        solved = dims.solve([(dim, 1) for dim in self.dims], self.constraints)
        for constraint in self.constraints:
            for name in constraint.variables:
                if name not in solved and name not in self.variables:
                    hint = suggest(name, self.variables)
                    raise UsageError(f"constraint '{constraint}' names {name!r}, which no input has{hint}")
        missing = [name for name in self.variables if name not in solved]
        if missing:
            raise UsageError(
                f"the size of {', '.join(missing)} cannot be told from the inputs' shapes",
                fix="give each variable a dimension of its own, or a linear one such as 2*b + 1",
            )
        if next(self.sizes({}), None) is None:
            raise UsageError(f"found no sizes that satisfy {', '.join(map(str, self.constraints)) or 'the inputs'}")

    def sizes(self, wishes: Mapping[str, Sequence[int]], fixed: Sequence[str] = ()) -> Iterator[dict[str, int]]:
        """Valid sizes of the variables, with their wishes first. A `fixed` variable takes only its wishes."""
        return dims.assignments(self.dims, self.constraints, wishes, fixed)

    def may_be_empty(self, name: str) -> bool:
        return dims.may_be_empty(name, self.constraints)

    def tied_to(self, name: str) -> set[str]:
        """A variable, and those that equalities tie to it."""
        tied = {name}
        equalities = [each for each in self.constraints if each.relation == "=="]
        for _ in equalities:
            for equality in equalities:
                if not tied.isdisjoint(equality.variables):
                    tied.update(equality.variables)
        return tied

    def values_of(self, name: str, above: int, most: int) -> list[int] | None:
        """Every size past `above` that a variable's own constraints allow, if they bound it to `most` of them."""
        own = [constraint for constraint in self.constraints if constraint.variables == [name]]
        bound = min(_upper_bounds(name, own), default=_MAX_BOUND)
        if bound >= _MAX_BOUND:
            return None
        found = []
        for size in range(above + 1, bound + 1):
            if all(constraint.holds({name: size}) for constraint in own):
                found.append(size)
                if len(found) > most:
                    return None
        return found

    def expectation(self, name: str) -> str:
        """What input `name` must be, in words such as `i32[b,s] with s <= 512`."""
        spec = self.inputs[name]
        own_variables = set(spec.variables)
        relevant = [str(each) for each in self.constraints if own_variables.intersection(each.variables)]
        if not relevant:
            return str(spec)
        return f"{spec} with {' and '.join(relevant)}"

    def solve(self, shapes: Mapping[str, Sequence[Size]], arithmetic: Arithmetic = INTEGERS) -> dict[str, Size]:
        """The variables' sizes in a request with these shapes, with no check that the shapes fit."""
        equations: list[tuple[Dim, Size]] = []
        for name, shape in shapes.items():
            equations.extend(zip(self.inputs[name].dims, shape))
        return dims.solve(equations, self.constraints, arithmetic)

    def conditions(
        self,
        name: str,
        shape: Sequence[Size],
        sizes: Mapping[str, Size],
        seen: set[str],
        arithmetic: Arithmetic = INTEGERS,
    ) -> Iterator[Truth]:
        """What must hold of an input of the right rank, here and in the graph alike.

        `seen` are the earlier inputs' variables. A constraint belongs to the input that completes its variables.
        """
        spec = self.inputs[name]
        for actual, dim in zip(shape, spec.dims):
            expected = dims.evaluate(dim, sizes, arithmetic)
            if expected is not actual:  # A variable that was read from this very dimension needs no check.
                yield arithmetic.compare(actual, "==", expected)

        for variable in spec.variables:
            if variable not in seen and not self.may_be_empty(variable):
                yield arithmetic.compare(sizes[variable], ">=", 1)

        derived = set(sizes) - set(self.variables)  # These are in no shape, and follow from equalities.
        for constraint in self.constraints:
            unseen = set(constraint.variables) - seen - derived
            is_completed_here = bool(unseen) and unseen.issubset(spec.variables)
            if is_completed_here or derived.issuperset(constraint.variables):
                yield constraint.holds(sizes, arithmetic)

    def match(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The variables' sizes in a request with these shapes, or an error that names the input that does not fit."""
        given = {}
        for name, spec in self.inputs.items():
            if name not in shapes or spec.any_rank:
                continue
            if len(shapes[name]) != len(spec.dims):
                raise self._misfit(name, shapes[name], {})
            given[name] = shapes[name]

        sizes = self.solve(given)
        seen: set[str] = set()
        for name, shape in given.items():
            own_variables = self.inputs[name].variables
            for variable in own_variables:
                if variable not in sizes or sizes[variable] < dims.least_size(variable, self.constraints):
                    raise self._misfit(name, shape, sizes)
            if not all(self.conditions(name, shape, sizes, seen)):
                raise self._misfit(name, shape, sizes)
            seen.update(own_variables)
        return sizes

    def _misfit(self, name: str, shape: Sequence[int], sizes: Mapping[str, int]) -> JaxshipError:
        message = f"input {name!r} must be {self.expectation(name)}, got {list(shape)}"
        known = [f"{variable} = {sizes[variable]}" for variable in self.inputs[name].variables if variable in sizes]
        if known:
            message += f" ({', '.join(known)})"
        return JaxshipError(message)


def _upper_bounds(name: str, constraints: Sequence[Constraint]) -> list[int]:
    """The numbers that constraints set directly above a variable, as `s <= 512` and `512 >= s` do."""
    bounds = []
    for constraint in constraints:
        if constraint.left == name and constraint.relation != ">=":
            other_side = constraint.right
        elif constraint.right == name and constraint.relation != "<=":
            other_side = constraint.left
        else:
            continue
        if not dims.variables(other_side):
            bounds.append(dims.evaluate(other_side, {}))
    return bounds
