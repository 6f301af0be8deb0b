"""The records of the IR. None is changed in place: a pass returns new ones, which share what it left alone."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax

from jaxship.core import Source
from jaxship.core.dims import Size
from jaxship.jax_compat import Aval, Eqn, Primitive, jaxprs


@dataclass(frozen=True, eq=False)
class Value:
    """An array in a program: a region's input, an operation's result, a weight or a small constant."""

    aval: Aval
    """Its type, which for an array has a `shape` and a `dtype`."""
    source: Source | None = None
    """Where its elements are read from, if it is a weight."""
    constant: Any = None
    """Its elements, if it is a constant."""
    from_weights: bool = False
    """Whether it is known to depend on weights and on no input."""
    from_inputs: bool = False
    """Whether it is known to depend on the request."""

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(getattr(self.aval, "shape", ()))  # A token has none.


@dataclass(frozen=True, eq=False)
class Operation:
    """One use of a JAX primitive. A loop, a branch or a call also has regions, which `rewriting.regions_of` gives."""

    primitive: Primitive
    """What it does. Its `name` is the one that a jaxpr shows, such as "tanh" or "dot_general"."""
    params: dict[str, Any]
    """The primitive's static parameters."""
    inputs: list[Value]
    outputs: list[Value]
    eqn: Eqn
    """The equation that it came from, for its context and effects."""
    traceback: jaxprs.Traceback | None
    """Where it was traced."""

    @property
    def location(self) -> str | None:
        """The user's `file:line`."""
        line = jaxprs.line_of(self.traceback)
        return str(line) if line else None

    def substituted(self, values: Mapping[Value, Value]) -> Operation:
        """The same operation, with each input that is a key of `values` replaced."""
        if values.keys().isdisjoint(self.inputs):
            return self
        return dataclasses.replace(self, inputs=[values.get(value, value) for value in self.inputs])

    def apply(self, operands: Sequence[Any]) -> list[Any]:
        """Compute its results for these arrays or tracers."""
        return jaxprs.bind(self.eqn, self.primitive, self.params, self.traceback, operands)


Interpreter: TypeAlias = Callable[[Operation, list[Any]], list[Any]]
"""Gives an operation's results for its operands."""


@dataclass(frozen=True)
class Region:
    """Operations in the order in which they run: a signature, or the body of a loop, a branch or a call."""

    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]
    nested_weights: list[Source] = field(default_factory=list)
    """The weights that nested jaxprs close over, by placeholder index. Only a signature's region lists them."""

    def with_operations(self, operations: list[Operation]) -> Region:
        return dataclasses.replace(self, operations=operations)

    def pruned(self) -> Region:
        """The same region without the operations that no output needs."""
        live = set(self.outputs)
        kept = []
        for operation in reversed(self.operations):
            if live.intersection(operation.outputs) or operation.eqn.effects:
                live.update(operation.inputs)
                kept.append(operation)
        kept.reverse()
        return self.with_operations(kept)

    def substituted(self, values: Mapping[Value, Value]) -> Region:
        """The same region, with every use of a key of `values` replaced."""
        if not values:
            return self
        operations = [operation.substituted(values) for operation in self.operations]
        outputs = [values.get(value, value) for value in self.outputs]
        return dataclasses.replace(self, operations=operations, outputs=outputs)

    def used_values(self) -> list[Value]:
        """The values that its operations take or that it returns, each once, in the order of first use."""
        used = []
        for operation in self.operations:
            used += operation.inputs
        return list(dict.fromkeys(used + self.outputs))

    def users(self) -> dict[Value, list[Operation | None]]:
        """For each value, the operations that take it, once for each operand. None stands for its being returned."""
        users: dict[Value, list[Operation | None]] = defaultdict(list)
        for operation in self.operations:
            for value in operation.inputs:
                users[value].append(operation)
        for value in self.outputs:
            users[value].append(None)
        return users

    def makers(self) -> dict[Value, Operation]:
        """For each result, the operation that computes it."""
        return {value: operation for operation in self.operations for value in operation.outputs}

    def sources(self) -> list[Source]:
        """The weights that its module takes, in the order of the module's arguments."""
        direct = [value.source for value in self.used_values() if value.source is not None]
        return list(dict.fromkeys(self.nested_weights + direct))

    def input_specs(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in self.inputs]

    def run(
        self, weights: Mapping[Source, Any], inputs: Sequence[Any], apply: Interpreter = Operation.apply
    ) -> list[Any]:
        """Compute its outputs from arrays or tracers."""
        known = dict(zip(self.inputs, inputs, strict=True))

        def read(value: Value) -> Any:
            if value.source is not None:
                return weights[value.source]
            return known.get(value, value.constant)

        for operation in self.operations:
            operands = [read(value) for value in operation.inputs]
            known.update(zip(operation.outputs, apply(operation, operands)))
        return [read(value) for value in self.outputs]


@dataclass(frozen=True)
class Program:
    """All the signatures of a model, over the weights that they share. A pass takes one and returns one."""

    regions: Mapping[str, Region]
    """What each signature computes, by its name."""
    weight_name: Callable[[Source], str]
    """Gives the name by which the user knows a weight."""
    stored_as: Mapping[Source, Source] = field(default_factory=dict)
    """The weights that are stored in another type than the operations take. The module converts them back."""

    def map(self, change: Callable[[Region], Region]) -> Program:
        """The program with `change` applied to the region of each signature."""
        regions = {name: change(region) for name, region in self.regions.items()}
        return dataclasses.replace(self, regions=regions)

    def sources(self) -> list[Source]:
        """The weights of all signatures, each once, in the order of first use."""
        sources = []
        for region in self.regions.values():
            sources += region.sources()
        return list(dict.fromkeys(sources))

    def nested_weights(self) -> set[Source]:
        """The weights that nested jaxprs close over. Only a placeholder stands for them, so no pass can rework them."""
        nested = set()
        for region in self.regions.values():
            nested.update(region.nested_weights)
        return nested
