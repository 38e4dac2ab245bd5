"""Atomic replacement of files and directories, and directory locks."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from jaxrec.errors import InputError

_URL = re.compile(r"[a-z][a-z0-9+.-]+:[/\\]", re.IGNORECASE)  # `Path` collapses the two slashes.


def check_local_path(path: str | os.PathLike) -> None:
    """Raises for a URL such as `gs://bucket/model`, which `Path` would treat as a relative path."""
    if _URL.match(os.fspath(path)):
        raise InputError(
            f"{path} is a URL, and only local paths are supported. "
            "Use a local or mounted directory, and copy it to or from remote storage."
        )


@contextmanager
def replace_directory(destination: Path) -> Iterator[Path]:
    """Yields an empty staging directory, which replaces `destination` if the block succeeds.

    Entries of the old directory whose names the new one does not use are preserved.
    """
    with lock_directory(destination), _translate_write_errors(destination := destination.resolve()):
        staging = _get_sibling(destination, "next")
        try:
            shutil.rmtree(staging, ignore_errors=True)  # A killed process may have left one.
            staging.mkdir()
            _copy_mode(destination, staging)
            yield staging
            _sync_files(path for path in staging.rglob("*") if path.is_file())
            recover_interrupted_replace(destination)
            if destination.exists():
                destination.rename(_get_sibling(destination, "previous"))
            staging.rename(destination)
            recover_interrupted_replace(destination)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def recover_interrupted_replace(directory: Path) -> None:
    """Completes or rolls back an interrupted replacement of `directory`."""
    previous = _get_sibling(directory, "previous")
    if not previous.exists():
        return
    if not directory.exists():
        previous.rename(directory)
        return
    for entry in previous.iterdir():
        if not os.path.lexists(directory / entry.name):
            entry.rename(directory / entry.name)
    shutil.rmtree(previous)


def resolve_readable_directory(directory: Path) -> Path:
    """Returns the path to read `directory` from: between the two renames of a replacement, the old copy."""
    directory = directory.resolve()
    previous = _get_sibling(directory, "previous")
    return previous if not directory.exists() and previous.exists() else directory


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Holds a reentrant write lock on `directory` against other processes and threads. A kill releases it."""
    import filelock

    check_local_path(directory)
    directory = directory.resolve()
    lock_path = _get_sibling(directory, "lock")
    lock = filelock.FileLock(lock_path, blocking=False, is_singleton=True)
    with _translate_write_errors(directory):
        try:
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another run is using {directory}. Wait for it, or choose another directory."
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            if lock.lock_counter == 1:  # filelock retries if the file that it has just locked is unlinked.
                lock_path.unlink()
        lock.release()


@contextmanager
def replace_file(destination: Path) -> Iterator[Path]:
    """Yields the path of an empty staging file, which replaces `destination` if the block succeeds."""
    check_local_path(destination)
    destination = destination.resolve()
    staging = _get_sibling(destination, uuid.uuid4().hex[:8])
    try:
        with _translate_write_errors(destination):
            staging.parent.mkdir(parents=True, exist_ok=True)
            staging.touch()
            _copy_mode(destination, staging)
            yield staging
            _sync_files([staging])
            staging.replace(destination)
    finally:
        with suppress(OSError):
            staging.unlink()


@contextmanager
def replace_text_file(destination: Path) -> Iterator[TextIO]:
    """Yields an open UTF-8 staging file, which replaces `destination` if the block succeeds."""
    with replace_file(destination) as staging, staging.open("w", encoding="utf-8", newline="") as file:
        yield file


def write_text(destination: Path, text: str) -> None:
    """Replaces the contents of `destination` atomically."""
    with replace_text_file(destination) as file:
        file.write(text)


def build_file_name(text: str) -> str:
    """Returns a file name for `text`. Distinct texts get distinct names, also if case is ignored."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]
    if name and name == text:
        return name
    return f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:6]}".lstrip("-")


def mark_output_directory(directory: Path, command: str, names: Iterable[str], fingerprint: str = "") -> None:
    """Writes a marker file that lets `command` overwrite the entries `names` of `directory`.

    Raises:
        InputError: If such an entry exists without a marker, or the marker has another data `fingerprint`.
    """
    marker = directory / f".jaxrec-{command}"
    if not marker.exists() and (existing := [name for name in names if os.path.lexists(directory / name)]):
        raise InputError(
            f"{directory / existing[0]} was not written by jaxrec {command}, so it is not overwritten. "
            "Choose another directory."
        )
    if marker.exists() and marker.read_text(encoding="utf-8") not in ("", fingerprint):
        raise InputError(
            f"{directory} has results for other data or another split. Choose another directory, or delete it."
        )
    write_text(marker, fingerprint)


def describe_error(error: Exception) -> str:
    """Returns a short description of `error`. TensorStore's messages are long, but contain the errno."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {Path(error.filename).name}" if error.filename else "")
    if match := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(match[1]))
    return f"no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0][:120]


@contextmanager
def _translate_write_errors(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {describe_error(error)}.") from error


def _get_sibling(path: Path, suffix: str) -> Path:
    return path.parent / f".{path.name}.jaxrec-{suffix}"


def _copy_mode(source: Path, destination: Path) -> None:
    """Preserves permissions, so that a private file stays private."""
    if source.exists():
        shutil.copymode(source, destination)


def _sync_files(paths: Iterable[Path]) -> None:
    """Flushes files to disk. Otherwise a power failure could persist the rename without the contents."""
    for path in paths:
        with path.open("rb+" if os.name == "nt" else "rb") as file:
            os.fsync(file.fileno())
