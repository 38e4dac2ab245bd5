"""Kernels of the recurrent, convolutional and sampled models against reference implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_follows_distribution, assert_trees_close, sample_normal

from jaxrec.data.ragged import Ragged
from jaxrec.distributed.hardware import Hardware
from jaxrec.objectives.distributions import (
    AliasTable,
    UserItems,
    compute_popularity_distribution,
    sample_other_items,
)
from jaxrec.objectives.softmax_losses import compute_sampled_cross_entropy, compute_softmax_cross_entropy
from jaxrec.ops.recurrence import op as recurrence
from jaxrec.ops.sliding_window import convolve_by_matmul
from jaxrec.ops.sparse_optimizers import SparseRowOptimizer, TableState

SEEDS = jax.random.bits(jax.random.key(0), (4000,))


def compute_value_and_gradients(function, *arrays):
    value, pull_back = jax.vjp(function, *arrays)
    return value, pull_back(sample_normal(*value.shape, seed=9))


@pytest.mark.parametrize("length", [1, 2, 7])
def test_linear_recurrence_matches_python_loop(length):
    def loop(decay, x):
        states = [x[:, 0]]
        for t in range(1, length):
            states.append(decay[:, t] * states[-1] + x[:, t])
        return jnp.stack(states, axis=1)

    arrays = sample_normal(2, length, 3), sample_normal(2, length, 3, seed=1)
    assert_trees_close(
        *(compute_value_and_gradients(f, *arrays) for f in (recurrence.linear_recurrence, loop))
    )
    for reverse in (False, True):
        assert_trees_close(
            recurrence.scan_associatively(*arrays, reverse), recurrence.scan_sequentially(*arrays, reverse)
        )


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 50), (2, 83, 13)])
def test_fused_recurrence_matches_float64_autodiff(hopper, shape):
    rng = np.random.default_rng(0)
    decay = np.float32(rng.random(shape) * (rng.random((*shape[:2], 1)) > 0.1))
    x = 100 * sample_normal(*shape)
    actual = compute_value_and_gradients(
        jax.jit(lambda *arrays: recurrence.linear_recurrence(*arrays, "hopper")), decay, x
    )
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        h, pull_back = jax.vjp(
            lambda *arrays: recurrence.scan_sequentially(*arrays, False), *np.float64([decay, x])
        )
        expected = jax.device_get((h, pull_back(np.float64(sample_normal(*shape, seed=9)))))
    assert_trees_close(actual, expected, 1e-4)


@pytest.mark.parametrize(("length", "height", "starts"), [(1, 1, 1), (5, 2, 4), (19, 7, 15), (30, 30, 4)])
def test_sliding_product_matches_lax_convolution(length, height, starts):
    def conv(x, kernel):
        padding = [(0, starts + height - 1 - length)]
        return jax.lax.conv_general_dilated(x, kernel, (1,), padding, None, None, ("NWC", "WIO", "NWC"))

    arrays = sample_normal(2, length, 3), sample_normal(height, 3, 4, seed=1)
    fast = jax.jit(lambda x, kernel: convolve_by_matmul(x, kernel, starts))
    assert_trees_close(*(compute_value_and_gradients(f, *arrays) for f in (fast, conv)), 1e-4)


@pytest.mark.parametrize("optimizer", [optax.adamw(0.1, weight_decay=0.5), optax.sgd(0.1, momentum=0.9)])
def test_sparse_update_matches_dense_update_and_preserves_other_rows(optimizer):
    rng, rows = np.random.default_rng(0), jnp.asarray(sample_normal(9, 3))
    table = TableState(rows, optimizer.init(rows), jnp.zeros(9, jnp.int32))
    update = jax.jit(SparseRowOptimizer(optimizer).update)
    for step in range(6):
        indices, gradients = rng.integers(-1, 9, 7), sample_normal(7, 3, seed=step)
        dense, is_read = np.zeros((10, 3), np.float32), np.isin(np.arange(9), indices)
        np.add.at(dense, indices, gradients)
        updates, state = optimizer.update(dense[:9], table.optimizer, table.rows)
        before, table = table, update(table, indices, gradients)
        trees = before[:2], table[:2], (before.rows + updates, state)
        for old, new, expected in zip(*map(jax.tree.leaves, trees), strict=True):
            np.testing.assert_allclose(
                new[is_read] if new.ndim else new, expected[is_read] if new.ndim else expected, atol=1e-6
            )
            if new.ndim:
                np.testing.assert_array_equal(new[~is_read], old[~is_read])


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 4])
@pytest.mark.parametrize("seed", range(8))
def test_alias_table_encodes_its_probabilities(seed, exponent):
    rng = np.random.default_rng(seed)
    probabilities = compute_popularity_distribution(
        np.append(rng.zipf(1.5, rng.integers(0, 300)) - 1, 1), exponent
    )
    keep, alias = AliasTable.from_probabilities(probabilities)
    np.testing.assert_allclose(
        (keep + np.bincount(alias, 1 - keep, len(probabilities))) / len(probabilities),
        probabilities,
        atol=1e-7,
    )


def test_negatives_follow_popularity_distribution():
    counts = np.array([50, 0, 1, 7, 7, 400, 2])
    table = jax.device_put(AliasTable.from_probabilities(compute_popularity_distribution(counts, 0.75)))
    assert_follows_distribution(table.sample(jax.random.key(1), 50_000), counts**0.75)


def test_unseen_negatives_are_uniform_over_unobserved_items():
    histories = [[0, 1, 7, 1], [], [8, 3], [0, 1, 2, 3, 4, 6, 7, 8], range(9)]
    user_items = jax.device_put(UserItems.from_histories(Ragged.from_rows(histories), 9))
    user_samples = [
        user_items.sample_unseen(np.full(len(SEEDS), user), SEEDS, 3) for user in (0, 1, 2, 3, 4, -1)
    ]
    for history, samples in zip(histories[:3], user_samples, strict=False):
        assert_follows_distribution(samples, 1.0 * ~np.isin(np.arange(9), history))
    assert [np.unique(samples).tolist() for samples in user_samples[3:]] == [[5], [-1], [-1]]


@pytest.mark.parametrize("target", [0, 2, 4])
def test_other_negatives_are_uniform_over_all_but_the_target(target):
    assert_follows_distribution(
        sample_other_items(np.full(len(SEEDS), target), SEEDS, 3, 5), 1.0 * (np.arange(5) != target)
    )


@pytest.mark.parametrize("tile", [1 << 20, 40], ids=["unchunked", "chunked"])
def test_sampled_softmax_over_all_items_matches_full_softmax(tile):
    rng = np.random.default_rng(0)
    targets = rng.integers(-1, 9, (11, 3))
    weights = np.float32(rng.random((11, 3)) * (targets >= 0))
    samples, hardware = np.tile(np.arange(9), 2), type("Small", (Hardware,), {"tile": tile})()

    def sampled(hidden, table, bias):
        logits = (hidden[:, None] * table[targets]).sum(axis=-1) + bias[targets]
        return compute_sampled_cross_entropy(
            hidden, targets, logits, weights, samples, table[samples], bias[samples] - np.log(2), hardware
        )

    def full(*arrays):
        return compute_softmax_cross_entropy(*arrays, targets, weights)

    arrays = sample_normal(11, 4), sample_normal(9, 4, seed=1), sample_normal(9, seed=2)
    assert_trees_close(*(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*arrays) for f in (sampled, full)), 1e-4)
