"""Deshpande and Karypis, *Item-Based Top-N Recommendation Algorithms*, TOIS 2004; and Resnick et al., *GroupLens*,
CSCW 1994. BM25 is from Robertson and Zaragoza, *The Probabilistic Relevance Framework*, 2009.

Neighbours are selected once among all items or users, not per prediction among those that have a rating.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from jax import Array
from scipy import sparse

from jaxrec.data.array_utils import map_in_threads
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import with_values
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.distributed.devices import Devices
from jaxrec.errors import InputError
from jaxrec.models.neighbours.csr import build_history_matrix, narrow_dtypes, pack_matrix, unpack_matrix
from jaxrec.models.options import AUTO, LinearRange, LogRange, Multiples, When, option
from jaxrec.models.popularity import compute_tie_breakers
from jaxrec.models.protocols import CandidateScorer, Stage
from jaxrec.models.ratings.base import RatingModel, export_baseline, get_baseline
from jaxrec.ops.sparse_top_k import Rescale, find_top_products, split_rows, to_csr
from jaxrec.training.learner import Computed, Learner
from jaxrec.types import Params

EVENT_CHUNK_SIZE = 1 << 14
EPSILON = 1e-9

Operands = tuple[sparse.csr_array, sparse.csr_array]


@dataclass(frozen=True, kw_only=True)
class KNN(RatingModel):
    """Scores an item by a sum of similarities or, for ratings, by a similarity-weighted mean of residuals."""

    prefers_ratings = False
    scores_on_host = True

    neighbours: int = option(
        AUTO,
        "Number of nearest neighbours kept for each item or query.",
        least=1,
        most=10_000,
        search=Multiples((0.3, 1, 3)),
        affects_memory=True,
    )
    similarity: Literal["cosine", "bm25"] = option(
        "cosine", "Similarity measure. Rating prediction uses the cosine of the residuals."
    )
    shrinkage: float = option(
        AUTO,
        "Added to the cosine's denominator; lowers similarities that rest on few events.",
        least=0,
        traced=True,
        search=LinearRange(0, 100),
        applies_when=When("similarity", "cosine"),
    )
    k1: float = option(
        1.2,
        "BM25 saturation: the count at which an entry reaches half of its maximum weight.",
        above=0,
        traced=True,
        search=LogRange(5),
        applies_when=When("similarity", "bm25"),
    )
    b: float = option(
        0.75,
        "BM25 length normalisation, from none (0) to full (1).",
        least=0,
        most=1,
        traced=True,
        search=LinearRange(0.01, 1),
        applies_when=When("similarity", "bm25"),
    )
    damping: float = option(
        AUTO,
        "Added to the sum of similarities; pulls a predicted rating towards the bias baseline.",
        above=0,
        traced=True,
        search=LogRange(5),
        applies_when=When("feedback", "ratings"),
    )

    @abstractmethod
    def build_index(self, matrix: sparse.csr_array) -> Params:
        """Returns the parameters for the [U, I] training counts or residuals."""

    @abstractmethod
    def build_operands(self, params: Params, query_matrix: sparse.csr_array, users: np.ndarray) -> Operands:
        """Returns two sparse matrices whose product is the [Q, I] sums, given [Q, I] items or residuals."""

    @abstractmethod
    def sum_weights(self, left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
        """Returns the product of `build_operands` with every residual replaced by 1."""

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        if self.similarity == "bm25" and self.predicts_ratings:
            raise InputError(
                "similarity='bm25' does not support rating prediction. Pass `similarity='cosine'`."
            )
        baseline = self.fit_baseline(train)
        # Items without a neighbour score are ranked below the others, by popularity.
        others = {"others": EPSILON * (compute_tie_breakers(train.item_counts) - 1)}
        common_params = export_baseline(baseline) or others

        def compute_params() -> Params:
            if baseline is None:
                matrix = build_feedback_matrix(train)
            else:
                matrix = baseline.compute_residuals(baseline.build_training_ratings(train))
            return common_params | self.build_index(narrow_dtypes(matrix))

        template = common_params | self.build_index(sparse.csr_array(np.ones((1, 1), np.float32)))
        return Computed(template, compute_params, len(train))

    def weight_vectors(self, vectors: sparse.csr_array) -> sparse.csr_array:
        """Applies the similarity measure's weighting to rows of counts or residuals."""
        if self.similarity == "cosine":
            return vectors if self.predicts_ratings else with_values(vectors, 1)
        lengths = vectors.sum(axis=1)
        norms = (1 - self.b + self.b * lengths / (lengths.mean() or 1)).repeat(np.diff(vectors.indptr))
        idf = np.log1p(vectors.shape[0] / np.bincount(vectors.indices)[vectors.indices])
        weights = idf * vectors.data * (self.k1 + 1) / (vectors.data + self.k1 * norms + EPSILON)
        return with_values(vectors, weights)

    def build_rescaler(self, row_norms: np.ndarray, column_norms: np.ndarray) -> Rescale | None:
        """Returns a function that converts dot products to similarities in place, or None if they already are."""

        def convert_to_cosines(block: sparse.csr_array, rows: slice) -> None:
            denominators = column_norms.take(block.indices)
            denominators *= row_norms[rows].repeat(np.diff(block.indptr))
            denominators += self.shrinkage + EPSILON
            block.data /= denominators

        return convert_to_cosines if self.similarity == "cosine" else None

    def sum_similarities(self, params: Params, queries: Queries) -> sparse.csr_array:
        histories = build_history_matrix(queries, len(params["others"]))
        left, right = self.build_operands(params, histories, queries.users)
        return left @ right

    def build_candidate_scorer(
        self, params: Params, denied: np.ndarray | None, devices: Devices
    ) -> CandidateScorer | None:
        return None if self.predicts_ratings else partial(self.sum_similarities, params)

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        if not self.predicts_ratings:
            scores = self.sum_similarities(params, queries).toarray()
            return np.add(scores, params["others"], out=scores, where=scores == 0)
        biases, sums, weights = self._sum_residuals(params, queries)
        expected = biases[:, None] + get_baseline(params).item_biases
        return self.to_rating_scale(params, expected + sums.toarray() / (weights.toarray() + self.damping))

    def score(self, params: Params, encoded: Array) -> Array:
        return encoded

    def score_pairs(self, params: Params, queries: Queries, items: Ragged, devices: Devices) -> np.ndarray:
        def score_chunk(rows: slice) -> np.ndarray:
            biases, sums, weights = self._sum_residuals(params, queries[rows])
            pairs = query_indices, item_indices = items[rows].compute_row_ids(), items[rows].flatten()
            expected = biases[query_indices] + get_baseline(params).item_biases[item_indices]
            return self.to_rating_scale(params, expected + sums[pairs] / (weights[pairs] + self.damping))

        chunks = split_rows(queries.histories.lengths, EVENT_CHUNK_SIZE)
        return np.concatenate(map_in_threads(score_chunk, chunks))

    def _sum_residuals(self, params: Params, queries: Queries) -> tuple[np.ndarray, Any, Any]:
        """Returns the [Q] user biases, the [Q, I] weighted sums of residuals and the [Q, I] sums of weights."""
        baseline = get_baseline(params)
        ratings = baseline.build_query_ratings(queries)
        residuals = narrow_dtypes(baseline.compute_residuals(ratings))
        left, right = self.build_operands(params, residuals, queries.users)
        return baseline.compute_user_biases(ratings), left @ right, self.sum_weights(left, right)


