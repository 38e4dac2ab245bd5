"""Downloading a source file, and verifying its checksum."""

import functools
from collections.abc import Sequence
from pathlib import Path

import requests
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from jaxrec.checksums import hash_file
from jaxrec.data.datasets.catalogue import Source
from jaxrec.errors import InputError
from jaxrec.version import __version__

_TIMEOUT_SECONDS = 60
_HEADERS = {"User-Agent": f"jaxrec/{__version__}"}  # GroupLens reportedly rejects Python's default.
_HINT = "Try again, or download that URL manually and pass the path as `file=`."
# The exceptions' messages span several lines. The first matching class applies.
_ERROR_DESCRIPTIONS = {
    requests.exceptions.SSLError: "certificate verification failed",
    requests.Timeout: "the request timed out",
    requests.ConnectionError: "the connection failed",
    requests.RequestException: "the transfer was interrupted",
}


def fetch_source(source: Source, directory: Path) -> Path:
    """Downloads `source` into `directory`, and returns the path of the verified file."""
    path, console = directory / source.name, Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
    try:
        with (
            requests.get(source.url, headers=_HEADERS, stream=True, timeout=_TIMEOUT_SECONDS) as response,
            Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
            path.open("wb") as file,
        ):
            if not response.ok:
                raise InputError(
                    f"Cannot download {source.url}: HTTP status {response.status_code}.\n{_HINT}"
                )
            task = progress.add_task("", total=int(response.headers.get("Content-Length", 0)) or None)
            for chunk in response.iter_content(1 << 16):
                progress.advance(task, file.write(chunk))
    except requests.RequestException as error:
        cause = next(text for kind, text in _ERROR_DESCRIPTIONS.items() if isinstance(error, kind))
        raise InputError(f"Cannot download {source.url}: {cause}.\n{_HINT}") from error
    if _find_source(path, [source]) is None:
        raise InputError(f"{source.url} has the wrong checksum: it is corrupt, or was replaced.\n{_HINT}")
    return path


def identify_source(path: Path, sources: Sequence[Source]) -> Source:
    """Returns the source of a manually downloaded file. Browsers rename files, so the checksum decides."""
    if source := _find_source(path, sources):
        return source
    candidates = [source for source in sources if source.name == path.name] or sources
    url = candidates[0].url if len(candidates) == 1 else "a URL that `jaxrec download --json` lists"
    raise InputError(
        f"{path} matches no checksum of the requested data sets.\n"
        f"Download it again from {url}, and do not unpack it."
    )


def _find_source(path: Path, sources: Sequence[Source]) -> Source | None:
    get_checksum = functools.cache(lambda algorithm: f"{algorithm}:{hash_file(path, algorithm)}")
    try:
        return next((x for x in sources if x.checksum == get_checksum(x.checksum.partition(":")[0])), None)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
