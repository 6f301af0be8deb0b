"""The pass that chooses which way round a weight is stored.

XLA's CPU kernels want convolution kernels as [*spatial, in, out], no summed axis between two others and, in some
releases, matrices as [in, out]. They transpose any other weight on every request. A GPU reads a weight either way
round, so the one stored copy can suit the CPU.
"""

from jax import lax

from jaxship.ir import builder, opened
from jaxship.ir.records import Operation, Program, Region
from jaxship.passes import flattening, transposes
from jaxship.passes.base import Context, Pass
from jaxship_versions import Settings


def lay_out_weights(program: Program, context: Context) -> Program:
    """Give products and convolutions their weights with the axes in the order that XLA would otherwise make itself.

    The transposes become operations of the program, so that folding can do them once.
    """

    def change(region: Region) -> Region:
        return laid_out(region, context.options.settings)

    return program.map(lambda region: opened.map_regions(region, change))


def laid_out(region: Region, settings: Settings) -> Region:
    """The region with just those transposes of weights that the target's CPU kernels need."""
    region = transposes.without_transposes(region)
    if "cpu" not in settings.stamp.platforms:
        return region
    operations = []
    for operation in region.operations:
        order = _preferred_order(operation, settings)
        if order is None or list(order) == sorted(order):
            operations += flattening.with_summed_axes_first(operation)
        else:
            operations += _through_a_transpose(operation, order)
    return region.with_operations(operations).pruned()


def _preferred_order(operation: Operation, settings: Settings) -> tuple[int, ...] | None:
    """The axes of an operation's weight in the order that its kernel wants. None if any order will do."""
    if not transposes.takes_a_weight(operation):
        return None
    numbers = operation.params["dimension_numbers"]
    if operation.primitive is lax.conv_general_dilated_p:
        out_axis, in_axis, *spatial = numbers.rhs_spec
        return (*spatial, in_axis, out_axis)
    if not settings.target.transposes_matrices:
        return None
    (_, (in_axis,)), _ = numbers
    return (in_axis, 1 - in_axis)


def _through_a_transpose(operation: Operation, order: tuple[int, ...]) -> list[Operation]:
    weight = operation.inputs[1]
    shape = [weight.shape[axis] for axis in order]
    transpose = builder.moving(lax.transpose_p, weight, shape, operation, permutation=order)
    new_axes = [order.index(axis) for axis in range(len(order))]
    return [transpose, transposes.reading(operation, transpose.outputs[0], new_axes)]


PASS = Pass(name="lay_out_weights", applies=lambda options: options.fold, run=lay_out_weights)
