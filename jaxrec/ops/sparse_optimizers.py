"""Optimisers that update only the rows of a table that a step has looked up."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array


class TableState(NamedTuple):
    """A table with its optimiser state. `slots` is int32 [I] scratch, reused to avoid clearing it."""

    rows: Array
    optimizer: optax.OptState
    slots: Array


class RowOptimizer(Protocol):
    def init(self, rows: Array) -> Any: ...

    def update(self, table: TableState, indices: Array, gradients: Array) -> TableState:
        """Applies [N, ...] `gradients` to the rows at [N] `indices`, which may repeat; -1 is padding.

        All other rows and their optimiser state stay bit-identical.
        """


@dataclass(frozen=True)
class SparseRowOptimizer:
    """Applies an elementwise Optax optimiser to the sum of each row's gradients."""

    optimizer: optax.GradientTransformation

    def init(self, rows: Array) -> optax.OptState:
        return self.optimizer.init(rows)

    def update(self, table: TableState, indices: Array, gradients: Array) -> TableState:
        positions = jnp.arange(len(indices))
        # The last write picks one representative among duplicate indices, without a sort.
        slots = _scatter_set(table.slots, indices, positions)
        representatives = jnp.where(indices < 0, positions, slots[indices])
        is_representative = representatives == positions
        gradients = _scatter_add(gradients, jnp.where(is_representative, -1, representatives), gradients)
        indices = jnp.where(is_representative, indices, -1)

        # Rows read for -1 are never written back, so they need no mask.
        rows, state = jax.tree.map(lambda x: x.take(indices, axis=0, mode="clip") if x.ndim else x, table[:2])
        updates, state = self.optimizer.update(gradients, state, rows)
        state = jax.tree.map(
            lambda old, new: _scatter_set(old, indices, new) if old.ndim else new, table.optimizer, state
        )
        return TableState(_scatter_add(table.rows, indices, updates), state, slots)


@dataclass(frozen=True)
class RowAdagrad:
    """Adagrad with one accumulator for each row, to which each duplicate index adds its squared gradient.

    It needs no deduplication and never reads a row, so it costs a third of `SparseRowOptimizer`.
    """

    learning_rate: float

    def init(self, rows: Array) -> Array:
        return jax.tree.map(lambda x: jnp.full(x.shape[:-1], 1e-10, x.dtype), rows)

    def update(self, table: TableState, indices: Array, gradients: Array) -> TableState:
        squares = _scatter_add(table.optimizer, indices, jnp.square(gradients).mean(axis=1))
        rates = self.learning_rate * jax.lax.rsqrt(squares[indices])
        return TableState(
            _scatter_add(table.rows, indices, -rates[:, None] * gradients), squares, table.slots
        )


def _scatter_add(array: Array, indices: Array, rows: Array) -> Array:
    return array.at[indices].add(rows, mode="drop", wrap_negative_indices=False)


def _scatter_set(array: Array, indices: Array, rows: Array) -> Array:
    return array.at[indices].set(rows, mode="drop", wrap_negative_indices=False)
