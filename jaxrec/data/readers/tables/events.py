"""Building `Interactions` from tables with one event, or one list of events, per row."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrec.data.features import Features
from jaxrec.data.fields import encode_field, split_sequence_cells
from jaxrec.data.interactions import Interactions, check_event_count
from jaxrec.data.ragged import Ragged
from jaxrec.data.readers import cells
from jaxrec.data.readers.columns.roles import MAX_EVENT_TYPES, describe_first_row
from jaxrec.data.readers.options import ReadOptions
from jaxrec.data.readers.tables.database import EventTable, connect, quote_literal, translate_duckdb_errors
from jaxrec.data.readers.tables.ids import read_ids, skip_incomplete_rows
from jaxrec.data.readers.tables.list_columns import expand_lists
from jaxrec.data.readers.tables.loading import load_tables, open_tables
from jaxrec.data.readers.tables.sources import DERIVED_DATE, SourceTable, TextTable
from jaxrec.data.readers.tables.times import build_number_sql, read_times
from jaxrec.data.readers.text.dialect import Dialect
from jaxrec.data.readers.text.histories import are_sorted_by_id
from jaxrec.data.vocabulary import Categorical, Vocabulary
from jaxrec.errors import InputError

_REPORTED_ROLES = ("user", "item", "time", "date", "value", "event", "session")
_GENERIC_EVENT_COLUMN = r"(^|\.)(type|action|activity|status)(:token)?$"


def read_events(sources: Sequence[tuple[Any, Dialect | None]], options: ReadOptions) -> Interactions:
    """Reads files, each with its dialect if it is text, or one data frame."""
    with connect() as connection:
        first, *others = tables = open_tables(connection, sources)
        events = load_tables(connection, tables, options)
        with translate_duckdb_errors(None if others else first.path):
            try:
                arguments, source = _fetch_arguments(events, first, options)
            except InputError as error:
                if first.header:
                    raise
                first_row = describe_first_row(events.schema.roles, first.samples)
                raise InputError(f"{error} {first_row}") from None
    # Sorting starts after DuckDB has released its memory.
    return replace(Interactions.from_indices(**arguments), source=source | _describe_columns(events, first))


def _fetch_arguments(events: EventTable, first: SourceTable, options: ReadOptions) -> tuple[dict, dict]:
    """Returns the arguments of `Interactions.from_indices`, and entries for the result's `source`."""
    roles, context, is_text = events.schema.roles, events.schema.context, isinstance(first, TextTable)
    if not events.count_rows():
        raise InputError("The table has no rows.")
    if is_text and first.header:
        _check_repeated_headers(events)
    has_lists = expand_lists(events, first.samples)
    check_event_count(events.count_rows())
    source = first.metadata | {"skipped": skip_incomplete_rows(events, options)}
    if is_text:
        _check_total_row(events)
    arguments: dict[str, Any] = {}
    arguments["users"], arguments["user_indices"] = read_ids(events, roles["user"], is_text)
    arguments["items"], arguments["events"] = read_ids(events, roles["item"], is_text)
    if "time" in roles:
        arguments["times"], source["time_format"] = read_times(events, options)
    if "value" in roles:
        arguments["values"] = _read_values(events, roles["value"])
    if "event" in roles:
        arguments["event_types"] = _read_event_types(events, roles["event"])
    if "session" in roles:
        # A missing session has the code -1, and codes must not be negative.
        arguments["sessions"] = events.encode_column(f"c{roles['session']}", is_sorted=True) + 1
    if context:
        arguments["context"] = Features.stack_columns([_read_context(events, index) for index in context])
    is_ordered = options.is_query_file
    if has_lists and "time" not in roles and not is_ordered:
        lists = Ragged.from_lengths(arguments["events"], np.bincount(events.fetch_column("source_row")))
        # A few lists may ascend by chance.
        is_ordered = len(lists) < 20 or not are_sorted_by_id(lists, arguments["items"])
    arguments["order"] = options.order or ("time" if "time" in roles else "file" if is_ordered else "none")
    return arguments, source


def _describe_columns(events: EventTable, first: SourceTable) -> dict[str, Any]:
    names = events.schema.names
    roles = {role: events.schema.roles[role] for role in _REPORTED_ROLES if role in events.schema.roles}
    used_names = {names[index] for index in events.schema.used_indices}
    used_names.update(DERIVED_DATE.split("-") if DERIVED_DATE in used_names else [DERIVED_DATE])
    return {
        "columns": {role: names[index] for role, index in roles.items()},
        "unused_columns": [name for name in names if name not in used_names],
    } | ({} if first.header else {"first_row": {role: first.samples[i][0] for role, i in roles.items()}})


