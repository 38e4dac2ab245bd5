"""The negative samplers against their documented distributions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_follows_distribution, sample_normal

from jaxrec.data.ragged import Ragged
from jaxrec.objectives.negatives import (
    AdaptiveSampler,
    DynamicSampler,
    ObservedItems,
    Pairs,
    PopularitySampler,
    RankWeightedSampler,
    StatefulSampler,
    StaticSampler,
    UniformSampler,
)

ITEM_COUNT, PAIR_COUNT = 9, 1 << 15
SEEDS = jax.random.bits(jax.random.key(0), (PAIR_COUNT,))
OBSERVED_ROWS = [[2, 5, 8], range(ITEM_COUNT), [0, 1, 2, 3, 5, 6, 7, 8]]
IS_UNOBSERVED = ~np.isin(np.arange(ITEM_COUNT), OBSERVED_ROWS[0])
COUNTS = np.array([3, 40, 7, 1, 12, 90, 2, 25, 5])
VECTORS, QUERY = sample_normal(ITEM_COUNT, 3), np.array([0.5, -1.5, 1], np.float32)
SCORES = VECTORS @ QUERY
SAMPLERS = [
    UniformSampler(),
    PopularitySampler(1),
    StaticSampler(0.3),
    DynamicSampler(4),
    DynamicSampler(8, 0.5),
    RankWeightedSampler(8, 99),
    AdaptiveSampler(0.5),
]


def run_sampler(sampler, row_id=0, group_size=1, vectors=VECTORS, query=QUERY):
    """Returns the negatives and weights for `PAIR_COUNT` copies of the pair (`row_id`, item 2)."""

    @jax.jit
    def sample(observed, tables, vectors):
        row_ids, items = jnp.full(PAIR_COUNT, row_id), jnp.full(PAIR_COUNT, 2)
        queries = jnp.tile(query, (PAIR_COUNT, 1))
        state = sampler.compute_state(vectors) if isinstance(sampler, StatefulSampler) else None
        return sampler(
            Pairs(row_ids, items, SEEDS, queries, vectors.__getitem__, observed, tables, state, group_size)
        )

    observed = ObservedItems.from_rows(Ragged.from_rows(OBSERVED_ROWS), ITEM_COUNT)
    return jax.device_get(sample(observed, sampler.prepare(COUNTS), vectors))


def sample_valid_negatives(sampler, **arguments):
    negatives = run_sampler(sampler, **arguments)[0]
    return negatives[negatives >= 0]


def compute_ranks(values):
    return np.argsort(np.argsort(-values))


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (UniformSampler(), 1.0),
        (PopularitySampler(0.75), COUNTS**0.75),
        (StaticSampler(0.3), np.exp(-(compute_ranks(COUNTS) + 1) / (ITEM_COUNT * 0.3))),
        (StaticSampler(1e4), 1.0),
        (DynamicSampler(1), 1.0),
    ],
    ids=str,
)
def test_sampler_matches_distribution_over_unobserved_items(sampler, weights):
    assert_follows_distribution(sample_valid_negatives(sampler), weights * IS_UNOBSERVED)


def test_static_probabilities_do_not_underflow():
    assert StaticSampler(1e-9).compute_probabilities(COUNTS).tolist() == (COUNTS == 90).tolist()


@pytest.mark.parametrize("rho", [0, 0.001, 0.2, 1])
def test_dynamic_sampler_selects_by_rank_among_candidates(rho):
    expected = np.zeros(ITEM_COUNT)
    for candidates in itertools.product(range(ITEM_COUNT), repeat=4):
        if ranked := sorted(
            (item for item in candidates if IS_UNOBSERVED[item]), key=lambda item: -SCORES[item]
        ):
            weights = np.exp(-np.arange(len(ranked)) / (len(ranked) * max(rho, 1e-9)))
            np.add.at(expected, ranked, weights / weights.sum())
    assert_follows_distribution(sample_valid_negatives(DynamicSampler(4, rho)), expected)
    # Pairs that share candidates are not independent, so use one pair of each group of four.
    negatives = run_sampler(DynamicSampler(4, rho), group_size=128)[0][1::4]
    assert_follows_distribution(negatives[negatives >= 0], expected)


def test_rank_weighted_sampler_selects_first_violator_and_weights_by_draw_count():
    margin = SCORES[2] - np.sort(SCORES[IS_UNOBSERVED])[-3:-1].mean()
    is_violator = IS_UNOBSERVED & (SCORES[2] - margin < SCORES)
    negatives, weights = run_sampler(RankWeightedSampler(128, float(margin)))
    assert_follows_distribution(negatives, 1.0 * is_violator)

    harmonic_numbers = np.append(0, np.cumsum(1 / np.arange(1, ITEM_COUNT)))
    draw_counts, probability = np.arange(1, 200), is_violator.sum() / IS_UNOBSERVED.sum()
    draw_probabilities = probability * (1 - probability) ** (draw_counts - 1)
    expected = np.bincount((IS_UNOBSERVED.sum() - 1) // draw_counts, draw_probabilities, ITEM_COUNT)
    estimated_ranks = np.abs(weights[:, None] - harmonic_numbers / harmonic_numbers[-1]).argmin(axis=1)
    np.testing.assert_allclose(weights, harmonic_numbers[estimated_ranks] / harmonic_numbers[-1], atol=1e-5)
    assert_follows_distribution(estimated_ranks, expected)


def test_rank_weighted_sampler_returns_no_negative_without_violator():
    assert set(run_sampler(RankWeightedSampler(16, -99))[0]) == {-1}


@pytest.mark.parametrize(
    ("vectors", "query"),
    [(VECTORS, QUERY), (VECTORS[:, :1], -QUERY[:1])],
    ids=["three factors", "one factor"],
)
def test_adaptive_sampler_draws_factor_then_rank(vectors, query):
    """With one factor, the rank on the factor is the rank by score."""
    expected = sum(
        abs(weight) * factor.std() * np.exp(-compute_ranks(weight * factor) / (0.25 * ITEM_COUNT))
        for weight, factor in zip(query, vectors.T, strict=True)
    )
    negatives = sample_valid_negatives(AdaptiveSampler(0.25), vectors=vectors, query=query)
    assert_follows_distribution(negatives, expected * IS_UNOBSERVED)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_sampler_never_returns_observed_item(sampler):
    negatives, weights = run_sampler(sampler, row_id=1, group_size=8)
    assert set(negatives) == {-1}
    assert np.isfinite(weights).all()
    assert set(sample_valid_negatives(sampler, row_id=2, group_size=8)) == {4}
