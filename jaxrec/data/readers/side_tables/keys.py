"""Finding and validating the id column of a side table."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxrec.data.fields import parse_column_spec
from jaxrec.data.readers.columns.names import ID_NAMES, normalize_name
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError

ROW_INDEX_NAMES = ("", "unnamed0")
"""The normalized names of the row index that pandas and R write as the first column."""
_REFORMATTED_NUMBER = re.compile(r"\d+\.0+|\d([.,]\d+)?E\+\d+|\d{1,3}([,.\s]\d{3})+")


class KeySpec(NamedTuple):
    """The expected contents of a side table, which identify its separator, header and id column.

    Attributes:
        role: "item" or "user".
        known_ids: The ids of that role in the interaction data.
        id_name: The name of their column in the interaction data.
        fields: Names that other columns may have, in lower case.
        has_vectors: Whether to load typed lists as arrays, which need far less memory than Python floats.
    """

    role: str
    known_ids: Vocabulary
    id_name: str = ""
    fields: Sequence[str] = ()
    has_vectors: bool = False

    def match_field(self, column: str) -> str | None:
        """Returns the element of `fields` that `column` names, ignoring case and punctuation."""
        if (name := parse_column_spec(column)[0]) in self.fields:
            return name
        if not (name := normalize_name(name)) or name.isdigit():
            return None
        return next((field for field in self.fields if normalize_name(field) == name), None)

    def has_id_name(self, row: Sequence[str]) -> bool:
        names = {normalize_name(self.id_name) or self.role, self.role, f"{self.role}id", "id"}
        return not names.isdisjoint(map(normalize_name, row))

    def is_header(self, row: Sequence[str]) -> bool:
        return self.has_id_name(row) or not set(ID_NAMES[self.role]).isdisjoint(map(normalize_name, row))

    def find_id_column(self, header: Sequence[str]) -> int | None:
        """Returns the index of the column named as an id, else of the one after a row index, else None."""
        names, role = [normalize_name(parse_column_spec(name)[0]) for name in header], self.role
        first = 1 if len(names) > 1 and names[0] in ROW_INDEX_NAMES else 0
        for name in (normalize_name(self.id_name), f"{role}id", role):
            if name in names and name and not name.isdecimal():
                return names.index(name)
        if names[first] in ID_NAMES[role]:
            return first
        # In a later column, a name such as "artist" is more likely a feature.
        indices = [i for i, name in enumerate(names) if name in ID_NAMES[role] and name.endswith("id")]
        if len(indices) > 1 or (indices and names[first].endswith("id") and names[first] != "id"):
            raise InputError(f"Several columns may hold the {role} ids. Name the right one {role}_id.")
        return indices[0] if indices else names.index("id") if "id" in names else first or None

    def check_ids(self, ids: Vocabulary, column: str) -> None:
        """Rejects a column that has no known id, or ids that a spreadsheet has reformatted."""
        if len(ids) and not (self.known_ids.find(ids.ids) >= 0).any():
            raise InputError(
                f"No id in column {column!r} is a known {self.role}: "
                f"the interaction data has {self.known_ids.ids[0]!r}, and the table has {ids.ids[0]!r}."
            )
        check_id_format(ids.ids, self.known_ids)


def check_id_format(ids: Iterable[Any], known_ids: Vocabulary) -> None:
    """Rejects an integer id that a spreadsheet has saved as `7.0`, `1,029` or `1.2E+11`: it matches nothing."""
    invalid_id = next((x for x in ids if _REFORMATTED_NUMBER.fullmatch(str(x)) and x not in known_ids), None)
    if invalid_id is not None and all(str(known_id).isdecimal() for known_id in known_ids.ids):
        raise InputError(
            f"The id {invalid_id!r} is not written as the known ids are ({known_ids.ids[0]!r}). Save ids as text."
        )
