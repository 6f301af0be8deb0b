"""A function that needs concrete sizes, traced once for each, behind one signature.

Each trace is a branch of a switch on the request's shape. TensorFlow compiles for one shape at a time, so it keeps one.
Where that dimension is padded, the switch is on the true size, and stays.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxship.capture.boundary import SYMBOLIC
from jaxship.core import RequestSpec, dims
from jaxship.core.buckets import Buckets
from jaxship.core.dims import Constraint, Size

MAX_TRACES = 128
_MAX_COMBINATIONS = MAX_TRACES**2  # Before the constraints have thinned them out.
_MAX_VARIABLES = 6
_MAX_QUOTED_SIZES = 9

# The limits of the formulas that an output's size may follow.
_MAX_DEGREE = 3
_MAX_STRIDE = 64
_MAX_DENOMINATOR = 10

Function: TypeAlias = Callable[[Sequence[Array]], list[Array]]
Shapes: TypeAlias = Callable[[Mapping[str, int]], list[tuple[Size, ...]]]
"""Gives the arguments' shapes, with some variables at these sizes and the others symbolic."""


@dataclass(frozen=True)
class Plan:
    """The sizes at which a function is to be traced."""

    names: tuple[str, ...]
    """The variables that are made concrete."""
    sizes: Sequence[Mapping[str, int]]
    """Their values in each trace."""
    limits: tuple[Constraint, ...]
    """What must hold besides the signature's constraints, for every request to have a trace."""

    def __str__(self) -> str:
        limited = "".join(f"; requests must have {limit}" for limit in self.limits)
        return f"traced {len(self.sizes)} times, once for each size of {' and '.join(self.names)}{limited}"


class _Choices(NamedTuple):
    """The sizes at which one variable would be traced."""

    sizes: Sequence[int]
    limit: Constraint | None = None
    """The bound that leaves it no other size, if its own constraints do not."""


class _Observation(NamedTuple):
    """The size of one axis of an output, in the trace at these sizes of the variables."""

    sizes: Mapping[str, int]
    size: Size


def plans(request: RequestSpec, buckets: Buckets) -> Iterator[Plan]:
    """A plan for each set of variables that has few enough sizes, the smallest sets first."""
    edges = buckets.of(request)
    choices = {}
    for name in request.variables[:_MAX_VARIABLES]:
        found = _choices(request, name, edges.get(name))
        if found is not None:
            choices[name] = found
    for count in range(1, len(choices) + 1):
        for names in itertools.combinations(choices, count):
            sizes = _valid_combinations(request, {name: choices[name].sizes for name in names})
            if not 0 < len(sizes) <= MAX_TRACES:
                continue
            limits = [choices[name].limit for name in names]
            yield Plan(names, sizes, tuple(limit for limit in limits if limit is not None))


def call(
    function: Function, arguments: Sequence[Array], plan: Plan, symbols: Mapping[str, Size], shapes: Shapes
) -> list[Array]:
    """Call a function inside a trace with symbolic sizes, as a switch over its traces at the plan's sizes."""
    traced = jax.jit(lambda arrays: function(arrays))  # So that each size is traced once.

    def outputs_at(sizes: Mapping[str, int]) -> Any:
        specs = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes(sizes), arguments)]
        return traced.eval_shape(specs)

    seen = [(sizes, outputs_at(sizes)) for sizes in plan.sizes]
    output_shapes = _symbolic_shapes(plan.names, seen, symbols)

    def branch(sizes: Mapping[str, int], *arrays: Array) -> list[Array]:
        concrete = [fitted(x, shape) for x, shape in zip(arrays, shapes(sizes))]
        return [fitted(x, shape) for x, shape in zip(traced(concrete), output_shapes)]

    rows = []
    for sizes in plan.sizes:
        rows.append([sizes[name] for name in plan.names])
    table = jnp.array(rows)
    requested = jnp.stack([jnp.asarray(symbols[name]) for name in plan.names])
    index = (table == requested).all(1).argmax()
    branches = [functools.partial(branch, sizes) for sizes in plan.sizes]
    return list(lax.switch(index, branches, *arguments))


def fitted(x: Array, shape: Sequence[Size]) -> Array:
    """Pad and cut an array to `shape`. In the branch that is taken, that is the shape which it already has."""
    if x.shape == tuple(shape):
        return x
    padding = []
    for old, new in zip(x.shape, shape):
        after = 0 if old == new else new
        padding.append((0, after, 0))
    padded = lax.pad(x, jnp.zeros((), x.dtype), padding)
    return lax.slice(padded, [0] * x.ndim, shape)


