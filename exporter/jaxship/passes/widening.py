"""The pass that chooses when the CPU widens a narrow weight for its product.

For a request of one row, XLA's CPU compiler would fuse the widening with the product, into a loop that is several times
slower than its own kernel. Newer releases also start early whatever waits for no input. They would widen all the
weights first, into as much fresh memory as the float32 model takes, and each would have left the cache by its turn.
"""

import dataclasses

from jax import lax

from jaxship.core import dtypes
from jaxship.core.options import CompileOptions
from jaxship.ir import builder, rewriting
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes import apart, stacks
from jaxship.passes.base import Context, Pass
from jaxship.passes.highest_precision import PRODUCTS

# Smaller weights stay in the cache however they are widened.
_MIN_ELEMENTS = 2**15


def widen_in_turn(program: Program, context: Context) -> Program:
    """On the CPU, widen each 8-bit or 16-bit weight just before its product, and apart from it."""

    def of_signature(region: Region) -> Region:
        # Products in loops are left alone: there it pays to widen a weight once for all turns.
        return rewriting.replace_own_operations(region, _Widening(region, context.options).replacement).pruned()

    return program.map(of_signature)


class _Widening:
    """The products of one signature."""

    def __init__(self, region: Region, options: CompileOptions) -> None:
        self._makers = region.makers()
        self._users = region.users()
        self._options = options

    def replacement(self, product: Operation) -> Region | None:
        if product.primitive.name not in PRODUCTS:
            return None
        for operand in product.inputs:
            way = self._way_from_a_weight(operand)
            weight = way[0].inputs[0] if way else operand
            if weight.source is None or stacks.elements(operand) < _MIN_ELEMENTS:
                continue
            if not dtypes.is_float(operand.aval.dtype) or not dtypes.in_tensorflow(weight.aval.dtype):
                continue
            if weight.aval.dtype.itemsize < operand.aval.dtype.itemsize:
                return self._in_turn(weight, way, product, operand)
            if not way and self._will_be_narrowed(weight):
                return self._through_its_stored_type(weight, product)
        return None

    def _way_from_a_weight(self, value: Value) -> list[Operation]:
        """The operations that make a value, each from its first operand and for the next one alone."""
        way: list[Operation] = []
        while value.from_weights and value in self._makers and len(self._users[value]) == 1:
            if len(self._makers[value].outputs) != 1:
                break
            way.insert(0, self._makers[value])
            value = way[0].inputs[0]
        return way

    def _will_be_narrowed(self, weight: Value) -> bool:
        dtype = self._options.weights_dtype
        return dtype is not None and dtype in dtypes.HALF_FLOATS and weight.aval.dtype.itemsize > dtype.itemsize

    def _through_its_stored_type(self, weight: Value, product: Operation) -> Region | None:
        """The module widens such a weight as it starts. XLA cancels that against the exact cast back."""
        assert self._options.weights_dtype is not None
        narrowing = builder.cast(weight, self._options.weights_dtype, product)
        (narrow,) = narrowing.outputs
        widening = builder.cast(narrow, weight.aval.dtype, product)
        (wide,) = widening.outputs
        inputs = [wide if value is weight else value for value in product.inputs]
        changed = self._in_turn(narrow, [widening], dataclasses.replace(product, inputs=inputs), wide)
        if changed is None:
            return None
        return changed.with_operations([narrowing, widening, *changed.operations])

    def _in_turn(self, narrow: Value, way: list[Operation], product: Operation, wide: Value) -> Region | None:
        """What takes the place of a product, whose operand `wide` comes from `narrow` by way of these operations."""
        multiplying = None
        if _may_have_one_row(product, wide):
            multiplying = apart.on_the_cpu([product], unknown=narrow)
        if not self._options.settings.target.starts_work_early:
            return multiplying
        operations = [product] if multiplying is None else multiplying.operations
        return apart.on_the_cpu([*way, *operations], unknown=narrow)


def _may_have_one_row(product: Operation, weight: Value) -> bool:
    """Whether a matrix may be multiplied with a single vector. A batch of sequences is padded to more."""
    if product.primitive is not lax.dot_general_p:
        return False
    contracted, (batch, _) = product.params["dimension_numbers"]
    position = 1 - product.inputs.index(weight)
    rows = [size for axis, size in enumerate(product.inputs[position].shape) if axis not in contracted[position]]
    varying = [size for size in rows if size != 1]
    return not batch and len(varying) <= 1 and not any(isinstance(size, int) for size in varying)


PASS = Pass(name="widen_in_turn", applies=lambda options: "cpu" in options.settings.stamp.platforms, run=widen_in_turn)
