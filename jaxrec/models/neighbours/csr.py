"""CSR matrix helpers for the models that score on the host."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from jaxrec.data.pairs import item_counts
from jaxrec.data.queries import Queries
from jaxrec.types import Params


def build_history_matrix(queries: Queries, item_count: int) -> sparse.csr_array:
    """Returns a binary [Q, I] matrix with a 1 for each item of a query's history."""
    return narrow_dtypes(item_counts(queries.histories, item_count).sign())


def score_distinct_histories(
    score_rows: Callable[[sparse.csr_array], np.ndarray], queries: Queries, item_count: int
) -> np.ndarray:
    """Returns `score_rows` of the history matrix. Adjacent copies of a query, as in evaluation, share one row."""
    is_first = np.ones(len(queries), bool)
    is_first[1:] = (np.diff(queries.histories.starts) != 0) | (np.diff(queries.histories.stops) != 0)
    scores = score_rows(build_history_matrix(queries, item_count)[is_first])
    return scores if is_first.all() else scores[np.cumsum(is_first) - 1]


def narrow_dtypes(matrix: sparse.csr_array) -> sparse.csr_array:
    """Casts to float32, with int32 indices if they fit: a product would widen its other operand's indices."""
    index_dtype = sparse.get_index_dtype(maxval=matrix.nnz)
    indices, indptr = (array.astype(index_dtype, copy=False) for array in (matrix.indices, matrix.indptr))
    return sparse.csr_array((matrix.data.astype(np.float32, copy=False), indices, indptr), matrix.shape)


def pack_matrix(matrix: sparse.csr_array) -> Params:
    """Converts `matrix` to parameters, with one padding entry because an empty array cannot be saved."""
    matrix = narrow_dtypes(matrix)
    data, indices = np.pad(matrix.data, (0, 1)), np.pad(matrix.indices, (0, 1))
    return {"data": data, "indices": indices, "indptr": matrix.indptr}


def unpack_matrix(params: Params, column_count: int) -> sparse.csr_array:
    """Inverts `pack_matrix`."""
    arrays = params["data"][:-1], params["indices"][:-1], params["indptr"]
    return sparse.csr_array(arrays, (len(params["indptr"]) - 1, column_count))