@dataclass(frozen=True, kw_only=True)
class ItemKNN(KNN):
    """Scores an item by its similarity to the items of the query's history."""

    name = "item-knn"

    def compute_feedback_defaults(self, train: Interactions) -> dict[str, Any]:
        if self.predicts_ratings:
            return {"neighbours": 150, "shrinkage": 40.0, "damping": 0.3}
        return {"neighbours": 100, "shrinkage": 10.0 if self.similarity == "cosine" else AUTO}

    def build_index(self, matrix: sparse.csr_array) -> Params:
        vectors, item_count = self.weight_vectors(matrix.T.tocsr()), matrix.shape[1]
        rescale = self.build_rescaler(*[_compute_norms(vectors)] * 2)
        neighbour_count = min(self.neighbours, item_count)
        top_neighbours = find_top_products(vectors, vectors.T.tocsr(), neighbour_count, rescale=rescale)
        return {"similarities": pack_matrix(to_csr(*top_neighbours, item_count).T.tocsr())}

    def build_operands(self, params: Params, query_matrix: sparse.csr_array, users: np.ndarray) -> Operands:
        return query_matrix, unpack_matrix(params["similarities"], query_matrix.shape[1])

    def sum_weights(self, left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
        return with_values(left, 1) @ right

    def build_similarity_stages(self, params: Params) -> list[Stage]:
        """Ranks by an item's own neighbours, which are a column of the similarity matrix."""
        item_count = len(params["similarities"]["indptr"]) - 1
        columns = unpack_matrix(params["similarities"], item_count).T.tocsr()
        others = params.get("others", np.full(item_count, -EPSILON, np.float32))
        stage_params = {"similarities": pack_matrix(columns), "others": others}
        return [Stage(replace(self, feedback="implicit"), stage_params)]


@dataclass(frozen=True, kw_only=True)
class UserKNN(KNN):
    """Scores an item by the similarity of its users to the query. Neighbours are searched at query time."""

    name = "user-knn"

    def compute_feedback_defaults(self, train: Interactions) -> dict[str, Any]:
        if self.predicts_ratings:
            return {"neighbours": 300, "shrinkage": 40.0, "damping": 0.25}
        return {"neighbours": 50, "shrinkage": 0.0 if self.similarity == "cosine" else AUTO}

    def build_index(self, matrix: sparse.csr_array) -> Params:
        vectors = self.weight_vectors(matrix)
        return {
            "users_of_items": pack_matrix(vectors.T.tocsr()),
            "items_of_users": pack_matrix(matrix if self.predicts_ratings else with_values(matrix, 1)),
            "lengths": _compute_norms(vectors),
        }

    def build_operands(self, params: Params, query_matrix: sparse.csr_array, users: np.ndarray) -> Operands:
        user_count = len(params["lengths"])
        rescale = self.build_rescaler(_compute_norms(query_matrix), params["lengths"])
        users_of_items = unpack_matrix(params["users_of_items"], user_count)
        items_of_users = unpack_matrix(params["items_of_users"], query_matrix.shape[1])
        neighbour_count = min(self.neighbours, user_count)
        top_neighbours = find_top_products(query_matrix, users_of_items, neighbour_count, users, rescale)
        return to_csr(*top_neighbours, user_count), items_of_users

    def sum_weights(self, left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
        neighbour_indices = np.unique(left.indices)
        return left[:, neighbour_indices] @ with_values(right[neighbour_indices], 1)


def _compute_norms(vectors: sparse.csr_array) -> np.ndarray:
    return np.sqrt(vectors.power(2).sum(axis=1), dtype=np.float32)
