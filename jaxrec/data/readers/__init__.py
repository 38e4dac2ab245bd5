"""Reading `Interactions` from files or a data frame. `docs/data.md` describes the formats and column rules."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from jaxrec.data.cleaning import clean_interactions
from jaxrec.data.interactions import Interactions, Order
from jaxrec.data.readers.files import list_files, prepare_file, translate_file_errors
from jaxrec.data.readers.options import Column, Format, ReadOptions
from jaxrec.data.readers.side_tables.features import read_side_table
from jaxrec.data.readers.side_tables.item_sources import ItemSources
from jaxrec.data.readers.side_tables.relations import read_coordinates, read_friends
from jaxrec.data.readers.text.dialect import Dialect, detect_dialect
from jaxrec.data.readers.text.histories import read_history_lines
from jaxrec.errors import InputError, check_choice

logger = logging.getLogger(__name__)


def read(
    source: Any,
    *,
    format: Format | None = None,
    user: Column | None = None,
    item: Column | None = None,
    time: Column | None = None,
    value: Column | None = None,
    event: Column | None = None,
    session: Column | None = None,
    time_format: str | None = None,
    encoding: str | None = None,
    order: Order | None = None,
    min_value: float | None = None,
    ignore_events: str | Sequence[str] = (),
    session_gap: float | str | timedelta | None = None,
    min_user_events: int = 1,
    min_item_events: int = 1,
    context: str | Sequence[Column] = (),
    item_features: Any = None,
    item_embeddings: Any = None,
    item_text: str | Sequence[Column] = (),
    text_model: str | os.PathLike | None = None,
    user_features: Any = None,
    friends: Any = None,
    coordinates: Any = None,
    like: Mapping[str, Any] | None = None,
) -> Interactions:
    """Reads and cleans interaction data. Omitted options are inferred from the data.

    A column is given by its name or by its 1-based number.

    Args:
        source: The path of a text, JSON Lines, Parquet, Feather or .xlsx file, optionally compressed; a
            directory, glob pattern or list of such files; or a pandas, Polars or Arrow table.
        format: "table" has one event per row, "sequences" has lines `id item item ...`, and "item-lines"
            has lines `item,item,...`.
        user: The column of user ids.
        item: The column of item ids, or of lists of item ids.
        time: The column of event times, or "none".
        value: The column of ratings, counts or labels, or "none".
        event: The column of event types, or "none".
        session: The column of session ids, or "none".
        time_format: A `strptime` pattern, or the unit of numeric times: "s", "ms", "us", "ns" or "excel".
        encoding: The encoding of text files, including side tables. Defaults to UTF-8.
        order: The order of each user's events: "time", "file" or "none".
        min_value: The minimum value of a positive interaction. By default, the value must be above 0.
        ignore_events: Event types to drop in addition to refunds, removals and dislikes, as a list or as
            "a,b". If "none" is among them, only the listed types are dropped.
        session_gap: Splits histories into sessions at longer gaps; see `cut_sessions`.
        min_user_events: Drops users, or sessions, with fewer events; see `drop_rare`.
        min_item_events: Drops items with fewer events.
        context: Columns that describe each event, such as `["city", "price:number"]` or `"city,device"`.
        item_features: A table of item ids and their features: a path, a data frame or a mapping from ids.
        item_embeddings: A table of item ids with a column of vectors, in the same forms.
        item_text: Columns of `item_features` to embed with a sentence encoder, as a list or as "title,tags".
        text_model: That encoder: the Hugging Face name or the directory of an ONNX model. Defaults to
            "Xenova/all-MiniLM-L6-v2".
        user_features: A table of user ids and their features, in the forms of `item_features`.
        friends: A table of users and their friends, in the same forms.
        coordinates: A table of items with their latitude and longitude, in the same forms.
        like: The `source` attribute of an earlier result. Its columns and its order of day and month resolve
            ambiguities, and a `min_value` or `ignore_events` that it was read with may lack its column.

    Returns:
        The interactions. Their `source` attribute records the inferred options and the skipped rows.

    Raises:
        InputError: If the data is invalid or ambiguous, or an option does not apply to it.
    """
    check_choice("order", order or "none", get_args(Order))
    if session_gap is not None and not (user_features is None and friends is None):
        raise InputError(
            f"With `session_gap={session_gap!r}` the sessions become the users, "
            "so `user_features=` and `friends=` would match none of them."
        )
    item_sources = ItemSources(item_features, item_embeddings, _split_columns(item_text), text_model)
    item_sources.check_text_arguments()
    columns = {"user": user, "item": item, "time": time, "value": value, "event": event, "session": session}
    options = ReadOptions(columns, time_format, order, _split_columns(context), like or {})
    data = _read_rows(source, format, encoding, options)
    if not like:  # A later file shares its options with the earlier one, whose format may differ.
        side_tables = item_features, item_embeddings, user_features, friends, coordinates
        _check_syntax_options(data.source, time_format, None if any(map(_is_path, side_tables)) else encoding)
    names = data.source.get("columns", {"item": "", "user": ""})
    if item_sources.has_table:
        data = data.with_item_features(item_sources.read_table(data.items, encoding, id_name=names["item"]))
    if user_features is not None:
        table = read_side_table(user_features, "user", data.users, encoding, id_name=names["user"])
        data = replace(data, user_features=table)
    if friends is not None:
        data = replace(data, friends=read_friends(friends, data.users, encoding, names["user"]))
    if coordinates is not None:
        data = replace(data, coordinates=read_coordinates(coordinates, data.items, encoding, names["item"]))
    return clean_interactions(
        data, min_value, ignore_events, session_gap, min_user_events, min_item_events, options.like
    )


def read_histories(
    path: Path,
    format: Format | None = None,
    encoding: str | None = None,
    context: Sequence[Column] = (),
    like: Mapping[str, Any] | None = None,
    time_format: str | None = None,
) -> Interactions:
    """Reads a file of query histories. They are always ordered, and an incomplete row is an error."""
    options = ReadOptions(time_format=time_format, context=context, like=like or {}, is_query_file=True)
    return _read_rows(path, format, encoding, options)


def _read_rows(
    source: Any, format: Format | None, encoding: str | None, options: ReadOptions
) -> Interactions:
    check_choice("format", format or "table", get_args(Format))
    sources = source if isinstance(source, list | tuple) and source else [source]
    paths = list_files(sources) if all(map(_is_path, sources)) else {}
    tables: list[tuple[Any, Dialect | None]] = [] if paths else [(source, None)]
    with TemporaryDirectory(prefix="jaxrec-") as directory:
        for path, partition in paths.items():
            with translate_file_errors(path, encoding):
                file = prepare_file(path, encoding, Path(directory), options.is_header, partition)
                if not file.is_text:
                    tables.append((file, None))
                elif any(map(str.strip, sample := file.read_sample())) or len(paths) == 1:
                    dialect = detect_dialect(sample, "table" if tables else format, options)
                    if dialect.format == "table":
                        tables.append((file, dialect))
                    elif len(paths) == 1:
                        return read_history_lines(file, dialect, options)
                    else:
                        raise InputError("Only tables can span several files. Concatenate these into one.")
        if not tables:
            raise InputError("All the files are empty.")
        if format not in (None, "table"):
            raise InputError(f"`format={format!r}` applies only to text, and the source is a typed table.")
        from jaxrec.data.readers.tables.events import read_events  # The line formats do not wait for DuckDB.

        data = read_events(tables, options)
    return replace(data, source={**data.source, "files": len(paths)}) if len(paths) > 1 else data


def _check_syntax_options(source: Mapping[str, Any], time_format: str | None, encoding: str | None) -> None:
    """Rejects a `time_format` or an `encoding` that was not used for the data that `source` describes."""
    if time_format is not None and "time_format" not in source:
        raise InputError(f"`time_format={time_format!r}` needs a column of times. Pass it as `time=`.")
    messages = []
    if time_format is not None and source["time_format"] == "timestamps" and "date" not in source["columns"]:
        messages.append(f"`time_format={time_format!r}` does not apply to a column of typed timestamps.")
    if encoding is not None and source["format"] in ("frame", "parquet", "arrow", "xlsx"):
        messages.append(
            f"`encoding={encoding!r}` applies only to text, not to the format {source['format']!r}."
        )
    for message in messages:
        if source["format"] == "frame":
            raise InputError(message)
        logger.warning("%s", message)  # A command applies these to all its files, and others may be text.


def _split_columns(columns: str | Sequence[Column]) -> Sequence[Column]:
    return [name for name in columns.split(",") if name.strip()] if isinstance(columns, str) else columns


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)
