"""The pass that has the CPU widen each 8-bit weight just before its product.

XLA's CPU compiler starts early whatever waits for no input. It would widen all the weights first, into as much fresh
memory as the float32 model takes, and each would have left the cache again by its turn.
"""

import math
from collections.abc import Mapping, Sequence

from jaxship.core.options import INT8, CompileOptions
from jaxship.ir import rewriting
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes import apart, quantizing
from jaxship.passes.base import Context, Pass
from jaxship.passes.highest_precision import PRODUCTS

# Smaller weights stay in the cache however early they are widened.
_MIN_ELEMENTS = 2**15


def widen_in_turn(program: Program, context: Context) -> Program:
    """On the CPU, widen each 8-bit weight just before its product, so that all of them share one buffer."""
    return program.map(_of_signature)


def _of_signature(region: Region) -> Region:
    """Products in loops are left alone: there it pays to widen a weight once for all turns."""
    makers = region.makers()
    users = region.users()

    def replacement(operation: Operation) -> Region | None:
        if operation.primitive.name not in PRODUCTS:
            return None
        for operand in operation.inputs:
            way = _way_from_levels(operand, makers, users)
            if way and math.prod(operand.shape) >= _MIN_ELEMENTS:
                return apart.on_the_cpu([*way, operation], unknown=way[0].inputs[0])
        return None

    return rewriting.replace_own_operations(region, replacement).pruned()


def _way_from_levels(
    value: Value, makers: Mapping[Value, Operation], users: Mapping[Value, Sequence[Operation | None]]
) -> list[Operation]:
    """The operations that make a value from an 8-bit weight, each from its first operand and for the next one alone."""
    way: list[Operation] = []
    while value.from_weights and value in makers and len(users[value]) == 1 and len(makers[value].outputs) == 1:
        way.insert(0, makers[value])
        value = way[0].inputs[0]
    return way if value.source is not None and value.source.dtype == INT8 else []


def _applies(options: CompileOptions) -> bool:
    return quantizing.PASS.applies(options) and "cpu" in options.settings.stamp.platforms


PASS = Pass(name="widen_in_turn", applies=_applies, run=widen_in_turn)
