"""Distributions from which negative items are sampled on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.data.array_utils import compute_offsets, concatenate_ranges
from jaxrec.data.ragged import Ragged
from jaxrec.ops.random_bits import sample_bits

SAMPLING_STREAM_ID = 1 << 20  # Distinct from the stream ids of dropout, which uses the same seeds.
MAX_ITEMS_PER_SAMPLE = 8  # For deduplication, which makes a pass over all items.
CAPACITY_STDDEVS = 5


class AliasTable(NamedTuple):
    """Walker's alias method: pick an item uniformly, then accept it with some probability or take its alias."""

    acceptance: Any  # float32 [I]
    alias: Any  # int32 [I]

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray) -> Self:
        """Builds the table for [I] `probabilities`.

        Each underfull item is filled from the current overfull item, which is in turn filled from the next.
        """
        mass = probabilities * len(probabilities)
        is_overfull = mass >= min(1, mass.max())
        underfull, overfull = np.flatnonzero(~is_overfull), np.flatnonzero(is_overfull)
        deficits = np.append(0, np.cumsum(1 - mass[underfull]))
        surpluses = np.cumsum(np.maximum(mass[overfull] - 1, 0))
        acceptance, alias = mass.astype(np.float32), np.empty(len(mass), np.int32)
        alias[underfull] = overfull.take(np.searchsorted(surpluses, deficits[:-1], side="right"), mode="clip")
        covered_deficits = deficits.take(np.searchsorted(deficits, surpluses), mode="clip")
        acceptance[overfull] = 1 - (covered_deficits - surpluses)
        alias[overfull] = np.append(overfull[1:], overfull[-1])
        return cls(acceptance, alias)

    def sample(self, key: Array, count: int) -> Array:
        """Samples [count] items with replacement."""
        return self.sample_from_bits(*sample_bits(jax.random.key_data(key), (count,), SAMPLING_STREAM_ID))

    def sample_from_bits(self, index_bits: Array, acceptance_bits: Array) -> Array:
        """Samples [...] items from two uint32 [...] arrays of random bits."""
        items = bits_to_index(index_bits, len(self.acceptance))
        return jnp.where(bits_to_uniform(acceptance_bits) < self.acceptance[items], items, self.alias[items])


