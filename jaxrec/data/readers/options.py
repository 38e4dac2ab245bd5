"""The arguments of `read` that determine the dialect and the roles of columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from jaxrec.data.interactions import Order
from jaxrec.data.readers.columns.names import HEADER_NAMES, ID_NAMES, normalize_name

Column = str | int
"""A column name, or a 1-based column number."""
Format = Literal["table", "sequences", "item-lines"]


@dataclass(frozen=True)
class ReadOptions:
    """Arguments of `read`; None means inferred. `like` is the `source` of the reference data."""

    columns: Mapping[str, Column | None] = field(default_factory=dict)
    time_format: str | None = None
    order: Order | None = None
    context: Sequence[Column] = ()
    like: Mapping[str, Any] = field(default_factory=dict)
    is_query_file: bool = False

    def is_disabled(self, role: str) -> bool:
        return role not in ID_NAMES and self.columns.get(role) == "none"

    @cached_property
    def explicit_columns(self) -> dict[str, Column]:
        columns = self.columns.items()
        return {role: name for role, name in columns if name is not None and not self.is_disabled(role)}

    @cached_property
    def reference_names(self) -> dict[str, str]:
        """The normalized column name of each role in the reference data."""
        columns = self.like.get("columns", {})
        return {role: normalize_name(name) for role, name in columns.items() if not name.isdecimal()}

    @property
    def reference_unused_names(self) -> Sequence[str]:
        """Empty for a `source` without "skipped", which is from a version that inferred fewer roles."""
        return self.like.get("unused_columns", ()) if "skipped" in self.like else ()

    def count_roles(self, header: Sequence[str]) -> int:
        """Returns how many of the roles user, item, time and value have a known name in `header`."""
        names = {normalize_name(name) for name in header if not name.isdigit()} - {""}
        return sum(not names.isdisjoint(known_names) for known_names in self._known_names.values())

    def is_header(self, row: Sequence[str]) -> bool:
        return self.count_roles(row) > 1

    @cached_property
    def _known_names(self) -> dict[str, set[str]]:
        known_names = {role: set(names) for role, names in HEADER_NAMES.items()}
        if self.is_query_file:
            known_names["user"] |= {"query", "queryid", "id"}
        for role, name in [*self.reference_names.items(), *self.explicit_columns.items()]:
            known_names.get(role, set()).add(normalize_name(str(name)))
        return known_names
