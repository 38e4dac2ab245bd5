"""A table whose rows are sharded over devices."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ShardedTable:
    """A table that is zero-padded and split into equal, consecutive shards, one for each device.

    Inside a mapped function its gradient is that of the sum of all devices' losses.

    Attributes:
        rows: Inside a mapped function, the local shard. Outside, this host's shards on a leading axis.
        size: Number of rows before padding.
        axis_name: The mapped axis.
    """

    rows: Any
    size: int = field(metadata={"static": True})
    axis_name: str = field(metadata={"static": True})

    def __len__(self) -> int:
        return self.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Returns the unsharded table. This host must hold every shard."""
        return np.asarray(self._unsharded, dtype, copy=copy)

    @cached_property
    def _unsharded(self) -> np.ndarray:
        return np.asarray(self.rows).reshape(-1, *self.rows.shape[2:])[: self.size]

    def get_valid_mask(self) -> Array:
        """Returns a Boolean mask of the local shard's rows that are not padding."""
        return lax.axis_index(self.axis_name) * len(self.rows) + jnp.arange(len(self.rows)) < self.size


TableLike = Array | ShardedTable


def is_sharded(node: Any) -> bool:
    return isinstance(node, ShardedTable)


def get_local_shard(table: Any) -> Any:
    """Returns the local shard of a `ShardedTable`, and any other table unchanged."""
    return table.rows if is_sharded(table) else table


def flatten_shards(params: dict[str, Any]) -> dict[str, Any]:
    """Flattens each `ShardedTable` to one padded array, for use under `jit`, where XLA partitions the work."""
    return {name: lax.collapse(x.rows, 0, 2) if is_sharded(x) else x for name, x in params.items()}


def to_local_indices(indices: Array, shard_size: int, axis_name: str) -> Array:
    """Converts indices into the full table to indices into the local shard; -1 for rows of other shards."""
    local = indices - lax.axis_index(axis_name) * shard_size
    return jnp.where((local >= 0) & (local < shard_size), local, -1)


def slice_local_rows(rows: Array, axis_name: str) -> Array:
    """Returns this device's slice of `rows`, which holds the concatenated rows of all devices."""
    shard_size = len(rows) // lax.axis_size(axis_name)
    return lax.dynamic_slice_in_dim(rows, lax.axis_index(axis_name) * shard_size, shard_size)
