"""`jaxrec recommend`."""

import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import jaxrec
from jaxrec.cli import outputs, requests
from jaxrec.cli.options import Encoding, Format, JsonFlag, ModelDirectory, PopularityPenalty, Seen, TextModel
from jaxrec.errors import InputError

if TYPE_CHECKING:
    from jaxrec.serving.request_times import RequestTimes

logger = logging.getLogger(__name__)


def recommend(
    directory: ModelDirectory,
    history: requests.History = None,
    ratings: requests.Ratings = None,
    user: requests.User = None,
    time: requests.Time = None,
    history_times: requests.HistoryTimes = None,
    time_format: requests.TimeFormat = None,
    context: requests.Context = None,
    user_features: Annotated[
        str | None,
        Option(metavar="FILE | FIELD=VALUE,...", help="Table of user features, or this user's features."),
    ] = None,
    item_features: Annotated[str | None, Option(metavar="FILE", help="Table of new items' features.")] = None,
    item_embeddings: Annotated[
        str | None, Option(metavar="FILE", help="Table of new items' vectors.")
    ] = None,
    text_model: TextModel = None,
    queries: Annotated[
        Path | None, Option(help="File of histories: one per line, or a table with a header.")
    ] = None,
    all_users: Annotated[bool, Option("--all-users", help="Recommend for every stored user.")] = False,
    k: requests.ResultCount = 10,
    allow: requests.Allow = None,
    deny: requests.Deny = None,
    allow_file: Annotated[Path | None, Option(help="Ids for --allow: one per line, or a table.")] = None,
    deny_file: Annotated[Path | None, Option(help="Ids for --deny: one per line, or a table.")] = None,
    titles: Annotated[Path | None, Option(help="Table of item titles to add to the output.")] = None,
    seen: Seen = None,
    popularity_penalty: PopularityPenalty = 0.0,
    out: outputs.OutputFile = None,
    format: Format = None,
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Recommend items for a history, a user, a file of histories or all users."""
    is_single = history is not None or user is not None
    is_anonymous = bool(context or user_features) and not (is_single or queries or all_users)
    if [is_single, is_anonymous, queries is not None, all_users].count(True) != 1:
        raise InputError(
            "Pass exactly one of --history, --user, --queries and --all-users, or the first two."
        )
    is_inline = user_features is not None and "=" in user_features and not os.path.exists(user_features)  # noqa: PTH110
    users_file = None if is_inline else user_features
    input_paths = (
        directory,
        queries,
        users_file,
        item_features,
        item_embeddings,
        allow_file,
        deny_file,
        titles,
    )
    outputs.check_output_path(out, *input_paths)
    parsed_history = requests.parse_history(history, ratings)
    if history_times is not None and history is None:
        raise InputError("--history-times has the times of the items of --history. Pass --history too.")
    value_format = None if queries is not None and time is None else time_format
    request_time, event_times = requests.parse_times(time, history_times, value_format)
    from jaxrec.data.readers.side_tables.request_files import read_titles

    loaded = jaxrec.load(directory)
    recommender = loaded.with_features(
        items=item_features,
        item_embeddings=item_embeddings,
        text_model=text_model,
        users=users_file,
        encoding=encoding,
    )
    items = recommender.items
    if item_features or item_embeddings:
        logger.info("New items with a feature that the model knows: %d.", len(items) - len(loaded.items))
    query_ids: Any = recommender.users.ids if all_users else [user if history is None else history]
    request: dict[str, Any] = {"users": query_ids} if all_users or user is not None else {}
    if queries is not None:
        query_ids, request = _read_queries(recommender, queries, format, encoding, time_format, not context)
    elif history is not None or is_anonymous:
        request = {"histories": [parsed_history or []], "users": None if user is None else [user]}
        request["history_times"] = [event_times]
    if context:
        request["contexts"] = repeat(requests.parse_field_values(context), len(query_ids))
    if user_features is not None and is_inline:
        values = requests.parse_field_values([user_features], "--user-features age=30")
        request["user_features"] = repeat(values, len(query_ids))
    request |= requests.parse_filters(recommender, allow=allow, deny=deny)
    for name, path in (("allow", allow_file), ("deny", deny_file)):
        if path is not None:
            request[name] = request.get(name, []) + _read_known_items(recommender, path, encoding)
    request |= {"times": request_time, "k": k, "seen": seen, "popularity_penalty": popularity_penalty}
    item_titles = None if titles is None else read_titles(titles, items, encoding)
    recommendations = recommender.recommend_many(**request)
    results = requests.log_unknown_inputs(zip(query_ids, recommendations, strict=True), recommender)

    if out is None and queries is None and not all_users:
        ((_, result),) = results
        requests.print_result(result, "rank", as_json, item_titles)
    elif outputs.is_json_output(out, as_json):
        entries = ({"query": query, "items": requests.list_entries(x, item_titles)} for query, x in results)
        outputs.write_json(entries, out)
    else:
        query_type, item_type = outputs.infer_id_type(query_ids), outputs.infer_id_type(items.ids)
        columns = {"query": query_type, "rank": int, "item": item_type, "score": float, "source": str}
        if item_titles is not None:
            columns["title"] = str
        outputs.write_rows(columns, _generate_rows(results, item_titles), out)
    outputs.report_output_file(out, as_json, queries=len(query_ids))


def _read_known_items(recommender: "jaxrec.Recommender", path: Path, encoding: str | None) -> list[str]:
    """Returns the ids in the file `path` that the model knows, and logs the others."""
    from jaxrec.data.readers.side_tables.request_files import read_item_list

    items = recommender.items
    indices, unknown = items.find_requested(list(dict.fromkeys(read_item_list(path, items, encoding))))
    known = items.ids[indices[indices >= 0]].tolist()
    logger.info("%s lists %d items that the model knows, and %d others.", path, len(known), len(unknown))
    if unknown:
        logger.info("They include %s.", requests.format_examples(unknown))
    return known


def _read_queries(
    recommender: "jaxrec.Recommender",
    path: Path,
    format: Any,
    encoding: str | None,
    time_format: str | None,
    reads_context: bool,
) -> tuple[Any, dict[str, Any]]:
    """Returns the query ids in `path` and the corresponding arguments of `recommend_many`."""
    from jaxrec.data.readers import read_histories
    from jaxrec.serving.request_times import RequestTimes

    context_table = recommender.contents.side_information.get("context")
    columns = context_table.features.columns if context_table and reads_context else []
    is_per_query = recommender.model.uses_query_context
    training_source = recommender.record.get("reading", {}).get("like")
    times = RequestTimes(recommender.model, recommender.contents.histories)
    read_file = partial(read_histories, path, format, encoding, like=training_source)
    data = _read_in_time_format(partial(read_file, () if is_per_query else columns), time_format, times)
    unused = {name.lower() for name in data.source.get("unused_columns", ())}
    if is_per_query and (present := [column for column in columns if column.rpartition(":")[0] in unused]):
        data = _read_in_time_format(partial(read_file, present), time_format, times)
    spans = list(map(slice, data.offsets[:-1], data.offsets[1:]))
    request: dict[str, Any] = {"histories": (data.items.ids[data.events[span]] for span in spans)}
    if recommender.model.predicts_ratings and (values := data.values) is not None:
        rows = zip(request["histories"], spans, strict=True)
        request["histories"] = (dict(zip(items, values[span], strict=True)) for items, span in rows)
    if data.times is not None and times.reads_times:
        request["history_times"] = map(data.times.view("datetime64[ns]").__getitem__, spans)
    if data.context is not None and is_per_query:
        last_rows = (data.context.decode_rows(slice(stop - 1, stop)) for stop in data.offsets[1:])
        request["contexts"] = ({field: cell for field, (cell,) in row.items()} for row in last_rows)
    elif data.context is not None:
        request["contexts"] = map(data.context.decode_rows, spans)
    return data.users.ids, request


def _read_in_time_format(
    read_file: Callable[..., "jaxrec.Interactions"], time_format: str | None, times: "RequestTimes"
) -> "jaxrec.Interactions":
    """Reads times in `time_format`: by default the training log's or, if that fails, the detected one."""
    if time_format is not None or times.time_format is None:
        return read_file(time_format=time_format)
    try:
        data = read_file(time_format=times.time_format)
    except InputError:  # The file may have ISO 8601 text. If the error has another cause, it recurs.
        return read_file()
    has_log_format = data.source.get("time_format") == times.time_format
    if times.reads_times and has_log_format and times.parser.has_coarser_unit(data.times):
        raise InputError(
            f"The times of --queries are in 1970 in the training log's unit, {times.time_format}. "
            "Pass their unit, such as --time-format s."
        )
    return data


def _generate_rows(results: requests.Results, titles: requests.Titles) -> Iterator[tuple]:
    for query_id, result in results:
        scores = map("{:.7g}".format, result.scores)
        columns: list[Any] = [repeat(query_id), count(1), result.items, scores, repeat(result.source)]
        if titles is not None:
            columns.append(map(titles.get, map(str, result.items)))
        yield from zip(*columns, strict=False)
