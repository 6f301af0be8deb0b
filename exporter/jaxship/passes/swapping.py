"""The pass for a large matrix that must stay stored as [out, in], as a tied embedding must.

Where XLA's CPU kernels want [in, out], they rearrange such a matrix for every product: on each turn of a generator's
loop. They read it in place when it is the left operand. The result then comes out transposed, and is the smaller array.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxship.core.options import CompileOptions
from jaxship.ir import builder, opened, rewriting
from jaxship.ir.records import Operation, Program, Region
from jaxship.passes import transposes
from jaxship.passes.base import Context, Pass

_MIN_OUTPUTS = 1024  # A smaller matrix is soon rearranged, and a request may have more rows than it has.
_FLOAT32 = np.finfo(np.float32)


def swap_operands(program: Program, context: Context) -> Program:
    """On the CPU, multiply from the left by a large matrix that could not be transposed, such as a tied embedding."""

    def change(region: Region) -> Region:
        return rewriting.replace_own_operations(region, _replacement)

    return program.map(lambda region: opened.map_regions(region, change))


def _replacement(operation: Operation) -> Region | None:
    if operation.primitive is not lax.dot_general_p or not transposes.takes_a_weight(operation):
        return None
    (_, (in_axis,)), _ = operation.params["dimension_numbers"]
    outputs = operation.inputs[1].shape[0]
    is_large = isinstance(outputs, int) and outputs >= _MIN_OUTPUTS
    is_float32 = all(value.aval.dtype == _FLOAT32.dtype for value in (*operation.inputs, *operation.outputs))
    names_an_algorithm = not isinstance(operation.params["precision"], tuple | None)
    if in_axis == 0 or not is_large or not is_float32 or names_an_algorithm:
        return None
    return builder.traced(functools.partial(_by_platform, operation), operation.inputs, operation)


def _by_platform(operation: Operation, data: Array, matrix: Array) -> list[Any]:
    def as_written(data: Array, matrix: Array) -> list[Any]:
        return operation.apply([data, matrix])

    def swapped(data: Array, matrix: Array) -> list[Any]:
        (data_axes, matrix_axes), batch = operation.params["dimension_numbers"]
        product = lax.dot_general(matrix, data, ((matrix_axes, data_axes), batch), operation.params["precision"])
        # This changes no bit. Without it XLA would undo the transpose by swapping the operands back.
        kept = lax.reduce_precision(product, _FLOAT32.nexp, _FLOAT32.nmant)
        return [jnp.moveaxis(kept, 0, -1)]

    return list(lax.platform_dependent(data, matrix, cpu=swapped, default=as_written))


def _applies(options: CompileOptions) -> bool:
    settings = options.settings
    return options.fold and settings.target.transposes_matrices and "cpu" in settings.stamp.platforms


PASS = Pass(name="swap_operands", applies=_applies, run=swap_operands)
