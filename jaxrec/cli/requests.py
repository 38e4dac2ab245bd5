"""Request options and result output shared by `recommend`, `predict`, `similar` and `generate`."""

import csv
import logging
import re
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Option

import jaxrec
from jaxrec.cli.printing import format_cell, print_json, print_table
from jaxrec.errors import InputError
from jaxrec.experiments.assignments import parse_assignments

MAX_EXAMPLES = 5

Results = Iterable[tuple[Any, "jaxrec.Recommendations"]]
"""Pairs of a query id and its recommendations."""
Titles = dict[str, str] | None

History = Annotated[str | None, Option(metavar="ID,ID,...", help="Item ids of the history, oldest first.")]
Ratings = Annotated[str | None, Option(metavar="N,N,...", help="One rating per item of --history.")]
User = Annotated[str | None, Option(metavar="ID", help="Id of a user whose history the model stores.")]
Time = Annotated[
    str | None,
    Option("--time", metavar="TIME", help="Time of the request: ISO 8601, or as in the training log."),
]
HistoryTimes = Annotated[str | None, Option(metavar="TIME,TIME,...", help="One time per item of --history.")]
TimeFormat = Annotated[
    str | None, Option(help="A strptime pattern or a unit for the given times. Default: the training log's.")
]
Context = Annotated[
    list[str] | None,
    Option(metavar="FIELD=VALUE,...", help="A context field with one value, or one per event. Repeatable."),
]
ResultCount = Annotated[int, Option("-k", help="Maximum number of items to return.")]
# Lists, so that a repeated flag adds ids instead of replacing them.
Allow = Annotated[list[str] | None, Option(metavar="ID,ID,...", help="Return only these items. Repeatable.")]
Deny = Annotated[list[str] | None, Option(metavar="ID,ID,...", help="Exclude these items. Repeatable.")]

logger = logging.getLogger(__name__)


def parse_ids(text: str | None) -> list[str] | None:
    return None if text is None else [raw_id for raw_id in _split_csv(text) if raw_id]


def parse_filters(recommender: "jaxrec.Recommender", **texts: list[str] | None) -> dict[str, Any]:
    """Returns the known ids in the occurrences of --allow and --deny, by name, and logs the unknown ones."""
    items, filters = recommender.items, {}
    for name, occurrences in texts.items():
        if occurrences is None:
            continue
        indices, unknown = items.find_requested([x for text in occurrences for x in parse_ids(text) or ()])
        for raw_id in map(str, unknown):
            parts = re.findall(r"""[^\s;|\[\]()'"]+""", raw_id)
            if parts and (items.find_requested(parts)[0] >= 0).all():
                raise InputError(
                    f"--{name} has the unknown id {raw_id!r}. Separate ids with commas only: 1,2,3."
                )
        if unknown:
            logger.info("Unknown ids of --%s: %d, such as %s.", name, len(unknown), format_examples(unknown))
        filters[name] = items.ids[indices[indices >= 0]].tolist()
    return filters


def format_examples(ids: list[Any]) -> str:
    return ", ".join(map(format_cell, ids[:MAX_EXAMPLES]))


def parse_history(history: str | None, ratings: str | None) -> Any:
    """Returns the ids of --history, as a mapping to the values of --ratings if that is set."""
    items = parse_ids(history)
    if ratings is None:
        return items
    items, values = items or [], _split_csv(ratings)
    if len(values) != len(items):
        raise InputError(f"--ratings has {len(values)} numbers for the {len(items)} items of --history.")
    return dict(zip(items, values, strict=True))


def parse_times(time: str | None, history_times: str | None, time_format: str | None) -> tuple[Any, Any]:
    """Returns --time and the cells of --history-times: as text, or as datetime64 if --time-format is set."""
    cells = None if history_times is None else _split_csv(history_times)
    if time_format is None:
        return time, cells
    if time is None and cells is None:
        raise InputError("--time-format has no effect without times. Pass --time or --history-times.")
    from jaxrec.data.readers.time_values import TimeParser

    def parse_cells(name: str, values: list[str]) -> Any:
        return TimeParser(time_format).parse_rows(name, [values]).view("datetime64[ns]")

    return time and parse_cells("time", [time])[0], cells and parse_cells("history_times", cells)


def parse_field_values(assignments: list[str] | None, example: str = "--context city=Paris") -> dict:
    """Parses FIELD=VALUE,... into a value, a list or None per field. A syntax error shows `example`."""
    texts = parse_assignments(assignments or (), example)
    cells = {field: _split_csv(text) for field, text in texts.items()}
    return {field: values[0] if len(values) == 1 else values or None for field, values in cells.items()}


def _split_csv(text: str) -> list[str]:
    """Splits `text` at the commas that are outside quotes."""
    return [cell.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for cell in row]


def log_unknown_inputs(results: Results, recommender: "jaxrec.Recommender") -> Results:
    """Yields `results` unchanged, then logs the numbers of unknown ids and of fallback queries."""
    from jaxrec.serving.router import FALLBACK_MODEL

    fallback_count = unknown_count = 0
    examples: list[Any] = []
    for query_id, result in results:
        if result.source == FALLBACK_MODEL.name:
            fallback_count += 1
        unknown_count += len(result.unknown)
        examples += result.unknown[: MAX_EXAMPLES - len(examples)]
        yield query_id, result
    if unknown_count:
        logger.info("Ignored as unknown: %d, such as %s.", unknown_count, format_examples(examples))
    if fallback_count and recommender.model.name != FALLBACK_MODEL.name:
        logger.info("Queries with no known user or item, ranked by popularity: %d.", fallback_count)


def list_entries(result: "jaxrec.Recommendations", titles: Titles = None) -> list[dict[str, Any]]:
    """Returns one JSON object per recommended item."""
    pairs = zip(result.items, result.scores, strict=True)
    entries = [{"item": item, "score": score, "source": result.source} for item, score in pairs]
    return entries if titles is None else [x | {"title": titles.get(str(x["item"]))} for x in entries]


def print_result(
    result: "jaxrec.Recommendations", index_name: str, as_json: bool, titles: Titles = None
) -> None:
    """Prints `result` as JSON, or as a table whose first column, `index_name`, counts from 1."""
    entries = list_entries(result, titles)
    if as_json:
        print_json(entries)
        return
    header = [index_name, "item", "score", "source", *([] if titles is None else ["title"])]
    rows = ([n, *("" if x is None else x for x in entry.values())] for n, entry in enumerate(entries, 1))
    print_table([header, *rows])
