"""Tables of friends and of coordinates. `docs/side-information.md` gives the rules."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrec.data.readers.cells import drop_missing, estimate_number, is_majority
from jaxrec.data.readers.columns.names import normalize_name
from jaxrec.data.readers.side_tables.cell_table import LIST_HEADER, CellTable, open_side_table
from jaxrec.data.readers.side_tables.keys import ROW_INDEX_NAMES, KeySpec
from jaxrec.data.relations import Coordinates, Friends
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError

_SOURCE_NAMES, _TARGET_NAMES = (
    [stem + suffix for stem in stems.split() for suffix in ("", "id")]
    for stems in (
        "user user1 source src from follower truster trustor",
        "friend friends user2 target dst to followee followed trustee",
    )
)
_WEIGHT_NAMES = ("weight", "trust", "sign", "rating", "value")
_LATITUDE_NAMES, _LONGITUDE_NAMES = ("latitude", "lat"), ("longitude", "lon", "lng", "long")


def read_friends(source: Any, users: Vocabulary, encoding: str | None, id_name: str) -> Friends:
    spec = KeySpec("user", users, id_name, _TARGET_NAMES)
    with open_side_table(source, encoding, spec) as table:
        user_index, friend_index = _find_link_columns(table, id_name)
        ids, sources = table.encode_ids(user_index)
        spec.check_ids(ids, table.names[user_index])
        _check_weights(table, users, has_repeats=len(ids) < len(sources))
        lists = [[cell] if cell in users else _split_cell(cell) for cell in table.columns[friend_index]]
        rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        column = [cell for row in lists for cell in row]
        # pandas saves a column of integers with gaps as floats.
        column = [x.removesuffix(".0") if isinstance(x, str) and x not in users else x for x in column]
        links = CellTable([table.names[friend_index]], [column], lambda link: table.locate_row(rows[link]))
        friends, targets = links.encode_ids(0)
    ids = ids.union(friends)
    return Friends(ids, np.stack([sources[rows], ids.find(friends.ids)[targets]], axis=1))


def _find_link_columns(table: CellTable, id_name: str) -> tuple[int, int]:
    """Returns the indices of the user column and the friend column."""
    if len(table.names) > 1 and not table.has_header:
        return 0, 1
    user = _find_column(table, [*_SOURCE_NAMES, normalize_name(id_name) or "user"])
    friend = _find_column(table, _TARGET_NAMES)
    if user is not None and friend is not None and user != friend:
        return user, friend
    indices = [i for i, name in enumerate(table.names) if normalize_name(name) not in ROW_INDEX_NAMES]
    if len(indices) != 2:
        raise InputError("Cannot infer which two columns have the ids. Name them user and friend.")
    first, second = indices
    return (second, first) if first == friend or second == user else (first, second)


def _check_weights(table: CellTable, users: Vocabulary, has_repeats: bool) -> None:
    """Rejects non-positive weights, and a third column that may hold either weights or more friends."""
    if table.names == LIST_HEADER and has_repeats:  # Only an edge list repeats its users.
        raise InputError("Users have several lines, of different lengths. Give each link exactly two ids.")
    index = _find_column(table, _WEIGHT_NAMES) if table.has_header else 2
    if index is None or index >= len(table.names):
        return
    weights, is_unlabelled = table.columns[index], not (table.has_header or has_repeats)
    if is_unlabelled and len(set(weights)) > 1 and is_majority(cell in users for cell in weights):
        raise InputError(
            "The third column may hold weights or more friends. Add a header, and put | between a user's friends."
        )
    for row, cell in enumerate(weights):
        if _parse_number(cell) <= 0:
            raise InputError(
                f"{table.locate_row(row)}, column {table.names[index]!r}: {cell} may mean distrust, and every row "
                "is read as a friendship. Remove such rows, or the column."
            )


def read_coordinates(source: Any, items: Vocabulary, encoding: str | None, id_name: str) -> Coordinates:
    spec = KeySpec("item", items, id_name, _LATITUDE_NAMES + _LONGITUDE_NAMES)
    with open_side_table(source, encoding, spec) as table:
        id_index, points = _find_points(table, spec)
        ids, row_ids = table.encode_ids(id_index)
        coordinates: dict[int, tuple[float, ...]] = {}
        for row, (row_id, point) in enumerate(zip(row_ids.tolist(), points, strict=True)):
            if drop_missing(map(str, point)):
                degrees = _parse_point(point, location := table.locate_row(row))
                if coordinates.setdefault(row_id, degrees) != degrees:
                    raise InputError(f"{location}: an earlier row gives this item other coordinates.")
        if not coordinates:
            raise InputError("No row has coordinates.")
        ids = ids[np.array(list(coordinates))]
        spec.check_ids(ids, table.names[id_index])
    return Coordinates(ids, np.array(list(coordinates.values())))


def _find_points(table: CellTable, spec: KeySpec) -> tuple[int, Sequence[Sequence[Any]]]:
    """Returns the index of the id column, and each row's latitude and longitude."""
    latitude, longitude = _find_column(table, _LATITUDE_NAMES), _find_column(table, _LONGITUDE_NAMES)
    if latitude is not None and longitude is not None and len(table.names) > 2:
        id_index = spec.find_id_column(table.names)
        id_index = min({0, 1, 2} - {latitude, longitude}) if id_index is None else id_index
        return id_index, list(zip(table.columns[latitude], table.columns[longitude], strict=True))
    if len(table.names) == 3 and not table.has_header:
        return 0, list(zip(*table.columns[1:], strict=True))
    if table.names == LIST_HEADER:
        return 0, list(map(_split_cell, table.columns[1]))
    raise InputError(
        "Expected the columns item, latitude and longitude: by name, or only those in that order."
    )


def _parse_point(point: Sequence[Any], location: str) -> tuple[float, ...]:
    if len(point) != 2:
        raise InputError(f"{location} must have one latitude and one longitude.")
    degrees = tuple(map(_parse_number, point))
    for axis, limit, cell, number in zip(("latitude", "longitude"), (90, 180), point, degrees, strict=True):
        if not abs(number) <= limit:
            message = f"{location}: the {axis} {str(cell)[:60]!r} is not a number from -{limit} to {limit}."
            raise InputError(f"{message} Latitude comes first." if abs(number) <= 180 else message)
    return degrees


def _split_cell(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        return [part for text in re.split("[|,]", cell) if (part := text.strip("[]'\" "))]
    return [] if cell is None else list(cell) if np.iterable(cell) else [cell]


def _parse_number(cell: Any) -> float:
    return estimate_number(str(cell).replace(",", ".").strip().rstrip("° "))


def _find_column(table: CellTable, names: Sequence[str]) -> int | None:
    return next((index for index, name in enumerate(table.names) if normalize_name(name) in names), None)
