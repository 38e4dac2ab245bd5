"""The set, sampling, pooling and optimiser primitives of the pairwise objective against NumPy references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_follows_distribution, sample_normal
from scipy import sparse

from jaxrec.data.ragged import Ragged
from jaxrec.objectives.distributions import UserItems, sample_distinct
from jaxrec.ops.cuckoo_hash import HashSets
from jaxrec.ops.feature_pooling import PaddedFeatures, compute_fm_terms
from jaxrec.ops.sparse_optimizers import RowAdagrad, TableState


@pytest.mark.parametrize(("seed", "id_stride"), list(enumerate((1, 64, 65_536, 4_000_003))))
def test_hash_sets_contain_exactly_their_items(seed, id_stride):
    rng = np.random.default_rng(seed)
    is_member = rng.random((3000, 500)) < rng.random((3000, 1)) ** 8
    ids = np.arange(500, dtype=np.int32) * id_stride
    sets = HashSets.from_ragged(Ragged.from_rows([ids[row] for row in is_member]))
    np.testing.assert_array_equal(sets.contains(np.arange(3000)[:, None], ids[None]), is_member)
    assert len(sets.slots) < 5 * is_member.sum() + 3000


def test_item_position_matches_searchsorted():
    item_count = 9
    rows = [[2, 5, 8], range(item_count), [0, 1, 2, 3, 5, 6, 7, 8]]
    lists: UserItems = jax.device_put(UserItems.from_histories(Ragged.from_rows(rows), item_count))
    for user, items in enumerate(rows):
        positions = lists.count_items_below(jnp.full(item_count, user), jnp.arange(item_count))
        np.testing.assert_array_equal(positions, np.searchsorted(items, np.arange(item_count)))


@pytest.mark.parametrize("limit", [0, 2, 3, 5])
def test_sample_distinct_is_uniform_over_subsets(limit):
    samples = np.asarray(
        sample_distinct(jax.random.bits(jax.random.key(1), (4000, 3)), np.full((4000, 1), limit))
    )
    subset_masks = np.where(samples < 0, 0, 2.0**samples).sum(axis=1).astype(int)
    is_possible = np.bitwise_count(np.arange(2**limit)) == min(limit, 3)
    assert (samples >= 0).sum() == 4000 * min(limit, 3)
    if limit > 3:
        assert_follows_distribution(subset_masks, 1.0 * is_possible)
    else:
        assert set(subset_masks) == {2**limit - 1}


def test_fm_terms_include_all_feature_interactions():
    features, table = sample_normal(5, 6) * (sample_normal(5, 6, seed=1) > 0), sample_normal(6, 4, seed=2)
    interactions = np.einsum("ra,rb,ab->r", features, features, np.triu(table[:, :3] @ table[:, :3].T, 1))
    padded: PaddedFeatures = jax.device_put(PaddedFeatures.from_csr(sparse.csr_array(features)))
    indices, values = padded.get_rows(jnp.array([0, 1, 2, 3, 4, -1]))
    sums = compute_fm_terms(
        table[indices], lambda rows, power: (values[..., None] ** power * rows).sum(1), True
    )
    expected = np.column_stack([features @ table[:, :3], features @ table[:, 3] + interactions])
    np.testing.assert_allclose(sums, np.pad(expected, ((0, 1), (0, 0))), atol=1e-5)


def test_row_adagrad_sums_duplicate_updates_and_keeps_other_rows():
    optimizer, expected, accumulators = RowAdagrad(0.1), sample_normal(6, 3), np.zeros(6)
    table = TableState(jnp.array(expected), optimizer.init(expected), None)
    for step, indices in enumerate([[1, 4, 1, -1], [4, 2, 2, 2]]):
        gradients = sample_normal(4, 3, seed=step)
        table = optimizer.update(table, np.array(indices), gradients)
        updates = [(row, gradient) for row, gradient in zip(indices, gradients, strict=True) if row >= 0]
        for row, gradient in updates:
            accumulators[row] += np.mean(gradient**2)
        for row, gradient in updates:
            expected[row] -= 0.1 * gradient / accumulators[row] ** 0.5
    np.testing.assert_allclose(table.rows, expected, atol=1e-6)
    np.testing.assert_array_equal(table.rows[np.array([0, 3, 5])], sample_normal(6, 3)[[0, 3, 5]])
