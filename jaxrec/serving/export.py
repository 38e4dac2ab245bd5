"""Export of vectors for a nearest-neighbour index, and of a query encoder that runs without jaxrec."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrec import filesystem
from jaxrec.data.array_utils import iter_slices
from jaxrec.data.queries import Queries
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.forking import check_not_forked
from jaxrec.errors import InputError, check_count
from jaxrec.models.base import DotProductModel
from jaxrec.serving.recommender import MAX_QUERIES_PER_BATCH, Recommender
from jaxrec.serving.requests import Request
from jaxrec.version import __version__

REQUIRED_FILES = ("export.json", "items.npy", "item_ids.json", "users.npy", "user_ids.json")
REPEAT_FILES = {"user_repeat_items.npy": "<i4", "user_repeat_logits.npy": "<f4"}
OPTIONAL_FILES = ("encoder.jax", "full_encoder.jax", "encoder_user_ids.json", *REPEAT_FILES)
DEFAULT_LENGTH, MAX_LENGTH = 200, 1 << 14

logger = logging.getLogger(__name__)


def export(recommender: Recommender, path: str | os.PathLike, *, length: int | None = None) -> dict[str, Any]:
    """Writes the item vectors, the user vectors and, if the model has one, the query encoder.

    If the model reads times or has a repeat head, the plain vectors omit those parts of its scores. The manifest
    then lists them under "omitted", and further files supply them.

    Args:
        recommender: A fitted model whose scores are dot products.
        path: The output directory.
        length: The history length of the encoder. Default: the model's window, or 200 if it has none.

    Returns:
        The manifest, which is also written to export.json.
    """
    check_not_forked()
    filesystem.check_local_path(path)
    model, directory = recommender.model, Path(path)
    if not isinstance(model, DotProductModel):
        raise InputError(
            f"{model.name} does not score by a product of vectors, so it has none to export. "
            "Precompute its recommendations for all users, or train a factorisation or sequence model."
        )
    if length is None:
        length = model.window or DEFAULT_LENGTH
    check_count("length", length, maximum=MAX_LENGTH)
    table, bias = jax.device_get(model.item_table(recommender.params))
    item_vectors = np.column_stack([table] if bias is None else [table, bias])
    width = item_vectors.shape[1]
    encoders, repeat_count = _serialize_encoders(recommender, model, length, width)
    filesystem.mark_output_directory(directory, "export", REQUIRED_FILES + OPTIONAL_FILES)
    staged_names = set()
    with ExitStack() as replacements:  # No file is replaced until all are written.

        def stage_file(name: str) -> Path:
            staged_names.add(name)
            return replacements.enter_context(filesystem.replace_file(directory / name))

        _write_matrices([(stage_file("items.npy"), "<f4", item_vectors.shape)], [[item_vectors]])
        user_ids, batches = _encode_users(recommender, model)
        matrices = [(stage_file("users.npy"), "<f4", (len(user_ids), width))]
        if repeat_count:
            shape = len(user_ids), repeat_count
            matrices += [(stage_file(name), dtype, shape) for name, dtype in REPEAT_FILES.items()]
        _write_matrices(matrices, (_complete_query(encoded, width, np) for encoded in batches))
        id_lists = {"item_ids": recommender.items.ids.tolist(), "user_ids": user_ids}
        for name, encoder in encoders.items():
            stage_file(name).write_bytes(encoder)
        if encoders:
            id_lists["encoder_user_ids"] = recommender.contents.users.ids.tolist()
        manifest = {
            "model": model.name,
            "training_data": recommender.contents.fingerprint,
            "metric": "inner product",
            "width": width,
            "items": len(item_vectors),
            "users": len(user_ids),
            "seen": recommender.contents.seen,
            "encoder_length": length if encoders else None,
            "use_time": model.uses_event_times,
            "use_request_time": model.uses_request_time,
            "repeat_events": repeat_count,
            "omitted": _list_omissions(model, repeat_count),
            "jaxrec_version": __version__,
            "jax_version": jax.__version__,  # Older versions may be unable to load the encoder.
        }
        for name, value in (id_lists | {"export": manifest}).items():
            stage_file(f"{name}.json").write_text(json.dumps(value), encoding="utf-8")
    for name in set(OPTIONAL_FILES) - staged_names:  # An earlier export may have written them.
        (directory / name).unlink(missing_ok=True)
    if omitted := manifest["omitted"]:
        logger.warning(
            "The plain vectors omit part of the scores (%s). For the results of recommend, use %s.",
            ", ".join(omitted["encoder.jax"]),
            " and ".join(["full_encoder.jax", *(["user_repeat_*.npy"] if repeat_count else [])]),
        )
    return manifest


def _list_omissions(model: DotProductModel, repeat_count: int) -> dict[str, list[str]]:
    """Returns the inputs and terms of the model's scores that each file of plain vectors omits, if any."""
    is_used = {"event times": model.uses_event_times, "request time": model.uses_request_time}
    parts = [name for name in is_used if is_used[name]] + (["repeat terms"] if repeat_count else [])
    omitted = {"encoder.jax": parts, "users.npy": [part for part in parts if part != "event times"]}
    return {name: parts for name, parts in omitted.items() if parts}


