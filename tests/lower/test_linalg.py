"""Hard matrices, judged by residual, in the oldest release."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from helpers import OLDEST, assert_close, call, export, long, module_of, quick, randn, runtime, through
from jaxship.formats.reader import SavedModel
from tools.conformance import matrices, runner

DTYPES = [np.float32, np.complex64, np.float64]


def adjoint(a):
    return np.conj(a.swapaxes(-1, -2))


def hard(rows, columns, dtype):
    """Ordinary, ill-conditioned, rank one, zero, repeated singular values, huge and tiny."""
    plain, rank = randn(rows, columns, dtype=dtype), min(rows, columns)
    u, _, vh = np.linalg.svd(plain, full_matrices=False)
    graded = (u * np.geomspace(1, np.finfo(dtype).eps, rank)) @ vh
    return np.stack([plain, graded, plain[:, :1] @ plain[:1], 0 * plain, u @ vh, plain * 1e30, plain * 1e-25]).astype(
        dtype
    )


def run(fn, *arrays):
    return through(fn, *arrays, target=OLDEST, batch=True, x64=arrays[0].dtype == np.float64)


def run_wide(fn, *arrays):
    """For residuals, which must not round or overflow themselves."""
    return [x.astype(np.complex128) if x.dtype.kind in "fc" else x for x in run(fn, *arrays)]


def assert_small(residual, scale, dtype):
    sizes = [np.abs(x).max((-2, -1)).astype(float) for x in (residual, scale)]
    assert (sizes[0] <= 100 * float(np.finfo(dtype).eps) * sizes[1]).all(), sizes[0] / sizes[1] / np.finfo(dtype).eps


def assert_orthonormal(q, dtype):
    assert_small(adjoint(q) @ q - np.eye(q.shape[-1]), np.ones((1, 1)), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "full"), [((9, 9), False), ((12, 5), True), ((3, 8), False), ((1, 1), True)])
def test_svd(shape, full, dtype):
    a, rank = hard(*shape, dtype), min(shape)
    u, s, vh = run_wide(lambda a: tuple(jnp.linalg.svd(a, full_matrices=full)), a)
    assert_small((u[..., :rank] * s[:, None]) @ vh[:, :rank] - a, a, dtype)
    assert_small((s - np.linalg.svd(a.astype(complex), compute_uv=False))[:, None], s[:, None], dtype)
    assert_orthonormal(u, dtype)
    assert_orthonormal(adjoint(vh), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lower", [True, False])
def test_eigh_reads_one_triangle(lower, dtype):
    a = hard(11, 11, dtype)
    a = np.concatenate([a + adjoint(a), np.eye(11, dtype=dtype)[None]])
    stored = np.where(np.tri(11, dtype=bool) if lower else np.tri(11, dtype=bool).T, a, np.nan)
    v, w = run_wide(lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False), stored)
    assert_small(a @ v - v * w[:, None], a, dtype)
    assert_orthonormal(v, dtype)
    assert (np.diff(w.real) >= 0).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "pivoting"), [((9, 5), False), ((4, 7), False), ((7, 7), True)])
def test_qr(shape, pivoting, dtype):
    a = hard(*shape, dtype)
    q, r, *order = run_wide(lambda a: lax.linalg.qr(a, pivoting=pivoting), a)
    assert_small(q @ r - (np.take_along_axis(a, order[0][:, None], 2) if pivoting else a), a, dtype)
    assert_orthonormal(q, dtype)
    assert_close(
        r[0].astype(dtype) if dtype == np.complex64 else r[0].real.astype(dtype),
        scipy.linalg.qr(a[0], pivoting=pivoting)[1],
        1e-4,
    )


@pytest.mark.parametrize(
    ("shape", "dtype"), [((8, 8), np.float32), ((9, 4), np.complex64), ((3, 6), np.float64), ((150, 140), np.float64)]
)
def test_lu(shape, dtype):
    a, rank = hard(*shape, dtype)[:5], min(shape)
    factors, pivots, order = run_wide(lax.linalg.lu, a)
    product = (np.tril(factors, -1) + np.eye(*shape))[..., :rank] @ np.triu(factors)[:, :rank]
    assert_small(product - np.take_along_axis(a, order[..., None], 1), a, dtype)
    np.testing.assert_array_equal(pivots[0], lax.linalg.lu(a[0].astype(np.complex64))[1])


@pytest.mark.parametrize("dtype", [np.float32, long(np.complex64)])
def test_large_hermitian_and_singular_problems(dtype):
    """In one batch: what the quick way suits, with and without clusters, and what is left to Jacobi rotations."""
    a, grades = hard(45, 45, dtype), np.geomspace(1, 1e-6, 45)
    basis = np.linalg.qr(a[0])[0]
    more = (basis * (np.arange(45) % 3)) @ adjoint(basis), a[0] @ adjoint(a[0]) * np.outer(grades, grades)
    a = np.concatenate([a + adjoint(a), np.stack(more).astype(dtype)])
    v, w, u, s, vh = run_wide(lambda a: (*lax.linalg.eigh(a), *jnp.linalg.svd(a[..., :37], full_matrices=False)), a)
    assert_small(a @ v - v * w[:, None], a * 4, dtype)
    assert_small((u * s[:, None]) @ vh - a[..., :37], a * 4, dtype)
    for vectors in (v, u, vh):
        assert_orthonormal(vectors, dtype)
    np.testing.assert_allclose(w[-1], np.linalg.eigvalsh(a[-1].astype(complex)), rtol=0.05)


@pytest.mark.parametrize("dtype", DTYPES)
def test_eig_and_schur(dtype):
    a, grades = hard(7, 7, dtype), 2.0 ** np.linspace(-20, 20, 7)
    more = np.tril(a[0]), np.roll(np.eye(7), 1, 0), np.eye(7) + np.eye(7, k=1), a[0] * grades / grades[:, None]
    a = np.concatenate([a, np.stack(more).astype(dtype)])
    w, left, right, form, basis = run_wide(lambda a: (*lax.linalg.eig(a), *lax.linalg.schur(a)), a)
    assert_small(a @ right - right * w[:, None], a, dtype)
    assert_small(adjoint(left) @ a - w[..., None] * adjoint(left), a, dtype)
    assert_small(basis @ form @ adjoint(basis) - a, a, dtype)
    assert_orthonormal(basis, dtype)
    np.testing.assert_allclose(np.linalg.norm([left, right], axis=-2), 1, 1e-5)
    assert not np.tril(form, -1 if dtype == np.complex64 else -2).any()
    for found in (w[0], w[-1]):  # In LAPACK's order, and as exact for the badly scaled copy.
        np.testing.assert_allclose(np.sort_complex(found), np.sort_complex(np.linalg.eigvals(a[0])), 1e-4)
    np.testing.assert_allclose(w[0], jnp.linalg.eigvals(a[0].astype(a.dtype if dtype != np.float64 else "f4")), 1e-4)


def test_what_is_built_on_them_at_any_size():
    def fn(a):
        roots = jnp.roots(a[0], strip_zeros=False)
        hermitian = lax.linalg.tridiagonal(a, lower=False)
        return jnp.sort(jnp.abs(roots)), jax.scipy.linalg.sqrtm(a @ a.T + a), lax.linalg.hessenberg(a)[0], *hermitian

    result = export(fn, {"a": "f32[n,n]"}, constraints=["n >= 3"], target=OLDEST)
    for size in (3, 6):
        a = randn(size, size) + 4 * np.eye(size, dtype="f4")
        assert_close(call(result, a=a), fn(a), 2e-4)


def test_inverse_iteration_gets_finite_answers():
    diagonal, beside = np.float32([[2, 1, 3, 5]]), np.float32([[1, 2, 1]])
    values, vectors = run(jax.vmap(jax.scipy.linalg.eigh_tridiagonal), diagonal, beside)
    matrix = np.diag(diagonal[0]) + np.diag(beside[0], 1) + np.diag(beside[0], -1)
    assert_close(matrix @ vectors[0], vectors[0] * values[0], 1e-4)


def test_an_ill_conditioned_triangular_solve_is_backward_stable():
    a = np.linalg.cholesky(scipy.linalg.hilbert(100) + 1e-9 * np.eye(100)).astype(np.float32)[None]
    b = a @ randn(1, 100, 2)
    (x,) = run_wide(lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True, lower=True), a, b)
    assert_small(a @ x - b, np.abs(a) @ np.abs(x), np.float32)


def test_failures_are_nan_for_their_own_matrix_alone():
    def fn(a):
        return (
            jnp.linalg.cholesky(a),
            jnp.linalg.svdvals(a),
            jnp.linalg.eigvalsh(a),
            jnp.linalg.det(a),
            jnp.isfinite(jnp.linalg.inv(a)).all((1, 2)),
        )

    a = np.float32([np.eye(4) + 1, -np.eye(4), np.ones((4, 4)), np.full((4, 4), np.nan)])
    assert_close(run(fn, a), jax.jit(fn)(a))


def test_tridiagonal_solve_pivots():
    below, middle, above, b = (
        np.float32([[0, 1, 2, 3]]),
        np.float32([[0, 0, 1e-9, 1]]),
        np.float32([[1, 2, 3, 0]]),
        randn(1, 4, 2),
    )
    matrix = np.diag(middle[0]) + np.diag(below[0, 1:], -1) + np.diag(above[0, :-1], 1)
    assert_close(run(lax.linalg.tridiagonal_solve, below, middle, above, b), np.linalg.solve(matrix, b))


def test_one_export_takes_matrices_of_any_shape():
    def fn(a):
        u, s, vh = lax.linalg.svd(a, full_matrices=False)
        return s, (u * s) @ vh, lax.linalg.lu(a)[0]

    result = export(fn, {"a": "f32[m,n]"}, target=OLDEST)
    for shape in ((5, 3), (2, 6), (1, 1)):
        assert_close(call(result, a=randn(*shape)), fn(randn(*shape)), 1e-4)


@pytest.mark.parametrize("name", ["eigh_float32_40", "eigvalsh_complex64_7", "svdvals_float32_6", "svd_complex64_7"])
def test_tied_graded_and_singular_matrices_element_by_element(name):
    (case,) = [case for case in matrices.cases() if case.name == f"{name}_matrices"]
    question = runner.Question(case)
    model = SavedModel(export(case.fn, question.specs, target=OLDEST, platforms="cpu"))
    assert question.grade(model, runtime(OLDEST)) == (runner.RIGHT, "")


def test_a_small_eigenvalue_beside_a_large_one():
    a = np.float32([[[1e8, 0, 0], [0, 2, 1], [0, 1, 2]]])
    assert_close(run(jnp.linalg.eigvalsh, a), np.float32([[1, 3, 1e8]]))


@pytest.mark.parametrize("size", [3, 70])
def test_every_kind_of_triangular_solve(size):
    a = randn(1, size, size, dtype=np.complex64) / size + 2 * np.eye(size, dtype=np.complex64)
    names = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
    kinds = [
        dict(zip(names, map(bool, bits)))
        for bits in ((1, 1, 0, 0, 0), (0, 1, 1, 1, 0), (1, 0, 1, 0, 1), (0, 1, 0, 0, 1))
    ]

    def fn(a):
        return [lax.linalg.triangular_solve(a, a.mT, **kind) for kind in kinds]

    assert_close(run(fn, a), fn(a), 1e-4)


def test_empty_matrices():
    def fn(empty):
        shapes = (
            jnp.linalg.svd(empty),
            jnp.linalg.svd(empty, full_matrices=False),
            jnp.linalg.qr(empty, mode="complete"),
        )
        return *shapes, jnp.linalg.eigh(empty[:, :0]), lax.linalg.lu(empty), jnp.linalg.svdvals(empty)

    empty = np.zeros((1, 3, 0), np.float32)
    assert_close(through(fn, empty, target=OLDEST), jax.tree.leaves(fn(empty)))


def test_one_bad_element_fails_its_whole_matrix():
    def fn(a):
        solved = lax.linalg.tridiagonal_solve(0 * a[:, 0], jnp.diagonal(a, 0, 1, 2), 0 * a[:, 0], jnp.ones_like(a))
        return lax.linalg.cholesky(a), lax.linalg.svd(a, compute_uv=False), lax.linalg.eigh(a)[1], solved

    a = np.float32([np.diag([1, 1, 0]), np.diag([1, 1, np.inf])])
    factor, singular, eigen, solved = run(fn, a)
    assert np.isnan([factor[0, 0, 0], *singular[1], *eigen[1], *solved[0].flat]).all()
    assert_close([singular[0], eigen[0]], [np.float32([1, 1, 0]), np.float32([0, 1, 1])])


@quick
def test_a_solve_with_no_right_hand_side_has_no_loop():
    def fn(a):
        return lax.linalg.triangular_solve(a, a[:, :0], left_side=True)

    assert not module_of(export(fn, {"a": "f32[2,2]"})).ops("stablehlo.while")
