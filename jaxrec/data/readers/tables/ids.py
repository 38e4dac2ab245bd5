"""Reading ids without loss, and skipping rows that lack an id or a time."""

import logging

import numpy as np

from jaxrec.data.readers.cells import MISSING_MARKERS
from jaxrec.data.readers.columns.names import ID_NAMES
from jaxrec.data.readers.options import ReadOptions
from jaxrec.data.readers.tables.database import EventTable, quote_literal
from jaxrec.data.vocabulary import Vocabulary, are_ids_dense

_SCIENTIFIC = r"^\d([.,]\d+)?[eE]\+[1-9]\d$"
_REQUIRED_ROLES = ("user", "item", "time", "date", "session")
_MAX_SKIPPED_SESSIONS = 10

logger = logging.getLogger(__name__)


def skip_incomplete_rows(events: EventTable, options: ReadOptions) -> dict[str, int]:
    """Drops empty inferred columns, then rows that lack a required cell. Returns the row count of each cause."""
    roles, inferred_roles = events.schema.roles, events.schema.inferred_roles
    indices = {roles[role]: role for role in _REQUIRED_ROLES if role in roles}
    is_missing = {index: _build_missing_sql(events, index, role, options) for index, role in indices.items()}
    row_count, counts = events.count_rows(), {i: events.count_rows(sql) for i, sql in is_missing.items()}
    is_anonymous = roles["user"] == roles.get("session")
    if "session" in roles and not is_anonymous:
        if "user" in inferred_roles and counts[roles["user"]] == row_count:
            roles["user"] = roles.pop("session")
        elif "session" not in options.explicit_columns and 2 * counts[roles["session"]] > row_count:
            del roles["session"]
    time_role = "date" if "date" in roles else "time"
    if time_role in roles.keys() & {"date", *inferred_roles} and counts[roles[time_role]] == row_count:
        del roles[time_role]

    conditions = {x: is_missing[roles[x]] for x in _REQUIRED_ROLES if x in roles and counts[roles[x]]}
    if options.is_query_file:
        for role, sql in conditions.items():
            events.reject_rows(sql, roles[role], f"the {'id' if role in ID_NAMES else role} is empty.")
    replacements = {}
    if "session" in roles and (is_anonymous or "user" in conditions):
        user, session = (f"{_build_id_sql(events, roles[role])}::VARCHAR" for role in ("user", "session"))
        has_no_user = "true" if is_anonymous else conditions["user"]
        replacements[roles["user"]] = f"if({has_no_user}, 'session:' || {session}, {user})"
        conditions["user"] = f"{has_no_user} AND {is_missing[roles['session']]}"
    if "session" in conditions and counts[roles["session"]] > max(_MAX_SKIPPED_SESSIONS, row_count / 100):
        del conditions["session"]  # Too many to be corrupt rows: some events have no session by design.
    return _drop_rows(events, conditions, replacements) if conditions else {}


def _drop_rows(
    events: EventTable, conditions: dict[str, str], replacements: dict[int, str]
) -> dict[str, int]:
    """Drops the rows that meet a role's condition, and counts each under the first such role."""
    roles = events.schema.roles
    branches = (f"WHEN {sql} THEN 'missing_{x.replace('date', 'time')}'" for x, sql in conditions.items())
    cause = f"CASE {' '.join(branches)} END"
    query = f"SELECT {cause} AS cause, count(*) FROM events WHERE cause IS NOT NULL GROUP BY 1 ORDER BY 1"
    skipped = dict(events.fetch_rows(query))
    if sum(skipped.values()) == events.count_rows():
        role = next(role for role, sql in conditions.items() if events.count_rows(f"rowid = 0 AND {sql}"))
        events.raise_row_error(0, roles[role], f"the {role} is empty, and no other row is complete.")
    events.rewrite_rows(replacements, f"{cause} IS NULL")
    return skipped


