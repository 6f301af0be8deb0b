"""The shapes of a request in the graph, and their check, in a number of nodes that does not grow with the dimensions.

All shapes are laid end to end in one vector, each followed by a mark. An input of another rank moves its mark. Nearly
every rule then says that one place of the vector equals another, or lies in a range, so the rules form one table.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxship.core import DType, RequestSpec
from jaxship.core.dims import Size, Truth
from jaxship.formats.graph import INT, Graph, Tensor
from jaxship.graph.sizes import GraphSizes

_MARK = 2**61 - 1  # No dimension is that large, and sizes computed from a request of the wrong rank divide by no zero.
_MIRRORED = {"<=": ">=", ">=": "<=", "==": "=="}


class _Rule(NamedTuple):
    """The size at `place` equals the size at `source`, which lies from `low` to `high`."""

    place: int
    source: int
    low: int = 0
    high: int = _MARK - 1


class _InputCheck(NamedTuple):
    """What must hold of one input's shape, and what the client is told if it does not."""

    rules: list[_Rule]
    conditions: list[Tensor]
    """Those that do not fit the table."""
    message: list[Tensor]


class _Axis(Tensor):
    """The size at one place of the vector. It gets a node of its own only if something computes with it."""

    def __init__(self, shapes: "Shapes", place: int) -> None:
        super().__init__(shapes.graph, "", INT)
        self.place = place
        self._shapes = shapes

    @property
    def name(self) -> str:
        return self._shapes.at(self.place).name


class Shapes(GraphSizes):
    """The shapes of one signature's inputs in the request being served. `tensors` names each input in the graph."""

    def __init__(self, graph: Graph, spec: RequestSpec, tensors: Mapping[str, str]) -> None:
        super().__init__(graph)
        self._spec = spec
        self._tensors = tensors
        self._axes: dict[str, list[_Axis]] = {}
        self._marks: dict[str, int] = {}
        start = 0
        for name, each in spec.inputs.items():
            mark = start + len(each.dims)
            self._axes[name] = [_Axis(self, place) for place in range(start, mark)]
            self._marks[name] = mark
            start = mark + 1

    @functools.cached_property
    def solved(self) -> dict[str, Size]:
        """The size of each variable."""
        return self._spec.solve(self._axes, self)

    def at(self, places: object) -> Tensor:
        """The sizes at a place of the vector, or at an array of places."""
        indices = self.graph.constant(places, INT)
        return self._all_shapes[indices]

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        """The sizes side by side. Those that are all axes of inputs take one node."""
        if sizes and all(isinstance(size, _Axis) for size in sizes):
            return self.at([size.place for size in sizes])
        return self.graph.stack(sizes)

    def check(self) -> list[str]:
        """Add the checks that fail a request which does not fit. Returns the last, or nothing if there is no input.

        Each input's check waits for the one before, so that a request always gets the same error.
        """
        seen: set[str] = set()
        checks = []
        for name, spec in self._spec.inputs.items():
            checks.append(self._input_check(name, seen))
            seen.update(spec.variables)
        if not checks:
            return []

        last: list[str] = []
        for check, rules_hold in zip(checks, self._hold([check.rules for check in checks])):
            fits = self.all([rules_hold, *check.conditions])
            last = [self.graph.require(fits, check.message, after=last)]
        return last

    @functools.cached_property
    def _shapes(self) -> dict[str, Tensor]:
        """Each input's shape. One node serves all the inputs of a type."""
        names_by_type: dict[DType, list[str]] = {}
        tensors = {}
        for name, spec in self._spec.inputs.items():
            tensors[name] = self.graph.tensor(self._tensors[name], spec.dtype).before_cast()  # It may need no cast.
            names_by_type.setdefault(tensors[name].dtype, []).append(name)
        shapes: dict[str, Tensor] = {}
        for dtype, names in names_by_type.items():
            inputs = [tensors[name] for name in names]
            found = self.graph.calls("ShapeN", inputs, [INT] * len(names), N=len(names), T=dtype, out_type=INT)
            shapes.update(zip(names, found))
        return shapes

    @functools.cached_property
    def _all_shapes(self) -> Tensor:
        """The vector: each input's shape, and a mark after it."""
        parts = []
        for name in self._spec.inputs:
            parts.append(self._shapes[name])
            parts.append(self.graph.stack([_MARK]))
        # The last mark is repeated, so that every place exists even if every rank is too low.
        places = max(self._marks.values()) + 1
        parts[-1] = self.graph.stack([_MARK] * places)
        return self.graph.concat(parts)

    def _input_check(self, name: str, seen: set[str]) -> _InputCheck:
        """The check of one input. `seen` are the variables of the inputs before it."""
        mark = self._marks[name]
        axes = self._axes[name]
        # The rank is right if the mark is at its place, and none comes before.
        rules = [_Rule(mark, mark, low=_MARK, high=_MARK)]
        rules += [_Rule(axis.place, axis.place) for axis in axes]
        conditions = []
        for condition in self._spec.conditions(name, axes, self.solved, seen, _Tabulating(self.graph)):
            if isinstance(condition, _Rule):
                rules.append(condition)
            else:
                conditions.append(condition)
        return _InputCheck(rules, conditions, self._message(name, seen))

    def _message(self, name: str, seen: set[str]) -> list[Tensor]:
        expected = f"input {name} must be {self._spec.expectation(name)}, got shape"
        message = [self.graph.constant(expected.encode()), self._shapes[name]]
        shared = [variable for variable in self._spec.inputs[name].variables if variable in seen]
        if shared:
            earlier = f"while earlier inputs have {', '.join(shared)} ="
            message.append(self.graph.constant(earlier.encode()))
            message.append(self.vector([self.solved[variable] for variable in shared]))
        return message

    def _hold(self, rules_by_input: Sequence[list[_Rule]]) -> list[Tensor]:
        """For each input, whether all of its rules hold."""
        width = max(len(rules) for rules in rules_by_input)
        # A short row is filled up with copies of its first rule.
        rows = [rules + [rules[0]] * (width - len(rules)) for rules in rules_by_input]
        only_one = len(rows) == 1
        table = np.array(rows[0] if only_one else rows, INT)
        places, sources, lows, highs = np.moveaxis(table, -1, 0)
        allowed = self.at(sources).clip(lows, highs)
        hold = self.at(places).equals(allowed).reduce("All", places.ndim - 1)
        return [hold] if only_one else hold.unstack(len(rows))


class _Tabulating(GraphSizes):
    """Arithmetic in which a comparison that fits the table becomes a rule, and no node."""

    def compare(self, left: Size, relation: str, right: Size) -> Truth:
        if isinstance(left, int) and isinstance(right, _Axis):
            return self.compare(right, _MIRRORED[relation], left)
        if isinstance(left, _Axis) and isinstance(right, _Axis) and relation == "==":
            return _Rule(left.place, right.place)
        if isinstance(left, _Axis) and isinstance(right, int):
            low = 0 if relation == "<=" else right
            high = _MARK if relation == ">=" else right
            return _Rule(left.place, left.place, low, high)
        return super().compare(left, relation, right)
