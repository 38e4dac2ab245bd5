"""The catalogue of public data sets, loaded from `catalogue.toml`."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Output:
    """A gzipped file in a data set's directory.

    Attributes:
        name: The file name, without `.gz`.
        member: The base name of the archive entry to convert, if it differs from `name`.
        conversion: The name of a function in `conversions.py`, or None for an unchanged copy.
        arguments: That function's keyword arguments.
        benchmark_digest: The SHA-256 of the benchmarked contents, if the source's checksum does not imply it.
    """

    name: str
    member: str | None = None
    conversion: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    benchmark_digest: str | None = None

    def get_path(self, directory: Path) -> Path:
        return directory / f"{self.name}.gz"


@dataclass(frozen=True, eq=False)
class Source:
    """A remote file. `name` is the base name of its `url`, and `checksum` is `sha256:50d2...` or `md5:0e33...`."""

    name: str
    url: str
    checksum: str
    outputs: Sequence[Output]


@dataclass(frozen=True)
class CatalogueEntry:
    """A named data set. Its main interaction file is the first output of its first source."""

    name: str
    summary: str
    credit: str
    terms: str
    sources: Sequence[Source]
    in_benchmarks: bool = True

    def list_paths(self, root: Path) -> list[Path]:
        return [output.get_path(root / self.name) for source in self.sources for output in source.outputs]

    def get_main_path(self, root: Path) -> Path:
        return self.list_paths(root)[0]

    def is_downloaded(self, root: Path) -> bool:
        return all(map(os.path.isfile, self.list_paths(root)))  # Unlike `Path.is_file`, this never raises.


def _parse_source(url: str, checksum: str, outputs: Sequence[str | dict[str, Any]] = ()) -> Source:
    name = PurePosixPath(urlsplit(url).path).name
    parsed = [Output(output) if isinstance(output, str) else Output(**output) for output in outputs or [name]]
    return Source(name, url, checksum, parsed)


def _parse_entry(name: str, sources: Sequence[dict[str, Any]], **fields: Any) -> CatalogueEntry:
    return CatalogueEntry(name, sources=[_parse_source(**source) for source in sources], **fields)


_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
DATASETS = {name: _parse_entry(name, **table) for name, table in _TABLES.items()}
