"""Negative samplers of the pairwise models. No sampler returns an observed item.

Shapes: B pairs, I items, K vector width, N candidates per pair.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma

from jaxrec.data.ragged import Ragged
from jaxrec.objectives.distributions import (
    SAMPLING_STREAM_ID,
    AliasTable,
    UserItems,
    bits_to_index,
    bits_to_uniform,
    compute_popularity_distribution,
)
from jaxrec.ops.bucketed_matrix import take
from jaxrec.ops.cuckoo_hash import HashSets
from jaxrec.ops.random_bits import sample_bits

MAX_DRAWS = 8  # Per pair, in rejection sampling.
# A uniform float has 24 random bits, so a rank drawn in proportion to exp(-rank / scale) is below this * scale.
MAX_RANK_PER_SCALE = 24 * math.log(2)


class ObservedItems(NamedTuple):
    """The observed items of each row, as sorted `lists` for sampling and as hash `sets` for membership tests."""

    lists: UserItems
    sets: HashSets

    @classmethod
    def from_rows(cls, rows: Ragged, item_count: int) -> Self:
        """Builds both representations from the item indices of each row."""
        return cls(UserItems.from_histories(rows, item_count), HashSets.from_ragged(rows))


@dataclass(frozen=True)
class Pairs:
    """A batch of B observed pairs, for each of which a sampler draws a negative item.

    Attributes:
        row_ids: int32 [B], each pair's row of `observed`: a user, or a user in a context.
        items: int32 [B], the observed items.
        seeds: uint32 [B], one random seed per pair.
        queries: float32 [B, K]. A score is the dot product of a query and an item vector.
        get_item_vectors: Maps [...] item indices to their current [..., K] vectors.
        observed: The items that must not be drawn.
        tables: The result of `Sampler.prepare`.
        sampler_state: The latest result of `StatefulSampler.compute_state`.
        group_size: The number of consecutive pairs that are on one device, for any device count.
    """

    row_ids: Array
    items: Array
    seeds: Array
    queries: Array
    get_item_vectors: Callable[[Array], Array]
    observed: ObservedItems
    tables: Any = None
    sampler_state: Any = None
    group_size: int = 1

    def bits(self, count: int, stream_id: int = 0) -> Array:
        """Returns uint32 [B, count] random bits. Different values of `stream_id` give independent bits."""
        return sample_bits(self.seeds, (count,), stream_id)

    def unobserved(self, count: int) -> Array:
        """Returns [B, count] items drawn uniformly from each row's unobserved items, or -1 if it has none."""
        return self.observed.lists.sample_unseen(self.row_ids, self.seeds, count)

    def sample_observed(self) -> Array:
        """Returns [B] items drawn uniformly from each row's observed items, which include the pair's item."""
        lists, bits = self.observed.lists, self.bits(1, stream_id=1)[:, 0]
        return lists.get_items(self.row_ids, bits_to_index(bits, lists.count_items(self.row_ids)))

    def find_first_unobserved(self, candidates: Array) -> Array:
        """Rejects observed candidates.

        Args:
            candidates: [B, N] item indices, padded with -1.

        Returns:
            [B], the first unobserved candidate of each pair, or -1 if there is none.
        """
        is_unobserved = ~self.observed.sets.contains(self.row_ids[:, None], jnp.maximum(candidates, 0))
        return _select_first(candidates, is_unobserved & (candidates >= 0))[0]

    def score(self, items: Array) -> Array:
        """Returns the [B, N] scores of [B, N] `items` under the current parameters."""
        return jnp.einsum("bk,bnk->bn", self.queries, self.get_item_vectors(items))

    def sample_shared_candidates(self, count: int) -> tuple[Array, Array]:
        """Draws uniform candidates for G groups of consecutive pairs, and scores them.

        Sharing candidates makes scoring a matrix product instead of one table lookup per score.

        Args:
            count: The number of candidates per group.

        Returns:
            The [G, 1, count] items and their [G, B / G, count] scores. An observed item scores -inf.
        """
        group_size = math.gcd(self.group_size, 1 << (count - 1).bit_length())
        bits = sample_bits(self.seeds[::group_size], (count,), SAMPLING_STREAM_ID + 1)
        items = bits_to_index(bits, self.observed.lists.item_count)
        queries = self.queries.reshape(len(items), group_size, -1)
        scores = jnp.einsum("gbk,gnk->gbn", queries, self.get_item_vectors(items))
        is_observed = self.observed.sets.contains(self.row_ids.reshape(-1, group_size, 1), items[:, None])
        return items[:, None], jnp.where(is_observed, -jnp.inf, scores)


