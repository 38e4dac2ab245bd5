"""Expanding a row with a list of items into one row per event."""

import re
from collections.abc import Sequence

from jaxrec.data.readers import cells
from jaxrec.data.readers.cells import Samples
from jaxrec.data.readers.columns.names import normalize_name
from jaxrec.data.readers.tables.database import EventTable


def expand_lists(events: EventTable, samples: Samples) -> bool:
    """Unnests the item lists and any parallel lists of times, values or types. Returns whether there were any."""
    roles, names = events.schema.roles, events.schema.names
    item = roles["item"]
    if "history" in roles and (history := _build_list_sql(events, roles["history"], samples)):
        lists = {item: f"list_append({history}::VARCHAR[], events.c{item}::VARCHAR)"}
        if "value" in roles:  # The value describes the last item only.
            nulls = f"list_transform({history}, lambda _: NULL)"
            lists[roles["value"]] = f"list_append({nulls}, events.c{roles['value']})"
        events.rewrite_rows({i: f"unnest({sql})" for i, sql in lists.items()} | {roles["history"]: "NULL"})
        return True
    if cells.match_column(r"\w+-[01]( \w+-[01])+", samples[item]):
        events.raise_row_error(0, item, "{cell} lists impressions with click labels. Give each its own row.")
    if not (item_list := _build_list_sql(events, item, samples)):
        return False
    parent = names[item].rpartition(".")[0] + "."
    indices = [*roles.values(), *(i for i in events.schema.context if names[i].startswith(parent))]
    lists = {index: sql for index in indices if (sql := _build_list_sql(events, index, samples))}
    for index, sql in lists.items():
        events.reject_rows(f"len({sql}) <> len({item_list})", index, "{cell} and the items differ in length.")
    # An empty list becomes one row without an item, which is counted as skipped.
    events.rewrite_rows({i: f"unnest(if(len({sql}) > 0, {sql}, [NULL]))" for i, sql in lists.items()})
    return True


def _build_list_sql(events: EventTable, index: int, samples: Samples) -> str | None:
    """Returns SQL for the column as a list, or None if it has scalars."""
    name, cell = events.schema.names[index], f"events.c{index}"
    if (data_type := events.get_type(index)) != "VARCHAR":
        return f"{cell}[:]" if data_type.endswith("]") else None
    cell, separator = f"{cell}::VARCHAR", " " if name.endswith("_seq") else None
    if not separator and cells.match_column(cells.LIST, samples[index]):
        # NumPy prints spaces for commas, and abbreviates a long array.
        text = rf"regexp_replace({cell}, '\b(''?)\s+(''?)\b', '\1,\2', 'g')"
        is_spaced = rf"regexp_full_match({cell}, '\[(\s*(\d+|''\w+''))+\s*\]')"
        sql = f"if(prefix({cell}, '['), TRY_CAST(if({is_spaced}, {text}, {cell}) AS VARCHAR[]), [{cell}])"
        is_invalid = rf"{sql} IS NULL OR regexp_matches({cell}, '\s\.\.\.[\s,\]]')"
        events.reject_rows(is_invalid, index, "{cell} is not a complete list.")
        return sql
    if not separator and index == events.schema.roles["item"]:
        separator = _detect_list_separator(name, samples[index])
    return separator and rf"regexp_split_to_array({cell}, '\s*[{separator}]\s*')"


def _detect_list_separator(name: str, sample: Sequence[str]) -> str | None:
    """Returns `|` for `1|2|3` if the lengths vary or the name is plural. Otherwise it may be a composite id."""
    is_plural = re.search("(s|list|seq|sequence|history)$", normalize_name(name))
    for separator in "|;, ":
        lists = [[x.strip() for x in cell.split(separator) if x] for cell in sample if separator in cell]
        are_ids = all(cells.has_digit(x) and re.fullmatch(r"[\w-]+", x) for row in lists for x in row)
        is_common = 2 * len(lists) >= len(sample)
        if is_plural and lists and (are_ids or (is_common and separator != " ")):
            return separator
        has_thousands = cells.match_column(r"\d{1,3}([, ]\d{3})*", sample)
        if are_ids and is_common and len(set(map(len, lists))) > 1 and not has_thousands:
            return separator
    return None
