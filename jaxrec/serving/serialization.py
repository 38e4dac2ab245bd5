"""The saved-model format: JSON and arrays, never code. `docs/recommending.md` describes it."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrec import checksums, filesystem, models
from jaxrec.data.columns import EventColumns, StoredColumns
from jaxrec.data.features import SideTable
from jaxrec.data.interactions import Interactions
from jaxrec.data.provenance import EventSubset, rebase_subset
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.distributed import multihost
from jaxrec.distributed.forking import check_not_forked
from jaxrec.errors import InputError
from jaxrec.serving.array_store import explain_load_error, load_arrays, save_arrays
from jaxrec.serving.state import RecommenderState
from jaxrec.version import __version__

FORMAT_VERSION = 1
CHECKPOINT_DIRECTORY = "checkpoints"
_MANIFEST, _VOCABULARIES, _HISTORIES = "model.json", "vocabularies.json", "histories.npz"
_SIDE_TABLES = ("item_features", "user_features")
_DEFAULT_COLUMNS = ("times", "values", "context")  # For a manifest without the key "columns".


def _check_destination(path: str | os.PathLike) -> None:
    """Raises if saving to `path` would fail, or would replace something other than a saved model."""
    filesystem.check_local_path(path)
    try:
        directory = Path(path).resolve()
        if directory.exists() and not (directory.is_dir() and _is_replaceable(directory)):
            raise InputError(
                f"{path} exists and is not a saved model, so it is not overwritten. Choose another directory."
            )
        if directory == Path.cwd() or directory.is_mount():
            raise InputError(
                f"Saving renames the directory, which {path} does not allow. Choose a subdirectory."
            )
        parent = next(parent for parent in directory.parents if parent.exists())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"Cannot write {path}: {parent} is not a writable directory.")


def _is_replaceable(directory: Path) -> bool:
    """Returns whether `directory` is empty, or contains a saved model or only checkpoints."""
    if {entry.name for entry in directory.iterdir()} <= {CHECKPOINT_DIRECTORY}:
        return True
    try:
        return _read_manifest(directory)["library"] == "jaxrec" or _has_model_files(directory)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return _has_model_files(directory)


def _has_model_files(directory: Path) -> bool:
    """Identifies a model whose manifest is damaged by the contents of its other files, not by their names."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(directory / _HISTORIES) as archive:
        return {"item_counts.npy", "offsets.npy", "events.npy"} <= set(archive.namelist())
    with suppress(OSError, ValueError):
        required = {_MANIFEST, _VOCABULARIES, _HISTORIES, "params/_METADATA"}
        return required <= checksums.read_manifest(directory).keys()
    return False


def _read_manifest(directory: Path) -> dict[str, Any]:
    manifest = json.loads((directory / _MANIFEST).read_bytes())
    if manifest["library"] == "jaxrec" and manifest["format"] > FORMAT_VERSION:
        raise InputError(
            f"{directory} was saved by jaxrec {manifest['version']}, in a newer format. Upgrade jaxrec."
        )
    return manifest


@contextmanager
def reserve_directory(path: str | os.PathLike) -> Iterator[None]:
    """Checks that a model can be saved to `path`, and locks it against other runs."""
    _check_destination(path)
    with filesystem.lock_directory(Path(path)):
        filesystem.recover_interrupted_replace(Path(path).resolve())
        yield


def save_state(path: str | os.PathLike, state: RecommenderState) -> None:
    check_not_forked()
    models.check_restorable(state.model)
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(state.params)):
        raise InputError("The parameters contain NaN or infinite values, so they are not saved.")
    if multihost.is_primary_process():
        with reserve_directory(path), filesystem.replace_directory(Path(path)) as staging:
            _write_files(staging, state)


