"""The parts of the factorizations whose faults cost only time or a few bits, or hide behind a fallback."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from helpers import assert_close, quick, randn
from jaxship.lower.lowerings.linalg import (
    balancing,
    eig,
    eigh,
    expanded,
    hessenberg,
    lu,
    panels,
    schur,
    spectrum,
    svd,
)

pytestmark = quick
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
            column = np.eye(5)[0]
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
def test_a_schur_form_fails_as_a_whole(dtype, monkeypatch):
    monkeypatch.setattr(schur, "_MAX_SWEEPS", 2)
    a = np.stack([np.triu(randn(4, 4)), randn(4, 4), np.diag([1, 2, 3, np.inf])]).astype(dtype)
    forms = jax.jit(jax.vmap(lambda a: schur.decompose(a, False)[0]))(a)
    assert np.isnan(forms).sum((1, 2)).tolist() == [0, 16, 16]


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