def _choices(request: RequestSpec, name: str, edges: Sequence[int] | None) -> _Choices | None:
    """Every size of a variable, up to its last bucket if it has too many otherwise. None if even those are too many.

    A trace at a bucket's size could not tell the padding from the request, so the sizes in between need their own.
    """
    limit = None
    sizes = request.values_of(name, 0, MAX_TRACES)
    if sizes is None and edges is not None:
        limit = Constraint(name, "<=", str(edges[-1]))
        sizes = RequestSpec(request.inputs, (*request.constraints, limit)).values_of(name, 0, MAX_TRACES)
    if not sizes:
        return None
    if request.may_be_empty(name):
        return _Choices([0, *sizes], limit)
    return _Choices(sizes, limit)


def _valid_combinations(request: RequestSpec, choices: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    """The combinations of these sizes that the constraints allow, or none if there are too many to look at."""
    if math.prod(len(sizes) for sizes in choices.values()) > _MAX_COMBINATIONS:
        return []
    constraints = [each for each in request.constraints if set(each.variables) <= set(choices)]
    valid = []
    for combination in itertools.product(*choices.values()):
        sizes = dict(zip(choices, combination))
        if all(constraint.holds(sizes) for constraint in constraints):
            valid.append(sizes)
    return valid


def _symbolic_shapes(
    names: Sequence[str], seen: Sequence[tuple[Mapping[str, int], Any]], symbols: Mapping[str, Size]
) -> list[list[Size]]:
    """The shape of each output in terms of `symbols`, from pairs of the variables' sizes and the outputs there."""
    kinds = set()
    for _, outputs in seen:
        kinds.add(tuple((x.ndim, x.dtype) for x in outputs))
    if len(kinds) > 1:
        raise TypeError(f"the number, ranks or types of the outputs change with {' and '.join(names)}")
    _, first_outputs = seen[0]
    shapes = []
    for index, output in enumerate(first_outputs):
        shape = []
        for axis in range(output.ndim):
            observations = [_Observation(sizes, outputs[index].shape[axis]) for sizes, outputs in seen]
            shape.append(_formula(names, observations, symbols))
        shapes.append(shape)
    return shapes


def _formula(names: Sequence[str], observations: Sequence[_Observation], symbols: Mapping[str, Size]) -> Size:
    """The simplest `factor * term + offset` that agrees with every observation."""
    first, *others = observations
    different = next((each for each in others if each.size != first.size), None)
    if different is None:
        return first.size
    for term in _terms(names):
        start = dims.evaluate(term, first.sizes)
        change = dims.evaluate(term, different.sizes) - start
        if not change:
            continue
        factor = (different.size - first.size) // change
        if all(first.size + factor * (dims.evaluate(term, each.sizes) - start) == each.size for each in others):
            return first.size + factor * (dims.evaluate(term, symbols, SYMBOLIC) - start)
    quoted = [each.size for each in observations[:_MAX_QUOTED_SIZES]]
    raise TypeError(f"an output's size follows no simple formula in {' and '.join(names)}: {quoted}")


def _terms(names: Sequence[str]) -> Iterator[str]:
    """The expressions in the variables that an output's size may be linear in, the simplest first."""
    for degree in range(1, _MAX_DEGREE + 1):
        for factors in itertools.combinations_with_replacement(names, degree):
            yield "*".join(factors)
    for first, second in itertools.combinations(names, 2):
        yield f"{first} + {second}"
        yield f"{first} - {second}"
        yield f"min({first}, {second})"
        yield f"max({first}, {second})"
    for name in names:
        yield from _terms_in_one_variable(name)


def _terms_in_one_variable(name: str) -> Iterator[str]:
    # The triangle of a square matrix, with and without its diagonal.
    yield f"{name}*({name} + 1)//2"
    yield f"{name}*({name} - 1)//2"
    # Strides, rounded down, up, and in between; and slices that are cut short or padded.
    for number in range(2, _MAX_STRIDE + 1):
        for shift in (0, number - 1, *range(1, number - 1)):
            yield f"({name} + {shift})//{number}"
        yield f"min({name}, {number})"
        yield f"max({name}, {number})"
    # Resizing by a fraction.
    for denominator in range(3, _MAX_DENOMINATOR + 1):
        for numerator in range(2, 2 * denominator):
            yield f"{name}*{numerator}//{denominator}"
    yield f"{name}*3//2"
    yield f"{name}*5//2"