def _check_repeated_headers(events: EventTable) -> None:
    """Rejects a second header. It is not skipped, since concatenated files may order their columns differently."""
    indices = [events.schema.roles[role] for role in ("user", "item")]
    if all(events.get_type(index) == "VARCHAR" for index in indices):
        names = [events.schema.names[index] for index in indices]
        literals = ", ".join(quote_literal(name.lower()) for name in names)
        has_length = " OR ".join(f"strlen(c{indices[0]}) = {len(name.encode())}" for name in names)
        is_header = " AND ".join(f"lower(c{index}) IN ({literals})" for index in indices)
        condition = f"if({has_length}, {is_header}, false)"
        events.reject_rows(condition, indices[0], "the header is repeated. Remove this line.")


def _check_total_row(events: EventTable) -> None:
    """Rejects a final row of totals, which has no missing cell if ids are numbers and there are no times."""
    index, last_row = min(events.schema.roles[role] for role in ("user", "item")), events.count_rows() - 1
    cell = events.fetch_scalar(f"SELECT c{index}::VARCHAR FROM events WHERE rowid = {last_row}")
    if cell.lower() in cells.TOTAL_LABELS and events.count_rows(f"c{index} = {quote_literal(cell)}") == 1:
        events.raise_row_error(last_row, index, "{cell} begins a row of totals. Remove it.")


def _read_event_types(events: EventTable, index: int) -> Categorical | None:
    """Returns the event types, or None if an inferred column has too many or is a user or item attribute."""
    roles = events.schema.roles
    codes = events.encode_column(f"coalesce(c{index}::VARCHAR, '')")
    types = events.fetch_distinct_values()
    if "event" in events.schema.inferred_roles:
        are_ids = len(types) == len(codes) > 5 and all(map(cells.has_digit, types))
        is_rejected = are_ids or len(types) > MAX_EVENT_TYPES or types == [""]
        is_generic = re.search(_GENERIC_EVENT_COLUMN, events.schema.names[index].lower())
        if is_generic and not any(re.fullmatch(cells.EVENT_TYPE, name[:100].lower()) for name in types):
            for role in ("item", "user"):
                groups = f"SELECT min(c{index}) <> max(c{index}) FROM events GROUP BY c{roles[role]}"
                is_rejected |= not events.fetch_scalar(f"SELECT bool_or(#1) FROM ({groups})")
        if is_rejected:
            del roles["event"]
            return None
    return Categorical(*Vocabulary.from_ids(types).sort_and_reindex(codes))


def _read_context(events: EventTable, index: int) -> Features:
    is_temporal = events.get_type(index).startswith(("TIME", "INTERVAL"))
    codes = events.encode_column(f"c{index}::VARCHAR" if is_temporal else f"c{index}")
    features = encode_field(
        *events.schema.context[index],
        split_sequence_cells(events.schema.names[index], events.fetch_distinct_values()),
        lambda code: events.locate_event(np.argmax(codes == code)),
    )
    return features.take(codes)


def _read_values(events: EventTable, index: int) -> np.ndarray | None:
    """Returns float32 values with NaN for a missing one, or None if all are missing."""
    number = f"coalesce(c{index}::DOUBLE, 'nan'::DOUBLE)"
    if events.get_type(index) == "VARCHAR":
        cell = f"c{index}::VARCHAR"
        # The point in 1.200 may separate thousands if the column also has 15 or 1,5, but not if it has 0.5.
        is_ambiguous = f"regexp_full_match({cell}, '{cells.AMBIGUOUS_NUMBER}')"
        if events.fetch_scalar(rf"""
            SELECT bool_or(regexp_matches({cell}, '\d')) AND NOT bool_or(regexp_full_match({cell}, '-?\d*\.\d+'))
            FROM (SELECT DISTINCT c{index} FROM events) WHERE NOT {is_ambiguous}
        """):
            message = "{cell} may have thousands or decimals. Write numbers without a thousands separator."
            events.reject_rows(is_ambiguous, index, message)
        words = dict.fromkeys(cells.MISSING_MARKERS, "nan") | cells.BOOLEANS
        branches = " ".join(f"WHEN {quote_literal(word)} THEN '{x}'::DOUBLE" for word, x in words.items())
        number = f"coalesce({build_number_sql(cell)}, CASE lower(coalesce({cell}, '')) {branches} END)"
    values = events.fetch_column(f"TRY_CAST({number} AS FLOAT)")
    if (is_invalid := np.ma.filled(np.isinf(values), True)).any():
        message = "{cell} is not a finite number. Correct it, or pass `value='none'`."
        events.raise_row_error(is_invalid.argmax(), index, message)
    return None if np.isnan(values).all() else np.asarray(values)
