"""Hard matrices, judged by residual, in the oldest release."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from helpers import OLDEST, assert_close, call, export, module_of, quick, randn, runtime, through
from jaxship.formats.reader import SavedModel
from jaxship.lower.lowerings.linalg import (
    balancing,
    cholesky,
    eig,
    eigh,
    jacobi,
    qr,
    schur,
    spectrum,
    svd,
    triangular,
    tridiagonal,
)
from jaxship.lower.lowerings.linalg import matrices as helpers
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


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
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


@quick
def test_the_quick_way_passes_its_own_check_on_plain_and_clustered_matrices():
    """An SVD with repeated values passes or not by rounding, and then falls back. The test of the whole has one."""
    plain = randn(40, 40)
    basis = np.linalg.qr(plain)[0]
    a = np.float32([plain + plain.T, (basis * (np.arange(40) % 3)) @ basis.T, plain[:, :3] @ plain[:, :3].T])
    errors = jax.jit(lambda a: jnp.append(eigh._quickly(a)[1], svd._quickly(a[::2], False, False)[1]))(a)
    assert np.max(errors) < 3 * 40**0.5 * np.finfo(np.float32).eps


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


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@quick
def test_small_eigenproblems_come_out_as_lapack_has_them(dtype):
    blocks = (
        [[1, 2], [3, 4]],
        [[1, 2], [-3, 4]],
        [[1, 2], [-3, 1]],
        [[4, -2], [3, 1]],
        [[1, 0], [3, 4]],
        [[1, 2], [0, 4]],
    )
    a = np.float32(blocks).astype(dtype) * (randn(6, 2, 2, dtype=dtype) if dtype == np.complex64 else 1)
    values, vectors = eig.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=True)
    assert_close([values, np.abs(vectors)], [jnp.linalg.eigvals(a), np.abs(jnp.linalg.eig(a)[1])])
    (form,) = schur.schur(a, compute_schur_vectors=False, sort_eig_vals=False)
    assert_close(*(np.abs(x) if dtype == np.complex64 else x for x in (form, lax.linalg.schur(a)[0])))


@quick
def test_balancing_finds_plain_eigenvalues_and_even_scales():
    a = np.float32([[1, 0, 0, 0], [5, 2, 2**20, 0], [6, 2**-20, 3, 0], [7, 8, 9, 4]])
    order, between = balancing.isolate(jnp.asarray(a))
    assert (order.tolist(), between.tolist()) == ([3, 1, 2, 0], [False, True, True, False])
    d = balancing.scales(jnp.asarray(a)[order][:, order], between)
    assert d[0] == d[3] == 1 and 2**17 <= d[1] / d[2] <= 2**21 and (np.log2(d) % 1 == 0).all()


@quick
def test_a_quick_result_is_kept_only_for_an_even_matrix_and_a_small_error():
    a = jnp.float32([np.eye(2), np.eye(2), np.diag([1, 1e-3]), [[1, 1], [1e-3, 1e-3]]])
    found = spectrum.checked(a, lambda: (jnp.ones(4), jnp.float32([4e-7, 1e-6, 0, 0])), lambda: jnp.zeros(4))
    assert found.tolist() == [1, 0, 0, 0]
    assert [spectrum.suits(np.empty(shape)) for shape in ((2, 32, 40), (31, 40))] == [True, False]


@pytest.mark.parametrize(("cyclic", "sweeps"), [(False, 9), (True, 19)])
@quick
def test_each_eigenvalue_takes_few_sweeps_and_a_stall_is_broken(cyclic, sweeps, monkeypatch):
    monkeypatch.setattr(schur, "_MAX_SWEEPS", sweeps)
    a = np.roll(np.eye(6, dtype="f4"), 1, 0) if cyclic else randn(6, 6)
    form, basis = jax.jit(lambda a: schur.decompose(a, True))(a)
    assert_close(basis @ form @ basis.T, a)


@pytest.mark.parametrize("stride", [1, 2])
@quick
def test_separate_eigenvalues_settle_in_one_pass(stride, monkeypatch):
    passes, geqrf = [], qr.geqrf
    monkeypatch.setattr(qr, "geqrf", lambda a: jax.debug.callback(lambda: passes.append(1)) or geqrf(a))
    middle, beside = randn(8) * (stride == 1), np.append(1 + randn(7) ** 2, np.float32(0))
    vectors = jax.jit(lambda *x: spectrum._of_tridiagonal(*x, stride))(middle, beside)
    exact = np.linalg.eigh(np.diag(middle) + np.diag(beside[:-1], -1))[1][::stride, ::-1][:, : 8 // stride]
    assert_close(np.abs(vectors), np.abs(exact) * stride**0.5, 1e-4)
    assert len(passes) == 1


@quick
def test_one_wrong_vector_fails_the_check(monkeypatch):
    monkeypatch.setattr(spectrum, "eigenvectors", lambda a: 2 * jnp.eye(3))
    (values, _), error = eigh._quickly(jnp.float32([[4, 0, 0], [0, 1, 0.5], [0, 0.5, 1]]))
    assert (values.tolist(), error) == ([4, 1, 1], 0.25)


@quick
def test_balancing_undoes_a_grading_and_panels_take_any_size():
    grades = 2 ** np.float32([0, 9, -7, 14])
    d = balancing.scales((1 + jnp.eye(4)) * grades[:, None] / grades, jnp.ones(4, bool)) / grades
    assert d.max() / d.min() <= 4
    assert jax.eval_shape(cholesky.cholesky, *jax.export.symbolic_args_specs([randn(2, 2)], "n, n")).ndim == 2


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


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("shape", [(3, 0), (0, 2)])
@quick
def test_the_vectors_of_an_empty_matrix_are_identities(shape, full):
    empty = jnp.zeros(shape)
    u, s, vh = jnp.linalg.svd(empty, full_matrices=full)
    assert_close(svd.svd(empty, full_matrices=full, compute_uv=True), (s, u, vh))


@quick
def test_no_reflectors_give_the_identity():
    assert_close(qr.householder_product(jnp.ones((3, 2)), jnp.ones(0)), np.eye(3, 2, dtype=np.float32))


@quick
def test_a_subset_of_singular_values():
    def fn(a):
        return svd.svd(a, full_matrices=False, compute_uv=True, subset_by_index=(1, 3))

    assert [x.shape for x in jax.eval_shape(fn, randn(6, 4))] == [(2,), (6, 2), (2, 4)]


@quick
def test_magnitudes_scales_and_failures():
    assert float(helpers.magnitude(jnp.complex64(3 - 4j))) == 7
    assert helpers.scale(jnp.float32([[[0, 0]], [[np.inf, 1]], [[1e-3, -9]]])).ravel().tolist() == [1, 1, 8]
    assert jnp.isnan(helpers.nan_unless(jnp.bool_(False), jnp.ones(1, np.complex64)).imag).all()


@pytest.mark.parametrize("shape", [(9, 3), (3, 9)])
@quick
def test_svd_rotates_the_short_side_alone(shape):
    steps = jax.make_jaxpr(lambda a: svd.svd(a, full_matrices=False, compute_uv=False))(randn(*shape)).eqns
    assert [step.outvars[0].aval.shape for step in steps if step.primitive.name == "while"] == [(4, 3)]


@pytest.mark.parametrize(("size", "loops"), [(8, 1), (2048, 4)])
@quick
def test_a_large_triangular_solve_is_halved_a_bounded_number_of_times(size, loops, monkeypatch):
    monkeypatch.setattr(triangular, "_MAX_HALVINGS", 2)
    flags = {"left_side": True, "lower": True, "transpose_a": False, "conjugate_a": False, "unit_diagonal": False}
    a = jax.ShapeDtypeStruct((size, size), np.float32)
    steps = jax.make_jaxpr(lambda a: triangular.triangular_solve(a, a, **flags))(a).eqns
    assert [step.primitive.name for step in steps].count("while") == loops


@quick
def test_sweeps_stop_when_nothing_moves_or_at_their_limit():
    for moving, rounds in ((False, 1), (True, jacobi._MAX_SWEEPS)):
        assert jacobi._sweep(lambda n, _, moving=moving: (n + 1, jnp.bool_(moving) & (n < 999)), 0, 2) == rounds


@quick
def test_pairs_within_rounding_of_orthogonal_or_lost_to_underflow_are_left_alone():
    eps = np.finfo(np.float32).eps
    for rows in ([[1, 0, 0, 0], [eps, 1, 0, 0]], [[1, 0, 0, 0], [1e-17, 1e-17, 0, 0]]):
        np.testing.assert_array_equal(jacobi.orthogonalize(jnp.float32(rows), 4), np.float32(rows))
    for a in ([[1, eps / 2], [eps / 2, 1]], [[0, 1e-35], [1e-35, 0]]):
        np.testing.assert_array_equal(jacobi.diagonalize(jnp.float32(a))[1], np.eye(2))


@quick
def test_what_lies_outside_a_tridiagonal_matrix_is_not_read():
    below, above = jnp.float32([np.nan, 0]), jnp.float32([0, np.nan])
    assert_close(
        tridiagonal.tridiagonal_solve(below, jnp.float32([2, 4]), above, jnp.ones((2, 1))), np.float32([[0.5], [0.25]])
    )


@quick
def test_one_infinite_element_leaves_no_singular_value():
    assert jnp.isnan(svd.svd(jnp.float32([[1, 0], [0, np.inf]]), full_matrices=False, compute_uv=False)[0]).all()


@quick
def test_a_solve_with_no_right_hand_side_has_no_loop():
    def fn(a):
        return lax.linalg.triangular_solve(a, a[:, :0], left_side=True)

    assert not module_of(export(fn, {"a": "f32[2,2]"})).ops("stablehlo.while")


@pytest.mark.parametrize("size", [0.0, 2.0**20])
@quick
def test_a_zero_pivot_is_raised_to_a_rounding_error_of_the_matrix(size):
    zeros, eps = jnp.zeros(2), np.finfo(np.float32).eps
    x = tridiagonal.tridiagonal_solve(zeros, jnp.float32([size, 0]), zeros, jnp.ones((2, 1)), perturb_singular=True)
    assert x[1, 0] == 1 / (eps * (size or 1))
