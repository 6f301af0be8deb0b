"""Singular value decomposition by one-sided Jacobi rotations, which keep small singular values accurate."""

import jax.numpy as jnp
from jax import Array, lax

from jaxship.jax_compat import jaxprs
from jaxship.lower.lowerings.linalg import jacobi, matrices, qr
from jaxship.lower.lowerings.linalg.matrices import adjoint, first, transpose


def svd(
    a: Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: tuple[int, int] | None = None, **_: object
) -> tuple[Array, ...]:
    """Descending singular values, then U and V^H if they are asked for."""
    (rows, columns), batch = a.shape[-2:], a.shape[:-2]
    rank = jaxprs.min_dim(rows, columns)
    if 0 in a.shape:
        shapes = ((rows, rows if full_matrices else rank), (columns if full_matrices else rank, columns))
        identities = [jnp.broadcast_to(jnp.eye(*shape, dtype=a.dtype), (*batch, *shape)) for shape in shapes]
        return jnp.zeros((*batch, rank), jnp.finfo(a.dtype).dtype), *(identities if compute_uv else ())
    finite, scale = jnp.isfinite(a).all((-2, -1)), matrices.scale(a)
    a = jnp.where(finite[..., None, None], a, 0) / scale
    wide = matrices.surely(lambda: rows < columns)
    values, *vectors = _decompose(adjoint(a) if wide else a, full_matrices, compute_uv)
    results = [values * scale[..., 0]]
    if compute_uv:
        left, right = vectors[::-1] if wide else vectors
        results += [left, adjoint(right)]
    if subset_by_index is not None and subset_by_index != (0, rank):
        results = [lax.slice_in_dim(x, *subset_by_index, axis=x.ndim - i) for x, i in zip(results, (1, 1, 2))]
    return tuple(matrices.nan_unless(finite, result) for result in results)


def _decompose(a: Array, full_matrices: bool, compute_uv: bool) -> tuple[Array, ...]:
    rows, columns = a.shape[-2:]
    rank = jaxprs.min_dim(rows, columns)
    # R has the same singular values and right vectors, in fewer rows.
    work = jnp.triu(first(qr.geqrf(a)[0], columns, -2)) if matrices.surely(lambda: rows > columns) else a
    length, vectors = work.shape[-2], transpose(work)
    if compute_uv:  # The same rotations, applied to the identity, build V.
        identity = jnp.broadcast_to(jnp.eye(columns, dtype=a.dtype), (*a.shape[:-2], columns, columns))
        vectors = jnp.concatenate([vectors, identity], -1)
    vectors = jacobi.orthogonalize(vectors, length)
    norms = jnp.sqrt((jnp.abs(first(vectors, length, -1)) ** 2).sum(-1))
    negated, order = lax.sort_key_val(-norms, matrices.index(norms, -1))
    values = first(-negated, rank, -1)
    if not compute_uv:
        return (values,)
    basis = lax.slice_in_dim(vectors, length, length + columns, axis=a.ndim - 1)
    right = transpose(jnp.take_along_axis(basis, order[..., None], -2, mode="promise_in_bounds"))
    # A V has orthogonal columns. Its QR makes them unit vectors, and completes them where A is singular.
    packed, taus = qr.geqrf(matrices.matmul(a, first(right, rank, -1)))
    signs = jnp.where(matrices.diagonal(packed).real < 0, -1, 1)
    if full_matrices:
        extra = [(0, 0)] * (a.ndim - 2) + [(0, rows - rank)]
        packed, signs = jnp.pad(packed, [(0, 0), *extra]), jnp.pad(signs, extra, constant_values=1)
    left = qr.householder_product(packed, taus) * signs[..., None, :].astype(a.dtype)
    return values, left, right if full_matrices else first(right, rank, -1)
