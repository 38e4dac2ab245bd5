"""Sparse design matrices of the factorisation models.

A row is a user, or a user in a context. Its columns are, in order: the user id, the user features, the context
and the previous item. An item's columns are its id, if it has events, and its features.
"""

from typing import TypeAlias

import numpy as np
from scipy import sparse

from jaxrec.data.context_rows import UserContextRows
from jaxrec.data.features import Features, build_selection_matrix
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import item_counts
from jaxrec.data.queries import Queries
from jaxrec.models.base import Model
from jaxrec.models.options import AUTO
from jaxrec.ops.feature_pooling import SparseProduct
from jaxrec.types import Params

Matrix: TypeAlias = sparse.csr_array


def build_context_rows(model: Model, train: Interactions) -> UserContextRows:
    """Groups the events into rows. An unresolved `use_context` counts as True."""
    option_name = model.get_input_options().get("context")
    use_context = option_name is not None and getattr(model, option_name) in (True, AUTO)
    return UserContextRows.from_interactions(train, use_context, model.uses_order)


def get_row_blocks(model: Model) -> tuple[str, ...]:
    """Returns the names of the vocabularies that index a row's columns, in order."""
    blocks = ["users", *(name for name in ("user_features", "context") if name in model.side_information)]
    return (*blocks, "items") if model.uses_order else tuple(blocks)


def build_training_matrices(
    model: Model, train: Interactions, rows: UserContextRows
) -> tuple[Matrix | None, Matrix | None, Params]:
    """Builds the design matrices of a training set.

    Returns:
        The matrix of `rows` and the matrix of the items, each None if it would contain only ids, and the training
        statistics that `build_query_matrix` reads from the parameter "facts".
    """
    user_count, item_count = len(train.users), len(train.items)
    statistics: Params = {"sizes": np.array([user_count, item_count], np.int32)}
    blocks, item_matrix = [build_selection_matrix(rows.users, user_count)], None
    if "user_features" in model.side_information and train.user_features is not None:
        user_features = train.user_features.lookup_features(train.users)
        statistics["user_scales"] = _compute_scales(user_features)
        blocks.append(user_features.matrix[rows.users] * statistics["user_scales"])
    if "context" in model.side_information and train.context is not None:
        statistics["context_scales"] = _compute_scales(train.context)
        blocks.append(train.context.matrix[rows.events] * statistics["context_scales"])
        statistics["mean_context"] = blocks[-1].mean(axis=0).astype(np.float32)
    if model.uses_order:
        blocks.append(build_selection_matrix(rows.previous_items, item_count))
    if "item_features" in model.side_information and train.item_features is not None:
        item_features, has_events = train.item_features.lookup_features(train.items), train.item_counts > 0
        item_scales = _compute_scales(item_features[has_events])
        if len(item_scales):  # The items may have only dense vectors, and an empty array cannot be saved.
            statistics["item_scales"] = item_scales
        item_ids = build_selection_matrix(np.where(has_events, np.arange(item_count), -1), item_count)
        item_matrix = _stack_columns([item_ids, item_features.matrix * item_scales])
    return _stack_columns(blocks) if len(blocks) > 1 else None, item_matrix, statistics


def build_query_matrix(model: Model, params: Params, queries: Queries, average_rows: bool = False) -> Matrix:
    """Builds the design matrix of `queries`, with the columns of the training rows.

    With `average_rows`, the context is the training mean, and the previous item is the mean over the history.
    """
    statistics = {name: np.asarray(value) for name, value in params["facts"].items()}
    user_count, item_count = statistics["sizes"]
    blocks = [build_selection_matrix(queries.users, user_count)]
    if "user_features" in model.side_information:
        blocks.append(scale_features(queries.user_features, statistics["user_scales"], len(queries)))
    if "context" in model.side_information:
        context, mean_context = None if average_rows else queries.query_context, statistics["mean_context"]
        # Training rows have every context field, so a missing field is imputed with its training mean.
        if context is None:
            is_missing, fields = np.ones((len(queries), 1), bool), np.zeros(len(mean_context), int)
        else:
            is_missing, fields = ~queries.get_known_field_mask(), context.field_indices
        field_means = Matrix(build_selection_matrix(fields, is_missing.shape[1]).T * mean_context)
        known_context = scale_features(context, statistics["context_scales"], len(queries))
        blocks.append(known_context + Matrix(is_missing) @ field_means)
    if model.uses_order:
        previous = queries.histories if average_rows else queries.histories.take_last(1)
        weights = (1 / np.maximum(previous.lengths, 1)).astype(np.float32)[:, None]
        blocks.append(item_counts(previous, len(params["items"]))[:, :item_count] * weights)
    return _stack_columns(blocks)


def compute_column_fields(model: Model, train: Interactions) -> tuple[np.ndarray, np.ndarray]:
    """Returns the field index of each column of the row matrix and of the item matrix. Field 0 is the id."""

    def number_fields(block_names: tuple[str, ...]) -> np.ndarray:
        blocks = [
            np.zeros(len(getattr(train, name)), int)
            if name in ("users", "items")
            else train.side_information[name].field_indices
            for name in block_names
        ]
        offsets = np.cumsum([0, *(block.max() + 1 for block in blocks[:-1])])
        return np.concatenate(list(map(np.add, offsets, blocks)), dtype=np.int32)

    item_blocks = ("items", "item_features") if "item_features" in model.side_information else ("items",)
    return number_fields(get_row_blocks(model)), number_fields(item_blocks)


def drop_unused_columns(matrix: Matrix, table: np.ndarray) -> tuple[Matrix, np.ndarray]:
    """Removes the empty columns of `matrix` and their rows of `table`, so that queries do not read them."""
    used_columns, indices = np.unique(matrix.indices, return_inverse=True)
    shape = matrix.shape[0], len(used_columns)
    return Matrix((matrix.data, indices, matrix.indptr), shape), table[used_columns]


def create_host_product(matrix: Matrix | None) -> SparseProduct:
    """Returns the function that multiplies `matrix` by a table in SciPy. None is the identity matrix."""
    return lambda table, power: table if matrix is None else matrix.power(power) @ table


def mean_pool(indicators: Matrix, table: np.ndarray) -> np.ndarray:
    """Returns the [M, D] means of the rows of `table` [N, D] that the binary `indicators` [M, N] select."""
    return indicators @ table / np.maximum(np.diff(indicators.indptr), 1).astype(np.float32)[:, None]


def scale_features(features: Features | None, scales: np.ndarray, row_count: int) -> Matrix:
    """Multiplies each column by its scale. If `features` is None, returns `row_count` empty rows."""
    if features is None:
        return Matrix((row_count, len(scales)), dtype=np.float32)
    return Matrix(features.matrix * np.asarray(scales, np.float32))


def _compute_scales(features: Features) -> np.ndarray:
    """Returns column scales that give an average row the norm of an id. An empty column gets 0."""
    mean_length = max(features.rows.lengths.mean(), 1)
    return ((features.counts > 0) / (features.scales * mean_length**0.5)).astype(np.float32)


def _stack_columns(blocks: list[Matrix]) -> Matrix:
    return sparse.hstack(list(map(Matrix, blocks)), format="csr", dtype=np.float32)
