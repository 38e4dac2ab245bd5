"""`jaxrec download`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxrec.cli.options import JsonFlag
from jaxrec.cli.printing import print_json, print_table
from jaxrec.data.datasets import DATASETS, CatalogueEntry, download_all, get_data_directory
from jaxrec.errors import InputError


def download(
    names: Annotated[
        list[str] | None,
        Argument(metavar="[NAME]...", help="Data set names; benchmarks selects all benchmark data."),
    ] = None,
    directory: Annotated[
        Path | None,
        Option("--to", metavar="DIR", help="Data directory. Default: $JAXREC_DATA, or the user cache."),
    ] = None,
    files: Annotated[
        list[Path] | None, Option("--file", metavar="PATH", help="A manually downloaded file. Repeatable.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download public data sets, or list them if no NAME is given."""
    if files and not names:
        raise InputError("--file needs a data set name, as in `jaxrec download ml-1m --file PATH`.")
    directory = get_data_directory(directory)
    selected_names = download_all(names, directory, files=files or ()) if names else DATASETS
    entries = [_describe_dataset(DATASETS[name], directory) for name in selected_names]
    if as_json:
        print_json(entries)
    elif names:
        print_table((entry["name"], entry["log"]) for entry in entries)
    else:
        print_table((x["name"], x["summary"], "downloaded" if x["downloaded"] else "") for x in entries)


def _describe_dataset(dataset: CatalogueEntry, directory: Path) -> dict[str, Any]:
    return {
        "name": dataset.name,
        "summary": dataset.summary,
        "credit": dataset.credit,
        "terms": dataset.terms,
        "in_benchmarks": dataset.in_benchmarks,
        "downloaded": dataset.is_downloaded(directory),
        "log": str(dataset.get_main_path(directory)),
        "files": [str(path) for path in dataset.list_paths(directory)],
        "sources": [{"url": source.url, "checksum": source.checksum} for source in dataset.sources],
    }
