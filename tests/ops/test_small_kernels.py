"""Lookups, dropout, top-k and ridge regression against reference implementations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, sample_normal
from scipy import sparse

from jaxrec.distributed.sharded_table import ShardedTable
from jaxrec.ops import top_k
from jaxrec.ops.dropout import dropout
from jaxrec.ops.embedding import compute_column_sums, lookup, lookup_materialized
from jaxrec.ops.ridge import fit_ridge


def pmap_over_items(function, *in_axes):
    return jax.pmap(function, "items", in_axes=in_axes, devices=jax.devices("cpu"))


def test_lookup_returns_zeros_for_padding():
    assert lookup(jnp.array([[1.0], [2.0]]), jnp.array([1, -1, 0])).tolist() == [[2], [0], [1]]


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
@pytest.mark.parametrize("indices", [[4, -1, 0, 4], [[2, -1], [0, 3]], [-1, -1]])
def test_materialized_lookup_matches_lookup(shape, indices):
    table, indices = sample_normal(*shape), np.array(indices)
    np.testing.assert_array_equal(jax.jit(lookup_materialized)(table, indices), lookup(table, indices))


def test_sharded_lookup_and_its_gradient():
    table, indices = sample_normal(10, 2), np.array([[9, 0], [5, 5], [-1, 0], [3, 2]])

    def loss(table, indices):
        return (lookup(table, indices) ** 2).sum() + (compute_column_sums(table) * indices).sum()

    sharded = ShardedTable(np.pad(table, ((0, 2), (0, 0))).reshape(4, 3, 2), 10, "items")
    values, gradient = pmap_over_items(jax.value_and_grad(loss), 0, 0)(sharded, indices)
    expected = jax.value_and_grad(loss)(table, indices)
    assert_trees_close((values.sum(), np.asarray(gradient)), expected)
    assert not np.asarray(gradient.rows)[-1, 1:].any()


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_are_unbiased_and_independent(rate):
    x, seeds = jnp.ones((64, 50, 64)), jnp.arange(64, dtype=jnp.uint32)
    first, second = (np.asarray(dropout(x, rate, seeds, stream_id)) for stream_id in (0, 1))
    assert np.unique(first) == pytest.approx([0, 1 / (1 - rate)])
    assert (first == 0).mean() == pytest.approx(rate, abs=0.005)
    for other in (second, *(np.roll(first, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


def test_dropout_mask_depends_only_on_row_seed():
    x, seeds = jnp.ones((4, 5, 6)), jnp.arange(4, dtype=jnp.uint32)
    np.testing.assert_array_equal(dropout(x, 0.5, seeds, 3)[2:], dropout(x[2:], 0.5, seeds[2:], 3))


@pytest.mark.parametrize(("item_count", "k"), [(7, 7), (300, 16), (9001, 16), (2048, 5), (2079, 5)])
def test_top_k_matches_stable_sort(item_count, k):
    rng = np.random.default_rng(item_count)
    scores = rng.integers(0, [[3], [50], [10**6]], (3, item_count)).astype(np.float32)
    scores[1, rng.random(item_count) < 0.5] = -np.inf
    best, actual = jax.jit(top_k.top_k, static_argnums=1)(scores, k)
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(best, np.take_along_axis(scores, expected, axis=1))
    np.testing.assert_array_equal([top_k.top_k_numpy(row, k)[1] for row in scores], expected)


def test_top_k_handles_groups_that_span_rows():
    scores = np.tile(np.arange(2079, dtype=np.float32), (5, 1)) * np.float32([[1], [-1], [9], [1], [-9]])
    actual = jax.jit(top_k.top_k, static_argnums=1)(scores, 5)[1]
    np.testing.assert_array_equal(actual, np.argsort(-scores, axis=1)[:, :5])


def test_sharded_top_k():
    scores = np.random.default_rng(0).integers(0, 9, (3, 20)).astype(np.float32)
    top = pmap_over_items(functools.partial(top_k.top_k, k=8, axis_name="items"), 1)
    np.testing.assert_array_equal(
        np.asarray(top(scores.reshape(3, 4, 5))[1])[2], np.argsort(-scores, kind="stable")[:, :8]
    )


def test_ranks_count_ties_against_the_target():
    scores = jnp.array([[3.0, 1.0, 3.0, -jnp.inf, 5.0]])
    assert top_k.compute_ranks(scores, jnp.array([[4, 0, 2, 1, 3, -1]])).tolist() == [[1, 3, 3, 4, 0, 0]]


@pytest.mark.parametrize("convert_inputs", [np.asarray, sparse.csr_array])
def test_ridge_matches_augmented_least_squares(convert_inputs):
    inputs, outputs = sample_normal(40, 7) * (sample_normal(40, 7, seed=1) > 0), sample_normal(40, 3, seed=2)
    expected = np.linalg.lstsq(np.vstack([inputs, 2 * np.eye(7)]), np.vstack([outputs, np.zeros((7, 3))]))[0]
    np.testing.assert_allclose(fit_ridge(convert_inputs(inputs), outputs, 4.0), expected, atol=1e-4)
