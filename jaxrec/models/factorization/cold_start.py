"""Vectors for users and items that have no trained vector."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from jaxrec.data.queries import Queries
from jaxrec.models.factorization.content_prior import ContentPrior
from jaxrec.ops.ridge import fit_ridge
from jaxrec.types import Params

MAX_REGRESSION_EXAMPLES = 50_000


def get_user_vectors(
    params: Params, queries: Queries, fold_in: Callable[[Queries], np.ndarray]
) -> np.ndarray:
    """Returns [Q, D] vectors: the row of "users" for a training user, and `fold_in` for any other."""
    vectors = np.asarray(params["users"])[queries.users]
    if (is_new := queries.users < 0).any():
        vectors[is_new] = fold_in(queries[is_new])
    return vectors


def fit_user_regression(summaries: np.ndarray, user_vectors: np.ndarray) -> np.ndarray:
    """Regresses [U, D] `user_vectors` on [U, S] history `summaries`.

    Returns:
        The parameter "fold_in", [S + 1, D]: the coefficients, followed by the mean user vector.
    """
    penalty = 1e-4 * np.square(summaries).sum() / summaries.shape[1] + 1e-12
    return np.vstack([fit_ridge(summaries, user_vectors, penalty), user_vectors.mean(axis=0)])


def predict_user_vectors(
    params: Params, queries: Queries, summarize_histories: Callable[[Queries], np.ndarray]
) -> np.ndarray:
    """Returns [Q, D] vectors. A new user gets the regression "fold_in" of the history, or else the mean."""
    table, regression = np.asarray(params["users"]), np.asarray(params["fold_in"])
    vectors = np.where(queries.users[:, None] < 0, regression[-1], table[queries.users])
    if (is_new := (queries.users < 0) & (queries.histories.lengths > 0)).any():
        vectors[is_new] = summarize_histories(queries[is_new]) @ regression[:-1]
    return vectors


def build_item_params(
    item_vectors: Any, item_matrix: sparse.csr_array | None, prior: ContentPrior | None = None
) -> Params:
    """Returns the parameter "items" and, if there is a design matrix, the regression "item_map" from features.

    Items without events get their vector from that regression (Gantner et al., ICDM 2010), which shrinks towards
    the mean. Their feature embeddings alone can have far too large a norm, because training constrains only the
    sum of the id and feature embeddings. With a `prior`, the features explain what its "content_map" leaves.
    """
    if item_matrix is None:
        return {"items": item_vectors}
    vectors, features = np.array(item_vectors), item_matrix[:, len(item_vectors) :]
    has_events = np.diff(item_matrix.indptr) > np.diff(features.indptr)
    examples = subsample_evenly(np.flatnonzero(has_events))
    params, mean = {}, vectors[examples].mean(axis=0)
    residuals = vectors[examples] - mean
    if prior is not None:
        params["content_map"], predictions = prior.fit_regression(vectors)
        residuals -= predictions[examples]
    coefficients = [fit_ridge(features[examples], residuals, 1.0)] if features.shape[1] else []
    item_map = np.vstack([*coefficients, mean], dtype=np.float32)
    vectors[~has_events] = predict_item_vectors(features[~has_events], item_map)
    if prior is not None:
        vectors = prior.add_predictions(vectors, predictions)
    return params | {"items": vectors, "item_map": item_map}


def predict_item_vectors(features: sparse.csr_array, item_map: np.ndarray) -> np.ndarray:
    """Maps scaled [N, F] `features` to [N, D] vectors. The last row of `item_map` [F + 1, D] is the intercept."""
    return features @ item_map[:-1] + item_map[-1]


def subsample_evenly(indices: np.ndarray) -> np.ndarray:
    """Returns at most `MAX_REGRESSION_EXAMPLES` evenly spaced elements."""
    return indices[:: -(-len(indices) // MAX_REGRESSION_EXAMPLES)]
