"""Base class of fBGD and iCD: whole-data models whose users and items are sums of feature embeddings."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.batching.length_buckets import Chunking
from jaxrec.data.features import Features
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import item_counts
from jaxrec.data.queries import Queries, Seen
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.models.factorization import design_matrix
from jaxrec.models.factorization.base import FeatureOptions, pad_item_table
from jaxrec.models.factorization.cold_start import build_item_params
from jaxrec.models.factorization.content_prior import ContentPrior
from jaxrec.models.options import AUTO, option
from jaxrec.models.whole_data import weighting
from jaxrec.models.whole_data.base import PopularityWeightedModel
from jaxrec.models.whole_data.sweeps import SweepLearner, choose_chunking, init_factors, place_buckets
from jaxrec.ops.whole_data import Side
from jaxrec.ops.whole_data.scorers import Scorer, ScorerKind
from jaxrec.types import Params

ROWS, ITEMS = 0, 1  # Indices into anything that has one element per side.


class FeatureTables(NamedTuple):
    """The embeddings of the row features and of the item features, and the global bias."""

    rows: Any
    items: Any
    offset: Any


SweepInputs = list[tuple[Side, Any]]
"""Each side's bucketed pairs, and its features from `FeatureFactorModel.prepare_features`."""

SweepState = tuple[FeatureTables, Any]
"""The tables and the solver's state."""


