"""Base class and objective of AutoRec and the RBM, whose examples are rows of the rating matrix.

Shapes: B rows per batch, U columns of a batch.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from jax import Array
from scipy import sparse

from jaxrec.distributed.devices import Devices
from jaxrec.models.factorization.options import penalty_option, scale_option, training_size_option
from jaxrec.models.options import AUTO, Multiples, option
from jaxrec.models.ratings.base import RatingModel
from jaxrec.objectives.base import Objective, StepInputs
from jaxrec.ops.dense_batch import DenseBatch, SparseRows
from jaxrec.ops.embedding import Lookups
from jaxrec.training.gradient import GradientLearner
from jaxrec.types import Params


@dataclass(frozen=True, kw_only=True)
class ReconstructionModel(RatingModel):
    """Learns to reconstruct the rows of a sparse matrix.

    Attributes:
        column_tables: The names of the trained parameters that have a row for each column of the matrix.
    """

    column_tables: ClassVar[tuple[str, ...]]

    dim: int = option(
        256, "Number of hidden units.", least=1, most=2048, search=Multiples((0.5, 1, 2)), affects_memory=True
    )
    learning_rate: float = scale_option(AUTO, "Adam learning rate.")
    batch_size: int = training_size_option(128, "Number of matrix rows per step.", most=1 << 16)
    l2: float = penalty_option(AUTO, "L2 penalty on the weights, added once to the loss of the whole matrix.")
    averaging: float = option(
        0.98,
        "Decay of the exponential moving average of the weights; 0 disables averaging.",
        least=0,
        below=1,
    )

    @property
    def masks_missing_entries(self) -> bool:
        """Whether the loss ignores missing entries."""
        return self.predicts_ratings

    @abstractmethod
    def init_params(self, key: Array, visible_shape: tuple[int, ...]) -> Params:
        """Returns random parameters. The first axis of `visible_shape` is the columns of the matrix."""

    @abstractmethod
    def compute_row_losses(self, params: Params, batch: DenseBatch, seeds: Array) -> Array:
        """Returns [B] losses. The `column_tables` in `params` have one row for each of `batch.columns`."""

    @abstractmethod
    def compute_squared_norms(self, params: Params) -> tuple[Any, Any]:
        """Returns the squared norms of the penalised weights: [U] for the columns, and a scalar for the rest."""

    def restore_trained_params(self, params: Params) -> Params:
        """Returns the trained parameters among the inference parameters `params`."""
        return {name: value for name, value in params.items() if name not in self.derived_params}

    def build_row_learner(
        self,
        matrix: sparse.csr_array,
        visible_shape: tuple[int, ...],
        devices: Devices,
        initial_params: Params,
        export_params: Callable[[Params], Params],
    ) -> GradientLearner:
        """Builds a learner of the rows of `matrix`. `initial_params` extends or overrides `init_params`."""
        rows, batches = SparseRows.from_csr(matrix, self.batch_size, self.masks_missing_entries)
        objective = ReconstructionObjective(self, len(batches.order), visible_shape, rows.is_compact)
        flops = 6 * (self.batch_size + 50) * rows.width * math.prod(visible_shape[1:]) * 2 * self.dim
        return GradientLearner(
            objective,
            batches,
            flops,
            self.averaging,
            devices,
            constants=rows,
            initial_params=initial_params,
            export=export_params,
            restore=self.restore_trained_params,
        )


@dataclass(frozen=True)
class ReconstructionObjective(Objective):
    """The losses of an epoch's steps sum to the loss of the whole matrix, with the penalty counted once."""

    model: ReconstructionModel
    row_count: int
    visible_shape: tuple[int, ...]
    is_compact: bool  # Whether a batch has only the columns in which its rows have entries.

    @property
    def sparse_tables(self) -> tuple[str, ...]:
        return self.model.column_tables if self.is_compact else ()

    def init(self, key: Array) -> Params:
        return self.model.init_params(key, self.visible_shape)

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.model.learning_rate)

    def complete_batch(
        self, batch: Array, params: Params, constants: SparseRows, sampler_state: Any, seeds: Array
    ) -> DenseBatch:
        return constants.densify(batch)

    def reads(self, batch: DenseBatch) -> Lookups:
        return {name: (name, batch.columns) for name in self.sparse_tables}

    def weights(self, batch: DenseBatch) -> tuple[Array, Array]:
        return batch.lengths.astype(jnp.float32), batch.lengths.sum()

    def loss(self, params: Params, rows: dict[str, Array], step: StepInputs) -> tuple[Array, None]:
        batch: DenseBatch = step.batch
        model, params, is_valid = self.model, params | rows, batch.lengths > 0
        row_fraction = is_valid.sum() / self.row_count
        column_norms, layer_norm = model.compute_squared_norms(params)
        column_fractions = batch.column_fractions if model.masks_missing_entries else row_fraction
        squared_norm = (column_fractions * column_norms).sum() + row_fraction * layer_norm
        row_losses = is_valid * model.compute_row_losses(params, batch, step.seeds)
        total = row_losses.sum() + model.l2 / 2 * squared_norm
        return total * step.weights.sum() / jnp.maximum(batch.lengths.sum(), 1), None
