"""The interface that serving needs from a model, and the optional capabilities that a model can implement."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.columns import MISSING_TIME
from jaxrec.data.features import Features
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.sharded_table import get_local_shard
from jaxrec.types import Params

CandidateScorer = Callable[[Queries], sparse.csr_array]
"""Returns the sparse [Q, I] scores of each query's candidates. No allowed item that it omits scores higher."""

ReferenceScorer = Callable[[Any, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps [P, ...] encoded queries and [P] target items to [P, R] reference item scores and [P] thresholds.

A reference item that scores above the threshold certainly outranks the target. If any item's parameters are not
finite, no threshold is finite, so that nothing is pruned and the ranker detects the error.
"""

ROUNDING_MARGIN = 1e-4  # A threshold's margin for rounding error, relative to the largest possible score.


class ItemScorer(ABC):
    """Scores all items for a batch of queries. Implementations must be hashable, because they key compiled code.

    Attributes:
        name: The name in the registry and in saved models.
        shardable: The parameters that may arrive as sharded tables. `score` then covers only the local items.
        supports_numpy: Whether `encode` needs no device, and `score` maps NumPy arrays to a new NumPy array.
    """

    name: ClassVar[str]
    shardable: ClassVar[tuple[str, ...]] = ()
    supports_numpy: ClassVar[bool] = False

    @abstractmethod
    def encode(self, params: Params, queries: Queries, devices: Devices) -> Any:
        """Computes everything that `score` needs from the queries.

        Args:
            params: The model's parameters.
            queries: Q queries, all of which the model can score.
            devices: The devices to compute on.

        Returns:
            A pytree of arrays whose leading dimension is Q.
        """

    @abstractmethod
    def score(self, params: Params, encoded: Any) -> Array:
        """Scores every item. It must be pure, because it runs under `jax.jit`.

        Args:
            params: The model's parameters.
            encoded: A batch of B rows of the result of `encode`.

        Returns:
            [B, I] scores. Higher is better.
        """

    @property
    def source(self) -> str:
        """The `source` of the recommendations that it produces."""
        return self.name

    @property
    def scores_on_host(self) -> bool:
        """Whether `encode` computes the scores on the host, so that an encoded query has one entry per item."""
        return False

    @property
    def encodes_prefixes_together(self) -> bool:
        """Whether `encode` reads a history once for all its prefixes, which should then be passed in one call."""
        return False

    @property
    def window(self) -> int | None:
        """The number of most recent events of a history that it reads, or None for all."""
        return None

    def place_params(self, params: Params, devices: Devices) -> Params:
        """Returns `params` on the host or on `devices`, as `encode` and `score` expect them."""
        if self.scores_on_host:
            return jax.device_get(params)
        table_names = devices.select_tables_to_shard(params, self.shardable)
        return devices.replicate(devices.split_tables(params, table_names))

    def compute_finiteness_probe(self, scores: Array) -> Array:
        """Reduces [B, I] `scores` to a scalar that is non-finite if any score is NaN or infinite."""
        return scores.sum()

    def decode_incrementally(
        self, params: Params, query: Queries, devices: Devices
    ) -> Generator[Any, Any, None]:
        """Encodes one query incrementally, for autoregressive generation.

        Yields the encoding of `query`. Each [1, 1] item that is sent in is appended to the history, with the
        per-event columns of the last event, and the new encoding is yielded. The first such event happens at the
        time of the request, and the times of later ones are unknown.
        """
        event_indices = np.arange(query.histories.starts[0], query.histories.stops[0])
        items, columns = query.histories.values[event_indices], query.columns.take(event_indices)
        while True:
            window = slice(-(self.window or 0), None)
            items, columns = items[window], columns.take(window)
            query = dataclasses.replace(query, histories=Ragged.from_rows([items]), columns=columns)
            item = yield self.encode(params, query, devices)
            columns = columns.take(np.append(np.arange(len(items)), len(items) - 1))
            if "times" in columns:
                columns["times"][-1:] = MISSING_TIME if query.request_times is None else query.request_times
            items, query = np.append(items, item), dataclasses.replace(query, request_times=None)


@functools.lru_cache(maxsize=32)
def compile_score(scorer: ItemScorer) -> Callable:
    """Returns `jax.jit(scorer.score)`, which equal scorers share."""
    return jax.jit(scorer.score)


def has_history(queries: Queries) -> np.ndarray:
    """Returns a [Q] Boolean mask of the queries whose history is not empty."""
    return queries.histories.lengths > 0


class Stage(NamedTuple):
    """One step of a fallback chain: a scorer, its parameters, and a function that masks the queries it takes."""

    scorer: ItemScorer
    params: Params
    can_score: Callable[[Queries], np.ndarray] = has_history


@dataclass(frozen=True)
class CosineScorer(ItemScorer):
    """Scores items by cosine similarity to a query's single item. "directions" holds [I, D] unit vectors."""

    name = "cosine"
    shardable = ("directions",)

    @classmethod
    def build_stages(cls, vectors: Array) -> list[Stage]:
        """Returns the similarity stages for [I, D] item `vectors`."""
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        return [Stage(cls(), {"directions": np.asarray(vectors) / np.maximum(norms, 1e-30)})]

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        return np.asarray(params["directions"])[queries.histories.flatten()]

    def score(self, params: Params, encoded: Array) -> Array:
        return jnp.matmul(encoded, get_local_shard(params["directions"]).T, precision="highest")


@runtime_checkable
class RatingPredictor(Protocol):
    """A model that can predict ratings.

    `Model.predicts_ratings` says whether it does with its resolved options.
    """

    def predict_ratings(
        self, params: Params, queries: Queries, items: Ragged, devices: Devices
    ) -> np.ndarray:
        """Predicts each query's rating of its row of `items`.

        Args:
            params: The model's parameters.
            queries: Q queries.
            items: Q rows of item indices, P in total. An unknown item is -1.
            devices: The devices to compute on.

        Returns:
            [P] ratings, in the order of `items.flatten()`.
        """


@runtime_checkable
class ItemSimilarity(Protocol):
    """A model that can rank items by their similarity to an item."""

    def build_similarity_stages(self, params: Params) -> list[Stage]:
        """Returns the stages that score a one-item history by similarity; none if there is no such measure."""


@runtime_checkable
class ColdStartItems(Protocol):
    """A model that can score new items by their features, if its `side_information` has "item_features"."""

    def with_new_items(self, params: Params, features: Features, item_count: int, /) -> Params:
        """Returns `params` with one item per row of `features` appended after the first `item_count` items."""


@runtime_checkable
class Deepenable(Protocol):
    """A model that can be initialised from a trained model with fewer blocks."""

    def deepen_params(self, shallow_model: Any, shallow_params: Params, /) -> Params:
        """Returns initial parameters for this model from those of `shallow_model`."""


@runtime_checkable
class CandidateGenerator(Protocol):
    """A scorer that can find the top items without scoring the whole catalogue."""

    def build_candidate_scorer(
        self, params: Params, denied: np.ndarray | None, devices: Devices, /
    ) -> CandidateScorer | None:
        """Returns a function that scores candidates outside the [I] mask `denied`, or None to score all items."""


@runtime_checkable
class RankPruner(Protocol):
    """A scorer that can bound a target's rank from below on the host, by scoring a few reference items."""

    def build_reference_scorer(self, params: Params, reference_items: np.ndarray, /) -> ReferenceScorer:
        """Returns a function that compares targets with the [R] item indices `reference_items`."""


@runtime_checkable
class DeviceEncoder(Protocol):
    """A scorer whose `encode` splits into host preparation and a pure function, so that inputs can be reused."""

    def prepare_encoding(self, queries: Queries, devices: Devices) -> Any:
        """Returns host arrays with a leading device axis for `encode_prepared`, or None if only `encode` works."""

    def encode_prepared(self, params: Params, prepared: Any) -> Any:
        """Returns `encode` of all the prepared queries on every device. Pure, and run under `Devices.map`."""
