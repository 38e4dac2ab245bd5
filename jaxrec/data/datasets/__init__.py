"""Public data sets by name. `docs/datasets.md` lists them."""

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from jaxrec.data.datasets.catalogue import DATASETS, CatalogueEntry, Source
from jaxrec.errors import InputError, check_choice
from jaxrec.filesystem import replace_directory

PathLike = str | os.PathLike[str]

_BENCHMARKS = "benchmarks"


def download(
    name: str, directory: PathLike | None = None, *, file: PathLike | Sequence[PathLike] | None = None
) -> Path:
    """Downloads a public data set, unless all its files are present.

    The data set's credit and terms of use are printed to standard error first.

    Args:
        name: The name of the data set, such as "ml-100k". `jaxrec download` lists all names.
        directory: The files are written to `directory / name`. Defaults to `$JAXREC_DATA`, or else the
            user's cache directory.
        file: One or more source files that were downloaded manually. The remaining ones are downloaded.

    Returns:
        The path of the main interaction file, which `read` accepts without options.
    """
    check_choice("data set", name, DATASETS)
    files = [file] if isinstance(file, str | os.PathLike) else file or ()
    return download_all([name], directory, files=files)[name]


def download_all(
    names: Iterable[str], directory: PathLike | None = None, *, files: Iterable[PathLike] = ()
) -> dict[str, Path]:
    """Returns the result of `download` for each name. "benchmarks" expands to the benchmark data sets."""
    from jaxrec.data.datasets.fetch import identify_source  # Imports requests, which is slow.

    datasets, root = _select_datasets(names), get_data_directory(directory)
    sources = [source for dataset in datasets for source in dataset.sources]
    local_files = {identify_source(path, sources): path for path in (Path(x).expanduser() for x in files)}
    for dataset in datasets:
        if not dataset.is_downloaded(root):
            _install_dataset(dataset, root, local_files)
    return {dataset.name: dataset.get_main_path(root) for dataset in datasets}


def resolve_dataset_path(path: Path) -> Path:
    """Returns the main file of the data set named `path`; or `path`, if it exists or names no data set."""
    if str(path) not in DATASETS or path.exists():
        return path
    root = get_data_directory()
    main_path = DATASETS[str(path)].get_main_path(root)
    if not os.path.isfile(main_path):  # noqa: PTH113 (`Path.is_file` raises in an unreadable directory)
        raise InputError(f"The data set {path} is not in {root}. Run `jaxrec download {path}`.")
    return main_path


def get_data_directory(directory: PathLike | None = None) -> Path:
    """Returns `directory` if it is given, else `$JAXREC_DATA`, else the user's cache directory."""
    import platformdirs  # Every command imports this module, and few need the directory.

    directory = directory or os.environ.get("JAXREC_DATA")
    return Path(directory).expanduser() if directory else platformdirs.user_cache_path("jaxrec")


def _select_datasets(names: Iterable[str]) -> list[CatalogueEntry]:
    selected: dict[str, CatalogueEntry] = {}
    for name in names:
        check_choice("data set", name, [*DATASETS, _BENCHMARKS])
        if name == _BENCHMARKS:
            selected |= {dataset.name: dataset for dataset in DATASETS.values() if dataset.in_benchmarks}
        else:
            selected[name] = DATASETS[name]
    return list(selected.values())


def _install_dataset(dataset: CatalogueEntry, root: Path, local_files: Mapping[Source, Path]) -> None:
    from jaxrec.data.datasets.fetch import fetch_source
    from jaxrec.data.datasets.unpack import unpack_source

    # Printed rather than logged, so that the terms appear under any logging configuration.
    print(f"{dataset.name}\n  Credit: {dataset.credit}\n  Terms: {dataset.terms}", file=sys.stderr)
    destination = root / dataset.name
    if os.path.isfile(destination):  # noqa: PTH113
        raise InputError(
            f"{destination} exists and is not a directory. Move it, or pass another `directory=`."
        )
    # Downloads go to the destination's file system, since the system's temporary directory may be small.
    with replace_directory(destination) as staging, tempfile.TemporaryDirectory(dir=staging) as downloads:
        for source in dataset.sources:
            print(f"  From: {local_files.get(source, source.url)}", file=sys.stderr)
            unpack_source(source, local_files.get(source) or fetch_source(source, Path(downloads)), staging)
