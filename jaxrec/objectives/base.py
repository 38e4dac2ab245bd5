"""What gradient descent needs from a model: its parameters, its batches and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import optax
from jax import Array

from jaxrec.ops.embedding import Lookups, gather_lookups
from jaxrec.ops.sparse_optimizers import RowOptimizer, SparseRowOptimizer
from jaxrec.types import Params


class BatchSource(Protocol):
    """The batches of an epoch. A batch is a pytree of host arrays whose first axis has one entry per row.

    The index -1 is padding, so a row that is -1 throughout must add nothing to the loss.
    """

    @property
    def batch_size(self) -> int:
        """The number of rows in a batch, over all devices."""

    @property
    def step_count(self) -> int:
        """The number of batches in an epoch."""

    def blocks(self, rng: np.random.Generator, steps_per_block: int, row_slice: slice, /) -> Iterator[Any]:
        """Yields the epoch's batches, stacked in blocks.

        Args:
            rng: The generator with which to shuffle. It is in the same state on every host.
            steps_per_block: The number of batches in a block. It divides the number in an epoch.
            row_slice: The rows of each batch that this host needs. It may be empty.

        Yields:
            Pytrees of [steps_per_block, rows in `row_slice`, ...] arrays.
        """


class StepInputs(NamedTuple):
    """One device's inputs to `Objective.loss`, for its B rows of the batch.

    Attributes:
        batch: The result of `Objective.add_samples` and then `Objective.complete_batch`.
        weights: The result of `Objective.weights`, divided by `Objective.compute_loss_divisor` of their sum
            over all devices.
        seeds: uint32 [B] dropout seeds. A row's seed does not depend on the number of devices.
        row_state: The [B, ...] arrays that `Objective.loss` returned for these rows in the previous step.
        constants: `GradientLearner.constants`.
    """

    batch: Any
    weights: Array
    seeds: Array
    row_state: Any
    constants: Any


class Objective(ABC):
    """A loss, its parameters and its optimiser. It must be hashable: equal objectives share compiled code.

    A subclass implements `init`, `optimizer`, `reads`, `weights` and `loss`. In each step, a device passes its
    B rows of the batch through `add_samples`, `complete_batch`, `weights`, `reads` and `loss`, all under `jit`.
    """

    @abstractmethod
    def init(self, key: Array) -> Params:
        """Returns random initial parameters, by name."""

    @abstractmethod
    def optimizer(self) -> optax.GradientTransformation:
        """Returns the optimiser. It receives `FlatParams` or table rows, so it must be elementwise, except on
        the matrices of `matrix_modules`.
        """

    @abstractmethod
    def reads(self, batch: Any) -> Lookups:
        """Returns the embedding lookups that the loss needs, as `{role: (table name, [...] row indices)}`."""

    @abstractmethod
    def weights(self, batch: Any) -> tuple[Array, Array]:
        """Returns the [B, ...] weights of the loss terms, 0 for padding, and the scalar number of targets."""

    @abstractmethod
    def loss(self, params: Params, rows: dict[str, Array], step: StepInputs) -> tuple[Array, Any]:
        """Computes one device's part of the loss.

        Args:
            params: The parameters, without the `sparse_tables` tables.
            rows: The [..., D] result of each lookup of `reads`, by role. The index -1 gives zeros.
            step: The batch, its normalised weights and its dropout seeds.

        Returns:
            The scalar sum of the terms times `step.weights`, and the row state for the next step or None.
        """

    @property
    def sparse_tables(self) -> tuple[str, ...]:
        """The tables that the loss accesses only through `reads`. A step updates only the rows that it reads."""
        return ()

    @property
    def shardable_tables(self) -> tuple[str, ...]:
        """The tables that may be `ShardedTable`, because only `lookup` and the softmax access them."""
        return self.sparse_tables

    @property
    def matrix_modules(self) -> tuple[str, ...]:
        """The Flax modules whose two-dimensional kernels stay matrices for the optimiser, as Muon needs."""
        return ()

    def gather_rows(self, tables: Params, lookups: Lookups) -> dict[str, Array]:
        """Returns the rows of the sparse `tables` that `lookups` selects, by role."""
        return gather_lookups(tables, lookups)

    def row_optimizer(self) -> RowOptimizer:
        """Returns the optimiser of the sparse tables."""
        return SparseRowOptimizer(self.optimizer())

    def add_samples(self, batch: Any, constants: Any, key: Array, seeds: Array) -> Any:
        """Adds the samples that do not depend on the parameters. It is vectorised over the steps of a block.

        Args:
            batch: This device's B rows of a batch.
            constants: `GradientLearner.constants`.
            key: The step's PRNG key, which is the same for all rows and devices.
            seeds: uint32 [B], a seed for each row.

        Returns:
            The batch to pass to `complete_batch`.
        """
        return batch

    def complete_batch(
        self, batch: Any, params: Params, constants: Any, sampler_state: Any, seeds: Array
    ) -> Any:
        """Completes a batch inside the step, where samples may depend on the parameters. It is not differentiated.

        Args:
            batch: The result of `add_samples`.
            params: The current parameters, including the sparse tables.
            constants: `GradientLearner.constants`.
            sampler_state: The latest result of `compute_sampler_state`.
            seeds: uint32 [B], a seed for each row.

        Returns:
            The batch to pass to `weights`, `reads` and `loss`.
        """
        return batch

    def compute_sampler_state(self, params: Params) -> Any:
        """Returns statistics of `params` for `complete_batch` that are too expensive to compute in every step,
        or None.
        """
        return None

    @property
    def sampler_refresh_interval(self) -> int:
        """The number of steps between calls of `compute_sampler_state`."""
        return 1

    def compute_loss_divisor(self, weight_sum: Array) -> Array:
        """Returns the scalar by which a step's summed loss is divided, given its weight over all devices."""
        return weight_sum

    def init_row_state(self, batch_size: int) -> Any:
        """Returns the initial [batch_size, ...] arrays that rows carry from step to step, or None."""
        return None
