"""Merges a network's parameter arrays into a few large ones for the optimiser.

On a GPU an update costs a kernel launch per array, however small, and a deep network has hundreds of arrays.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrec.objectives.base import Objective
from jaxrec.types import Params

MAX_FLATTENED_SIZE = 1 << 16


class FlatParams(NamedTuple):
    """Merged parameters. Checkpoints store the optimiser's state in this order.

    Attributes:
        vector: The concatenation of the small arrays.
        large_arrays: The arrays that are worth a kernel of their own.
        tables: The shardable tables.
        matrices: The matrices of `Objective.matrix_modules`, as one [N, rows, columns] array per shape.
    """

    vector: Array
    large_arrays: list[Array]
    tables: Params
    matrices: list[Array]


Unflatten = Callable[[FlatParams], Params]


def flatten_dense_params(params: Params, objective: Objective) -> tuple[FlatParams, Unflatten]:
    """Returns the flat `params`, without the sparse tables, and the inverse function."""
    params = {name: x for name, x in params.items() if name not in objective.sparse_tables}
    tables = {name: params.pop(name) for name in objective.shardable_tables if name in params}
    leaves, structure = jax.tree.flatten(params)
    small: list[int] = []
    large: list[int] = []
    by_shape = defaultdict(list)
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        if path[0].key in objective.matrix_modules and leaf.ndim == 2 and _is_kernel(path[-1]):
            by_shape[leaf.shape].append(index)
        else:
            (small if leaf.size <= MAX_FLATTENED_SIZE else large).append(index)
    vector, unravel = ravel_pytree([leaves[index] for index in small])
    matrices = [jnp.stack([leaves[index] for index in group]) for group in by_shape.values()]

    def unflatten(flat: FlatParams) -> Params:
        parts = unravel(flat.vector), flat.large_arrays, *map(jnp.unstack, flat.matrices)
        arrays: dict[int, Array] = {}
        for indices, part in zip((small, large, *by_shape.values()), parts, strict=True):
            arrays |= dict(zip(indices, part, strict=True))
        return jax.tree.unflatten(structure, [arrays[index] for index in sorted(arrays)]) | flat.tables

    return FlatParams(vector, [leaves[index] for index in large], tables, matrices), unflatten


def _is_kernel(key: object) -> bool:
    return key == jax.tree_util.DictKey("kernel")
