"""Inference for any causal network: batches of histories in chunks, or one history an event at a time."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrec.data.array_utils import round_up_to_bucket_size, stable_argsort
from jaxrec.data.batching.batch import EventSequences, SequenceBatch
from jaxrec.data.batching.gaps import UNKNOWN_GAP, EventTimes, is_request_at_next_event
from jaxrec.data.batching.streams import SequenceStreams, merge_shared_spans
from jaxrec.data.columns import EventColumns, fill_missing_times
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import Devices, sum_over_devices
from jaxrec.distributed.sharded_table import flatten_shards
from jaxrec.layers.cache import CACHE
from jaxrec.models.base import DotProductModel
from jaxrec.ops.embedding import Lookups, gather_lookups
from jaxrec.training.hyperparameters import strip_hyperparameters
from jaxrec.types import Params

ITEM_TABLES = ("embedding", "table", "item_bias")
"""The parameters with one row per item: input embeddings, output embeddings and biases."""

MAX_ENCODING_POSITIONS = {"cpu": 2048, "gpu": 32768, "tpu": 32768}  # Per device and dispatch.
MAX_CHUNK_LENGTH = 64


@dataclass(frozen=True, kw_only=True)
class CausalModel(DotProductModel):
    """A model whose query vector is a causal network's output at the history's last event.

    Attributes:
        masks_segments: Whether no layer reads past the start of a segment, so that histories can share a row.
        uses_cache: Whether, in addition, every layer that reads earlier positions keeps its state in
            `jaxrec.layers.cache`, so that a history of any length can be encoded in chunks.
    """

    needs_order = True
    shardable = (*ITEM_TABLES, "users")
    masks_segments: ClassVar[bool] = False
    uses_cache: ClassVar[bool] = False

    @abstractmethod
    def network(self, dtype: DTypeLike = jnp.float32) -> nn.Module:
        """Builds the module that maps `build_inputs` to [B, L, D], with matrix products in `dtype`."""

    @abstractmethod
    def reads(self, batch: SequenceBatch) -> Lookups:
        """Returns the network's embedding lookups, as `{role: (table name, [B, L, ...] indices)}`."""

    @abstractmethod
    def build_inputs(self, rows: dict[str, Array], batch: SequenceBatch, seeds: Array | None) -> tuple:
        """Builds the network's positional arguments.

        Args:
            rows: The [B, L, ..., D] result of each lookup of `reads`, by role.
            batch: The events. `batch.columns` has those of `event_columns` that the input provides; it is empty
                at initialisation and in the exported encoder.
            seeds: uint32 [B] dropout seeds in training, and None in inference.
        """

    @property
    def event_columns(self) -> tuple[str, ...]:
        """The names of the per-event columns that `reads` and `build_inputs` receive in `batch.columns`."""
        return ()

    @property
    def parameter_tables(self) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(ITEM_TABLES, ("items",))

    @property
    def encodes_prefixes_together(self) -> bool:
        return self.uses_cache

    def select_events(
        self,
        sequences: Ragged,
        users: np.ndarray | None,
        columns: EventColumns,
        request_times: np.ndarray | None = None,
    ) -> EventSequences:
        """Returns `sequences` with their users, and those `columns` and `request_times` that the model reads."""
        times = None
        if self.uses_event_times:
            event_times = fill_missing_times(columns.get("times"), len(sequences.values))
            times = EventTimes(
                event_times,
                fill_missing_times(request_times, len(sequences)) if self.uses_request_time else None,
            )
        return EventSequences(sequences, users, columns.select(self.event_columns), times)

    def init_network(self, key: Array, tables: Params) -> Params:
        """Returns the network's initial parameters, given the embedding `tables`."""
        zeros = jnp.zeros((1, 1), jnp.int32)
        inputs = self._embed(
            tables, SequenceBatch(zeros, zeros, users=zeros, gaps=self._arrange_gaps(jnp.zeros((1, 1))))
        )
        return dict(self.network().init(key, *inputs)["params"])

    def encode_chunk(self, params: Params, batch: SequenceBatch, cache: Any) -> tuple[Any, Any]:
        """Returns the [B, L, ...] outputs of rows that continue from `cache`, and the updated cache."""
        inputs = self._embed(params, batch)
        with jax.default_matmul_precision("highest"):  # As in the exported encoder.
            hidden, updated = self.network().apply({"params": params, CACHE: cache}, *inputs, mutable=CACHE)
        return hidden, updated[CACHE]

    def encode(self, params: Params, queries: Queries, devices: Devices) -> Any:
        streams, query_streams, query_steps = self._assign_streams(queries, devices)
        chunk_length, device_count = self._chunk_length, len(devices)
        streams_per_device = streams.batch_size // device_count
        # Group the queries by chunk and device, and index each within that device's flattened output.
        groups = query_steps // chunk_length * device_count + query_streams // streams_per_device
        group_sizes = np.bincount(groups, minlength=streams.step_count // chunk_length * device_count)
        offsets = query_streams % streams_per_device * chunk_length + query_steps % chunk_length
        order = stable_argsort(groups)
        offsets_by_group = Ragged.from_lengths(offsets[order], group_sizes)

        encode_chunk, cache, outputs = _build_chunk_encoder(strip_hyperparameters(self), devices), None, []
        for index, batch in enumerate(streams.iter_batches(chunk_length)):
            if cache is None:
                cache = _create_device_cache(devices, *_infer_cache_shapes(self, params, batch))
            hidden, cache = encode_chunk((devices.shard(batch), cache), params)
            chunk_offsets = offsets_by_group[index * device_count : (index + 1) * device_count]
            if max_count := int(chunk_offsets.lengths.max()):
                padded_offsets = chunk_offsets.to_padded(round_up_to_bucket_size(max_count, 1 << 30))
                outputs.append((_gather_outputs(hidden, padded_offsets), padded_offsets >= 0))
        chunks = [jax.tree.map(itemgetter(is_valid), jax.device_get(output)) for output, is_valid in outputs]
        inverse_order = np.argsort(order)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[inverse_order], *chunks)

    def prepare_encoding(
        self, queries: Queries, devices: Devices
    ) -> tuple[SequenceBatch, np.ndarray, np.ndarray] | None:
        """Returns the stacked chunks, the output slot of each position or -1, and the slot of each query."""
        if type(self).encode is not CausalModel.encode:  # `encode_prepared` would bypass the override.
            return None
        streams, query_streams, query_steps = self._assign_streams(queries, devices)
        query_positions = query_streams * streams.step_count + query_steps
        positions, query_slots = np.unique(query_positions, return_inverse=True)
        slots = np.full(streams.batch_size * streams.step_count, -1, np.int32)
        slots[positions] = np.arange(len(positions))
        chunk_slots = slots.reshape(streams.batch_size, -1, self._chunk_length).swapaxes(0, 1)
        batches = jax.tree.map(lambda *chunks: np.stack(chunks), *streams.iter_batches(self._chunk_length))
        batches, chunk_slots = devices.shard((batches, chunk_slots), axis=1)
        return batches, chunk_slots, devices.broadcast(query_slots)

    def encode_prepared(self, params: Params, prepared: tuple[SequenceBatch, Array, Array]) -> Any:
        """Returns the [Q, ...] outputs for all prepared queries, on every device."""
        batches, chunk_slots, query_slots = prepared

        def scan_chunk(carry: tuple[Any, Any], inputs: tuple[SequenceBatch, Array]) -> tuple[tuple, None]:
            (outputs, cache), (batch, slots) = carry, inputs
            hidden, cache = self.encode_chunk(params, batch, cache)
            outputs = jax.tree.map(
                lambda x, y: x.at[slots].set(y, mode="drop", wrap_negative_indices=False), outputs, hidden
            )
            return (outputs, cache), None

        hidden, cache = jax.eval_shape(self.encode_chunk, params, jax.tree.map(lambda x: x[0], batches), {})
        outputs = jax.tree.map(lambda x: jnp.zeros((len(query_slots), x.shape[-1]), x.dtype), hidden)
        (outputs, _), _ = lax.scan(
            scan_chunk, (outputs, jax.tree.map(jnp.zeros_like, cache)), (batches, chunk_slots)
        )
        return jax.tree.map(itemgetter(query_slots), sum_over_devices(outputs))

    def encode_padded(self, params: Params, items: Array, users: Array, gaps: Array | None = None) -> Any:
        gaps = jnp.full(items.shape, UNKNOWN_GAP, jnp.float32) if gaps is None else gaps
        items, gaps = (x[:, -(self.window or x.shape[1]) :] for x in (items, gaps))
        # Rotate the padding to the end of the row, where a causal network does not read it.
        lengths, positions = (items >= 0).sum(axis=1), jnp.arange(items.shape[1])
        sources = (positions - lengths[:, None]) % items.shape[1]
        items, gaps = (jnp.take_along_axis(x, sources, axis=1) for x in (items, gaps))
        users = jnp.broadcast_to(users[:, None], items.shape)
        batch = SequenceBatch(items, positions * (items >= 0), users=users, gaps=self._arrange_gaps(gaps))
        outputs: Any = self.network().apply({"params": params}, *self._embed(params, batch))
        return jax.tree.map(
            lambda x: jnp.take_along_axis(x, lengths[:, None, None] - 1, axis=1)[:, 0], outputs
        )

    def decode_incrementally(
        self, params: Params, query: Queries, devices: Devices
    ) -> Generator[Any, Any, None]:
        if not self.uses_cache:
            yield from super().decode_incrementally(params, query, devices)
            return
        history, _ = merge_shared_spans(query.histories, self.window, True)
        events = self.select_events(history, query.users, query.columns, query.request_times)
        streams = SequenceStreams.create_concatenated(events, 1, self._chunk_length)
        # Align the history's end with a chunk's end, so that the cache is that of its last event.
        streams, cache = replace(streams, start_positions=streams.step_count - history.lengths), None
        for batch in streams.iter_batches(self._chunk_length):
            if cache is None:
                cache = _create_zero_cache(*_infer_cache_shapes(self, params, batch))
            vector, cache = _encode_last_position(self, params, batch, cache)
        last_event = jax.tree.map(lambda x: x[:, -1:], batch)
        while True:
            item = yield vector
            last_event = last_event._replace(items=item, segment_position=last_event.segment_position + 1)
            if last_event.gaps is not None:  # The gap to the request becomes the gap before the new event.
                last_event = last_event._replace(
                    gaps=np.pad(
                        last_event.gaps[..., 1:], ((0, 0), (0, 0), (0, 1)), constant_values=UNKNOWN_GAP
                    )
                )
            vector, cache = _encode_last_position(self, params, last_event, cache)

    def _embed(self, params: Params, batch: SequenceBatch) -> tuple:
        """Returns the network's arguments for `batch`, without dropout."""
        return self.build_inputs(gather_lookups(params, self.reads(batch)), batch, None)

    def _arrange_gaps(self, next_gaps: Array) -> Array | None:
        """Returns `SequenceBatch.gaps` for rows of one history, given the [B, L] gaps after their events."""
        if not self.uses_event_times:
            return None
        previous_gaps = jnp.pad(next_gaps[:, :-1], ((0, 0), (1, 0)), constant_values=UNKNOWN_GAP)
        return jnp.stack([previous_gaps, next_gaps] if self.uses_request_time else [previous_gaps], axis=-1)

    def _assign_streams(
        self, queries: Queries, devices: Devices
    ) -> tuple[SequenceStreams, np.ndarray, np.ndarray]:
        """Returns the histories in parallel streams, and the [Q] stream and step of each query's last event."""
        is_mergeable = np.diff(queries.users) == 0
        if self.uses_request_time:
            is_mergeable &= is_request_at_next_event(queries)
        spans, span_ids = merge_shared_spans(queries.histories, self.window, self.uses_cache, is_mergeable)
        last_queries = queries[np.searchsorted(span_ids, np.arange(len(spans)), side="right") - 1]
        chunk_length, lengths = self._chunk_length, spans.lengths
        if self.uses_cache:
            create_streams, position_count = SequenceStreams.create_concatenated, int(lengths.sum())
        elif self.masks_segments:
            create_streams, position_count = SequenceStreams.create_unsplit, int(lengths.sum())
        else:
            create_streams, position_count = SequenceStreams.create_one_per_slice, len(spans) * chunk_length
        full_stream_count = position_count // max(chunk_length, int(lengths.max())) // len(devices)
        max_stream_count = max(1, MAX_ENCODING_POSITIONS[devices.hardware.platform] // chunk_length)
        stream_count = round_up_to_bucket_size(full_stream_count // 2, max_stream_count) * len(devices)
        events = self.select_events(spans, last_queries.users, queries.columns, last_queries.request_times)
        streams = create_streams(events, stream_count, chunk_length)
        positions = streams.start_positions[span_ids] + queries.histories.stops - 1 - spans.starts[span_ids]
        return streams, positions // streams.step_count, positions % streams.step_count

    @property
    def _chunk_length(self) -> int:
        if self.uses_cache:
            return min(self.window or MAX_CHUNK_LENGTH, MAX_CHUNK_LENGTH)
        assert self.window is not None
        return self.window


@functools.lru_cache(maxsize=16)
def _build_chunk_encoder(model: CausalModel, devices: Devices) -> Callable:
    """Returns `model.encode_chunk` as a function of a sharded `(batch, cache)` and the parameters."""
    return devices.map(lambda shard, params: model.encode_chunk(params, *shard))


@functools.partial(jax.jit, static_argnums=0)
def _encode_last_position(
    model: CausalModel, params: Params, batch: SequenceBatch, cache: Any
) -> tuple[Any, Any]:
    """Returns the [B, ...] output at the last position of `batch`, and the updated cache."""
    hidden, cache = model.encode_chunk(flatten_shards(params), batch, cache)
    return jax.tree.map(lambda x: x[:, -1], hidden), cache


def _infer_cache_shapes(model: CausalModel, params: Params, batch: SequenceBatch) -> tuple[Any, tuple]:
    """Returns the cache's tree structure and leaf shapes. Starting from `{}` would compile the network twice."""
    return _trace_cache_shapes(strip_hyperparameters(model), *_describe_tree((params, batch)))


@functools.lru_cache(maxsize=64)
def _trace_cache_shapes(model: CausalModel, structure: Any, shapes: tuple) -> tuple[Any, tuple]:
    arguments = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
    return _describe_tree(_encode_last_position.eval_shape(model, *arguments, {})[1])


def _describe_tree(tree: Any) -> tuple[Any, tuple]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((x.shape, x.dtype) for x in leaves)


def _create_zero_cache(structure: Any, shapes: tuple) -> Any:
    return jax.tree.unflatten(structure, [np.zeros(shape, dtype) for shape, dtype in shapes])


@functools.lru_cache(maxsize=16)
def _create_device_cache(devices: Devices, structure: Any, shapes: tuple) -> Any:
    """Returns a sharded cache of zeros. Starting from host arrays would also compile the network twice."""
    return devices.distribute(_create_zero_cache(structure, shapes), lambda x: isinstance(x, np.ndarray))


@jax.jit
@jax.vmap
def _gather_outputs(hidden: Any, offsets: Array) -> Any:
    """Gathers each device's `offsets` from its own flattened outputs, so that no device waits for another."""
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1])[offsets], hidden)
