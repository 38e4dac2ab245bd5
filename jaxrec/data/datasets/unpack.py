"""Converting a source file to a data set's files. Output paths come from the catalogue, never an archive."""

import gzip
import hashlib
import io
import logging
import pickle
import shutil
import tarfile
import zipfile
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

from jaxrec.data.datasets import conversions
from jaxrec.data.datasets.catalogue import Output, Source
from jaxrec.errors import InputError

_GZIP_LEVEL = 3  # Several times as fast as the default, for slightly larger files.

logger = logging.getLogger(__name__)


def unpack_source(source: Source, path: Path, directory: Path) -> None:
    """Writes the outputs of `source`, whose verified contents are at `path`, to `directory`."""
    for output in source.outputs:
        convert = getattr(conversions, output.conversion) if output.conversion else shutil.copyfileobj
        try:
            with (
                ExitStack() as stack,
                _open_member(path, source.name, output.member or output.name, stack) as content,
                gzip.GzipFile(output.get_path(directory), "wb", _GZIP_LEVEL, mtime=0) as compressed,
                io.BufferedWriter(compressed, 1 << 20) as target,
            ):
                convert(content, target, **output.arguments)
        except (ValueError, pickle.UnpicklingError) as error:
            raise InputError(
                f"Cannot create {output.name} from {source.name}: {error}.\n"
                f"Its checksum is correct, so please report this as a bug, and unpack {source.url} manually."
            ) from error
        _compare_with_benchmarks(output, directory)


def _open_member(path: Path, source_name: str, member: str, stack: ExitStack) -> Any:
    """Opens the archive entry whose base name is `member`, or the file itself. `stack` closes the archive."""
    if source_name.endswith(".zip"):
        archive = stack.enter_context(zipfile.ZipFile(path))
        files: Any = (archive.open(x) for x in archive.namelist() if PurePosixPath(x).name == member)
    elif source_name.endswith(".tar.gz"):
        tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115
        files = (tar.extractfile(x) for x in tar if x.isfile() and PurePosixPath(x.name).name == member)
    else:
        return gzip.open(path) if source_name.endswith(".gz") else path.open("rb")
    if (file := next(files, None)) is None:
        raise ValueError(f"the archive has no member {member}")
    return file


def _compare_with_benchmarks(output: Output, directory: Path) -> None:
    """Logs a warning on a mismatch. It is not an error, since the source's checksum has been verified."""
    if output.benchmark_digest is None:
        return
    with gzip.open(output.get_path(directory)) as content:
        if hashlib.file_digest(content, "sha256").hexdigest() != output.benchmark_digest:
            logger.warning("%s differs from the benchmarks' copy, so results may differ too.", output.name)
