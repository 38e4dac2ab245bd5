"""Builds the learner of a `SequenceModel`: its batches, its tables and its choice of kernels."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxrec.data.batching.batch import EventSequences
from jaxrec.data.batching.packed import PackedRows
from jaxrec.data.batching.windows import Windows
from jaxrec.data.interactions import Interactions
from jaxrec.distributed import multihost
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.hardware import Hardware
from jaxrec.models.sequential.next_item_objective import NextItemObjective
from jaxrec.models.sequential.side_tables import FEATURE_TABLES, TableConverter
from jaxrec.objectives.base import BatchSource
from jaxrec.ops.softmax import choose_implementation
from jaxrec.training.gradient import GradientLearner

LOOK_AHEAD_EVENTS = 4


def build_stack_learner(model: Any, train: Interactions, devices: Devices) -> GradientLearner:
    """Returns the learner of the resolved `SequenceModel` `model`."""
    converter = TableConverter.from_interactions(train, model.use_item_features, model.use_context)
    sequences, event_counts = train.histories, train.item_counts
    if converter.training_indices is not None:
        sequences = sequences.remap_indices(converter.training_indices)
        event_counts = event_counts[event_counts > 0]
    users = np.arange(len(train.users), dtype=np.int32)
    batch_source = _build_batch_source(model, model.select_events(sequences, users, train.columns))

    item_count, predicted_positions = len(event_counts), model.length if model.train_on == "all" else 1
    hardware = replace(devices.hardware, precision=model.dtype)
    softmax, stack_kernels = _select_implementations(
        model, predicted_positions, item_count, devices, hardware
    )
    objective = NextItemObjective(
        model,
        table_shapes=tuple(_compute_table_shapes(model, item_count, len(users), converter).items()),
        decay_steps=(model.decay_epochs or 0) * batch_source.step_count,
        hardware=hardware,
        softmax=softmax,
        stack_kernels=tuple(stack_kernels.items()),
    )
    converter = devices.replicate(converter)
    # The stack is counted as 100 square matrices.
    column_count = predicted_positions * (model.negatives or item_count) + 100 * model.length * model.dim
    return GradientLearner(
        objective,
        batch_source,
        flops_per_step=6 * model.batch_size * model.dim * column_count,
        averaging=model.averaging,
        devices=devices,
        implementations={"softmax": softmax, **stack_kernels},
        constants=objective.build_constants(converter, event_counts),
        export=converter.export,
        restore=converter.restore,
    )


def _build_batch_source(model: Any, events: EventSequences) -> BatchSource:
    horizon = 1 + LOOK_AHEAD_EVENTS if model.look_ahead > 0 else 1
    if model.train_on == "all":
        return PackedRows(events, model.batch_size, model.length, horizon)
    return Windows.create_consecutive(events, model.batch_size, model.length, horizon, model.sub_sessions)


def _compute_table_shapes(
    model: Any, item_count: int, user_count: int, converter: TableConverter
) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each embedding table, in the order in which they consume PRNG keys."""
    widths = {"embedding": model.dim} if model.tied else {"embedding": model.dim, "table": model.output_dim}
    shapes: dict[str, tuple[int, ...]] = {name: (item_count, width) for name, width in widths.items()}
    if model.item_bias:
        shapes["item_bias"] = (item_count,)
    if model.use_user:
        shapes["users"] = user_count, model.side_dim
    if converter.context_scales is not None:
        shapes["context"] = len(converter.context_scales), model.side_dim
    if converter.feature_scales is not None and (feature_count := len(converter.feature_scales)):
        shapes |= {FEATURE_TABLES[name]: (feature_count, width) for name, width in widths.items()}
    return shapes


def _select_implementations(
    model: Any, predicted_positions: int, item_count: int, devices: Devices, hardware: Hardware
) -> tuple[str, dict[str, str]]:
    """Returns the implementation of the softmax, and those of the stack's kernels."""
    softmax, batch_size = "sampled", devices.get_shard_size(model.batch_size)
    if not model.negatives:
        shape = batch_size * predicted_positions, item_count, model.output_dim
        softmax = choose_implementation(*shape, hardware, biased=model.item_bias, excludes=model.hide_seen)
    implementations = softmax, model.choose_kernels(batch_size, hardware)
    if devices == devices.local or multihost.is_same_on_all_hosts(implementations):
        return implementations
    return "sampled" if model.negatives else "chunked", {}  # All hosts must run the same program.
