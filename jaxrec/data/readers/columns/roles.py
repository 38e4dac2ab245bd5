"""Assigning roles to columns, from their names and a sample of their cells."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxrec.data.features import FieldKind
from jaxrec.data.fields import parse_column_spec
from jaxrec.data.readers import cells
from jaxrec.data.readers.cells import Samples
from jaxrec.data.readers.columns import time_columns
from jaxrec.data.readers.columns.names import (
    CLICK_PATTERN,
    LABEL_PATTERN,
    ROLE_PATTERNS,
    match_name,
    normalize_name,
)
from jaxrec.data.readers.options import Column, ReadOptions
from jaxrec.errors import InputError, suggest_choice

MAX_EVENT_TYPES = 200


@dataclass(frozen=True)
class Schema:
    """The roles of a table's columns.

    Attributes:
        names: All column names; 1-based numbers if there is no header.
        roles: The column index of each role. With a "date", the "time" is an offset from the start of that day.
            A "history" lists the items before the row's item, as in RecBole's sequential files.
        context: The field name and kind of each context column, by index.
        inferred_roles: Roles set by neither the caller nor the reference data. They may be dropped once the
            full table is loaded.
    """

    names: Sequence[str]
    roles: dict[str, int]
    context: Mapping[int, tuple[str, FieldKind | None]]
    inferred_roles: set[str]

    @property
    def used_indices(self) -> list[int]:
        return list(dict.fromkeys([*self.roles.values(), *self.context]))


def infer_schema(header: Sequence[str] | None, samples: Samples, options: ReadOptions) -> Schema:
    """Assigns roles from explicit options first, then from the reference data, then from names and cells."""
    names = header or [str(number) for number in range(1, len(samples) + 1)]
    roles = {role: _find_column(role, name, names) for role, name in options.explicit_columns.items()}
    if len(set(roles.values())) < len(roles):
        settings = ", ".join(f"`{role}={name!r}`" for role, name in options.explicit_columns.items())
        raise InputError(f"Each role needs a different column; got {settings}.")
    context = {}
    for name, kind in map(parse_column_spec, map(str, options.context)):
        index = _find_column("context", name, [parse_column_spec(column)[0] for column in names])
        field, declared_kind = parse_column_spec(names[index])
        context[index] = field, kind or declared_kind

    # Lists under one parent field are parallel. A list is classified by its first element.
    samples, list_parents = list(samples), {}
    for index, sample in enumerate(samples):
        if cells.match_column(cells.LIST, sample):
            list_parents[index] = names[index].rpartition(".")[0]
            samples[index] = [re.split(r"[],]", cell[1:])[0].strip("'\"") for cell in sample]

    candidates = _match_by_name(names, samples, options) if header else _match_by_position(samples)
    normalized, reference, inferred_roles = list(map(normalize_name, names)), options.reference_names, set()
    for role in ("item", "user", "session", "time", "event", "value"):
        if role in roles or options.is_disabled(role):
            continue
        if role == "time" and options.order in ("file", "none"):
            continue
        if role == "session" and "user" in roles and "session" in normalized[roles["user"]]:
            continue
        indices = [index for index in candidates.get(role, ()) if index not in roles.values()]
        if "item" in roles:
            indices = [i for i in indices if list_parents.get(i) in (None, list_parents.get(roles["item"]))]
        if role in ("value", "event") and role not in reference:
            indices = [i for i in indices if names[i] not in options.reference_unused_names]
        if role == "event":  # `feedback` holds event types if it has words, and labels if it has numbers.
            labels = [i for i in indices if match_name(LABEL_PATTERN, normalized[i])]
            indices = [i for i in indices if i not in labels or not _is_value(names[i], samples[i], ())]
        elif role == "value":
            types = samples[roles["event"]] if "event" in roles else ()
            indices = [i for i in indices if i not in context and _is_value(names[i], samples[i], types)]
        elif role == "time" and header and reference.get(role) not in normalized:
            indices = time_columns.rank_time_candidates(indices, normalized, samples, roles)
        if indices:
            roles[role] = indices[0]
            if normalized[indices[0]] != reference.get(role):
                inferred_roles.add(role)

    if "user" not in roles and "session" in roles:
        # If the reference data had users too, these rows are anonymous and the column has both roles.
        roles["user"] = roles["session"] if "session" in reference else roles.pop("session")
    for index in candidates.get("fallback_user", ()):
        if index not in roles.values():
            roles.setdefault("user", index)
    _check_id_roles(roles, header, samples, options)
    if roles["item"] in context:
        raise InputError("`context=` cannot include the item column: it would leak the targets.")
    if "time" in roles:
        roles |= time_columns.pair_date_and_time(roles, normalized, samples, options.time_format)
    users, history_name = samples[roles["user"]], normalized[roles["item"]] + "list"
    if history_name in normalized and len(set(users)) == len(users):  # Otherwise lists repeat earlier rows.
        roles["history"] = normalized.index(history_name)
    return Schema(names, roles, context, inferred_roles)


def describe_first_row(roles: Mapping[str, int], samples: Samples) -> str:
    labels = {index: role for role, index in roles.items()}
    row = ["".join(sample[:1]) for sample in samples[:30]]
    parts = (f"{index + 1}: {cell[:40]!r} ({labels.get(index, 'unused')})" for index, cell in enumerate(row))
    return f"There is no header, and the columns of the first row are {', '.join(parts)}."


def _check_id_roles(
    roles: Mapping[str, int], header: Sequence[str] | None, samples: Samples, options: ReadOptions
) -> None:
    """Raises if the user or item column is missing, or if the inferred user column may be a row index."""
    role = next((role for role in ("user", "item") if role not in roles), None)
    message = f"Cannot infer the {role} column."
    if not (role or header or options.explicit_columns) and "value" in roles:
        row_indices = [list(map(str, range(start, start + len(samples[0])))) for start in (0, 1)]
        has_ratings = all(cells.estimate_number(cell) <= 10 for cell in samples[roles["value"]] if cell)
        is_grouped = len(samples[1]) >= max(5, 1.5 * len(set(samples[1])))
        if list(samples[0]) in row_indices and is_grouped and not has_ratings:
            role, message = "user", "Column 1 increments like a row index, so it may not be the user column."
    if not role:
        return
    message += " Name two columns query and item" if options.is_query_file else f" Pass it as `{role}=`"
    if header:
        message += f"; the columns are {', '.join(header[:30])}."
    else:
        message += f". {describe_first_row(roles, samples)}"
    hint = "For one history per line, pass `format='item-lines'` or `format='sequences'`."
    raise InputError(f"{message} {hint}")


def _find_column(parameter: str, column: Column, names: Sequence[str]) -> int:
    """Matches the exact name, the normalized name, the number, and last the leaf name of a nested field."""
    if column in names:
        return names.index(column)
    normalized, full_names = normalize_name(str(column)), list(map(normalize_name, names))
    if normalized in full_names:
        return full_names.index(normalized)
    if str(column).isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    if normalized in (leaf_names := [normalize_name(name.rpartition(".")[2]) for name in names]):
        return leaf_names.index(normalized)
    raise InputError(
        f"There is no column {column!r} for `{parameter}=`. {suggest_choice(str(column), names)}"
    )


def _match_by_name(names: Sequence[str], samples: Samples, options: ReadOptions) -> dict[str, list[int]]:
    """Returns the candidate columns of each role in order of precedence, with empty columns last."""
    # The nested field `context.user.id` has the aliases `user.id` and `id`.
    paths = list(enumerate(name.split(".") for name in names))
    aliases = dict.fromkeys((i, normalize_name(".".join(path[-n:]))) for n in (0, 2, 1) for i, path in paths)
    filled_counts = [len(cells.drop_missing(sample)) for sample in samples]
    reference = options.reference_names

    def find_matches(patterns: Sequence[str]) -> list[int]:
        matches = (index for pattern in patterns for index, alias in aliases if match_name(pattern, alias))
        return sorted(dict.fromkeys(matches), key=lambda index: not filled_counts[index])

    candidates = {role: find_matches(patterns) for role, patterns in ROLE_PATTERNS.items()}
    candidates["time"] = time_columns.find_time_candidates(candidates["time"], names, samples)
    candidates["event"] = [i for i in candidates["event"] if len(set(samples[i])) <= MAX_EVENT_TYPES]
    sessions = candidates["session"]
    users = [i for i in candidates["user"] if not (sessions and _is_attribute(names[i], samples[i]))]
    # An analytics export has both a sparse login id and a complete visitor id.
    max_count = max((filled_counts[index] for index in users), default=0)
    users.sort(key=lambda index: filled_counts[index] < 0.9 * max_count)
    if options.is_query_file:
        users, sessions = sessions + users + find_matches(["id"]), []
    elif options.is_disabled("session") or (reference and "session" not in reference):
        users, sessions = sorted(users + sessions, key=lambda index: not filled_counts[index]), []
    candidates |= {"user": users, "session": sessions}
    for index, name in enumerate(map(normalize_name, names)):
        for role in candidates.keys() & reference.keys():
            if name == reference[role]:
                candidates[role].insert(0, index)
    if options.is_query_file:
        candidates |= {"user": find_matches(["query", "queryid"]) + candidates["user"], "session": []}
    return candidates


def _match_by_position(samples: Samples) -> dict[str, list[int]]:
    """Assumes MovieLens's order (user, item, value, time), except where the cells are times or event types."""
    width = len(samples)
    times = [index for index in range(width) if cells.match_column(cells.DATE, samples[index])]
    times += [index for index in reversed(range(2, width)) if cells.are_times(samples[index])]
    events = [index for index in range(2, width) if cells.match_column(cells.EVENT_TYPE, samples[index])]
    ambiguous = [index for index in range(2) if width > 2 and not times and cells.are_times(samples[index])]
    if width > 4 or ambiguous:  # Large numbers in the first two columns may be times or ids.
        return {"time": times + ambiguous, "event": events}
    ids = [index for index in range(width) if index not in times[:1]][:2]
    candidates = {"user": ids, "item": ids[::-1], "time": times, "event": events}
    if times and times[0] < 2:
        return candidates
    numbers = [index for index in range(2, width) if cells.match_column(cells.NUMBER, samples[index])]
    return candidates | {"time": times + numbers[1:], "value": [i for i in numbers if i not in times]}


