"""Pytrees of arrays on disk. The only module that imports Orbax."""

import errno
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrec import filesystem
from jaxrec.errors import InputError


def save_arrays(path: Path, tree: dict[str, Any]) -> None:
    """Writes nested dictionaries of arrays to a new directory as NumPy arrays, which load on any devices."""
    tree, orbax_logger = jax.tree.map(np.asarray, tree), logging.getLogger("absl")
    if shutil.disk_usage(path.parent).free < sum(x.nbytes for x in jax.tree.leaves(tree)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # Orbax would fail with pages of output.
    orbax_logger.addFilter(_has_no_traceback)
    try:
        _create_checkpointer().save(path.resolve(), tree)
    except ValueError as error:  # TensorStore raises it for a full disk too.
        raise OSError(filesystem.describe_error(error)) from error
    finally:
        orbax_logger.removeFilter(_has_no_traceback)
    for marker in path.glob("commit_success.txt"):  # It contains the absolute path, which is private.
        marker.write_text("")


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Filters the records in which each Orbax thread repeats the error that is raised."""
    return not record.exc_info


def load_arrays(path: Path) -> dict[str, Any]:
    return _create_checkpointer().restore(path.resolve())


def explain_load_error(subject: str, error: Exception) -> InputError:
    """Returns the error for files whose checksums match, so that nobody retrains an intact model."""
    return InputError(
        f"The {subject} is intact, but this installation cannot load it "
        f"({type(error).__name__}: {filesystem.describe_error(error)}). "
        "Reinstall jaxrec, so that orbax-checkpoint and its other dependencies have supported versions."
    )


def _create_checkpointer() -> Any:
    """Returns a checkpointer that waits for all its reads and writes, and for no other process."""
    import orbax.checkpoint as ocp
    from orbax.checkpoint import type_handlers

    class SequentialHandler(type_handlers.NumpyHandler):
        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            """Orbax would raise at the first failed write, and the others would outlive the cleanup."""
            writes = []
            for value, info, arg in zip(values, infos, args, strict=True):
                writes += await super().serialize([value], [info], [arg])
            for write in writes:
                with suppress(Exception):  # Orbax raises it again when it reads the result.
                    write.result()
            return writes

        # After one failed read, concurrent ones would outlive Orbax's event loop and print tracebacks.
        async def deserialize(self, infos: Any, args: Any = None) -> list[Any]:
            arrays = []
            for index, info in enumerate(infos):
                arrays += await super().deserialize([info], args and [args[index]])
            return arrays

        async def metadata(self, infos: Any) -> list[Any]:
            entries = []
            for info in infos:
                entries += await super().metadata([info])
            return entries

    registry = type_handlers.create_type_handler_registry(
        (np.ndarray, SequentialHandler()), (jax.Array, type_handlers.get_type_handler(jax.Array))
    )
    process = jax.process_index()
    single_process = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=single_process, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=single_process)
