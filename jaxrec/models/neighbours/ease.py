"""Steck, *Embarrassingly Shallow Autoencoders for Sparse Data*, WWW 2019; with the degree normalisation of Park et
al., *Why is Normalization Necessary for Linear Recommenders?*, SIGIR 2025.

The user weights are rescaled to a mean of 1 over the pairs, so that `l2` has the same scale with every exponent.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.linalg import lapack

from jaxrec.data.array_utils import iter_slices, map_in_threads
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import with_values
from jaxrec.data.queries import Queries, Seen
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.hardware import get_free_host_bytes
from jaxrec.errors import InputError
from jaxrec.models.base import Model
from jaxrec.models.neighbours.csr import narrow_dtypes, score_distinct_histories
from jaxrec.models.neighbours.gram import uses_host
from jaxrec.models.options import AUTO, LinearRange, LogRange, option, round_to_two_digits
from jaxrec.models.protocols import Stage
from jaxrec.ops.sparse_top_k import split_product_rows
from jaxrec.training.learner import Computed, Learner
from jaxrec.types import Params

WEIGHT_COPY_COUNT = 3  # The solve is in place, but checking and saving the weights copy them.
DEVICE_COPY_COUNT = 6  # XLA's solve is not in place.
MAX_DEVICE_ELEMENTS = 2**31 - 1  # The accelerators' solvers index with int32.
ROW_CHUNK_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class EASE(Model):
    """A ridge regression of each item on all other items. Memory is quadratic in the number of items."""

    name = "ease"
    scores_on_host = True

    l2: float = option(
        AUTO, "L2 penalty on the item-item weights.", above=0, traced=True, search=LogRange(10)
    )
    count_l2: float = option(
        0.5,
        "Added to `l2` for each user of the history's item. It has the effect of dropout on the history.",
        least=0,
        most=1e6,
        traced=True,
        search=LogRange(6),
        if_missing=0.0,
    )
    user_exponent: float = option(
        0.5,
        "Each user's squared error is divided by their item count to this power.",
        least=0,
        most=1,
        traced=True,
        search=LinearRange(0, 1),
        if_missing=0.0,
    )
    item_exponent: float = option(
        0.1,
        "A weight is multiplied by the ratio of the history item's count to the scored item's, to this power.",
        least=-1,
        most=1,
        traced=True,
        search=LinearRange(-0.1, 0.3),
        if_missing=0.0,
    )

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        mean_item_count = build_feedback_matrix(train).nnz / len(train.users)
        return {"l2": round_to_two_digits((2 if self.count_l2 else 4) * mean_item_count)}

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        item_count, free_bytes = len(train.items), get_free_host_bytes()
        if (required_bytes := WEIGHT_COPY_COUNT * 4 * item_count**2) > free_bytes:
            raise InputError(
                f"ease needs {required_bytes / 2**30:,.1f} GiB of memory for {item_count:,} items, and "
                f"{free_bytes / 2**30:,.1f} GiB are free. "
                "Drop rare items with `min_item_events`, or use `model='spectral-filter'`."
            )
        return Computed({"weights": 0}, lambda: {"weights": self.solve(train, devices)}, len(train))

    def solve(self, train: Interactions, devices: Devices) -> np.ndarray:
        """Returns the [I, I] weights. Column j has the weights that predict item j."""
        pairs = with_values(build_feedback_matrix(train), 1)
        user_counts, item_counts = pairs.sum(axis=1), np.maximum(pairs.sum(axis=0), 1)
        pair_weights = user_counts.repeat(np.diff(pairs.indptr)) ** -self.user_exponent
        gram = _compute_gram(narrow_dtypes(with_values(pairs, np.sqrt(pair_weights / pair_weights.mean()))))
        np.fill_diagonal(gram, gram.diagonal() + self.l2 + self.count_l2 * item_counts)
        fits_device = (
            gram.size <= MAX_DEVICE_ELEMENTS and DEVICE_COPY_COUNT * gram.nbytes <= devices.memory_bytes
        )
        if fits_device and not uses_host(devices):
            inverse = np.array(_invert_on_device(jax.device_put(gram, devices.hardware.device)))
        else:
            inverse = _invert_on_host(gram)
        if not (inverse.diagonal() > 0).all():
            raise InputError(
                f"The Gram matrix of ease is not positive definite with l2={self.l2:g}. Raise `l2`."
            )
        item_scales = item_counts**self.item_exponent
        inverse /= -inverse.diagonal() * item_scales
        inverse *= item_scales[:, None]
        np.fill_diagonal(inverse, 0)
        return inverse

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        weights = params["weights"]
        return score_distinct_histories(lambda histories: histories @ weights, queries, len(weights))

    def score(self, params: Params, encoded: Array) -> Array:
        return encoded

    def build_similarity_stages(self, params: Params) -> list[Stage]:
        return [Stage(self, params)]


def _invert_on_host(matrix: np.ndarray) -> np.ndarray:
    """Inverts a symmetric `matrix` in place. The diagonal is NaN if it is not positive definite."""
    factor, lapack_status = lapack.spotrf(matrix.T, overwrite_a=True)
    if lapack_status:
        np.fill_diagonal(matrix, np.nan)
        return matrix
    inverse = lapack.spotri(factor, overwrite_c=True)[0].T
    for rows in iter_slices(len(inverse), ROW_CHUNK_SIZE):  # LAPACK fills only one triangle.
        inverse[rows, rows.start :] += np.triu(inverse[rows.start :, rows].T, 1)
    return inverse


@jax.jit
def _invert_on_device(matrix: Array) -> Array:
    """Returns the inverse of a symmetric `matrix`, or NaN if it is not positive definite."""
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), jnp.eye(len(matrix)))


def _compute_gram(matrix: sparse.csr_array) -> np.ndarray:
    by_item, gram = matrix.T.tocsr(), np.empty((matrix.shape[1],) * 2, np.float32)
    map_in_threads(
        lambda rows: (by_item[rows] @ matrix).toarray(out=gram[rows]), split_product_rows(by_item, matrix)
    )
    return gram
