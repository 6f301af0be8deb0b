"""The pass that makes padding exact.

It rewrites a region to take padded inputs and their true sizes, so that the true part of each output is what the
original gives without padding. `interpreter` has the table of rules, and `arrays` the invariant that each one keeps.

Where requests are merged, each row has sizes of its own. The rules are then applied to a batch of one row, and JAX maps
the result over the rows, so no rule needs to know.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxship.capture.boundary import Inputs
from jaxship.core import dims
from jaxship.ir import builder
from jaxship.ir.records import Region, Value
from jaxship.jax_compat import any_size, shardings
from jaxship.passes.masking.arrays import INDEX, Padded
from jaxship.passes.masking.frame import TRACED, Frame
from jaxship.passes.masking.frame import NoRule as NoRule
from jaxship.passes.masking.interpreter import UNTRACEABLE, Interpreter
from jaxship.passes.masking.rooms import Rooms

NAME = "mask_padding"
DESCRIPTION = "Take padded inputs and their true sizes, and keep the padding out of every answer."


class Unmappable(Exception):
    """JAX cannot map the masked program over rows."""


@dataclass(frozen=True)
class Rows:
    """How a program's rows get sizes of their own. Its rows must be known to be independent."""

    variable: str
    """The batch dimension."""
    in_inputs: Sequence[bool]
    """For each input, whether it starts with that dimension. Every output does."""
    ragged: Sequence[str] = ()
    """The variables along which a row's padding is returned too, and so must hold zeros."""


@dataclass(frozen=True)
class Masked:
    """A region that is right on padded inputs."""

    region: Region
    """It takes the inputs, and then the true size of each variable in `sizes`: a scalar, or one for each row."""
    sizes: tuple[str, ...]


def mask(region: Region, inputs: Inputs, variables: Sequence[str], rows: Rows | None = None) -> Masked:
    """Rewrite a region for inputs that are padded along `variables`. Raises `NoRule` or `Unmappable` if it cannot."""
    if not variables:
        return Masked(region, ())
    sources = region.sources()
    program = _Program(region, inputs, variables, rows)
    size_shape = () if rows is None else region.inputs[rows.in_inputs.index(True)].shape[:1]
    specs = [
        [jax.ShapeDtypeStruct(source.shape, source.dtype) for source in sources],
        region.input_specs(),
        [jax.ShapeDtypeStruct(size_shape, INDEX) for _ in variables],
    ]
    with shardings.uneven(), any_size.standing_in(), _usual_promotion():
        traced = builder.from_function(program.of_one_size if rows is None else program.by_row, *specs)

    used = set(traced.used_values())
    sizes = {name: value for name, value in zip(variables, traced.inputs[-len(variables) :]) if value in used}
    has_same_shapes = [value.shape for value in traced.outputs] == [value.shape for value in region.outputs]
    if not sizes and has_same_shapes:
        return Masked(region, ())  # Then the two agree at the padded size, where the true size is the same.

    traced = traced.substituted(dict(zip(traced.inputs, map(builder.weight, sources))))
    own_inputs = traced.inputs[len(sources) : -len(variables)]
    masked = Region([*own_inputs, *sizes.values()], traced.operations, traced.outputs, region.nested_weights)
    return Masked(masked, tuple(sizes))


@contextlib.contextmanager
def _usual_promotion() -> Iterator[None]:
    """The rules mix ranks and types as NumPy does, even if the user has forbidden that in their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


class _Program:
    """The masked program, as functions of the weights, the inputs and the true sizes."""

    def __init__(self, region: Region, inputs: Inputs, variables: Sequence[str], rows: Rows | None) -> None:
        self._region = region
        self._inputs = inputs
        self._variables = variables
        self._rows = rows

    def of_one_size(self, weights: Sequence[Any], arguments: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
        true_sizes = self._in_jax(dict(zip(self._variables, sizes)))
        room = Rooms(true_sizes.keys(), self._rows.variable if self._rows else None)
        interpreter = Interpreter(room, dict(zip(self._region.sources(), weights)))
        frame = Frame(room, true_sizes, interpreter.run)
        padded = [Padded(array, value.shape) for array, value in zip(arguments, self._region.inputs)]
        results = interpreter.run(frame, self._region, padded)
        return [self._output(frame, result, value) for result, value in zip(results, self._region.outputs)]

    def by_row(self, weights: Sequence[Any], arguments: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
        assert self._rows is not None
        has_rows = list(self._rows.in_inputs)

        def one_row(items: Sequence[Any], own_sizes: Sequence[Any]) -> list[Any]:
            batch = [lax.expand_dims(x, [0]) if own else x for x, own in zip(items, has_rows)]
            return [lax.squeeze(result, [0]) for result in self.of_one_size(weights, batch, own_sizes)]

        axes = [0 if own else None for own in has_rows]
        try:
            results: list[Any] = jax.vmap(one_row, (axes, 0))(list(arguments), sizes)
        except UNTRACEABLE as error:
            raise Unmappable from error
        return results

    def _in_jax(self, sizes: Mapping[str, Any]) -> dict[str, Any]:
        """The true value of each of JAX's variables that is padded, which equalities may have added to."""
        solved = dims.solve(sizes.items(), self._inputs.request.constraints, TRACED)
        traced = {name: size for name, size in solved.items() if not isinstance(size, int)}
        return self._inputs.in_jax(traced)

    def _output(self, frame: Frame, result: Padded, value: Value) -> Any:
        if self._rows and self._rows.ragged:
            frame.fill(result, range(len(result.shape)), 0)
        return jnp.asarray(result.array, value.aval.dtype)
