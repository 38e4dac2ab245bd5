"""Row lookup in embedding tables, which may be sharded."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrec.distributed.sharded_table import ShardedTable, TableLike, to_local_indices

Lookups = dict[str, tuple[str, Array]]
"""For each role, such as "inputs", the name of a table and the indices to look up in it."""


def lookup(table: TableLike, indices: Array) -> Array:
    """Returns `table[indices]`, with zeros for -1.

    With a `ShardedTable`, devices may pass different indices.
    """
    if isinstance(table, ShardedTable):
        all_indices = lax.all_gather(indices, table.axis_name)
        local_indices = to_local_indices(all_indices, len(table.rows), table.axis_name)
        return lax.psum_scatter(lookup(table.rows, local_indices), table.axis_name)
    return jnp.asarray(table).at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def lookup_materialized(table: TableLike, indices: Array) -> Array:
    """Returns `lookup` of finite rows, materialised. XLA on a CPU would repeat the masking for each consumer."""
    if isinstance(table, ShardedTable):
        return lookup(table, indices)
    shape = indices.shape + table.shape[1:]

    def gather_rows() -> Array:
        is_valid = jnp.expand_dims(indices >= 0, range(indices.ndim, len(shape)))
        return jnp.take(table, indices, axis=0, mode="clip") * is_valid

    # XLA does not fuse across a conditional.
    return lax.platform_dependent(
        cpu=lambda: lax.cond((indices >= 0).any(), gather_rows, lambda: jnp.zeros(shape, table.dtype)),
        default=lambda: lookup(table, indices),
    )


def gather_lookups(tables: Mapping[str, Any], lookups: Lookups) -> dict[str, Array]:
    """Returns the rows for each role in `lookups`."""
    return {role: lookup(tables[name], indices) for role, (name, indices) in lookups.items()}


def compute_column_sums(table: TableLike) -> Array:
    """Sums an [I, D] table over its rows, to [D]."""
    if isinstance(table, ShardedTable):
        return lax.psum(table.rows.sum(axis=0, where=table.get_valid_mask()[:, None]), table.axis_name)
    return table.sum(axis=0)


def pad_to_multiple(x: Array, multiple: int, axis: int = 0, fill: float = 0) -> Array:
    """Pads the end of `axis` with `fill` until its size is a multiple of `multiple`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, constant_values=fill)
