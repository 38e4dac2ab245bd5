"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxrec.data.datasets import resolve_dataset_path

DataPaths = Annotated[
    list[Path],
    Argument(
        metavar="DATA...",
        callback=lambda paths: list(map(resolve_dataset_path, paths)),
        help="Interaction files (CSV, JSON Lines, Parquet, .xlsx, sequences), a directory, or a data set name.",
    ),
]
ModelDirectory = Annotated[Path, Argument(metavar="DIR", help="Directory of a saved model.")]
JsonFlag = Annotated[bool, Option("--json", help="Print the result as a single JSON value.")]
Format = Annotated[
    str | None, Option(help="File format: table, sequences (id item item ...) or item-lines (item,item,...).")
]
Encoding = Annotated[str | None, Option(help="Encoding of text files. Default: UTF-8.")]
TextModel = Annotated[
    str | None,
    Option(
        metavar="NAME | DIR", help="ONNX sentence encoder for item text: a Hugging Face name or a directory."
    ),
]
Predict = Annotated[
    str | None,
    Option(help="Task: next (each held-out event), last (the final event), set (all at once) or rating."),
]
Seen = Annotated[
    str | None,
    Option(help="keep or remove a history's items as candidates. Default: keep if repeats are common."),
]
Metrics = Annotated[
    str | None,
    Option(help="Metrics, such as recall@20,map. Default: recall, ndcg, mrr at 10, 20; or rmse, mae."),
]
PopularityPenalty = Annotated[float, Option(help="Score penalty for popular items, typically 0.5 to 2.")]


def create_column_option(role: str, content: str, *, is_optional: bool = False) -> Any:
    """Returns the option --ROLE-column, which selects the column that holds `content`."""
    values = "a name, a number from 1, or none" if is_optional else "a name or a number from 1"
    return Option(f"--{role}-column", help=f"Column of {content}: {values}.")


@dataclass(frozen=True)
class ReadFlags:
    """The arguments of `jaxrec.read`."""

    format: Format = None
    user: Annotated[str | None, create_column_option("user", "user ids")] = None
    item: Annotated[str | None, create_column_option("item", "item ids")] = None
    time: Annotated[str | None, create_column_option("time", "timestamps", is_optional=True)] = None
    value: Annotated[str | None, create_column_option("value", "ratings or counts", is_optional=True)] = None
    event: Annotated[str | None, create_column_option("event", "event types", is_optional=True)] = None
    session: Annotated[str | None, create_column_option("session", "session ids", is_optional=True)] = None
    min_value: Annotated[
        float | None, Option(help="Minimum value of a positive interaction. Default: any value above 0.")
    ] = None
    ignore_events: Annotated[
        str | None,
        Option(metavar="TYPE,...", help="Event types to skip besides refunds, removals, dislikes; or none."),
    ] = None
    time_format: Annotated[
        str | None, Option(help="A strptime pattern such as %d/%m/%Y, or a unit: s, ms, us, ns or excel.")
    ] = None
    encoding: Encoding = None
    order: Annotated[str | None, Option(help="Order of each user's events: time, file or none.")] = None
    session_gap: Annotated[
        str | None, Option(help="Start a new session after a longer gap: seconds, or 30m, 2h, 1d.")
    ] = None
    min_user_events: Annotated[int | None, Option(min=0, help="Drop users with fewer events.")] = None
    min_item_events: Annotated[int | None, Option(min=0, help="Drop items with fewer events.")] = None
    context: Annotated[str | None, Option(metavar="COLUMN,...", help="Columns of per-event features.")] = None
    item_features: Annotated[str | None, Option(metavar="FILE", help="Table of item features.")] = None
    item_embeddings: Annotated[str | None, Option(metavar="FILE", help="Table of item vectors.")] = None
    item_text: Annotated[
        str | None, Option(metavar="COLUMN,...", help="Columns of --item-features to embed as text.")
    ] = None
    text_model: TextModel = None
    user_features: Annotated[str | None, Option(metavar="FILE", help="Table of user features.")] = None
    friends: Annotated[str | None, Option(metavar="FILE", help="Table of (user, friend) pairs.")] = None
    coordinates: Annotated[str | None, Option(metavar="FILE", help="Table of item coordinates.")] = None


@dataclass(frozen=True)
class SplitFlags:
    """The arguments of `jaxrec.split`, with file paths in place of `Interactions`."""

    method: Annotated[
        str | None, Option("--split", help="Split method: last, time, fraction, random, users or none.")
    ] = None
    test: Annotated[Path | None, Option(help="File of test interactions.")] = None
    validation: Annotated[Path | None, Option(help="File of validation interactions. Needs --test.")] = None
    test_fraction: Annotated[float | None, Option(help="Fraction held out for testing.")] = None
    validation_fraction: Annotated[float | None, Option(help="Fraction held out for validation.")] = None
    predict: Predict = None
    seen: Seen = None


def get_explicit_flags(group: Any) -> dict[str, Any]:
    """Returns the fields of the dataclass `group` that the user set."""
    return {name: value for name, value in vars(group).items() if value is not None}


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps `command` so that Typer sees each field of its dataclass parameters as a separate option."""
    declared = inspect.signature(command).parameters
    groups: Any = {name: p.annotation for name, p in declared.items() if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = [p for name, p in declared.items() if name not in groups]
    parameters += [p for group in fields.values() for p in group.values()]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field: arguments.pop(field) for field in fields[name]})
        command(**arguments)

    run_command.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    run_command.__annotations__ = {p.name: p.annotation for p in parameters}
    return run_command
