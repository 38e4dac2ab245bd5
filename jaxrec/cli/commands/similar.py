"""`jaxrec similar`."""

from typing import Annotated

from typer import Argument, Option

import jaxrec
from jaxrec.cli.options import JsonFlag, ModelDirectory
from jaxrec.cli.requests import Allow, Deny, ResultCount, parse_filters, print_result
from jaxrec.errors import InputError


def similar(
    directory: ModelDirectory,
    item_argument: Annotated[str | None, Argument(metavar="[ID]", help="Id of the query item.")] = None,
    item: Annotated[str | None, Option(metavar="ID", help="Id of the query item, as an option.")] = None,
    k: ResultCount = 10,
    allow: Allow = None,
    deny: Deny = None,
    as_json: JsonFlag = False,
) -> None:
    """List the items that are most similar to an item."""
    if (item_argument is None) == (item is None):
        raise InputError("Pass exactly one item, as in: jaxrec similar model --item 42.")
    recommender = jaxrec.load(directory)
    filters = parse_filters(recommender, allow=allow, deny=deny)
    print_result(recommender.similar(item_argument or item or "", k, **filters), "rank", as_json)