@dataclass(frozen=True, kw_only=True)
class FeatureFactorModel(FeatureOptions, PopularityWeightedModel):
    """A whole-data model whose rows are users in a context. A subclass implements the solver."""

    scorer: ScorerKind = option(
        AUTO,
        "Score function. mf: ids only; svdfeature: sums of feature embeddings, and biases; fm: also interactions "
        "between the features of one side.",
    )
    negative_target: float = option(0.0, "Target score of an unobserved pair.", least=-1, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scorer == "mf" and (self.side_information or self.use_previous):
            raise InputError(
                "`scorer='mf'` uses only ids. For features or context, pass `scorer='svdfeature'` or "
                "`scorer='fm'`."
            )

    @abstractmethod
    def prepare_features(self, matrix: sparse.csr_array | None, row_count: int, chunking: Chunking) -> Any:
        """Converts one side's design `matrix` for `sweep`. None stands for the identity of size `row_count`."""

    def init_solver_state(self, tables: FeatureTables) -> Any:
        """Returns the solver's initial state, as a pytree; None if it has no state."""

    @abstractmethod
    def sweep(
        self, state: SweepState, inputs: SweepInputs, axis_name: str | None
    ) -> tuple[SweepState, Array]:
        """Updates the row table and then the item table. Returns the new state and the loss of `state`."""

    @property
    def scorers(self) -> tuple[Scorer, Scorer]:
        """The maps from feature embeddings to vectors, for the rows and for the items."""
        return Scorer(self.scorer, is_rows=True), Scorer(self.scorer, is_rows=False)

    @property
    def has_biases(self) -> bool:
        """Whether the tables end with a column of linear weights."""
        return self.scorer != "mf"

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        defaults = super().defaults(train, seen)
        has_features = self.use_previous or any(defaults[name] for name in self.get_input_options().values())
        return defaults | {"scorer": "svdfeature" if has_features else "mf"}

    def build_learner(self, train: Interactions, devices: Devices) -> SweepLearner:
        context_rows = design_matrix.build_context_rows(self, train)
        row_matrix, item_matrix, statistics = design_matrix.build_training_matrices(self, train, context_rows)
        pairs, weight_statistics = weighting.weigh_training_pairs(self, train, context_rows.event_rows)
        pairs, pair_count = replace(pairs, negative_target=self.negative_target), len(pairs.weights)
        statistics |= weight_statistics
        statistics["rows_per_event"] = np.array(len(pairs.row_weights) / len(train), np.float32)
        chunking, inputs, init_counts = choose_chunking(devices, self.dim, "gradient"), [], []
        for side, matrix in enumerate((row_matrix, item_matrix)):
            if side == ITEMS:
                pairs = pairs.transposed()  # Rebinding frees the first layout, which lowers peak memory.
            row_count = len(pairs.row_weights)
            features = self.prepare_features(matrix, row_count, chunking)
            inputs.append(place_buckets((Side.of(pairs, chunking), features), devices))
            # With biases, an initialisation that depends on the pair counts only slows convergence.
            feature_count = row_count if matrix is None else matrix.shape[1]
            init_counts.append(np.ones(feature_count) if self.has_biases else pairs.observed.lengths)
        prior = ContentPrior.from_interactions(self, train)

        def init_state(key: Array) -> SweepState:
            padding = (0, 0), (0, int(self.has_biases))
            row_table, item_table = (jnp.pad(x, padding) for x in init_factors(key, init_counts, self.dim))
            tables = FeatureTables(row_table, item_table, np.zeros((), np.float32))
            return tables, self.init_solver_state(tables)

        def export_params(state: SweepState) -> Params:
            tables = state[0]
            item_vectors = self._compute_vectors(ITEMS, tables.items, item_matrix)
            params = build_item_params(item_vectors, item_matrix, prior)
            params |= weighting.build_fold_in_params(params["items"], statistics, self.negative_target)
            return {"users": tables.rows, "offset": tables.offset} | params

        def restore_state(params: Params) -> SweepState:
            id_rows = np.delete(params["items"], self.dim, axis=1) if self.has_biases else params["items"]
            item_table = pad_item_table(id_rows, len(init_counts[ITEMS]))
            tables = FeatureTables(params["users"], item_table, params["offset"])
            return tables, self.init_solver_state(tables)

        return SweepLearner(self, inputs, pair_count, devices, init_state, export_params, restore_state)

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        if self.scorer == "mf":
            return super().encode(params, queries, devices)
        vectors = self._compute_query_vectors(params, queries, average_rows=False)
        if (is_new := (queries.users < 0) & (queries.histories.lengths > 0)).any():
            vectors[is_new, :-1] += self._fold_in_id_embeddings(params, queries[is_new])
        return vectors

    def with_new_items(self, params: Params, features: Features, item_count: int) -> Params:
        item_weights = np.pad(params["facts"]["item_weights"], (0, len(features)))
        statistics = params["facts"] | {"item_weights": item_weights}
        return super().with_new_items(params, features, item_count) | {"facts": statistics}

    def get_similarity_vectors(self, params: Params) -> Array:
        return params["items"][:, : self.dim]

    def _fold_in_id_embeddings(self, params: Params, queries: Queries) -> np.ndarray:
        """Solves for the id embeddings of new users, approximating all rows of a history by their mean row."""
        histories = queries.histories
        pairs = weighting.weigh_histories(self, params, histories)
        pairs = replace(pairs, negative_target=self.negative_target)
        if self.use_context or self.use_previous:
            rows_per_event = np.asarray(params["facts"]["rows_per_event"])
            row_counts = np.maximum(histories.lengths * rows_per_event, 1, dtype=np.float32)
            event_counts = item_counts(histories, len(pairs.column_weights)).data
            weights = pairs.weights * np.minimum(event_counts, row_counts.repeat(pairs.observed.lengths))
            pairs = replace(pairs, weights=weights, row_weights=row_counts)
        mean_vectors = self._compute_query_vectors(params, queries, average_rows=True)
        return weighting.solve_fold_in(self, params, pairs, mean_vectors, free_count=self.dim + 1)

    def _compute_query_vectors(self, params: Params, queries: Queries, average_rows: bool) -> np.ndarray:
        matrix = design_matrix.build_query_matrix(self, params, queries, average_rows)
        return self._compute_vectors(ROWS, params["users"], matrix, np.asarray(params["offset"]))

    def _compute_vectors(
        self, side: int, table: Any, matrix: sparse.csr_array | None, offset: Any = 0
    ) -> Any:
        """Pools the embeddings in `table` on the host, so that no query shape is compiled."""
        if matrix is not None:
            matrix, table = design_matrix.drop_unused_columns(matrix, np.asarray(table))
        return self.scorers[side].compute_vectors(table, design_matrix.create_host_product(matrix), offset)
