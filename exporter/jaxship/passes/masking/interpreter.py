"""Running a region on padded arrays, with a rule for each operation that meets a padded size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxship.core import Source
from jaxship.ir import builder, control_flow
from jaxship.ir.records import Operation, Region, Value
from jaxship.jax_compat import Jaxpr, axes, dimensions, jaxprs
from jaxship.passes.masking import (
    arrays,
    gathers,
    loops,
    mapping,
    matrices,
    moves,
    reductions,
    reshapes,
    scatters,
    softmax,
    sorting,
    windows,
)
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, NoRule, Rule, sizes_in
from jaxship.passes.masking.rooms import NoBound, Rooms

RULES: dict[str, Rule] = {
    **mapping.RULES,
    **reductions.RULES,
    **sorting.RULES,
    **moves.RULES,
    **reshapes.RULES,
    **windows.RULES,
    **gathers.RULES,
    **scatters.RULES,
    **matrices.RULES,
    **loops.RULES,
}
"""By the primitive's name. Any other primitive must only map over padded axes."""

# How JAX turns down shapes that it cannot prove to fit, and primitives that it cannot apply to other shapes.
UNTRACEABLE = (jaxprs.InconclusiveDimensionOperation, NoBound, TypeError, ValueError, NotImplementedError)
_MOST_KNOWN_ELEMENTS = 8  # Enough for the start of a slice.


