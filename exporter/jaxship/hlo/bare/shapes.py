"""Shapes that follow from the values in a request. TensorFlow compiles for the shapes alone, so it fails on those."""

from collections.abc import Sequence

from jaxship.core.problems import Problem
from jaxship.hlo import stablehlo
from jaxship.hlo.stablehlo import Module, Op, Value

_SHAPE_OPERANDS = {
    "stablehlo.dynamic_broadcast_in_dim": (1,),
    "stablehlo.dynamic_conv": (2,),
    "stablehlo.dynamic_gather": (2,),
    "stablehlo.dynamic_iota": (0,),
    "stablehlo.dynamic_pad": (2, 3, 4),
    "stablehlo.dynamic_reshape": (1,),
    "stablehlo.set_dimension_size": (1,),
}
"""For each op that is given its result's shape, the operands that decide it."""


def problems(module: Module) -> list[Problem]:
    """A problem for each kind of op whose symbolic result takes its shape from an input's values."""
    if not module.ops(*_SHAPE_OPERANDS):
        return []
    first_input = 1 if stablehlo.takes_platform_index(module.main) else 0
    from_inputs = _computed_from(module, module.arguments[first_input:])
    found = []
    for name, positions in _SHAPE_OPERANDS.items():
        symbolic = [op for op in module.ops(name) if not stablehlo.all_static(op.results)]
        if any(op.operands[position] in from_inputs for op in symbolic for position in positions):
            message = f"{name} takes a shape from the values of an input, and TensorFlow compiles for its shape alone"
            found.append(Problem("needs_rewrite", message, "export it again with fixed shapes, or with today's JAX"))
    return found


def _computed_from(module: Module, sources: Sequence[Value]) -> set[Value]:
    """The values that depend on the elements of `sources`, followed into functions and out again."""
    functions = module.functions()
    callers = module.callers()

    def successors(user: Op, position: int) -> list[Value]:
        if user.name == "stablehlo.get_dimension_size":
            return []
        if user.name == "func.call":
            return [stablehlo.entry_block(functions[stablehlo.callee(user)]).arguments[position]]
        if user.name == "func.return":
            calls = callers.get(stablehlo.symbol(stablehlo.enclosing_function(user)), [])
            # A function that several ops call may get an input from one of them, and a size from another.
            return [calls[0].results[position]] if len(calls) == 1 and calls[0].name == "func.call" else []
        return list(user.results)

    reached = set(sources)
    pending = list(sources)
    while pending:
        for use in pending.pop().uses:
            new = set(successors(use.owner.operation, use.operand_number)) - reached
            reached |= new
            pending += new
    return reached
