"""Building regions from jaxprs and from Python functions, and jaxprs from regions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax

from jaxship.core import DType, Source
from jaxship.core.dims import Size
from jaxship.ir.records import Operation, Region, Value
from jaxship.jax_compat import Aval, Eqn, Jaxpr, Primitive, jaxprs, meshes


class Closures(Protocol):
    """Turns the large arrays that a function closes over into weights."""

    sources: list[Source]

    def source(self, value: object) -> Source | None: ...

    def lift_nested(self, eqn: Eqn) -> Eqn: ...


class _Builder:
    """Collects the operations of jaxprs.

    With `closures`, large constants become weights, and a plain call is inlined only where weights may be folded
    inside it. Without, every plain call is inlined, unless `keep_calls` is set.
    """

    def __init__(self, closures: Closures | None = None, *, keep_calls: bool = False) -> None:
        self._closures = closures
        self._keep_calls = keep_calls
        self.operations: list[Operation] = []

    def constant(self, array: object, aval: Aval) -> Value:
        source = self._closures.source(array) if self._closures else None
        if source is None:
            return Value(aval, constant=array)
        return Value(aval, source, from_weights=True)

    def add_jaxpr(self, jaxpr: Jaxpr, arguments: Sequence[Value], outer: jaxprs.Traceback | None) -> list[Value]:
        """Add the operations of a jaxpr that is called at `outer`, and return its results."""
        body, constants = jaxprs.open_jaxpr(jaxpr)
        known = dict(zip(_parameters(jaxpr), arguments, strict=True))
        for variable, array in zip(body.constvars, constants):
            known[variable] = self.constant(array, variable.aval)

        def read(atom: Any) -> Value:
            if isinstance(atom, jaxprs.Literal):
                return self.constant(atom.val, atom.aval)
            return known[atom]

        for eqn in body.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            outputs = self._add_equation(eqn, inputs, jaxprs.traceback_of(eqn, outer))
            known.update(zip(eqn.outvars, outputs))
        return [read(atom) for atom in body.outvars]

    def _add_equation(self, eqn: Eqn, inputs: list[Value], traceback: jaxprs.Traceback | None) -> list[Value]:
        callee = jaxprs.callee(eqn)
        if callee is not None and self._inlines(callee, inputs):
            return self.add_jaxpr(callee, inputs, traceback)
        if self._closures:
            eqn = self._closures.lift_nested(eqn)
        outputs = [_result(variable.aval, inputs) for variable in eqn.outvars]
        self.operations.append(Operation(eqn.primitive, eqn.params, inputs, outputs, eqn, traceback))
        return outputs

    def _inlines(self, callee: Jaxpr, inputs: Sequence[Value]) -> bool:
        if self._closures is None:
            return not self._keep_calls
        return any(value.from_weights for value in inputs) or _holds_arrays(callee)


def from_jaxpr(closed: Jaxpr, sources: Sequence[Source], closures: Closures) -> Region:
    """The region of a signature, from a jaxpr that takes the weights in `sources` and then the inputs."""
    variables = jaxprs.open_jaxpr(closed)[0].invars
    weights = [Value(variable.aval, source, from_weights=True) for variable, source in zip(variables, sources)]
    inputs = [Value(variable.aval, from_inputs=True) for variable in variables[len(sources) :]]

    builder = _Builder(closures)
    body, constants, is_used = jaxprs.prune(closed)
    arguments = [builder.constant(array, variable.aval) for array, variable in zip(constants, body.invars)]
    arguments += [value for value, used in zip(weights + inputs, is_used) if used]
    outputs = builder.add_jaxpr(body, arguments, None)
    return Region(inputs, builder.operations, outputs, closures.sources).pruned()


def traced(function: Callable[..., Sequence[Any]], arguments: Sequence[Value], at: Operation) -> Region:
    """The operations that a JAX function performs on `arguments`, for use in place of the operation `at`.

    The function returns a list of arrays. The operations get the source location of `at`.
    """
    return inlined(_jaxpr_of(function, arguments), arguments, at)


def call(function: Callable[..., Sequence[Any]], arguments: Sequence[Value], at: Operation) -> Operation:
    """One operation that calls a JAX function on `arguments`. It must close over no array."""
    (eqn,) = jaxprs.open_jaxpr(_jaxpr_of(jax.jit(function), arguments))[0].eqns
    outputs = [_result(variable.aval, arguments) for variable in eqn.outvars]
    return Operation(eqn.primitive, eqn.params, list(arguments), outputs, eqn, at.traceback)


def from_function(function: Callable[..., Sequence[Any]], *specs: Any) -> Region:
    """A JAX function as a region of its own, without dead code. It has an input for each array in `specs`."""
    with meshes.without_a_mesh():
        return to_region(jaxprs.without_dead_code(jax.make_jaxpr(function)(*specs)))


def _jaxpr_of(function: Callable[..., Sequence[Any]], arguments: Sequence[Value]) -> Jaxpr:
    specs = []
    for value in arguments:
        weak_type = getattr(value.aval, "weak_type", False)
        specs.append(jaxprs.ShapedArray(value.shape, value.aval.dtype, weak_type))
    with meshes.without_a_mesh():
        return jax.make_jaxpr(function)(*specs)


def inlined(jaxpr: Jaxpr, arguments: Sequence[Value], at: Operation) -> Region:
    """The operations that a jaxpr performs on `arguments`, for use in place of the operation `at`."""
    builder = _Builder()
    outputs = builder.add_jaxpr(jaxpr, arguments, at.traceback)
    return Region([], builder.operations, outputs)


def as_function(operations: list[Operation], outputs: list[Value]) -> tuple[list[Value], Callable[..., list[Any]]]:
    """The values that some operations use from around them, and a JAX function of those that performs them."""
    region = Region([], operations, outputs)
    own = region.makers()
    arguments = [value for value in region.used_values() if value not in own and value.constant is None]

    def function(*arrays: Any) -> list[Any]:
        weights = {value.source: array for value, array in zip(arguments, arrays) if value.source is not None}
        return dataclasses.replace(region, inputs=arguments).run(weights, arrays)

    return arguments, function


def only(operation: Operation) -> Region:
    """A region that consists of one operation, for use in place of another."""
    return Region([], [operation], operation.outputs)


def weight(source: Source) -> Value:
    """The value of a weight."""
    return Value(jaxprs.ShapedArray(source.shape, source.dtype), source, from_weights=True)


def moving(primitive: Primitive, operand: Value, shape: Sequence[Size], at: Operation, **params: Any) -> Operation:
    """An operation that moves the elements of `operand` into `shape`, with the source location of `at`."""
    result = _result(jaxprs.ShapedArray(tuple(shape), operand.aval.dtype), [operand])
    return Operation(primitive, params, [operand], [result], at.eqn, at.traceback)


def like(operation: Operation, inputs: Sequence[Value], shape: Sequence[Size]) -> Operation:
    """The same operation on other operands, which give its one result this shape."""
    aval = jaxprs.ShapedArray(tuple(shape), operation.outputs[0].aval.dtype)
    return dataclasses.replace(operation, inputs=list(inputs), outputs=[_result(aval, inputs)])


def cast(operand: Value, dtype: DType, at: Operation) -> Operation:
    """An operation that converts `operand` to another type, with the source location of `at`."""
    params = {"new_dtype": dtype, "weak_type": False, "sharding": None}
    result = _result(operand.aval.update(dtype=dtype, weak_type=False), [operand])
    return Operation(jax.lax.convert_element_type_p, params, [operand], [result], at.eqn, at.traceback)


def inside(operation: Operation, jaxpr: Jaxpr) -> Region:
    """One of an operation's own jaxprs as a region, with every plain call inlined."""
    inputs = [Value(variable.aval) for variable in _parameters(jaxpr)]
    return dataclasses.replace(inlined(jaxpr, inputs, operation), inputs=inputs).pruned()