def _is_attribute(name: str, sample: Sequence[str]) -> bool:
    """Returns whether a column with a user-like name is an attribute, such as `client=web` or `member=1`."""
    is_generic = match_name("(member|client|account|playlist)(name)?|customer|visitor", normalize_name(name))
    return is_generic and not cells.match_column(r"(?![01]$)\D*\d.*", sample) and len(set(sample)) < 10


def _is_value(name: str, sample: Sequence[str], event_types: Sequence[str]) -> bool:
    """Returns whether the column has ratings, counts or labels."""
    pairs = zip(event_types, sample, strict=False)
    zero_types = [event_type for event_type, cell in pairs if cells.estimate_number(cell) == 0]
    has_all_zero_type = any(zero_types.count(x) == event_types.count(x) for x in set(zero_types))
    name, sample = normalize_name(name.rpartition(".")[2]), cells.drop_missing(sample)
    if match_name(f"{CLICK_PATTERN}|{LABEL_PATTERN}", name):  # Numbers above 5 are classes or ids.
        are_labels = [cell.lower() in cells.BOOLEANS or cells.estimate_number(cell) <= 5 for cell in sample]
        return bool(sample) and (cells.is_majority(are_labels) if "click" in name else all(are_labels))
    if (zero_types and name in ("quantity", "qty")) or (has_all_zero_type and len(set(event_types)) > 1):
        return False  # A view has the amount 0, but is a positive interaction.
    return not sample or cells.match_column(cells.NUMBER, sample)
