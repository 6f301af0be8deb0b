"""The search for attention through a signature, with the loops and branches that CUDA runs."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from jax import lax

from jaxship.capture.attention import ASKED
from jaxship.ir import builder, control_flow, rewriting
from jaxship.ir.control_flow import Body
from jaxship.ir.records import Operation, Region, Value
from jaxship.jax_compat import jaxprs
from jaxship.passes.attention import axes, fused, matching
from jaxship.passes.attention.numbers import Known, Numbers


class Search:
    """Fuses the attention that it finds."""

    def __init__(self) -> None:
        self.left_plain: list[Operation] = []
        """The marks of the calls that asked for cuDNN, and that were not fused."""

    def of_region(self, region: Region, known: Known) -> Region:
        """The region with its attention fused, or the same object if it has none."""
        expanded = builder.expanded(region)
        numbers = Numbers(expanded.makers(), known)
        searched = rewriting.replace_own_operations(expanded, functools.partial(self._inside, numbers=numbers))
        changed = self._of_own_operations(searched, known)
        return region if changed is expanded else changed

    def _of_own_operations(self, region: Region, known: Known) -> Region:
        makers = region.makers()
        matcher = matching.Matcher(region, Numbers(makers, known))
        replacements: dict[Value, Region] = {}
        taken: set[Operation] = set()
        served = set()
        for operation in region.operations:
            found = matcher.attention_from(operation) if operation.primitive is lax.dot_general_p else None
            if found is not None and taken.isdisjoint(found.operations):
                replacements[found.result] = fused.on_cuda(found)
                taken.update(found.operations)
                served.add(_mark_before(found.key.value, makers))
        self.left_plain += [each for each in region.operations if _is_a_mark(each) and each not in served]
        if not replacements:
            return region

        operations = []
        for operation in region.operations:
            is_replaced = operation.outputs and operation.outputs[0] in replacements
            operations += replacements[operation.outputs[0]].operations if is_replaced else [operation]
        renamed = {result: replacement.outputs[0] for result, replacement in replacements.items()}
        return region.with_operations(operations).substituted(renamed).pruned()

    def _inside(self, operation: Operation, numbers: Numbers) -> Region | None:
        """What takes the place of an operation, if there is attention in its regions."""
        bodies = _bodies_on_cuda(operation)
        if bodies:
            return self._inside_bodies(operation, bodies, numbers)
        definition = None if any(True for _ in jaxprs.nested(operation)) else control_flow.definition(operation)
        if definition is None:
            return None
        changed = self.of_region(definition, dict(zip(definition.inputs, map(numbers.of, operation.inputs))))
        if changed is definition:
            return None
        return builder.traced(lambda *operands: changed.run({}, operands), operation.inputs, operation)

    def _inside_bodies(self, operation: Operation, bodies: Sequence[Body], numbers: Numbers) -> Region | None:
        carried: set[int] = set()
        for body in bodies:
            carried.update(body.carried_operands)
        replacements = {}
        for body in bodies:
            region = builder.to_region(body.jaxpr)
            known = {}
            for value, position in zip(region.inputs, body.operands):
                if position not in carried:
                    known[value] = numbers.of(operation.inputs[position])
            changed = self.of_region(region, known)
            if changed is not region:
                replacements[body.jaxpr] = builder.to_jaxpr(changed, body.jaxpr)
        if not replacements:
            return None
        eqn = jaxprs.map_nested(operation.eqn.replace(params=operation.params), lambda old: replacements.get(old, old))
        return builder.only(dataclasses.replace(operation, params=eqn.params, eqn=eqn))


def _bodies_on_cuda(operation: Operation) -> list[Body]:
    """Those of a loop, a branch or a call that was not inlined. Of branches for platforms, CUDA takes one."""
    called = jaxprs.defining_jaxpr(operation)
    if called is not None:
        return [Body(called, builder.inside(operation, called), range(len(operation.inputs)))]
    bodies = control_flow.bodies(operation)
    platforms = operation.params.get("branches_platforms")
    if not platforms:
        return bodies
    own = [body for body, names in zip(bodies, platforms) if names is None or "cuda" in names]
    return own[:1]  # The default comes last.


def _is_a_mark(operation: Operation) -> bool:
    return operation.primitive.name == "name" and bool(operation.params["name"] == ASKED)


def _mark_before(key: Value, makers: Mapping[Value, Operation]) -> Operation | None:
    """The mark that a call for cuDNN has left on these keys, if they are such a call's."""
    return next(filter(_is_a_mark, axes.moves_before(key, makers)), None)