def _write_files(directory: Path, state: RecommenderState) -> None:
    data = state.histories
    tables = {name: table for name in _SIDE_TABLES if (table := getattr(data, name)) is not None}
    tables |= {f"known_{name}": table for name, table in state.side_information.items()}
    # The features of a side table are stored in the same form as a per-event column.
    columns = data.columns.replace(**{name: table.features for name, table in tables.items()})
    column_arrays, vocabularies, fields = columns.to_arrays()
    arrays: dict[str, Any] = {**column_arrays, "item_counts": state.item_counts, "in_test": state.in_test}
    arrays |= {"offsets": data.offsets, "events": data.events}
    vocabularies |= {"users": state.users, "items": state.items}
    vocabularies |= {f"{name}_ids": table.ids for name, table in tables.items()}
    for name, vocabulary in (("users", data.users), ("items", data.items)):
        if not np.array_equal(vocabulary.ids, vocabularies[name].ids):
            vocabularies[f"history_{name}"] = vocabulary
    training: list[dict[str, Any] | None] = []
    for index, (subset, mask) in enumerate(rebase_subset(x, data) for x in state.training):
        prefix = f"training_{index}_"
        training.append(None if subset is data else {"order": subset.order, "named": subset.named})
        arrays[prefix + "mask"] = mask
        if subset is not data:
            arrays |= {prefix + name: getattr(subset, name) for name in ("offsets", "events", "times")}
            vocabularies |= {prefix + "users": subset.users, prefix + "items": subset.items}
    source = {"time_format": data.source.get("time_format")}  # Requests give times in this format.
    manifest = {
        "library": "jaxrec",
        "version": __version__,
        "format": FORMAT_VERSION,
        "model": state.model.name,
        "options": state.model.options,
        "seen": state.seen,
        "histories": {"order": data.order, "named": data.named, "source": source},
        "training_data": state.fingerprint,
        "record": state.record,
        "training": training,
        "fields": fields,
        "columns": list(data.columns),
    }
    save_arrays(directory / "params", state.params)
    np.savez(directory / _HISTORIES, **{name: x for name, x in arrays.items() if x is not None})
    id_lists = {name: vocabulary.ids.tolist() for name, vocabulary in vocabularies.items()}
    (directory / _VOCABULARIES).write_text(json.dumps(id_lists), encoding="utf-8")
    (directory / _MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
    checksums.write_manifest(directory)


def load_state(path: str | os.PathLike) -> RecommenderState:
    """Reads a saved model, and retries if a concurrent save replaces it."""
    filesystem.check_local_path(path)
    while True:
        directory = filesystem.resolve_readable_directory(Path(path))
        version, is_intact = _get_manifest_version(directory), False
        try:
            if not (directory / _MANIFEST).is_file():
                raise InputError(f"{path} is not a saved model: it has no {_MANIFEST}.")
            manifest = _read_manifest(directory)
            checksums.verify_manifest(directory, _MANIFEST, _VOCABULARIES, _HISTORIES)
            is_intact = True
            state = _read_files(directory, manifest)
        except Exception as error:  # JSON, zip, Orbax and TensorStore raise different exceptions.
            if _get_manifest_version(directory) != version:
                continue
            if isinstance(error, InputError | MemoryError):
                raise
            if is_intact:
                raise explain_load_error(f"saved model in {path}", error) from error
            reason = filesystem.describe_error(error)
            raise InputError(
                f"The saved model in {path} is damaged ({reason}). Restore it or train again."
            ) from error
        if _get_manifest_version(directory) == version:
            return state


def _get_manifest_version(directory: Path) -> tuple[int, int] | None:
    """Returns the inode and modification time of the manifest, which change with every save."""
    try:
        status = (directory / _MANIFEST).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _read_files(directory: Path, manifest: dict[str, Any]) -> RecommenderState:
    id_lists = json.loads((directory / _VOCABULARIES).read_bytes())
    vocabularies = {name: Vocabulary.from_ids(id_lists.pop(name)) for name in list(id_lists)}
    users, items = vocabularies["users"], vocabularies["items"]
    with np.load(directory / _HISTORIES, allow_pickle=False) as file:
        arrays = dict(file)
    stored = StoredColumns(arrays, vocabularies, manifest["fields"])
    table_columns = EventColumns.from_arrays([x for x in stored.fields if f"{x}_ids" in vocabularies], stored)
    tables = {name: SideTable(vocabularies[f"{name}_ids"], x) for name, x in table_columns.items()}
    histories = Interactions(
        vocabularies.get("history_users", users),  # Usually equal, in which case one index serves both.
        vocabularies.get("history_items", items),
        arrays["offsets"],
        arrays["events"],
        columns=EventColumns.from_arrays(manifest.get("columns", _DEFAULT_COLUMNS), stored),
        **{name: tables.pop(name, None) for name in _SIDE_TABLES} | manifest["histories"],
    )
    return RecommenderState(
        models.restore_model(manifest["model"], manifest["options"]),
        load_arrays(directory / "params"),
        users,
        items,
        arrays["item_counts"],
        histories,
        manifest["seen"],
        manifest["record"],
        tuple(_read_training(manifest, stored, histories)),
        arrays.get("in_test"),
        manifest["training_data"],
        {name.removeprefix("known_"): table for name, table in tables.items()},
    )


def _read_training(
    manifest: dict[str, Any], stored: StoredColumns, histories: Interactions
) -> Iterator[EventSubset]:
    arrays, vocabularies, _ = stored
    if "training" not in manifest:  # Then validation and training events are indistinguishable.
        yield EventSubset(histories, ~arrays["in_test"] if "in_test" in arrays else None)
    for index, attributes in enumerate(manifest.get("training", ())):
        prefix, data = f"training_{index}_", histories
        if attributes is not None:
            users, items = vocabularies[prefix + "users"], vocabularies[prefix + "items"]
            offsets, events = arrays[prefix + "offsets"], arrays[prefix + "events"]
            columns = EventColumns.from_arrays(["times"], stored, prefix)
            data = Interactions(users, items, offsets, events, columns=columns, **attributes)
        yield EventSubset(data, arrays.get(prefix + "mask"))