def expanded(region: Region) -> Region:
    """The same region with every plain call inlined."""
    builder = _Builder()
    results: dict[Value, Value] = {}
    for operation in region.operations:
        inputs = [results.get(value, value) for value in operation.inputs]
        callee = jaxprs.callee(operation)
        if callee is None:
            builder.operations.append(dataclasses.replace(operation, inputs=inputs))
        else:
            results.update(zip(operation.outputs, builder.add_jaxpr(callee, inputs, operation.traceback)))
    outputs = [results.get(value, value) for value in region.outputs]
    return dataclasses.replace(region, operations=builder.operations, outputs=outputs).pruned()


def to_region(jaxpr: Jaxpr) -> Region:
    """A nested jaxpr as a region, with one operation for each equation. `to_jaxpr` is the way back."""
    inputs = [Value(variable.aval) for variable in _parameters(jaxpr)]
    builder = _Builder(keep_calls=True)
    outputs = builder.add_jaxpr(jaxpr, inputs, None)
    return Region(inputs, builder.operations, outputs)


def to_jaxpr(region: Region, original: Jaxpr) -> Jaxpr:
    """The jaxpr for a region that `to_region` made from `original`, and that a pass has since rewritten."""
    body, constants = jaxprs.open_jaxpr(original)
    variables = dict(zip(region.inputs, _parameters(original), strict=True))
    constant_variables = {id(array): variable for variable, array in zip(body.constvars, constants)}
    taken = set()

    def read(value: Value) -> Any:
        if value.constant is None:
            return variables[value]
        if id(value.constant) in constant_variables:
            return constant_variables[id(value.constant)]
        return jaxprs.Literal(value.constant, value.aval)

    def define(value: Value, eqn: Eqn) -> jaxprs.Var:
        """Keep the equation's own variable where it still fits, since effects may refer to it."""
        for variable in eqn.outvars:
            if type(variable) is jaxprs.Var and variable.aval is value.aval and variable not in taken:
                break
        else:
            variable = jaxprs.Var(value.aval)
        taken.add(variable)
        variables[value] = variable
        return variable

    eqns = []
    for operation in region.operations:
        eqn = operation.eqn.replace(
            primitive=operation.primitive,
            params=operation.params,
            invars=[read(value) for value in operation.inputs],
            outvars=[define(value, operation.eqn) for value in operation.outputs],
            source_info=operation.eqn.source_info.replace(traceback=operation.traceback),
        )
        eqns.append(eqn)
    return jaxprs.rebuild(original, eqns=eqns, outvars=[read(value) for value in region.outputs])


def _parameters(jaxpr: Jaxpr) -> list[jaxprs.Var]:
    """The variables whose values a jaxpr's caller supplies: any constants that it does not hold, and its inputs."""
    body, constants = jaxprs.open_jaxpr(jaxpr)
    return [*body.constvars[len(constants) :], *body.invars]


def _result(aval: Aval, operands: Sequence[Value]) -> Value:
    """A value that is computed from `operands`."""
    if any(value.from_inputs for value in operands):
        return Value(aval, from_inputs=True)
    return Value(aval, from_weights=any(value.from_weights for value in operands))


def _holds_arrays(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr has constants other than scalars, which may become weights."""
    body, constants = jaxprs.open_jaxpr(jaxpr)
    if constants:
        return True
    for eqn in body.eqns:
        for atom in eqn.invars:
            if isinstance(atom, jaxprs.Literal) and atom.aval.shape:
                return True
    return False
