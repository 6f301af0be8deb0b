"""The pass for `--precision bfloat16`.

Only the operands and the results of products change their type. XLA fuses the casts with the arithmetic between two
products, so that is done in float32 registers while the activations cross memory in 16 bits.
"""

import dataclasses
import functools

from jax import lax

from jaxship.core import dtypes
from jaxship.ir import builder
from jaxship.ir.nest import Nest
from jaxship.ir.records import Operation, Program, Region, Value
from jaxship.passes import bfloat16_rules
from jaxship.passes.base import Context, Pass
from jaxship.passes.bfloat16_rules import Choice


def multiply_in_bfloat16(program: Program, context: Context) -> Program:
    """Give float32 products and convolutions bfloat16 operands, and keep the activations between them that narrow.
    Sums, norms, softmax, angles and arithmetic on integers stay float32.
    """

    def change(region: Region) -> Region:
        nest = Nest(region)
        return nest.rebuilt(functools.partial(_narrowed, choice=bfloat16_rules.choose(nest, region)))

    return program.map(change)


def _narrowed(region: Region, choice: Choice) -> Region:
    """The region with casts around the chosen products. Each value is cast once."""
    operations = []
    casts: dict[Value, Value] = {}
    for operation in region.operations:
        if choice.narrow_operands.isdisjoint(operation.outputs):
            operations.append(operation)
            continue
        left, right, *others = operation.inputs
        for operand in (left, right):
            if operand not in casts:
                operations.append(builder.cast(operand, dtypes.BFLOAT16, operation))
                casts[operand] = operations[-1].outputs[0]
        product = dataclasses.replace(operation, inputs=[casts[left], casts[right], *others])
        operations += _with_its_result(product, choice)
    return region.with_operations(operations) if casts else region


def _with_its_result(product: Operation, choice: Choice) -> list[Operation]:
    """A product of narrow operands, and the cast of its result back to the type that it had, if it needs one."""
    (result,) = product.outputs
    # A GPU would widen the operands of a convolution with a float32 result. It accumulates in float32 in any case.
    if result not in choice.narrow_results and product.primitive is not lax.conv_general_dilated_p:
        return [dataclasses.replace(product, params=product.params | {"preferred_element_type": result.aval.dtype})]
    narrow = dataclasses.replace(result, aval=result.aval.update(dtype=dtypes.BFLOAT16, weak_type=False))
    params = product.params | {"preferred_element_type": dtypes.BFLOAT16}
    widening = builder.cast(narrow, result.aval.dtype, product)
    return [
        dataclasses.replace(product, params=params, outputs=[narrow]),
        dataclasses.replace(widening, outputs=[result]),
    ]


PASS = Pass(
    name="bfloat16_products",
    applies=lambda options: options.precision == "bfloat16",
    run=multiply_in_bfloat16,
    approximates=True,
    sets_precision=True,
)
