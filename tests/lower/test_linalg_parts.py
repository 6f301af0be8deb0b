"""The parts of the factorizations, run by JAX. A fault in one may cost only time, or hide behind a fallback."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from helpers import assert_close, long, randn
from jaxship.lower.lowerings.linalg import (
    balancing,
    eig,
    eigh,
    expanded,
    hessenberg,
    jacobi,
    lu,
    matrices,
    panels,
    qr,
    schur,
    spectrum,
    svd,
    triangular,
    tridiagonal,
)

EPS = np.finfo(np.float32).eps


def graded(seed, spread):
    scales = np.random.default_rng(seed).uniform(-spread, spread, (5, 5))
    return randn(5, 5, seed=seed) * np.exp2(scales, dtype=np.float32)


def scales_of(a):
    return jax.jit(jax.vmap(lambda a: balancing.scales(a, jnp.ones(len(a), bool))))(np.float32(a))


def test_balancing_gives_lapacks_scales():
    a = [graded(seed, spread) for seed in range(20) for spread in (2, 8)] + [np.triu(graded(0, 2), 1)]
    expected = [scipy.linalg.matrix_balance(each, permute=False, separate=True)[1][0] for each in a]
    np.testing.assert_array_equal(scales_of(a), expected)


def test_balancing_stays_in_range_and_within_its_sweeps(monkeypatch):
    chain = np.eye(5, k=1) * 2.0**-60 + np.eye(5, k=-1) * 2.0**60
    assert 40 <= np.abs(np.log2(scales_of([chain, chain.T]))).max() < 63
    monkeypatch.setattr(balancing, "_MAX_SWEEPS", 1)
    assert np.abs(np.log2(scales_of([chain]))).max() == 23


def test_which_entries_below_the_diagonal_count_as_zero():
    """The entry is judged beside the diagonal, and its product with the one above beside the eigenvalues' gap."""
    cases = [
        ([[3, 1e-9], [3.9 * EPS, 1]], True),
        ([[3, 1e-9], [4.1 * EPS, 1]], False),
        ([[5, 16], [0.36 * EPS, 3]], True),
        ([[5, 16], [0.39 * EPS, 3]], False),
        ([[5e3, 1e4], [5.9e2 * EPS, 3e3]], True),
        ([[5e3, 1e4], [6.1e2 * EPS, 3e3]], False),
        ([[1, 0], [EPS, 1]], True),
        ([[1, 1e-9], [EPS, 1]], False),
        ([[1, 1e-23], [1e-7, 1]], False),
        ([[1, 1e-25], [1e-7, 1]], True),
        ([[0, 1], [1e-33, 0]], True),
        ([[0, 1], [1e-29, 0]], False),
    ]
    blocks, expected = zip(*cases)
    found = jax.jit(jax.vmap(lambda a: schur._negligible(a, jnp.arange(2))[1]))(np.float32(blocks))
    assert found.tolist() == list(expected)
    between_zeros = [np.diag(np.float32([1, size * EPS, 1]), -1) for size in (1.9, 2.1)]
    found = jax.jit(jax.vmap(lambda a: schur._negligible(a, jnp.arange(4))[2]))(np.stack(between_zeros))
    assert found.tolist() == [True, False]


def shifts_of(h, sweeps):
    """As LAPACK's lahqr has them: from the corner, or every tenth time from the top or the bottom in turn."""
    real, ends = h.dtype.kind == "f", np.abs(h.real) + np.abs(h.imag)
    if sweeps % 10:
        values = np.linalg.eigvals(h[-2:, -2:])
        nearer = values[np.abs(values - h[-1, -1]).argmin()]
    else:
        place, sizes = (0, np.diag(ends, -1)) if sweeps % 20 else (-1, np.diag(ends, -1)[::-1])
        size = sizes[: 1 + real].sum()
        nearer = h[place, place] + size * (0.75 + real * 0.4375**0.5 * 1j)
    return [nearer, np.conj(nearer)] if real else [nearer]


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_sweep_starts_from_the_first_column_of_the_shifted_block(dtype):
    works = np.stack([np.triu(randn(8, 8, seed=seed, dtype=dtype), -1) * 10.0 ** (seed - 6) for seed in range(12)])
    first_column = jax.jit(jax.vmap(lambda work, sweeps: schur._first_column(work, 1, 5, sweeps), (0, None)))
    for sweeps in (1, 9, 10, 20, 30):
        for found, block in zip(np.complex128(first_column(works, sweeps)), works[:, 1:6, 1:6]):
            column = np.eye(5, dtype=complex)[0]
            for shift in shifts_of(block, sweeps):
                column = (block - shift * np.eye(5)) @ column
            column = column[: len(found)]
            assert_close(found / np.linalg.norm(found), column / np.linalg.norm(column), 1e-4)


