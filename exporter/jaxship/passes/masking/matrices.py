"""Rules for factoring and solving with a matrix whose size is padded.

A square matrix is extended by an identity, and then its factors are those of the true one, extended in the same way.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxship.ir.records import Operation
from jaxship.jax_compat import jaxprs
from jaxship.passes.masking import arrays, mapping
from jaxship.passes.masking.arrays import Padded
from jaxship.passes.masking.frame import Frame, NoRule, Rule


def factor(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    (matrix,) = operands
    if not any(map(frame.is_padded, matrix.shape[-2:])):
        return mapping.iterative(frame, operation, operands)
    return frame.apply(operation, [_extended(frame, operation, matrix)])


def orthogonal_factor(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Reflections leave a row of zeros alone, so a tall matrix may be padded with those. Pivots would be confused."""
    matrix = operands[0]
    rows, columns = matrix.shape[-2:]
    if not frame.is_padded(rows) and not frame.is_padded(columns):
        return mapping.iterative(frame, operation, operands)
    if operation.params.get("pivoting"):
        raise NoRule(operation, [rows, columns], "a side of a matrix whose columns are pivoted")
    is_tall = not frame.is_padded(columns) and jaxprs.surely(lambda: rows >= columns)
    if is_tall:
        return frame.apply(operation, [frame.fill(matrix, [len(matrix.shape) - 2], 0)])
    return frame.apply(operation, [_extended(frame, operation, matrix)])


def singular_values(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """Rows or columns of zeros add only singular values of 0, which come last.

    The vectors of the longer side come from reflections, which keep them off those zeros. Where JAX cannot tell which
    side that is, it is taken to be the rows.
    """
    (matrix,) = operands
    rank = len(matrix.shape)
    rows, columns = matrix.shape[-2:]
    is_wide = jaxprs.surely(lambda: rows < columns)
    shorter = rows if is_wide else columns
    if operation.params["compute_uv"] and frame.is_padded(shorter):
        raise NoRule(operation, [shorter])
    frame.fill(matrix, [rank - 2, rank - 1], 0)
    return frame.apply(operation, [frame.repeat_last(matrix, range(rank - 2))])


def solve(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    matrix, right = operands
    if not frame.is_padded(matrix.shape[-1]):
        return frame.apply(operation, [matrix.array, right.array])
    rank = len(right.shape)
    solved_axis = rank - 2 if operation.params["left_side"] else rank - 1
    return frame.apply(operation, [_extended(frame, operation, matrix), frame.fill(right, [solved_axis], 0)])


def _extended(frame: Frame, operation: Operation, matrix: Padded) -> Array:
    rows, columns = matrix.shape[-2:]
    if rows != columns:
        raise NoRule(operation, [rows, columns], "a side of a matrix that is not square")
    rank = len(matrix.shape)
    shape = matrix.array.shape
    is_diagonal = lax.broadcasted_iota(arrays.INDEX, shape, rank - 2) == lax.broadcasted_iota(
        arrays.INDEX, shape, rank - 1
    )
    is_real = frame.mask(matrix, frame.padded_axes(matrix))
    return jnp.where(is_real, matrix.array, is_diagonal.astype(matrix.dtype))


def tridiagonal_solve(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """The last true element of the upper diagonal is ignored, and must not join the true rows to the padding."""
    lower, diagonal, upper, right = operands
    axis = len(diagonal.shape) - 1
    size = diagonal.shape[axis]
    if not frame.is_padded(size):
        return frame.apply(operation, [x.array for x in operands])
    used_upper = Padded(upper.array, arrays.with_size(upper.shape, axis, size - 1))
    fillings = ((lower, 0), (diagonal, 1), (used_upper, 0), (right, 0))
    return frame.apply(operation, [frame.fill(x, [axis], value) for x, value in fillings])


def reflections(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """A reflection whose scale is zero changes nothing, and zeros in the others keep them off the padding."""
    vectors, scales = operands
    rank = len(vectors.shape)
    return frame.apply(operation, [frame.fill(vectors, [rank - 2, rank - 1], 0), frame.fill(scales, [rank - 2], 0)])


def permutation(frame: Frame, operation: Operation, operands: list[Padded]) -> Sequence[Any]:
    """A pivot in the padding swaps its row with itself."""
    (pivots,) = operands
    axis = len(pivots.shape) - 1
    if not frame.is_padded(pivots.shape[axis]):
        return frame.apply(operation, [pivots.array])
    own_places = lax.broadcasted_iota(pivots.dtype, pivots.array.shape, axis)
    return frame.apply(operation, [lax.select(frame.mask(pivots, [axis]), pivots.array, own_places)])


RULES: dict[str, Rule] = {
    "cholesky": factor,
    "lu": factor,
    "hessenberg": factor,
    "tridiagonal": factor,
    "qr": orthogonal_factor,
    "geqrf": orthogonal_factor,
    "svd": singular_values,
    "householder_product": reflections,
    "triangular_solve": solve,
    "tridiagonal_solve": tridiagonal_solve,
    "lu_pivots_to_permutation": permutation,
}
