"""Hidasi, Karatzoglou, Baltrunas and Tikk, *Session-based Recommendations with Recurrent Neural Networks*,
ICLR 2016; and Hidasi and Karatzoglou, *Recurrent Neural Networks with Top-k Gains for Session-based
Recommendations*, CIKM 2018.

The cell is that of the authors' PyTorch version, with one bias for each gate. BPR and TOP1 average over
negatives. logQ is on by default, as the authors advise. A long session that would fill over half a stream is
split for training.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from jaxrec.data.batching.batch import SequenceBatch
from jaxrec.data.batching.streams import SequenceStreams
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Seen
from jaxrec.distributed.devices import Devices, concatenate_over_devices, get_global_row_indices
from jaxrec.errors import InputError
from jaxrec.layers.cache import CACHE
from jaxrec.layers.gru import GRUStack, init_gate_kernels
from jaxrec.models.base import Schedule
from jaxrec.models.options import AUTO, LinearRange, LogRange, When, option
from jaxrec.models.sequential.defaults import (
    dim_option,
    dropout_option,
    popularity_exponent_option,
    size_option,
)
from jaxrec.models.sequential.inference import CausalModel
from jaxrec.objectives import distributions
from jaxrec.objectives.base import Objective, StepInputs
from jaxrec.objectives.distributions import AliasTable
from jaxrec.objectives.sampled_losses import SAMPLED_LOSSES
from jaxrec.ops.dropout import dropout
from jaxrec.ops.embedding import Lookups
from jaxrec.training.gradient import GradientLearner
from jaxrec.types import Params

Loss = Literal["cross-entropy", "bpr-max", "top1-max", "bpr", "top1", "logistic"]
MIN_SPLIT_LENGTH = 200
_DEFAULT_ACTIVATIONS = {"bpr-max": "elu", "top1-max": "tanh", "bpr": "tanh", "top1": "tanh"}


@dataclass(frozen=True, kw_only=True)
class GRU4Rec(CausalModel):
    """GRU layers trained one event at a time on parallel sessions, against sampled negatives."""

    name = "gru4rec"
    uses_cache = True
    schedule = Schedule(epochs=10, max_epochs=50, patience=3)

    dim: int = dim_option(AUTO, "Width of each GRU layer; 100 unless layers is given.")
    blocks: int = size_option(AUTO, "Number of GRU layers; 1 unless layers is given.", most=64)
    layers: tuple[int, ...] = option(
        AUTO, "Width of each GRU layer, instead of dim and blocks.", least=1, most=4096
    )
    embedding: Literal["shared", "separate", "none"] = option(
        "shared",
        "Input of an item: its row of the output table (shared), of a separate table, or one-hot (none).",
    )
    embedding_dim: int = option(
        AUTO,
        "Width of the input embeddings; by default that of the first GRU layer.",
        least=1,
        most=4096,
        applies_when=When("embedding", "separate"),
    )
    loss: Loss = option(
        "cross-entropy", "Ranking loss: cross-entropy, bpr-max, top1-max, bpr, top1 or logistic."
    )
    activation: Literal["linear", "elu", "tanh", "relu"] = option(
        AUTO, "Activation of the scores before the loss: linear, elu, tanh or relu."
    )
    elu: float = option(
        0.5,
        "Negative saturation value (alpha) of the ELU activation; 0 makes it linear.",
        least=0,
        applies_when=When("activation", "elu"),
    )
    bpreg: float = option(
        1.0,
        "Weight of the penalty on the squared scores of negatives.",
        least=0,
        traced=True,
        search=LogRange(10),
        applies_when=When("loss", "bpr-max"),
    )
    logq: float = option(
        1.0,
        "Weight of the logQ correction for the sampling distribution of negatives.",
        least=0,
        applies_when=When("loss", "cross-entropy"),
    )
    negatives: int = size_option(
        2048, "Sampled negatives per step, besides the targets of the other sessions.", least=0, most=1 << 20
    )
    popularity_exponent: float = popularity_exponent_option(0.5, search=LinearRange(0.01, 1))
    dropout: float = dropout_option(0.0, "Dropout rate of each GRU layer's state.")
    input_dropout: float = dropout_option(0.0, "Dropout rate of the embeddings.")
    batch_size: int = size_option(64, "Sessions trained in parallel, over all devices.", most=65536)
    learning_rate: float = option(0.05, "Learning rate of Adagrad.", above=0, traced=True, search=LogRange(5))
    momentum: float = option(0.0, "Classical momentum applied to Adagrad's updates.", least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers and (
            self.dim not in (AUTO, self.layers[-1]) or self.blocks not in (AUTO, len(self.layers))
        ):
            raise InputError(
                f"layers={list(self.layers)} contradicts dim={self.dim or 'auto'} and "
                f"blocks={self.blocks or 'auto'}. Pass either `layers`, or `dim` and `blocks`."
            )
        if self.batch_size + self.negatives < 2:
            raise InputError(
                "batch_size=1 and negatives=0 leave a target no negatives. Raise `batch_size` or `negatives`."
            )

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        layers = self.layers or (self.dim or 100,) * (self.blocks or 1)
        return {
            "layers": layers,
            "dim": layers[-1],
            "blocks": len(layers),
            "embedding_dim": layers[0],
            "activation": _DEFAULT_ACTIVATIONS.get(self.loss, "linear"),
        }

    def network(self, dtype: DTypeLike = jnp.float32) -> GRUStack:
        return GRUStack(self.layers, self.dropout, is_input_projected=self.embedding == "none", dtype=dtype)

    def reads(self, batch: SequenceBatch) -> Lookups:
        return {"inputs": ("table" if self.embedding == "shared" else "embedding", batch.items)}

    def build_inputs(self, rows: dict[str, Array], batch: SequenceBatch, seeds: Array | None) -> tuple:
        return dropout(rows["inputs"], self.input_dropout, seeds, stream_id=0), batch.segment_position, seeds

    def item_table(self, params: Params) -> tuple[Array, Array]:
        return params["table"], params["item_bias"]

    def build_learner(self, train: Interactions, devices: Devices) -> GradientLearner:
        probabilities = distributions.compute_popularity_distribution(
            train.item_counts, self.popularity_exponent
        )
        log_counts = np.log(np.maximum(train.item_counts, 1), dtype=np.float32)
        capacity = distributions.estimate_capacity(probabilities, self.negatives)
        objective = SessionParallelObjective(self, len(train.items), capacity, devices.hardware.dtype)
        constants = _Constants(AliasTable.from_probabilities(probabilities), log_counts)
        column_count = self.batch_size + self.negatives + 6 * sum(self.layers)
        # Updating a row costs about as much as scoring it for 100 streams.
        flops = 6 * (self.batch_size + 100) * self.dim * column_count
        return GradientLearner(
            objective, self._build_streams(train), flops, devices=devices, constants=constants
        )

    def _build_streams(self, train: Interactions) -> SequenceStreams:
        """Assigns the sessions to `batch_size` parallel streams, in the order of their first events."""
        start_times = np.arange(len(train.users)) if train.times is None else train.times[train.offsets[:-1]]
        # An epoch lasts as long as its longest stream, so one very long session would leave the others idle.
        max_length = max(MIN_SPLIT_LENGTH, len(train) // self.batch_size // 2)
        inputs, session_ids = replace(train.histories, stops=train.offsets[1:] - 1).split_rows(max_length)
        events = self.select_events(replace(inputs, stops=inputs.stops + 1), None, train.columns)
        order = np.argsort(start_times[session_ids], kind="stable")
        return SequenceStreams.create_session_parallel(events, order, self.batch_size)


class _Constants(NamedTuple):
    alias_table: AliasTable
    log_counts: Any  # [I]


class _Batch(NamedTuple):
    """One event of each of B streams, and the N candidates against which all streams are scored."""

    events: SequenceBatch
    candidates: Array  # [N] targets of the streams on all devices, followed by the sampled negatives.
    counts: Array  # [N] multiplicity of each candidate.
    log_proposal: Array  # [N] unnormalised log probability with which each candidate was sampled.
    target_columns: Array  # [B] index of each stream's target among the candidates.
    is_active: Array  # [B] whether a stream has a target and at least one negative.


@dataclass(frozen=True)
class SessionParallelObjective(Objective):
    """Feeds each stream one event per step. The GRU states carry over to the next step, but gradients do not."""

    model: GRU4Rec
    item_count: int
    sample_capacity: int  # For a step's distinct negatives.
    dtype: DTypeLike

    def init(self, key: Array) -> Params:
        model, glorot = self.model, nn.initializers.glorot_uniform()
        table_key, embedding_key, network_key = jax.random.split(key, 3)
        table = glorot(table_key, (self.item_count, model.dim))
        tables = {"table": table, "item_bias": jnp.zeros(self.item_count)}
        if model.embedding == "separate":
            tables["embedding"] = glorot(embedding_key, (self.item_count, model.embedding_dim))
        if model.embedding == "none":
            tables["embedding"] = init_gate_kernels(embedding_key, (self.item_count, 3 * model.layers[0]))
        return tables | model.init_network(network_key, tables)

    def optimizer(self) -> optax.GradientTransformation:
        return optax.chain(
            optax.scale_by_rss(initial_accumulator_value=0, eps=1e-6),
            optax.sgd(self.model.learning_rate, self.model.momentum or None),
        )

    @property
    def sparse_tables(self) -> tuple[str, ...]:
        input_tables = () if self.model.embedding == "shared" else ("embedding",)
        return "table", "item_bias", *input_tables

    def init_row_state(self, batch_size: int) -> dict[str, Array]:
        widths = self.model.layers
        return {f"state_{index}": jnp.zeros((batch_size, width)) for index, width in enumerate(widths)}

    def add_samples(self, batch: SequenceBatch, constants: _Constants, key: Array, seeds: Array) -> _Batch:
        targets = concatenate_over_devices(batch.targets.ravel())
        samples = constants.alias_table.sample(key, self.model.negatives)
        samples, counts = distributions.deduplicate_samples(samples, self.item_count, self.sample_capacity)
        # Unnormalised: normalising targets and samples separately would shift one group against the other.
        log_counts, exponent = constants.log_counts, self.model.popularity_exponent
        log_proposal = jnp.concatenate([log_counts[targets], exponent * log_counts[samples]])
        candidates, counts = jnp.append(targets, samples), jnp.append(targets >= 0, counts)
        is_active = (batch.targets.ravel() >= 0) & (counts.sum() > 1)
        return _Batch(batch, candidates, counts, log_proposal, get_global_row_indices(len(seeds)), is_active)

    def reads(self, batch: _Batch) -> Lookups:
        output_lookups = {"candidates": ("table", batch.candidates), "bias": ("item_bias", batch.candidates)}
        return self.model.reads(batch.events) | output_lookups

    def weights(self, batch: _Batch) -> tuple[Array, Array]:
        return batch.is_active.astype(jnp.float32), batch.is_active.sum()

    def compute_loss_divisor(self, weight_sum: Array) -> Array:
        return jnp.float32(self.model.batch_size)

    def loss(self, params: Params, rows: dict[str, Array], step: StepInputs) -> tuple[Array, Any]:
        model, batch = self.model, step.batch
        variables = {"params": params, CACHE: step.row_state}
        inputs = model.build_inputs(rows, batch.events, step.seeds)
        hidden, updated = model.network(self.dtype).apply(variables, *inputs, mutable=CACHE)
        products = hidden[:, 0].astype(self.dtype) @ rows["candidates"].astype(self.dtype).T
        scores = self._apply_activation(products + rows["bias"])
        if model.loss == "cross-entropy":
            scores -= model.logq * batch.log_proposal
        is_target = jnp.arange(len(batch.candidates)) == batch.target_columns[:, None]
        positive = jnp.where(is_target, scores, 0).sum(axis=1)
        loss_options = {"penalty": model.bpreg} if model.loss == "bpr-max" else {}
        losses = SAMPLED_LOSSES[model.loss](positive, scores, batch.counts * ~is_target, **loss_options)
        return (step.weights * losses).sum(), updated[CACHE]

    def _apply_activation(self, scores: Array) -> Array:
        if self.model.activation == "elu":
            return nn.elu(scores, self.model.elu) if self.model.elu else scores
        return {"linear": jax.nn.identity, "tanh": nn.tanh, "relu": nn.relu}[self.model.activation](scores)