def compute_popularity_distribution(counts: np.ndarray, exponent: float) -> np.ndarray:
    """Returns probabilities proportional to `counts ** exponent`, and 0 where the count is 0."""
    weights = np.where(counts > 0, counts.astype(np.float64) ** exponent, 0)
    return weights / weights.sum()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class UserItems:
    """Each user's distinct items, sorted, in a form from which unseen items can be sampled.

    Attributes:
        offsets: int32 [U + 1] start of each user's entries in `gaps`.
        gaps: int32 [pairs + 1] number of unseen items below each item: the item minus its position in the
            user's list. The last entry is padding, since an empty array cannot be indexed.
        item_count: The size of the catalogue.
        max_length: The largest number of items of one user.
    """

    offsets: Any
    gaps: Any
    item_count: int = field(metadata={"static": True})
    max_length: int = field(metadata={"static": True})

    @classmethod
    def from_histories(cls, histories: Ragged, item_count: int) -> Self:
        """Builds the sets of the items in each row of `histories`."""
        distinct = histories.distinct()
        offsets = np.append(0, distinct.stops)
        gaps = np.append(distinct.values - concatenate_ranges(0, distinct.lengths), 0)
        return cls(offsets.astype(np.int32), gaps.astype(np.int32), item_count, int(distinct.lengths.max()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenates the users of `parts`, which share one catalogue."""
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        gaps = np.concatenate([*(part.gaps[:-1] for part in parts), np.zeros(1, np.int32)])
        return cls(compute_offsets(lengths).astype(np.int32), gaps, parts[0].item_count, int(lengths.max()))

    @property
    def pair_count(self) -> int:
        """The number of (user, item) pairs."""
        return len(self.gaps) - 1

    def count_items(self, users: Array) -> Array:
        """Returns the number of items of each of `users`, and 0 for the user -1."""
        return jnp.where(users < 0, 0, self.offsets[users + 1] - self.offsets[users])

    def get_items(self, users: Array, positions: Array) -> Array:
        """Returns the item at each of `positions` in its user's sorted list."""
        return self.gaps[self.offsets[users] + positions] + positions

    def count_items_below(self, users: Array, items: Array) -> Array:
        """Returns how many of each user's items are below the corresponding entry of `items`."""
        return self._bisect(users, lambda gaps, positions: gaps + positions < items, items)

    def sample_unseen(self, users: Array, seeds: Array, count: int) -> Array:
        """Samples [B, count] items uniformly from those that each of [B] `users` lacks; -1 if there are none.

        The r-th unseen item is r plus the number of the user's items with at most r gaps below them, so no
        sample is ever rejected.
        """
        users = users[:, None]
        unseen_counts = self.item_count - self.count_items(users)
        ranks = bits_to_index(sample_bits(seeds, (count,), SAMPLING_STREAM_ID), unseen_counts)
        seen_below = self._bisect(users, lambda gaps, _: gaps <= ranks, ranks)
        return jnp.where((users >= 0) & (unseen_counts > 0), ranks + seen_below, -1)

    def _bisect(self, users: Array, predicate: Callable[[Array, Array], Array], template: Array) -> Array:
        """Returns the length of the prefix of each user's list for which `predicate(gaps, positions)` is true."""
        starts, list_lengths = self.offsets[users], self.count_items(users)

        def extend_prefix(prefix_lengths: Array, stride: Array) -> tuple[Array, None]:
            last = prefix_lengths + stride - 1
            is_in_prefix = (last < list_lengths) & predicate(self.gaps[starts + last], last)
            return jnp.where(is_in_prefix, last + 1, prefix_lengths), None

        def search(unroll: bool) -> Array:
            strides = 1 << jnp.arange(self.max_length.bit_length())[::-1]
            return jax.lax.scan(extend_prefix, jnp.zeros_like(template), strides, unroll=unroll)[0]

        # An accelerator would launch three kernels for each iteration of a loop.
        return jax.lax.platform_dependent(cpu=lambda: search(False), default=lambda: search(True))


def sample_distinct(bits: Array, limits: Array) -> Array:
    """Samples [B, N] distinct integers below [B, 1] `limits` from [B, N] random `bits`, by Floyd's algorithm.

    A row whose limit is below N has all its integers, padded with -1.
    """
    count, samples = bits.shape[1], jnp.full(bits.shape, -1)
    for step in range(count):
        maximum = jnp.maximum(limits[:, 0] - count, 0) + step
        sample = bits_to_index(bits[:, step], maximum + 1)
        sample = jnp.where((samples == sample[:, None]).any(axis=1), maximum, sample)
        samples = samples.at[:, step].set(jnp.where(maximum < limits[:, 0], sample, -1))
    return samples


def sample_other_items(targets: Array, seeds: Array, count: int, item_count: int) -> Array:
    """Samples [B, count] items uniformly from all but each of [B] `targets`; -1 if there are none."""
    samples = bits_to_index(sample_bits(seeds, (count,), SAMPLING_STREAM_ID), item_count - 1)
    return jnp.where((targets[:, None] >= 0) & (item_count > 1), samples + (samples >= targets[:, None]), -1)


def estimate_capacity(probabilities: np.ndarray, sample_count: int) -> int:
    """Returns a bound on the distinct items among `sample_count` samples that fails once in millions of steps.

    Returns `sample_count` itself if too few samples repeat for deduplication to be faster.
    """
    if len(probabilities) > MAX_ITEMS_PER_SAMPLE * sample_count:
        return sample_count
    inclusion = 1 - (1 - probabilities) ** sample_count
    bound = inclusion.sum() + CAPACITY_STDDEVS * np.sqrt(np.sum(inclusion * (1 - inclusion)))
    capacity = 32 * int(bound // 32 + 1)
    return capacity if capacity < 0.9 * sample_count else sample_count


def deduplicate_samples(samples: Array, item_count: int, capacity: int) -> tuple[Array, Array]:
    """Returns the [capacity] distinct items of [N] `samples`, padded with -1, and their counts.

    A loss then scores each item once. If `capacity` is N, returns `samples` unchanged, with counts of 1.
    """
    if capacity == len(samples):
        return samples, jnp.ones(capacity)
    slots = jnp.zeros(item_count, jnp.int32).at[samples].set(1).cumsum()[samples] - 1
    items = jnp.full(capacity, -1).at[slots].set(samples, mode="drop")
    return items, jnp.zeros(capacity).at[slots].add(1, mode="drop")


def bits_to_index(bits: Array, limit: Array | int) -> Array:
    """Converts uint32 random `bits` to int32 values in [0, limit), or to 0 if `limit` is 0."""
    return (bits % jnp.maximum(limit, 1).astype(jnp.uint32)).astype(jnp.int32)


def bits_to_uniform(bits: Array) -> Array:
    """Converts uint32 random `bits` to floats in [0, 1)."""
    return (bits >> 8) * 2.0**-24