class Interpreter:
    """Applies the rules to one program, whose weights have these arrays."""

    def __init__(self, room: Rooms, weights: Mapping[Source, Any]) -> None:
        self._rooms = room
        self._weights = weights
        self._changing = room.padded if room.rows is None else room.padded | {room.rows}
        self._sizes_inside: dict[Jaxpr, list[Any]] = {}
        self._has_while: dict[Jaxpr, bool] = {}

    def run(self, frame: Frame, region: Region, arguments: Sequence[Padded]) -> list[Padded]:
        values = dict(zip(region.inputs, arguments, strict=True))

        def read(value: Value) -> Padded:
            if value.source is not None:
                return Padded(self._weights[value.source], value.shape, is_common=True)
            if value.constant is not None:
                return Padded(value.constant, value.shape, known=_small(value), is_common=True)
            return values[value]

        softmax_rules = softmax.rules(region)
        for operation in region.operations:
            operands = [read(value) for value in operation.inputs]
            results = self._results(frame, operation, operands, softmax_rules.get(operation, self._by_rule))
            values.update(zip(operation.outputs, results, strict=True))
        return [read(value) for value in region.outputs]

    def _results(self, frame: Frame, operation: Operation, operands: list[Padded], rule: Rule) -> list[Padded]:
        if self._rooms.rows is not None and _cannot_be_mapped(operation):
            raise NoRule(operation, [], "drawn from a generator that cannot be mapped")
        sizes = self._sizes(operation)
        is_affected = any(not self._changing.isdisjoint(dimensions.variables(size)) for size in sizes)
        if self._rooms.rows is not None and operation.primitive.name in mapping.DEBUGGING:
            is_affected = True  # Even a scalar is one for each row.
        if not is_affected and not self._needs_a_guard(frame, operation):
            results = operation.apply([x.array for x in operands])
            known = _folded(operation, operands)
            is_common = all(x.is_common for x in operands) and not operation.eqn.effects
            shapes = [value.shape for value in operation.outputs]
            return [Padded(array, shape, known=known, is_common=is_common) for array, shape in zip(results, shapes)]

        try:
            with jaxprs.traced_at(operation.eqn, operation.traceback):
                made = rule(frame, operation, operands)
                return [self._in_its_room(result, value) for result, value in zip(made, operation.outputs)]
        except UNTRACEABLE as error:
            raise NoRule(operation, sizes) from error

    def _by_rule(self, frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
        name = operation.primitive.name
        if name in RULES:
            if name not in loops.RULES:
                self._require_a_plain_function(operation)
            return RULES[name](frame, operation, operands)
        callee = jaxprs.callee(operation)
        inside = control_flow.definition(operation) if callee is None else builder.inside(operation, callee)
        if inside is not None:
            return frame.run_inline(inside, operands)
        return mapping.mapped(frame, operation, operands)

    def _require_a_plain_function(self, operation: Operation) -> None:
        """The function with which a scatter or a reduction combines elements is kept, so it would see padded sizes."""
        padded = [size for size in self._sizes_in_jaxprs(operation) if self._rooms.is_padded(size)]
        if padded:
            raise NoRule(operation, padded, f"used as a number inside {operation.primitive.name}")

    def _in_its_room(self, result: Any, value: Value) -> Padded:
        padded = result if isinstance(result, Padded) else Padded(result, value.shape)
        room = self._rooms.of_shape(value.shape)
        if getattr(padded.array, "shape", ()) == room:
            return padded
        return Padded(arrays.resized(padded.array, room), value.shape)

    def _sizes(self, operation: Operation) -> list[Any]:
        """The symbolic sizes in an operation's shapes and parameters, at any depth."""
        sizes = sizes_in([value.shape for value in (*operation.inputs, *operation.outputs)])
        return sizes + self._sizes_in_params(operation)

    def _sizes_in_params(self, operation: jaxprs.Application) -> list[Any]:
        return sizes_in(list(operation.params.values())) + self._sizes_in_jaxprs(operation)

    def _sizes_in_jaxprs(self, operation: jaxprs.Application) -> list[Any]:
        sizes = []
        for jaxpr in jaxprs.nested(operation):
            if jaxpr not in self._sizes_inside:
                inside = []
                for eqn in jaxprs.open_jaxpr(jaxpr)[0].eqns:
                    inside += self._sizes_in_params(eqn)
                self._sizes_inside[jaxpr] = list(dict.fromkeys(inside))
            sizes += self._sizes_inside[jaxpr]
        return sizes

    def _needs_a_guard(self, frame: Frame, operation: Operation) -> bool:
        """Whether a `while` in the operation might run on values that the original program would never give it."""
        may_run_in_vain = frame.live is not None or self._rooms.rows is not None
        return may_run_in_vain and not jaxprs.is_kernel(operation.eqn) and self._holds_a_while(operation)

    def _holds_a_while(self, operation: jaxprs.Application) -> bool:
        if operation.primitive.name == "while":
            return True
        for jaxpr in jaxprs.nested(operation):
            if jaxpr not in self._has_while:
                self._has_while[jaxpr] = any(map(self._holds_a_while, jaxprs.open_jaxpr(jaxpr)[0].eqns))
            if self._has_while[jaxpr]:
                return True
        return False


def _cannot_be_mapped(operation: Operation) -> bool:
    avals = [value.aval for value in operation.inputs]
    return axes.draws_for_the_whole_array(operation.primitive.name, operation.params, avals)


def _small(value: Value) -> np.ndarray | None:
    """A constant's elements, if they are few and plain numbers."""
    dtype = getattr(value.aval, "dtype", None)
    if not isinstance(dtype, np.dtype) or np.prod(value.shape) > _MOST_KNOWN_ELEMENTS:
        return None
    return np.asarray(value.constant, dtype)


def _folded(operation: Operation, operands: Sequence[Padded]) -> np.ndarray | None:
    """The result of one of the operations with which JAX builds a constant index or fill value, if this is one."""
    known = [x.known for x in operands if x.known is not None]
    if not known or len(known) < len(operands) or not operation.outputs:
        return None
    name = operation.primitive.name
    result = operation.outputs[0].aval
    if name == "concatenate":
        return np.concatenate(known, operation.params["dimension"])
    if name == "broadcast_in_dim" and result.shape == (1,):
        return known[0].reshape(1)
    if name == "convert_element_type" and isinstance(result.dtype, np.dtype):
        with np.errstate(all="ignore"):
            converted = known[0].real.astype(result.dtype)
        return converted if np.array_equal(converted, known[0]) else None
    return None