class Sampler(ABC):
    """Draws one negative item for each observed pair. `Pairwise.negatives` returns an instance."""

    @abstractmethod
    def __call__(self, pairs: Pairs) -> tuple[Array, Array | float]:
        """Draws the negatives. It is traced under `jax.jit`, and no gradient passes through it.

        Args:
            pairs: A batch of B observed pairs.

        Returns:
            The [B] negative items, with -1 where none was found, and their loss weights: [B] or a scalar.
        """

    def prepare(self, counts: np.ndarray) -> Any:
        """Precomputes constants on the host, once per training set.

        Args:
            counts: [I], the number of observed pairs of each item.

        Returns:
            A pytree of arrays, which the sampler receives as `Pairs.tables`.
        """
        return None


class StatefulSampler(Sampler):
    """A sampler with a state derived from all item vectors. The state is recomputed every I ln I draws."""

    @abstractmethod
    def compute_state(self, item_vectors: Array) -> Any:
        """Maps the [I, K] `item_vectors` to a pytree, which the sampler receives as `Pairs.sampler_state`."""


@dataclass(frozen=True)
class UniformSampler(Sampler):
    """Draws uniformly from the unobserved items."""

    def __call__(self, pairs: Pairs) -> tuple[Array, float]:
        return pairs.unobserved(1)[:, 0], 1.0


class RejectionSampler(Sampler):
    """Draws from a fixed distribution, and rejects observed items. After `MAX_DRAWS` rejections it returns -1."""

    @abstractmethod
    def compute_probabilities(self, counts: np.ndarray) -> np.ndarray:
        """Maps the [I] numbers of observed pairs to [I] sampling probabilities."""

    def prepare(self, counts: np.ndarray) -> AliasTable:
        return AliasTable.from_probabilities(self.compute_probabilities(counts))

    def __call__(self, pairs: Pairs) -> tuple[Array, float]:
        alias_table: AliasTable = pairs.tables
        candidates = alias_table.sample_from_bits(pairs.bits(MAX_DRAWS), pairs.bits(MAX_DRAWS, 1))
        return pairs.find_first_unobserved(candidates), 1.0


@dataclass(frozen=True)
class PopularitySampler(RejectionSampler):
    """Draws an item in proportion to its count to the power `exponent` (Rendle and Freudenthaler, WSDM 2014)."""

    exponent: float

    def compute_probabilities(self, counts: np.ndarray) -> np.ndarray:
        return compute_popularity_distribution(counts, self.exponent)


@dataclass(frozen=True)
class StaticSampler(RejectionSampler):
    """LambdaFM-S: draws the item of popularity rank r in proportion to exp(-r / (rho I))."""

    rho: float

    def compute_probabilities(self, counts: np.ndarray) -> np.ndarray:
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        weights = np.exp(-ranks / (self.rho * len(counts)))
        return weights / weights.sum()


@dataclass(frozen=True)
class DynamicSampler(Sampler):
    """LambdaFM-D: of m unobserved candidates, draws that of score rank r in proportion to exp(-r / (rho m))."""

    candidate_count: int
    rho: float = 0.0

    def __call__(self, pairs: Pairs) -> tuple[Array, float]:
        items, scores = pairs.sample_shared_candidates(self.candidate_count)
        rank_count = _count_reachable_ranks(self.rho, self.candidate_count)
        if rank_count <= 1:
            selected_scores = scores.max(axis=-1, keepdims=True)
        else:
            valid_counts = jnp.maximum((scores > -jnp.inf).sum(axis=-1, keepdims=True), 1)
            bits = pairs.bits(1).reshape(valid_counts.shape)
            ranks = _sample_rank(bits, self.rho * valid_counts, jnp.minimum(valid_counts, rank_count))
            top_scores = lax.optimization_barrier(lax.top_k(scores, rank_count)[0])
            selected_scores = jnp.take_along_axis(top_scores, ranks, axis=-1)
        is_selected = (scores == selected_scores) & (selected_scores > -jnp.inf)
        return jnp.where(is_selected, items, -1).max(axis=-1).ravel(), 1.0


