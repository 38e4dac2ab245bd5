"""The whole-data kernels against the loss written out over every pair, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close
from scipy import sparse

from jaxrec.data.batching.length_buckets import Chunking, bucket_by_length
from jaxrec.data.context_rows import group_disjoint_columns
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.data.ragged import Ragged
from jaxrec.ops import whole_data
from jaxrec.ops.whole_data import Side, WeightedPairs
from jaxrec.ops.whole_data.feature_descent import FeatureGroups, minimize_feature_coordinates
from jaxrec.ops.whole_data.scorers import Scorer, create_sparse_product

M, N, K, NEGATIVE_TARGET = 13, 11, 4, 0.2
RNG = np.random.default_rng(0)
OBSERVED = RNG.random((M, N)) < np.linspace(0, 1, M)[:, None]
W, R, A, C = 1 + RNG.random((M, N)), RNG.random((M, N)), RNG.random(M), RNG.random(N)
PAIRS = WeightedPairs(
    get_ragged_rows(sparse.csr_array(OBSERVED)), W[OBSERVED], R[OBSERVED], A, C, NEGATIVE_TARGET
)
CHUNKS = Chunking(max_entries=24, shard_count=2)
SIDES = Side.of(PAIRS, CHUNKS), Side.of(PAIRS.transposed(), CHUNKS)
P, Q, PENALTIES = RNG.normal(size=(M, K)), RNG.normal(size=(N, K)), RNG.random(M)
X, Z = (RNG.normal(size=shape) * (RNG.random(shape) < 0.4) for shape in ((M, 7), (N, 6)))


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def compute_dense_loss(scores):
    return jnp.where(OBSERVED, W * (scores - R) ** 2, np.outer(A, C) * (scores - NEGATIVE_TARGET) ** 2).sum()


def compute_regularized_loss(rows):
    return compute_dense_loss(rows @ Q.T) + (PENALTIES[:, None] * rows**2).sum()


def to_buckets(matrix):
    matrix = sparse.csr_array(matrix)
    return bucket_by_length(get_ragged_rows(matrix), [matrix.data], CHUNKS)


@pytest.mark.parametrize("shard_count", [1, 3])
def test_buckets_hold_each_row_once_with_bounded_chunks_and_padding(shard_count):
    lengths = np.minimum(np.random.default_rng(0).zipf(1.7, 50_000) - 1, 5000)
    matrix = Ragged.from_lengths(np.arange(lengths.sum(), dtype=np.int32), lengths)
    parts, row_positions = bucket_by_length(matrix, [matrix.values + 1.0], Chunking(1024, 100, shard_count))
    rows = [row for part in parts for row in part.values[0].reshape(part.rows.size, -1)]
    for row in range(0, 50_000, 37):
        np.testing.assert_array_equal(np.trim_zeros(rows[row_positions[row]]), matrix.get_row(row) + 1)
    np.testing.assert_array_equal(
        np.concatenate([part.rows.ravel() for part in parts])[row_positions], np.arange(50_000)
    )
    for chunks, size, width in (part.columns.shape for part in parts):
        assert chunks % shard_count == 0 and size <= 100 and (size * width <= 1024 or size == 1)
    assert len(parts) < 25 and sum(map(len, rows)) < 1.6 * lengths.sum()


def test_loss_and_gradients_match_dense_loss():
    loss, gradients = jax.value_and_grad(lambda p, q: compute_dense_loss(p @ q.T), (0, 1))(P, Q)
    cached = jax.jit(whole_data.loss_and_gradient)
    assert_trees_close(
        [cached(P, Q, SIDES[0]), cached(Q, P, SIDES[1])], [(loss, x) for x in gradients], 1e-10
    )
    np.testing.assert_allclose(PAIRS.compute_row_totals(), np.where(OBSERVED, W, np.outer(A, C)).sum(axis=1))


def compute_fm_scores(kind, u, v, offset):
    """Sums all pairwise feature interactions (Rendle); SVDFeature has only those between the two sides."""
    factors, sides = jnp.vstack([u, v]), np.arange(13) < 7
    x = np.concatenate([X[:, None].repeat(N, 1), Z[None].repeat(M, 0)], axis=2)
    if kind == "mf":
        return X @ u @ (Z @ v).T
    counts = np.triu(np.ones((13, 13)), 1) * ((sides[:, None] != sides) | (kind == "fm"))
    products = counts * (factors[:, :-1] @ factors[:, :-1].T)
    return offset + x @ factors[:, -1] + jnp.einsum("mna,ab,mnb->mn", x, products, x)


U, V = 0.5 * RNG.normal(size=(7, K)), 0.5 * RNG.normal(size=(6, K))


@pytest.mark.parametrize("kind", ["mf", "svdfeature", "fm"])
def test_feature_gradients_match_dense_factorization_machine(kind):
    @jax.jit
    def cached(u, v):
        scorers = Scorer(kind, True), Scorer(kind, False)
        p = scorers[0].compute_vectors(u, create_sparse_product(to_buckets(X)), 0.3)
        q = scorers[1].compute_vectors(v, create_sparse_product(to_buckets(Z)))
        (loss, p_gradient), (_, q_gradient) = map(whole_data.loss_and_gradient, (p, q), (q, p), SIDES)
        gradients_by_table = (
            scorers[0].pull_back(u, p, p_gradient, create_sparse_product(to_buckets(X.T))),
            scorers[1].pull_back(v, q, q_gradient, create_sparse_product(to_buckets(Z.T))),
        )
        return p @ q.T, (loss, gradients_by_table)

    expected = jax.value_and_grad(
        lambda u, v: compute_dense_loss(compute_fm_scores(kind, u, v, 0.3)), (0, 1)
    )(U, V)
    assert_trees_close(cached(U, V), (compute_fm_scores(kind, U, V, 0.3), expected), 1e-10)


def test_all_solvers_converge_to_the_minimum():
    loss, best = jax.jit(whole_data.exact)(P, Q, SIDES[0], PENALTIES)
    assert loss == pytest.approx(float(compute_regularized_loss(P)), rel=1e-12)
    np.testing.assert_allclose(jax.grad(compute_regularized_loss)(best), 0, atol=1e-10)
    conjugate = jax.jit(whole_data.conjugate_gradient, static_argnames="steps")
    assert_trees_close(conjugate(P, Q, SIDES[0], PENALTIES, steps=K), (loss, best), 1e-8)
    assert (
        compute_regularized_loss(best)
        < compute_regularized_loss(conjugate(P, Q, SIDES[0], PENALTIES, steps=1)[1])
        < loss
    )

    rows, losses, sweep = P, [], jax.jit(whole_data.coordinate_descent)
    for _ in range(200):
        before, rows = sweep(rows, Q, SIDES[0], PENALTIES)
        losses.append(before)
    assert np.diff(losses).max() < 1e-10
    np.testing.assert_allclose(rows, best, atol=1e-6)


@pytest.mark.parametrize("steps", [1, 2, K])
def test_conjugate_gradient_in_numpy_matches_jax(steps):
    rows = P.copy()
    actual = whole_data.conjugate_gradient(rows, Q, SIDES[0], PENALTIES, steps=steps)
    assert isinstance(actual[1], np.ndarray)
    np.testing.assert_array_equal(rows, P)
    conjugate = jax.jit(whole_data.conjugate_gradient, static_argnames="steps")
    assert_trees_close(actual, conjugate(P, Q, SIDES[0], PENALTIES, steps=steps), 1e-10)


@pytest.mark.parametrize(
    "solve", [whole_data.exact, whole_data.coordinate_descent, whole_data.conjugate_gradient]
)
def test_solvers_accept_numpy_rows_with_either_kind_of_columns(solve):
    expected_loss = float(compute_regularized_loss(P))
    for columns in (Q, jnp.asarray(Q)):
        assert solve(P, columns, SIDES[0], PENALTIES)[0] == pytest.approx(expected_loss)


@pytest.mark.filterwarnings("error")
def test_conjugate_gradient_in_numpy_propagates_non_finite_columns():
    with np.errstate(all="ignore"):
        loss, rows = whole_data.conjugate_gradient(P, np.where(Q > 1, np.inf, Q), SIDES[0], PENALTIES)
    assert not np.isfinite(loss) and not np.isfinite(rows).all()


def minimize_coordinatewise(loss, table, order):
    """Takes a Newton step in each coordinate, which is exact because the loss is quadratic in each."""
    gradient, hessian = jax.jit(jax.grad(loss)), jax.jit(jax.hessian(loss))
    for index in order:
        table = jnp.asarray(table).at[index].add(-gradient(table)[index] / hessian(table)[index + index])
    return table


def test_coordinate_descent_matches_reference():
    expected = minimize_coordinatewise(
        compute_regularized_loss, P, [(row, factor) for factor in range(K) for row in range(M)]
    )
    assert_trees_close(jax.jit(whole_data.coordinate_descent)(P, Q, SIDES[0], PENALTIES)[1], expected, 1e-10)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("kind", ["mf", "svdfeature", "fm"])
def test_feature_coordinate_descent_matches_reference(kind, side):
    groups, tables = FeatureGroups(*group_disjoint_columns(sparse.csr_array((X, Z)[side]))), [U, V]
    scorers = Scorer(kind, True), Scorer(kind, False)

    def loss(table):
        return (
            compute_dense_loss(compute_fm_scores(kind, *tables[:side], table, *tables[side + 1 :], 0))
            + 0.3 * (table**2).sum()
        )

    def vectors(index, table):
        return scorers[index].compute_vectors(table, lambda x, power: (X, Z)[index] ** power @ x)

    order = [(f, factor) for factor in range(K) for group in groups.features for f in set(group) - {-1}]
    expected = minimize_coordinatewise(loss, tables[side], order)
    arrays = (
        tables[side],
        vectors(side, tables[side]),
        vectors(1 - side, tables[1 - side]),
        SIDES[side],
        groups,
    )
    assert_trees_close(
        jax.jit(minimize_feature_coordinates, static_argnums=0)(scorers[side], *arrays, 0.3),
        (expected, vectors(side, expected)),
        1e-9,
    )


def test_one_hot_fields_are_one_group_each():
    rows = np.random.default_rng(0).integers(0, 5, (200, 3)) + np.array([0, 5, 10])
    features, values = group_disjoint_columns(
        sparse.csr_array((np.full(600, 2.0), rows.ravel(), 3 * np.arange(201)))
    )
    np.testing.assert_array_equal(features, rows.T)
    assert (values == 2).all()
