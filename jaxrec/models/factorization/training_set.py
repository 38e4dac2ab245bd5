"""The training set of the models that sample pairs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from jaxrec.data.context_rows import UserContextRows
from jaxrec.data.interactions import Interactions
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.models.base import Model
from jaxrec.models.factorization import design_matrix
from jaxrec.models.factorization.content_prior import ContentPrior
from jaxrec.ops.feature_pooling import PaddedFeatures
from jaxrec.types import Params


@dataclass(frozen=True, eq=False)
class PairTrainingSet:
    """Observed pairs and design matrices. An item with features but no events is never sampled as a negative.

    Attributes:
        context_rows: The R rows: users, or users in a context.
        row_pairs: Binary [R, T], with an entry for each observed pair of a row and a trained item.
        user_pairs: Binary [U, T], with an entry for each observed pair of a user and a trained item.
        trained_items: [T], the catalogue indices of the items that can be sampled.
        row_matrix: The design matrix of the rows, or None if they have only user ids.
        item_matrix: The design matrix of the whole catalogue, or None if items have only ids.
        statistics: The training statistics that `design_matrix.build_query_matrix` needs.
        content_prior: The prior from the items' dense vectors, if there are any.
    """

    context_rows: UserContextRows
    row_pairs: sparse.csr_array
    user_pairs: sparse.csr_array
    trained_items: np.ndarray
    row_matrix: sparse.csr_array | None
    item_matrix: sparse.csr_array | None
    statistics: Params
    content_prior: ContentPrior | None

    @classmethod
    def from_interactions(cls, model: Model, train: Interactions) -> Self:
        """Builds the training set with the side information that the resolved `model` uses."""
        rows = design_matrix.build_context_rows(model, train)
        row_matrix, item_matrix, statistics = design_matrix.build_training_matrices(model, train, rows)
        item_count = len(train.items)
        trained_items = np.arange(item_count) if item_matrix is None else np.flatnonzero(train.item_counts)

        def build_pairs(event_rows: np.ndarray | None) -> sparse.csr_array:
            pairs = build_feedback_matrix(train, event_rows)
            pairs.data[:] = 1
            return pairs if item_matrix is None else pairs[:, trained_items]

        row_pairs = build_pairs(rows.event_rows)
        user_pairs = row_pairs if row_pairs.shape[0] == len(train.users) else build_pairs(None)
        prior = ContentPrior.from_interactions(model, train)
        return cls(rows, row_pairs, user_pairs, trained_items, row_matrix, item_matrix, statistics, prior)

    @cached_property
    def table_sizes(self) -> tuple[int, int]:
        """The number of row features and of item features, ids included."""
        row_count, item_count = self.row_pairs.shape
        return (
            row_count if self.row_matrix is None else self.row_matrix.shape[1],
            item_count if self.item_matrix is None else self.item_matrix.shape[1],
        )

    def pad_features(self) -> tuple[PaddedFeatures, PaddedFeatures]:
        """Returns the features of the rows and of the trained items, each padded to a fixed width."""
        item_matrix = None if self.item_matrix is None else self.item_matrix[self.trained_items]
        return PaddedFeatures.from_csr(self.row_matrix), PaddedFeatures.from_csr(item_matrix)
