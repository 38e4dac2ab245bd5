"""The on-disk format of a checkpoint: JSON metadata, arrays and their checksums."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrec import checksums, filesystem
from jaxrec.errors import InputError
from jaxrec.serving.array_store import explain_load_error, load_arrays, save_arrays
from jaxrec.types import Params
from jaxrec.version import __version__

FORMAT_VERSION = 1
_METADATA_FILE = "checkpoint.json"


def save_checkpoint(directory: Path, metadata: dict[str, Any], state: Any, best_params: Params) -> None:
    """Atomically replaces the checkpoint in `directory`. The learner's `state` may be any pytree."""
    # Orbax rejects empty arrays.
    arrays = {f"state_{i}": leaf for i, leaf in enumerate(jax.tree.leaves(state)) if np.size(leaf)}
    with filesystem.replace_directory(directory) as staging_directory:
        save_arrays(staging_directory / "arrays", arrays | ({"best": best_params} if best_params else {}))
        metadata = {"format": FORMAT_VERSION, "version": __version__, **metadata}
        (staging_directory / _METADATA_FILE).write_text(json.dumps(metadata), encoding="utf-8")
        checksums.write_manifest(staging_directory)


@contextmanager
def lock_checkpoint(directory: Path) -> Iterator[None]:
    """Locks `directory` against other runs, after checking that it is absent, empty or a checkpoint."""
    is_occupied = directory.exists() and (directory.is_file() or any(directory.iterdir()))
    if is_occupied and not (directory / _METADATA_FILE).exists():
        raise InputError(f"{directory} contains something other than a checkpoint. Choose another directory.")
    with filesystem.lock_directory(directory):
        yield


def load_metadata(directory: Path, *, verify: bool = True) -> dict[str, Any] | None:
    """Returns the checkpoint's metadata, or None if there is none. `verify` checks all files' checksums."""
    current_directory = filesystem.resolve_readable_directory(directory)
    if not (current_directory / _METADATA_FILE).exists():
        return None
    try:
        metadata = json.loads((current_directory / _METADATA_FILE).read_bytes())
        if metadata["format"] > FORMAT_VERSION:
            raise InputError(
                f"The checkpoint in {directory} is from jaxrec {metadata['version']}. Upgrade jaxrec."
            )
        if verify:
            checksums.verify_manifest(current_directory, _METADATA_FILE)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"The checkpoint in {directory} is damaged ({filesystem.describe_error(error)}). "
            "Omit `resume` to train from scratch."
        ) from error
    return metadata


def load_checkpoint(directory: Path, state_template: Any) -> tuple[list[Any], Params]:
    """Returns the leaves of the saved learner state, and the best parameters. Call `load_metadata` first."""
    try:
        arrays = load_arrays(filesystem.resolve_readable_directory(directory) / "arrays")
        template_leaves = jax.tree.leaves(state_template)
        leaves = [arrays[f"state_{i}"] if np.size(leaf) else leaf for i, leaf in enumerate(template_leaves)]
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many types, including Exception itself.
        raise explain_load_error(f"checkpoint in {directory}", error) from error
    return leaves, arrays.get("best", {})


@contextmanager
def back_up_checkpoints(directories: Sequence[Path], *, resume: bool) -> Iterator[None]:
    """Moves existing checkpoints aside unless `resume` is set, and restores them if the input is invalid."""
    backups = {directory: directory.with_name(f".{directory.name}.superseded") for directory in directories}
    for directory, backup in backups.items():
        shutil.rmtree(backup, ignore_errors=True)  # Left by a killed process.
        filesystem.recover_interrupted_replace(directory)
        if not resume and _contains_checkpoint(directory):
            directory.rename(backup)
    try:
        yield
    except InputError as error:
        # A run that ran out of disk space or memory can resume from its own checkpoint.
        is_resumable = error.__cause__ is not None and any(map(_contains_checkpoint, backups))
        for directory, backup in backups.items():
            if backup.exists() and not is_resumable:
                shutil.rmtree(directory, ignore_errors=True)
                backup.rename(directory)
        raise
    finally:
        for backup in backups.values():
            shutil.rmtree(backup, ignore_errors=True)


def _contains_checkpoint(directory: Path) -> bool:
    return any(directory.rglob(_METADATA_FILE))