@dataclass(frozen=True)
class RankWeightedSampler(Sampler):
    """LambdaFM-W: takes the first candidate whose score exceeds the observed item's score minus `margin`.

    Fewer draws imply a worse rank of the observed item, so the pair gets a larger weight (Weston et al., 2011).
    """

    candidate_count: int
    margin: float

    def __call__(self, pairs: Pairs) -> tuple[Array, Array]:
        items, scores = pairs.sample_shared_candidates(self.candidate_count)
        positive_scores = pairs.score(pairs.items[:, None]).reshape(len(items), -1, 1)
        negatives, positions = _select_first(items, scores > positive_scores - self.margin)
        is_drawn = (scores > -jnp.inf) & (jnp.arange(self.candidate_count) <= positions)
        lists, draw_counts = pairs.observed.lists, jnp.maximum(is_drawn.sum(axis=-1).ravel(), 1)
        ranks = jnp.maximum(lists.item_count - lists.count_items(pairs.row_ids) - 1, 0) // draw_counts
        max_rank = max(lists.item_count - 1, 1)
        return negatives, _compute_harmonic_number(ranks) / _compute_harmonic_number(max_rank)


@dataclass(frozen=True)
class AdaptiveSampler(StatefulSampler):
    """Draws a factor, and then an item that ranks high on that factor (Rendle and Freudenthaler, WSDM 2014).

    A factor is drawn in proportion to its standard deviation times the query's absolute value on it. Rank r is
    drawn in proportion to exp(-r / (rho I)).
    """

    rho: float

    def compute_state(self, item_vectors: Array) -> tuple[Array, Array]:
        """Returns the [2, K, R] top items of each factor, descending and ascending, and the [K] deviations."""
        rank_count = _count_reachable_ranks(self.rho, len(item_vectors))
        rankings = lax.top_k(jnp.stack([item_vectors.T, -item_vectors.T]), rank_count)[1]
        return rankings, item_vectors.std(axis=0)

    def __call__(self, pairs: Pairs) -> tuple[Array, float]:
        rankings, stddevs = pairs.sampler_state
        _, factor_count, rank_count = rankings.shape
        cumulative_weights = (jnp.abs(pairs.queries) * stddevs) @ np.tri(factor_count, dtype=np.float32).T
        thresholds = bits_to_uniform(pairs.bits(MAX_DRAWS)) * cumulative_weights[:, -1:]
        factors = (cumulative_weights[:, None] <= thresholds[..., None]).sum(axis=2)
        factors = jnp.minimum(factors, factor_count - 1)
        is_ascending = jnp.take_along_axis(pairs.queries, factors, axis=1) < 0
        ranks = _sample_rank(pairs.bits(MAX_DRAWS, 1), self.rho * pairs.observed.lists.item_count, rank_count)
        candidates = take(rankings.ravel(), (is_ascending * factor_count + factors) * rank_count + ranks)
        return pairs.find_first_unobserved(candidates), 1.0


def _count_reachable_ranks(rho: float, item_count: int) -> int:
    return min(item_count, math.ceil(MAX_RANK_PER_SCALE * rho * item_count))


def _sample_rank(bits: Array, scale: Array | float, rank_count: Array | int) -> Array:
    """Draws a rank r in [0, rank_count) in proportion to exp(-r / scale)."""
    ranks = -scale * jnp.log1p(bits_to_uniform(bits) * jnp.expm1(-rank_count / scale))
    return jnp.minimum(ranks.astype(jnp.int32), rank_count - 1)


def _select_first(items: Array, mask: Array) -> tuple[Array, Array]:
    """Returns the first items where `mask` [..., N] holds, flat (or -1), and their [..., 1] positions (or N)."""
    count = items.shape[-1]
    positions = jnp.where(mask, jnp.arange(count), count).min(axis=-1, keepdims=True)
    return jnp.take_along_axis(items, positions, axis=-1, mode="fill", fill_value=-1).ravel(), positions


def _compute_harmonic_number(n: Array | int) -> Array:
    return jnp.where(n > 0, digamma(n + 1.0) + np.euler_gamma, 0)
