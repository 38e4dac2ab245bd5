"""The three-level ranking of SocialBPR and GeoBPR: observed items > related items > all other items."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.pairs import get_ragged_rows
from jaxrec.errors import InputError
from jaxrec.models.pairwise.base import Pairwise
from jaxrec.models.pairwise.objective import Comparison
from jaxrec.objectives.distributions import UserItems
from jaxrec.objectives.negatives import Pairs

MAX_RELATED_PAIRS = 100_000_000
RELATED_PAIRS_CHUNK_SIZE = 1 << 22
SIZE_ESTIMATE_USER_COUNT = 500


class PreferenceLevels(NamedTuple):
    """The related items of each user.

    Attributes:
        related_items: The unobserved items that are related to each user.
        path_counts: For each entry of `related_items`, the number of friends or visited locations that relate it.
        observed_or_related: The items of each user's two upper levels.
        item_neighbours: The neighbours of each item, if the relation is between items.
    """

    related_items: UserItems
    path_counts: Any
    observed_or_related: UserItems
    item_neighbours: UserItems | None = None

    @classmethod
    def from_paths(
        cls, observed: sparse.csr_array, first_hop: sparse.csr_array, second_hop: sparse.csr_array, hint: str
    ) -> Self:
        """Builds the levels from two [U, I] matrices: `observed`, and the path counts `first_hop @ second_hop`."""
        user_count, item_count = observed.shape
        stride = user_count // SIZE_ESTIMATE_USER_COUNT + 1
        estimated_pair_count = (first_hop[::stride] @ second_hop).nnz * stride
        if estimated_pair_count > MAX_RELATED_PAIRS:
            raise InputError(
                f"There are over {MAX_RELATED_PAIRS:,} pairs of a user and a related item. {hint}"
            )
        related_items, path_counts, upper_items = [], [], []
        chunk_size = user_count // (estimated_pair_count // RELATED_PAIRS_CHUNK_SIZE + 1) + 1
        for users in iter_slices(user_count, chunk_size):
            paths, observed_chunk = first_hop[users] @ second_hop, observed[users]
            paths = (paths - paths * observed_chunk).sorted_indices()
            related_items.append(UserItems.from_histories(get_ragged_rows(paths), item_count))
            path_counts.append(paths.data)
            upper_items.append(UserItems.from_histories(get_ragged_rows(paths + observed_chunk), item_count))
        return cls(
            UserItems.concatenate(related_items),
            np.concatenate([*path_counts, np.zeros(1, np.float32)]),
            UserItems.concatenate(upper_items),
        )


@dataclass(frozen=True, kw_only=True)
class ThreeLevelModel(Pairwise):
    """Compares an observed, a related and an unrelated item. A subclass's `prepare` returns `PreferenceLevels`."""

    @abstractmethod
    def sample_related(self, pairs: Pairs, levels: PreferenceLevels) -> Array:
        """Returns [B] positions in each user's `levels.related_items`, or -1 where there is none."""

    def compare(self, pairs: Pairs) -> Comparison:
        """Returns the three items. The weight, 1 / (1 + path count), scales the margin between the first two."""
        levels, users = pairs.tables, pairs.row_ids
        positions = self.sample_related(pairs, levels)
        related = jnp.where(positions < 0, -1, levels.related_items.get_items(users, positions))
        unrelated = levels.observed_or_related.sample_unseen(users, pairs.seeds, 1)[:, 0]
        unrelated = jnp.where(positions < 0, pairs.unobserved(1)[:, 0], unrelated)
        path_counts = levels.path_counts[levels.related_items.offsets[users] + positions]
        return Comparison(jnp.stack([pairs.items, related, unrelated], axis=1), 1 / (1 + path_counts))

    def terms(self, scores: Array, comparison: Comparison) -> Array:
        """Maps [B, 1, 3] scores to [B] losses. A pair without a related item has the loss of BPR."""
        observed, related, unrelated = scores[:, 0].T
        _, has_related, has_unrelated = comparison.items.T >= 0
        upper_losses = has_related * self.margin_loss((observed - related) * comparison.weights)
        lower_margins = jnp.where(has_related, related, observed) - unrelated
        return upper_losses + has_unrelated * self.margin_loss(lower_margins)