def _encode_users(recommender: Recommender, model: DotProductModel) -> tuple[list, Iterator[Any]]:
    """Returns the ids of the users that `model` can score, and a lazy iterator over batches of their encodings."""
    devices, all_ids = Devices(), recommender.users.ids

    def batch_queries(ids: np.ndarray) -> Iterator[Queries]:
        for rows in iter_slices(len(ids), MAX_QUERIES_PER_BATCH):
            yield recommender.query_builder.build_queries([Request(user=user) for user in ids[rows]])[0]

    ids = all_ids[np.concatenate([model.can_score(queries) for queries in batch_queries(all_ids)])]
    params = model.place_params(recommender.params, devices)
    return ids.tolist(), (model.encode(params, queries, devices) for queries in batch_queries(ids))


def _complete_query(encoded: Any, width: int, xp: ModuleType) -> tuple[Any, Any, Any]:
    """Returns the [B, width] vectors, with a 1 for any item bias, and the [B, K] repeat items and logits."""
    if isinstance(encoded, tuple):
        vectors, items, logits = encoded
    else:
        vectors, items, logits = encoded, *(xp.zeros((encoded.shape[0], 0), x) for x in ("int32", "float32"))
    vectors = xp.pad(vectors, ((0, 0), (0, width - vectors.shape[1])), constant_values=1)
    return vectors, items, xp.where(items < 0, -np.inf, logits)


def _write_matrices(
    matrices: Sequence[tuple[Path, str, tuple[int, ...]]], batches: Iterable[Sequence[np.ndarray]]
) -> None:
    """Streams batches of rows to .npy files, each given by its path, dtype and shape.

    On a full disk, a memory map would end the process with SIGBUS.
    """
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path, _, _ in matrices]
        for file, (_, dtype, shape) in zip(files, matrices, strict=True):
            np.lib.format.write_array_header_1_0(
                file, {"descr": dtype, "fortran_order": False, "shape": shape}
            )
        for batch in batches:
            for file, (_, dtype, _), rows in zip(files, matrices, batch, strict=False):
                file.write(np.ascontiguousarray(rows, dtype).data)


def _serialize_encoders(
    recommender: Recommender, model: DotProductModel, length: int, width: int
) -> tuple[dict[str, bytearray], int]:
    """Returns the model's encoders in the format of `jax.export`, by file name, and its repeat terms per query."""
    params = jax.device_get(recommender.params)

    def encode_full(items: jax.Array, users: jax.Array, gaps: jax.Array | None = None) -> Any:
        with jax.default_matmul_precision("highest"):
            encoded = model.encode_padded(params, items, users, *([] if gaps is None else [gaps]))
        return None if encoded is None else _complete_query(encoded, width, jnp)

    def serialize_function(function: Callable, *shapes: jax.ShapeDtypeStruct) -> bytearray:
        return jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*shapes).serialize()

    (batch_size,) = jax.export.symbolic_shape("batch")
    items, users = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((batch_size, length), (batch_size,)))
    if (outputs := jax.eval_shape(encode_full, items, users)) is None:
        return {}, 0
    encoders = {"encoder.jax": serialize_function(lambda *inputs: encode_full(*inputs)[0], items, users)}
    repeat_count = outputs[1].shape[1]
    if _list_omissions(model, repeat_count):
        gaps = jax.ShapeDtypeStruct(items.shape, np.float32)
        encoders["full_encoder.jax"] = serialize_function(encode_full, items, users, gaps)
    return encoders, repeat_count
