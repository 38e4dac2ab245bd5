"""`SequenceModel`: the options and training that all stacks of causal blocks share."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrec.data.batching.batch import EventSequences, SequenceBatch
from jaxrec.data.columns import EventColumns
from jaxrec.data.features import Features
from jaxrec.data.interactions import Interactions
from jaxrec.data.queries import Seen
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.hardware import Hardware, Precision
from jaxrec.errors import InputError
from jaxrec.layers.encoder import Fusion, FusionPoint, SequenceEncoder
from jaxrec.layers.repeat_head import RepeatQuery
from jaxrec.models.base import Schedule
from jaxrec.models.options import AUTO, LinearRange, LogRange, Multiples, Unless, option
from jaxrec.models.protocols import ReferenceScorer
from jaxrec.models.sequential.defaults import (
    compute_training_defaults,
    dim_option,
    dropout_option,
    has_long_histories,
    popularity_exponent_option,
    size_option,
)
from jaxrec.models.sequential.inference import CausalModel
from jaxrec.models.sequential.repeats import add_repeat_logits, raise_thresholds
from jaxrec.models.sequential.side_tables import FEATURE_TABLES, append_new_items
from jaxrec.models.sequential.stack_learner import build_stack_learner
from jaxrec.ops.embedding import Lookups
from jaxrec.training.gradient import GradientLearner
from jaxrec.training.optimizers import ScheduleType
from jaxrec.types import Params

MAX_REPEAT_EVENTS = 64
_CONSTANT_RATE_SCHEDULE = Schedule(epochs=40, max_epochs=200, patience=8)


@dataclass(frozen=True, kw_only=True)
class SequenceModel(CausalModel):
    """Predicts the next item at every position of a history, under a softmax over all items.

    A subclass implements `stack`.

    Attributes:
        default_block_counts: The default of `blocks` for short histories, and for long ones.
    """

    training_hooks = CausalModel.training_hooks | {"default_block_counts", "choose_kernels"}
    training_cost = 3
    default_block_counts: ClassVar[tuple[int, int]] = (2, 2)

    dim: int = dim_option(128, "Width of the embeddings and the blocks.", least=2)
    blocks: int = size_option(AUTO, "Number of blocks in the stack.", most=256, search=Multiples((1, 2)))
    outer_norm: bool = option(True, "Apply layer normalisation to the embeddings and to the stack's output.")
    tied: bool = option(True, "Score items with the input embeddings instead of a separate output table.")
    item_bias: bool = option(False, "Add a learned bias to each item's score.")
    use_item_features: bool = option(
        AUTO,
        "Add the embeddings of an item's features to the item's embedding.",
        enables_input="item_features",
    )
    use_user: bool = option(False, "Fuse a learned user embedding with each event.")
    use_context: bool = option(
        AUTO, "Fuse the embeddings of an event's context with the event.", enables_input="context"
    )
    use_time: bool = option(AUTO, "Embed the time gap before each event.", if_missing=False)
    use_request_time: bool = option(
        False,
        "Also embed the gap from the last event to the request. Offline, that is the target's own time.",
    )
    repeat_head: bool = option(
        AUTO, "Add a learned score to the items of the history's latest events.", if_missing=False
    )
    fusion: Fusion = option("add", "How user and context embeddings are fused: add, multiply or concat.")
    fusion_at: FusionPoint = option(
        "input", "Where user and context embeddings are fused: at the stack's input or output."
    )
    train_on: Literal["all", "last"] = option(
        "all", "Compute the loss at all positions, or only at the last position of each window."
    )
    sub_sessions: bool = option(AUTO, "Also train on the prefixes of each window.")
    negatives: int = size_option(
        0, "Negatives per step for a sampled softmax; 0 uses the full softmax.", least=0, most=1 << 20
    )
    popularity_exponent: float = popularity_exponent_option(0.5)
    dropout: float = dropout_option(AUTO, "Dropout rate in each block.")
    input_dropout: float = dropout_option(AUTO, "Dropout rate of the embeddings.")
    look_ahead: float = option(
        AUTO,
        "Weight a of extra targets: the events 2 to 5 steps ahead have weights a, a/2, a/3 and a/4.",
        least=0,
        traced=True,
        search=LinearRange(0.01, 1),
    )
    label_smoothing: float = option(
        AUTO,
        "Fraction of each target's weight that is spread evenly over the items.",
        least=0,
        below=1,
        traced=True,
    )
    hide_seen: bool = option(AUTO, "Exclude a sequence's earlier items from the softmax in training.")
    length: int = size_option(AUTO, "Number of positions in a training row.", most=16384)
    batch_size: int = size_option(AUTO, "Training rows per step, over all devices.", most=65536)
    optimizer: Literal["adamw", "muon"] = option(
        "muon",
        "AdamW for all parameters, or Muon for the blocks' matrices and AdamW for the rest.",
        if_missing="adamw",
    )
    learning_rate: float = option(AUTO, "Peak learning rate.", above=0, traced=True, search=LogRange(5))
    schedule_type: ScheduleType = option(
        "linear", "How the learning rate decays: constant, linear or cosine.", if_missing="constant"
    )
    decay_epochs: int = option(
        AUTO,
        "Epochs over which the learning rate decays to 5% of its peak. It is also the default of epochs.",
        least=1,
        most=100_000,
        applies_when=Unless("schedule_type", "constant"),
    )
    warmup_steps: int = option(
        30, "Steps over which the learning rate rises from 0.", least=0, most=10**9, if_missing=0
    )
    clip_norm: float = option(
        0.0,
        "Maximum norm of the gradient, without sparsely updated tables; 0 disables clipping.",
        least=0,
        traced=True,
    )
    beta2: float = option(0.98, "Decay rate of AdamW's average of squared gradients.", least=0, below=1)
    weight_decay: float = option(AUTO, "Decoupled weight decay.", least=0, traced=True, search=LogRange(10))
    averaging: float = option(
        0.998, "Decay rate of the moving average of the weights; 0 disables averaging.", least=0, below=1
    )
    dtype: Precision = option(
        "auto",
        "Type of the matrix products in training; auto is bfloat16 where the device multiplies it faster.",
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Resets `uses_cache` and `masks_segments`, which describe one stack, in a class that replaces it."""
        super().__init_subclass__(**kwargs)
        for name in ("uses_cache", "masks_segments"):
            declaring_class = next(
                base for base in cls.__mro__ if vars(base).keys() & {name, "stack", "network"}
            )
            setattr(cls, name, vars(declaring_class).get(name, False))

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("hide_seen", "label_smoothing"):
            if self.negatives and (value := getattr(self, name)):
                raise InputError(
                    f"{name}={value} requires the full softmax; got negatives={self.negatives}. "
                    f"Omit `{name}`, or pass `negatives=0`."
                )
        if self.hide_seen and self.train_on == "last":
            raise InputError("hide_seen=True requires `train_on='all'`; got train_on='last'.")
        if self.hide_seen and self.repeat_head:
            raise InputError(
                "hide_seen=True removes the targets that repeat_head=True predicts. Pass only one of them."
            )
        if self.use_request_time and self.use_time is False:
            raise InputError("use_request_time=True requires `use_time=True`; got use_time=False.")
        has_side_embeddings = self.use_user or self.use_context is not False
        if not has_side_embeddings and (self.fusion, self.fusion_at) != ("add", "input"):
            raise InputError(
                f"fusion={self.fusion!r} and fusion_at={self.fusion_at!r} have nothing to fuse. "
                "Pass `context=` or `use_user=True`."
            )

    @abstractmethod
    def stack(self, dtype: DTypeLike = jnp.float32) -> nn.Module:
        """Builds the model's blocks.

        Args:
            dtype: The dtype of matrix products.

        Returns:
            A causal Flax module that maps `(x, segment_positions, seeds)` to [B, L, output_dim]. `x` is
            [B, L, dim]. A row may pack several sequences: the int32 [B, L] `segment_positions` give each event's
            offset in its sequence. `seeds` are uint32 [B] dropout seeds in training, and None in inference.
        """

    def choose_kernels(self, batch_size: int, hardware: Hardware) -> dict[str, str]:
        """Returns the stack fields that select its kernels, for training on `batch_size` rows per device."""
        return {}

    @staticmethod
    def final_activation(x: Array) -> Array:
        """Applies the activation that follows the stack if `outer_norm` is false."""
        return x

    @property
    def schedule(self) -> Schedule:  # type: ignore[override]
        if self.decay_epochs is AUTO:
            return _CONSTANT_RATE_SCHEDULE
        return replace(_CONSTANT_RATE_SCHEDULE, epochs=self.decay_epochs, max_epochs=self.decay_epochs)

    @property
    def uses_event_times(self) -> bool:
        return bool(self.use_time)

    @property
    def uses_request_time(self) -> bool:
        return self.use_request_time

    @property
    def repeat_event_count(self) -> int:
        """The number of latest events that the repeat head scores, or 0. Training shows no longer lag."""
        return min(self.length, MAX_REPEAT_EVENTS) if self.repeat_head else 0

    @property
    def parameter_tables(self) -> dict[str, tuple[str, ...]]:
        feature_tables = dict.fromkeys(FEATURE_TABLES.values(), ("item_features",))
        return super().parameter_tables | feature_tables | {"users": ("users",), "context": ("context",)}

    @property
    def window(self) -> int | None:
        return None if self.uses_cache else self.length

    @property
    def event_columns(self) -> tuple[str, ...]:
        return ("context",) if self.use_context else ()

    @property
    def output_dim(self) -> int:
        """The width of the stack's output."""
        return self.dim

    @property
    def side_dim(self) -> int:
        """The width of the user and context embeddings."""
        return self.dim if self.fusion_at == "input" else self.output_dim

    def defaults(self, train: Interactions, seen: Seen) -> dict[str, Any]:
        short_history_blocks, long_history_blocks = self.default_block_counts
        return compute_training_defaults(self, train, seen) | {
            "blocks": long_history_blocks if has_long_histories(train) else short_history_blocks,
            "sub_sessions": self.train_on == "last",
            "use_item_features": train.item_features is not None,
            "use_context": train.context is not None,
            "use_time": "times" in train.columns or self.use_request_time,
            "repeat_head": seen == "keep" and not self.hide_seen,
        }

    def network(self, dtype: DTypeLike = jnp.float32) -> SequenceEncoder:
        stack, activation = self.stack(dtype), self.final_activation
        return SequenceEncoder(
            stack,
            self.input_dropout,
            self.outer_norm,
            activation,
            self.fusion,
            self.fusion_at,
            self.repeat_event_count,
        )

    def select_events(
        self,
        sequences: Ragged,
        users: np.ndarray | None,
        columns: EventColumns,
        request_times: np.ndarray | None = None,
    ) -> EventSequences:
        return super().select_events(sequences, users if self.use_user else None, columns, request_times)

    def reads(self, batch: SequenceBatch) -> Lookups:
        lookups = {"inputs": ("embedding", batch.items)}
        if self.use_user:
            lookups["users"] = "users", batch.users
        if batch.context is not None:
            lookups["context"] = "context", batch.context[0]
        return lookups

    def build_inputs(self, rows: dict[str, Array], batch: SequenceBatch, seeds: Array | None) -> tuple:
        side_embeddings = [rows["users"]] if self.use_user else []
        if batch.context is not None:
            side_embeddings.append((rows["context"] * batch.context[1][..., None]).sum(axis=-2))
        elif self.use_context:
            side_embeddings.append(jnp.zeros((*batch.segment_position.shape, self.side_dim)))
        return rows["inputs"], batch.segment_position, seeds, side_embeddings, batch.gaps, batch.items

    def item_table(self, params: Params) -> tuple[Array, Array | None]:
        return params["embedding" if self.tied else "table"], params.get("item_bias")

    def score(self, params: Params, encoded: Array | RepeatQuery) -> Array:
        if not isinstance(encoded, RepeatQuery):
            return super().score(params, encoded)
        return add_repeat_logits(super().score(params, encoded.vectors), encoded, self.item_table(params)[0])

    def compute_finiteness_probe(self, scores: Array) -> Array:
        return scores.sum() if self.repeat_head else super().compute_finiteness_probe(scores)

    def build_reference_scorer(self, params: Params, reference_items: np.ndarray, /) -> ReferenceScorer:
        score_references = super().build_reference_scorer(params, reference_items)
        return raise_thresholds(score_references) if self.repeat_head else score_references

    def with_new_items(self, params: Params, features: Features, item_count: int, /) -> Params:
        """Returns `params` with one item appended for each row of `features`."""
        return append_new_items(params, features)

    def build_learner(self, train: Interactions, devices: Devices) -> GradientLearner:
        return build_stack_learner(self, train, devices)