def _build_missing_sql(events: EventTable, index: int, role: str, options: ReadOptions) -> str:
    """Returns the SQL condition for a missing cell. `NA` or `null` is an id unless it behaves as a marker."""
    cell, data_type = f"events.c{index}", events.get_type(index)
    if data_type != "VARCHAR":
        return f"coalesce(isnan({cell}), true)" if data_type in ("FLOAT", "DOUBLE") else f"{cell} IS NULL"
    cell = f"{cell}::VARCHAR"
    initials = {ord(letter) for marker in MISSING_MARKERS for letter in marker[:1] + marker[:1].upper()}
    has_initial = " OR ".join(f"prefix({cell}, chr({code}))" for code in initials)  # Cheaper than `lower`.
    markers = ", ".join(map(quote_literal, MISSING_MARKERS))
    is_marker = f"if({has_initial}, lower({cell}) IN ({markers}), false)"
    counts = dict(events.fetch_rows(f"SELECT {cell}, count(*) FROM events WHERE {is_marker} GROUP BY 1"))
    is_id = role not in ("time", "date")
    if is_id and options.is_query_file:
        counts = {}
    elif is_id and counts:
        id_count, max_count, is_uniform = events.fetch_rows(rf"""
            SELECT count(*), coalesce(max(n), 0), bool_and(regexp_full_match(id, '-?(0|[1-9]\d*)(\.0)?'))
                OR (min(len(id)) = max(len(id)) AND min(len(id)) > 9)
            FROM (SELECT {cell} AS id, count(*) AS n FROM events WHERE id <> '' AND NOT {is_marker} GROUP BY 1)
        """)[0]
        # A marker is far more frequent than any real id, or is the exception among integers or hashes.
        min_count = max(2 * max_count + 1, 5)
        if is_uniform or not id_count:
            min_count = min(5, events.count_rows() / 2) if 0 < id_count < 5 else 0
        counts = {marker: count for marker, count in counts.items() if count >= min_count}
    return f"({cell} IS NULL OR {cell} IN ({', '.join(map(quote_literal, ['', *counts]))}))"


def _build_id_sql(events: EventTable, index: int) -> str:
    """Returns SQL for the ids: integers, also where pandas has converted them to floats, or else text."""
    cell, data_type = f"events.c{index}", events.get_type(index)
    if data_type in ("FLOAT", "DOUBLE"):
        is_inexact = f"{cell} <> round({cell}) OR abs({cell}) >= {2**24 if data_type == 'FLOAT' else 2**53}"
        message = "{cell} is a float that is not an exact integer id. Load the column as integers or text."
        events.reject_rows(f"NOT isnan({cell}) AND ({is_inexact})", index, message)
        return f"TRY_CAST({cell} AS BIGINT)"
    if data_type.endswith("]") or data_type.startswith("MAP"):
        events.raise_row_error(0, index, "{cell} is not a single id. Give each event its own row.")
    return cell if data_type.endswith(("INT", "INTEGER")) else f"{cell}::VARCHAR"


def read_ids(events: EventTable, index: int, is_text: bool) -> tuple[Vocabulary, np.ndarray]:
    """Returns the column's sorted ids, and each row's index among them. Ids from text stay text."""
    cell, data_type = _build_id_sql(events, index), events.get_type(index)
    if data_type in ("BIGINT", "INTEGER"):
        if are_ids_dense(*events.fetch_scalar(f"SELECT [min({cell}), max({cell}), count(*)] FROM events")):
            ids, codes = Vocabulary.encode(events.fetch_column(f"{cell}::INT"))
        else:
            codes = events.encode_column(cell)
            integers = events.connection.execute("FROM ids ORDER BY rowid").fetchnumpy()["id"]
            ids, codes = Vocabulary(integers).sort_and_reindex(codes)
        return Vocabulary.from_ids(map(str, ids.ids)) if is_text else ids, codes
    codes = events.encode_column(cell)
    if data_type == "VARCHAR":
        checks = {_SCIENTIFIC: "{cell} is in scientific notation, which loses digits. Save ids as text."}
        if is_text:
            checks[r"[\r\n]"] = "the id spans lines. Check for an unclosed quote."
        for pattern, message in checks.items():
            if events.fetch_scalar(f"SELECT count(*) FROM ids WHERE regexp_matches(id, '{pattern}')"):
                events.reject_rows(f"regexp_matches({cell}, '{pattern}')", index, message)
        floats = r"FROM ids WHERE suffix(id, '.0') AND regexp_full_match(id, '\d+\.0') ORDER BY id LIMIT 1"
        for (float_id,) in events.fetch_rows(floats):
            message = "Column %r has the id %r, which is kept as written and differs from %r."
            logger.warning(message, events.schema.names[index], float_id, float_id[:-2])
    return Vocabulary.from_ids(events.fetch_distinct_values()).sort_and_reindex(codes)
