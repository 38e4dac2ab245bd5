"""`jaxrec predict`."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jaxrec
from jaxrec.cli import outputs, requests
from jaxrec.cli.options import Encoding, JsonFlag, ModelDirectory, create_column_option
from jaxrec.cli.printing import print_table
from jaxrec.errors import InputError

COLUMNS = ("user", "item", "rating")

logger = logging.getLogger(__name__)


def predict(
    directory: ModelDirectory,
    items: Annotated[str | None, Option(metavar="ID,ID,...", help="Items to rate for one user.")] = None,
    user: requests.User = None,
    history: requests.History = None,
    ratings: requests.Ratings = None,
    context: requests.Context = None,
    pairs: Annotated[Path | None, Option(help="Table of (user, item) pairs, with optional context.")] = None,
    user_column: Annotated[str | None, create_column_option("user", "user ids in --pairs")] = None,
    item_column: Annotated[str | None, create_column_option("item", "item ids in --pairs")] = None,
    out: outputs.OutputFile = None,
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict ratings for one user or for a file of (user, item) pairs."""
    if (items is None) == (pairs is None) or (pairs is not None and (user or history)):
        raise InputError("Pass --items with --user or --history, or pass --pairs alone.")
    outputs.check_output_path(out, directory, pairs)
    parsed_history = requests.parse_history(history, ratings)

    recommender = jaxrec.load(directory)
    user_ids: Any
    if pairs is None:
        item_ids = requests.parse_ids(items) or []
        user_ids, contexts = [user] * len(item_ids), None
    else:
        user_ids, item_ids, contexts = _read_pairs(recommender, pairs, user_column, item_column, encoding)
    contexts = requests.parse_field_values(context) or contexts
    users = user if pairs is None else user_ids
    predictions = recommender.predict(users, item_ids, history=parsed_history, contexts=contexts)
    is_known = recommender.items.find_requested(item_ids)[0] >= 0
    is_known &= (recommender.users.find_requested(user_ids)[0] >= 0) | bool(parsed_history)
    if not is_known.all():
        logger.info("Pairs with an unknown user or item: %d.", (~is_known).sum())

    rows = list(zip(user_ids, item_ids, predictions.round(6).tolist(), strict=True))
    if outputs.is_json_output(out, as_json):
        outputs.write_json((dict(zip(COLUMNS, row, strict=True)) for row in rows), out)
    elif out is None and pairs is None:
        print_table(row[1:] for row in (COLUMNS, *rows))
    else:
        types = outputs.infer_id_type(user_ids), outputs.infer_id_type(item_ids), float
        outputs.write_rows(dict(zip(COLUMNS, types, strict=True)), rows, out)
    outputs.report_output_file(out, as_json, pairs=len(rows))


def _read_pairs(
    recommender: "jaxrec.Recommender", path: Path, user: str | None, item: str | None, encoding: str | None
) -> tuple[Any, Any, Any]:
    """Returns the user ids, the item ids and the contexts, if any, of the rows of `path`."""
    from jaxrec.data.readers.side_tables.keys import check_id_format
    from jaxrec.data.readers.side_tables.request_files import read_pairs

    context_table = recommender.contents.side_information.get("context")
    training_source = recommender.record.get("reading", {}).get("like", {})
    fields = context_table.features.fields if context_table else {}
    users, items, context = read_pairs(path, fields, encoding, user=user, item=item, like=training_source)
    check_id_format(users, recommender.users)
    check_id_format(items, recommender.items)
    if context is None:
        return users, items, None
    cells = context.decode_rows(slice(None))
    return users, items, [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