def test_blocks_of_two_are_standardized_as_lapack_does_it():
    blocks = np.concatenate(
        [
            randn(60, 2, 2) * np.geomspace(1e-9, 1e9, 60, dtype="f4")[:, None, None],
            np.float32([[[1, 0], [3, 4]], [[1, 2], [-3, 1]], [[2, 0], [3, 2]], [[1, 2], [-2, 3]], [[1, 2], [0, 4]]]),
        ]
    )
    works = np.concatenate([blocks, np.broadcast_to(np.eye(2, dtype="f4"), blocks.shape)], 1)
    found = np.asarray(jax.jit(jax.vmap(lambda work: schur._standardize(work, 0)))(works))
    for block, form, basis in zip(blocks, found[:, :2], found[:, 2:]):
        unit = np.abs(block).max()
        assert_close(basis @ form @ basis.T / unit, block / unit)
        assert form[1, 0] == 0 or (form[0, 0] == form[1, 1] and form[0, 1] * form[1, 0] < 0)
        if block[0, 1] and block[1, 0]:  # LAPACK permutes a triangle first.
            assert_close(form / unit, scipy.linalg.schur(block / unit)[0], 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.long
def test_a_schur_form_fails_as_a_whole(dtype, monkeypatch):
    monkeypatch.setattr(schur, "_MAX_SWEEPS", 2)
    a = np.stack([np.triu(randn(4, 4)), randn(4, 4), np.diag([1, 2, 3, np.inf])]).astype(dtype)
    forms = jax.jit(jax.vmap(lambda a: schur.decompose(a, False)[0]))(a)
    assert np.isnan(forms).sum((1, 2)).tolist() == [0, 16, 16]


@pytest.mark.long
def test_eigenvectors_of_a_rotation_and_of_a_tiny_triangle():
    a = np.float32([[0, -2], [1, 0]])
    values, vectors = jax.jit(lambda a: eig.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=True))(a)
    assert_close(a @ vectors, vectors * values)
    triangle = np.triu(randn(3, 3, dtype=np.complex64))
    assert_close(*jax.jit(jax.vmap(lambda a: eig._vectors(a)))(np.stack([triangle * 2**-60, triangle])), 0)


def test_an_empty_matrix_has_no_reflectors():
    assert [x.shape for x in hessenberg.hessenberg(jnp.zeros((2, 0, 0)))] == [(2, 0, 0), (2, 0)]


def test_of_equal_pivots_the_upper_one_is_taken():
    a = np.float32([[[0, 1, 2], [1, 0, 3], [-1, 4, 0]], [[1, 1, 0], [1, 2, 0], [2, 0, 1]]])
    assert_close(jax.jit(lambda a: lu.lu(a))(a), lax.linalg.lu(a))


@pytest.mark.parametrize(("size", "rank", "rows"), [("5", 1, 5), ("70", 1, 32), ("70", 2, 32), ("n", 2, 32)])
def test_a_panel_holds_at_most_32_rows(size, rank, rows):
    def step(k, rest, state):
        assert rest.left.shape[0] == rows
        return rest.left[:rank], rest.right[:rank], state

    (count,) = jax.export.symbolic_shape(size)
    left, _, _ = jax.eval_shape(lambda: panels.eliminate(jnp.zeros((count, count)), count, step, None, rank))
    assert left.shape == (rank * count, count)


@pytest.mark.parametrize("size", [31, 32])
@pytest.mark.parametrize(
    "fn", [lambda a: eigh.eigh(a, lower=True), lambda a: svd.svd(a, full_matrices=False, compute_uv=False)]
)
def test_only_a_large_matrix_is_tried_the_quick_way(fn, size, monkeypatch):
    tried = []
    monkeypatch.setattr(spectrum, "checked", lambda a, fast, careful: tried.append(a) or careful())
    jax.eval_shape(lambda a: fn(a), randn(size, size))
    assert len(tried) == (size == 32)


def test_an_expanded_operation_is_a_custom_call_of_its_name():
    primitive = expanded.custom_call("Twice", lambda a: [a, a])
    text = jax.jit(lambda a: primitive.bind(a, config="")).trace(randn(2)).lower().as_text()
    assert "custom_call @Twice" in text and "-> (tensor<2xf32>, tensor<2xf32>)" in text


