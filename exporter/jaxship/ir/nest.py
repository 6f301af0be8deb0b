"""A region with all the regions inside it, and the ways by which values pass between them.

`rewriting` shows a rule one operation at a time. A pass that must first know where a value comes from or where it goes,
through loops, branches and calls, looks at a `Nest`, and then has it rebuilt.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxship.ir import builder, control_flow
from jaxship.ir.records import Operation, Region, Value
from jaxship.jax_compat import Jaxpr, jaxprs


class _Inner(NamedTuple):
    """One region of an operation."""

    region: Region
    jaxpr: Jaxpr | None
    """What it was made from. None if the operation stands for a Python function."""


class Nest:
    """The operations of a region at any depth. Each call has values of its own, even where two share a function."""

    def __init__(self, region: Region, enters: Callable[[Operation], bool] = lambda operation: True) -> None:
        self._region = region
        self._enters = enters
        self._inner: dict[Operation, list[_Inner]] = {}
        self.operations: list[Operation] = []
        """Those that have no regions, or whose regions were not entered, in the order in which they run."""
        self.links: list[tuple[Value, Value]] = []
        """Each value that passes into or out of a region, or round a loop, with the value that it becomes."""
        self._add(region)

    def _add(self, region: Region) -> None:
        for operation in region.operations:
            regions = self._enter(operation) if self._enters(operation) else []
            if not regions:
                self.operations.append(operation)
                continue
            self._inner[operation] = regions
            for inner in regions:
                self._add(inner.region)

    def _enter(self, operation: Operation) -> list[_Inner]:
        bodies = control_flow.bodies(operation)
        if bodies:
            return [self._enter_body(operation, body) for body in bodies]
        jaxpr = jaxprs.callee(operation) or jaxprs.defining_jaxpr(operation)
        region = None
        if jaxpr is not None:
            region = builder.to_region(jaxpr)
        elif not any(True for _ in jaxprs.nested(operation)):
            region = control_flow.definition(operation)
        if region is None:
            return []
        self.links += zip(operation.inputs, region.inputs)
        self.links += zip(region.outputs, operation.outputs)
        return [_Inner(region, jaxpr)]

    def _enter_body(self, operation: Operation, body: control_flow.Body) -> _Inner:
        region = builder.to_region(body.jaxpr)
        operands = [operation.inputs[position] for position in body.operands]
        self.links += zip(operands, region.inputs)
        if not body.decides:
            self.links += zip(region.outputs, operation.outputs)
            self.links += zip(region.outputs[: body.carried], region.inputs[body.first_carried :])
        return _Inner(region, body.jaxpr)

    def leading_to(self, ends: Iterable[Value], passes: Callable[[Operation], bool]) -> set[Value]:
        """The values from which one of `ends` is computed, by operations for which `passes` holds."""
        origins = defaultdict(list)
        for origin, result in self.links:
            origins[result].append(origin)
        for operation in filter(passes, self.operations):
            for result in operation.outputs:
                origins[result] += operation.inputs
        found = set()
        pending = list(ends)
        while pending:
            value = pending.pop()
            if value not in found:
                found.add(value)
                pending += origins[value]
        return found

    def rebuilt(self, change: Callable[[Region], Region]) -> Region:
        """The region with `change` applied at every depth, inner regions first. It must keep their inputs and types.

        `change` sees the very values of `operations`, and returns its argument if it has nothing to change.
        """
        return self._rebuilt(self._region, change)

    def _rebuilt(self, region: Region, change: Callable[[Region], Region]) -> Region:
        operations = []
        for operation in region.operations:
            regions = self._inner.get(operation, [])
            changed = [self._rebuilt(inner.region, change) for inner in regions]
            if jaxprs.are_identical(changed, [inner.region for inner in regions]):
                operations.append(operation)
            else:
                operations.append(_with_regions(operation, regions, changed))
        if not jaxprs.are_identical(operations, region.operations):
            region = region.with_operations(operations)
        return change(region)


def _with_regions(operation: Operation, old: Sequence[_Inner], new: Sequence[Region]) -> Operation:
    """The operation with other regions, and with the same operands and results."""
    if old[0].jaxpr is None:
        call = builder.call(lambda *operands: new[0].run({}, operands), operation.inputs, operation)
        return dataclasses.replace(call, outputs=operation.outputs)

    replacements = defaultdict(list)  # Two branches may share a jaxpr.
    for inner, region in zip(old, new):
        assert inner.jaxpr is not None
        replacements[inner.jaxpr].append(builder.to_jaxpr(region, inner.jaxpr))

    def replaced(jaxpr: Jaxpr) -> Jaxpr:
        return replacements[jaxpr].pop(0) if replacements[jaxpr] else jaxpr

    eqn = jaxprs.map_nested(operation.eqn.replace(params=operation.params), replaced)
    return dataclasses.replace(operation, params=eqn.params, eqn=eqn)
