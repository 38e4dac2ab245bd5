"""A training-free graph filter, after Shen et al., *How Powerful is Graph Convolution for Recommendation?*, CIKM
2021 (GF-CF), and Kim et al., *Graph Spectral Filtering with Chebyshev Interpolation for Recommendation*, SIGIR
2025 (ChebyCF).

ChebyCF flattens the top of the spectrum with a polynomial of degree 8. Here the leading eigenvalues are flattened
directly, so a query needs one pass over the pairs instead of 16. Degrees are regularised as in Qin and Rohe,
NeurIPS 2013. Otherwise each small component of the graph would take a leading eigenvector.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxrec.data.array_utils import round_up_to_bucket_size
from jaxrec.data.interactions import Interactions
from jaxrec.data.pairs import get_ragged_rows, with_values
from jaxrec.data.queries import Queries, Seen
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.distributed.devices import Devices
from jaxrec.models.base import Model
from jaxrec.models.neighbours import csr, gram
from jaxrec.models.options import AUTO, LinearRange, LogRange, Multiples, option, round_to_power_of_two
from jaxrec.models.protocols import Stage
from jaxrec.ops.eigenpairs import find_leading_eigenpairs
from jaxrec.training.learner import Computed, Learner
from jaxrec.types import Params

PAIRS_PER_EIGENVECTOR = 1500
MAX_DEFAULT_VECTOR_ELEMENTS = 1 << 26
MIN_RELATIVE_EIGENVALUE = 1e-4  # A smaller eigenvalue is taken for rounding error.
MIN_PADDED_LENGTH = 512


@dataclass(frozen=True, kw_only=True)
class SpectralFilter(Model):
    """Smooths a history over the graph of users and items. Memory is linear in the pairs and in the items.

    With X the binary [U, I] matrix, and u and n its row and column sums plus `shrinkage`, let S be the Gram matrix
    of the columns of `diag(u^-1/2) X diag(n^-1/2)`. The scores of a binary history x are
    `x diag(n^-history_exponent) h(S) diag(n^popularity_exponent)`. The filter h changes only the `rank` largest
    eigenvalues: with c the smallest of them, `h(t) = gain * c * (t / c)^eigenvalue_exponent`.
    """

    name = "spectral-filter"
    scores_on_host = True
    supports_numpy = True

    rank: int = option(
        AUTO,
        "Number of leading eigenvectors of the item graph that the filter reweights.",
        least=1,
        most=8192,
        search=Multiples((0.25, 0.5, 1, 2)),
        affects_memory=True,
    )
    gain: float = option(
        3.0,
        "Factor on the smallest leading eigenvalue. Larger values smooth more.",
        above=0,
        most=1e6,
        traced=True,
        search=LogRange(3),
    )
    eigenvalue_exponent: float = option(
        0.3,
        "Exponent of the leading eigenvalues: 0 makes them equal, and 1 keeps their ratios.",
        least=0,
        most=1,
        traced=True,
        search=LinearRange(0, 1),
    )
    shrinkage: float = option(
        10.0,
        "Added to each user's and item's count of pairs; lowers the weight of those with few.",
        above=0,
        most=1e6,
        traced=True,
        search=LogRange(4),
    )
    history_exponent: float = option(
        0.3,
        "Each item of a history is divided by its count to this power.",
        least=-1,
        most=1,
        traced=True,
        search=LinearRange(0, 0.5),
    )
    popularity_exponent: float = option(
        0.3,
        "Each item's score is multiplied by its count to this power.",
        least=-1,
        most=1,
        traced=True,
        search=LinearRange(0, 0.6),
    )

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        pair_count = build_feedback_matrix(train).nnz
        max_rank = round_to_power_of_two(MAX_DEFAULT_VECTOR_ELEMENTS / len(train.items), 16, 512)
        return {"rank": round_to_power_of_two(pair_count / PAIRS_PER_EIGENVECTOR, 16, max_rank)}

    def build_learner(self, train: Interactions, devices: Devices) -> Learner:
        template = dict.fromkeys(("eigenvectors", "corrections", "history_weights", "score_weights"), 0)
        graph_template = {"graph": csr.pack_matrix(sparse.csr_array((1, 1)))}
        return Computed(template | graph_template, lambda: self.compute_params(train, devices), len(train))

    def compute_params(self, train: Interactions, devices: Devices) -> Params:
        """Returns the normalised [I, U] graph, and h(S) - S as [I, R] eigenvectors and [R] corrections."""
        pairs = with_values(build_feedback_matrix(train), 1).T.tocsr()
        item_degrees, user_degrees = (pairs.sum(axis=axis) + np.float32(self.shrinkage) for axis in (1, 0))
        degree_products = item_degrees.repeat(np.diff(pairs.indptr)) * user_degrees[pairs.indices]
        graph = csr.narrow_dtypes(with_values(pairs, degree_products**-0.5))
        with jax.default_device(devices.hardware.device):
            multiply = gram.build_gram_product(graph, devices)
            values, vectors = find_leading_eigenpairs(
                multiply, graph.shape[0], min(self.rank, graph.shape[1])
            )
        values = values[values > MIN_RELATIVE_EIGENVALUE * values[0]]
        filtered_values = self.gain * values[-1] * (values / values[-1]) ** self.eigenvalue_exponent
        return {
            "graph": csr.pack_matrix(graph),
            "eigenvectors": np.ascontiguousarray(vectors[:, : len(values)]),
            "corrections": filtered_values - values,
            "history_weights": item_degrees**-self.history_exponent,
            "score_weights": item_degrees**self.popularity_exponent,
        }

    def place_params(self, params: Params, devices: Devices) -> Params:
        """Adds "user_count" on the host, or replaces "graph" by "gram" on the devices."""
        params = dict(jax.device_get(params))
        user_count = int(params["graph"]["indices"].max()) + 1
        if gram.uses_host(devices):
            return params | {"user_count": user_count}
        device_gram = gram.DeviceGram.from_matrix(csr.unpack_matrix(params.pop("graph"), user_count))
        return devices.replicate(params | {"gram": device_gram})

    def encode(self, params: Params, queries: Queries, devices: Devices) -> np.ndarray:
        """Returns the [Q, I] scores on a CPU; for an accelerator, the [Q, L] distinct items, padded with -1."""
        item_count = len(params["eigenvectors"])
        if "gram" not in params:
            return csr.score_distinct_histories(partial(_score_on_host, params), queries, item_count)
        rows = get_ragged_rows(csr.build_history_matrix(queries, item_count))
        return rows.to_padded(round_up_to_bucket_size(int(rows.lengths.max()), item_count, MIN_PADDED_LENGTH))

    def score(self, params: Params, encoded: Any) -> Any:
        if "gram" not in params:
            return encoded
        histories = jnp.zeros((len(encoded), len(params["eigenvectors"])))
        entries = histories.at[jnp.arange(len(encoded))[:, None], encoded]
        histories = entries.set(1, mode="drop", wrap_negative_indices=False) * params["history_weights"]
        with jax.default_matmul_precision("highest"):
            scores = _apply_corrections(params, histories) + params["gram"].multiply(histories.T).T
        return scores * params["score_weights"]

    def build_similarity_stages(self, params: Params) -> list[Stage]:
        return [Stage(self, params)]


def _score_on_host(params: Params, histories: sparse.csr_array) -> np.ndarray:
    histories = with_values(histories, params["history_weights"][histories.indices])
    scores = _apply_corrections(params, histories)
    gram.add_row_products(csr.unpack_matrix(params["graph"], params["user_count"]), histories, scores)
    return np.multiply(scores, params["score_weights"], out=scores)


def _apply_corrections(params: Params, histories: Any) -> Any:
    """Multiplies dense or sparse [Q, I] `histories` by h(S) - S."""
    return (histories @ params["eigenvectors"] * params["corrections"]) @ params["eigenvectors"].T