@pytest.mark.long
def test_the_quick_way_passes_its_own_check_on_plain_and_clustered_matrices():
    """An SVD with repeated values passes or not by rounding, and then falls back. The test of the whole has one."""
    plain = randn(40, 40)
    basis = np.linalg.qr(plain)[0]
    a = np.float32([plain + plain.T, (basis * (np.arange(40) % 3)) @ basis.T, plain[:, :3] @ plain[:, :3].T])
    errors = jax.jit(lambda a: jnp.append(eigh._quickly(a)[1], svd._quickly(a[::2, :, :36], False, False)[1]))(a)
    assert np.max(errors) < 3 * 40**0.5 * np.finfo(np.float32).eps


@pytest.mark.parametrize("dtype", [np.float32, long(np.complex64)])
@pytest.mark.long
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


def test_balancing_finds_plain_eigenvalues_and_even_scales():
    a = np.float32([[1, 0, 0, 0], [5, 2, 2**20, 0], [6, 2**-20, 3, 0], [7, 8, 9, 4]])
    order, between = balancing.isolate(jnp.asarray(a))
    assert (order.tolist(), between.tolist()) == ([3, 1, 2, 0], [False, True, True, False])
    d = balancing.scales(jnp.asarray(a)[order][:, order], between)
    assert d[0] == d[3] == 1 and 2**17 <= d[1] / d[2] <= 2**21 and (np.log2(d) % 1 == 0).all()


def test_a_quick_result_is_kept_only_for_an_even_matrix_and_a_small_error():
    a = jnp.float32([np.eye(2), np.eye(2), np.diag([1, 1e-3]), [[1, 1], [1e-3, 1e-3]]])
    found = spectrum.checked(a, lambda: (jnp.ones(4), jnp.float32([4e-7, 1e-6, 0, 0])), lambda: jnp.zeros(4))
    assert found.tolist() == [1, 0, 0, 0]
    assert [spectrum.suits(np.empty(shape)) for shape in ((2, 32, 40), (31, 40))] == [True, False]


@pytest.mark.parametrize(("cyclic", "sweeps"), [(False, 9), (True, 19)])
def test_each_eigenvalue_takes_few_sweeps_and_a_stall_is_broken(cyclic, sweeps, monkeypatch):
    monkeypatch.setattr(schur, "_MAX_SWEEPS", sweeps)
    a = np.roll(np.eye(6, dtype="f4"), 1, 0) if cyclic else randn(6, 6)
    form, basis = jax.jit(lambda a: schur.decompose(a, True))(a)
    assert_close(basis @ form @ basis.T, a)


@pytest.mark.parametrize("stride", [1, 2])
def test_separate_eigenvalues_settle_in_one_pass(stride, monkeypatch):
    passes, geqrf = [], qr.geqrf
    monkeypatch.setattr(qr, "geqrf", lambda a: jax.debug.callback(lambda: passes.append(1)) or geqrf(a))
    middle, beside = randn(8) * (stride == 1), np.append(1 + randn(7) ** 2, np.float32(0))
    vectors = jax.jit(lambda *x: spectrum._of_tridiagonal(*x, stride))(middle, beside)
    exact = np.linalg.eigh(np.diag(middle) + np.diag(beside[:-1], -1))[1][::stride, ::-1][:, : 8 // stride]
    assert_close(np.abs(vectors), np.abs(exact) * stride**0.5, 1e-4)
    assert len(passes) == 1


def test_one_wrong_vector_fails_the_check(monkeypatch):
    monkeypatch.setattr(spectrum, "eigenvectors", lambda a: 2 * jnp.eye(3))
    (values, _), error = eigh._quickly(jnp.float32([[4, 0, 0], [0, 1, 0.5], [0, 0.5, 1]]))
    assert (values.tolist(), error) == ([4, 1, 1], 0.25)
    monkeypatch.setattr(spectrum, "right_vectors", lambda a: jnp.eye(3))
    assert jax.jit(lambda a: svd._quickly(a, False, False)[1])(np.float32([[4, 0, 0], [0, 2, 1], [0, 0, 1]])) == 0.25


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("shape", [(3, 0), (0, 2)])
def test_the_vectors_of_an_empty_matrix_are_identities(shape, full):
    empty = jnp.zeros(shape)
    u, s, vh = jnp.linalg.svd(empty, full_matrices=full)
    assert_close(svd.svd(empty, full_matrices=full, compute_uv=True), (s, u, vh))


def test_no_reflectors_give_the_identity():
    assert_close(qr.householder_product(jnp.ones((3, 2)), jnp.ones(0)), np.eye(3, 2, dtype=np.float32))


def test_a_subset_of_singular_values():
    def fn(a):
        return svd.svd(a, full_matrices=False, compute_uv=True, subset_by_index=(1, 3))

    assert [x.shape for x in jax.eval_shape(fn, randn(6, 4))] == [(2,), (6, 2), (2, 4)]


def test_magnitudes_scales_and_failures():
    assert float(matrices.magnitude(jnp.complex64(3 - 4j))) == 7
    assert matrices.scale(jnp.float32([[[0, 0]], [[np.inf, 1]], [[1e-3, -9]]])).ravel().tolist() == [1, 1, 8]
    assert jnp.isnan(matrices.nan_unless(jnp.bool_(False), jnp.ones(1, np.complex64)).imag).all()


@pytest.mark.parametrize("shape", [(9, 3), (3, 9)])
def test_svd_rotates_the_short_side_alone(shape):
    steps = jax.make_jaxpr(lambda a: svd.svd(a, full_matrices=False, compute_uv=False))(randn(*shape)).eqns
    assert [step.outvars[0].aval.shape for step in steps if step.primitive.name == "while"] == [(4, 3)]


@pytest.mark.parametrize(("size", "loops"), [(8, 1), (2048, 4)])
def test_a_large_triangular_solve_is_halved_a_bounded_number_of_times(size, loops, monkeypatch):
    monkeypatch.setattr(triangular, "_MAX_HALVINGS", 2)
    flags = {"left_side": True, "lower": True, "transpose_a": False, "conjugate_a": False, "unit_diagonal": False}
    a = jax.ShapeDtypeStruct((size, size), np.float32)
    steps = jax.make_jaxpr(lambda a: triangular.triangular_solve(a, a, **flags))(a).eqns
    assert [step.primitive.name for step in steps].count("while") == loops


def test_sweeps_stop_when_nothing_moves_or_at_their_limit():
    for moving, rounds in ((False, 1), (True, jacobi._MAX_SWEEPS)):
        assert jacobi._sweep(lambda n, _, moving=moving: (n + 1, jnp.bool_(moving) & (n < 999)), 0, 2) == rounds


def test_pairs_within_rounding_of_orthogonal_or_lost_to_underflow_are_left_alone():
    eps = np.finfo(np.float32).eps
    for rows in ([[1, 0, 0, 0], [eps, 1, 0, 0]], [[1, 0, 0, 0], [1e-17, 1e-17, 0, 0]]):
        np.testing.assert_array_equal(jacobi.orthogonalize(jnp.float32(rows), 4), np.float32(rows))
    for a in ([[1, eps / 2], [eps / 2, 1]], [[0, 1e-35], [1e-35, 0]]):
        np.testing.assert_array_equal(jacobi.diagonalize(jnp.float32(a))[1], np.eye(2))


def test_what_lies_outside_a_tridiagonal_matrix_is_not_read():
    below, above = jnp.float32([np.nan, 0]), jnp.float32([0, np.nan])
    assert_close(
        tridiagonal.tridiagonal_solve(below, jnp.float32([2, 4]), above, jnp.ones((2, 1))), np.float32([[0.5], [0.25]])
    )


def test_one_infinite_element_leaves_no_singular_value():
    assert jnp.isnan(svd.svd(jnp.float32([[1, 0], [0, np.inf]]), full_matrices=False, compute_uv=False)[0]).all()


@pytest.mark.parametrize("size", [0.0, 2.0**20])
def test_a_zero_pivot_is_raised_to_a_rounding_error_of_the_matrix(size):
    zeros, eps = jnp.zeros(2), np.finfo(np.float32).eps
    x = tridiagonal.tridiagonal_solve(zeros, jnp.float32([size, 0]), zeros, jnp.ones((2, 1)), perturb_singular=True)
    assert x[1, 0] == 1 / (eps * (size or 1))


def test_inverse_iteration_starts_from_even_noise_and_gives_up_after_three_passes(monkeypatch):
    noise = np.sort(jax.jit(lambda x: spectrum._noise(x))(np.arange(4096, dtype=np.uint32)))
    assert np.abs(noise - np.linspace(-1, 1, 4096)).max() < 0.05
    passes, geqrf = [], qr.geqrf
    monkeypatch.setattr(qr, "geqrf", lambda a: jax.debug.callback(lambda: passes.append(1)) or geqrf(a))
    jax.jit(lambda x: spectrum._of_tridiagonal(x, x, 1))(np.float32([np.nan, 0])).block_until_ready()
    assert len(passes) == 3
