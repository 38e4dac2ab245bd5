"""Selecting the column of event times among a table's date and time columns."""

import re
from collections.abc import Mapping, Sequence

from jaxrec.data.readers import cells
from jaxrec.data.readers.cells import Samples
from jaxrec.data.readers.columns.names import DATE_NAMES, ID_SUFFIX, ITEM_NOUN, TIME_NAMES, normalize_name

_TIME_WORDS = r"(?i:edat$|time|when|date|epoch|unix)|(\b|_|(?<=[a-z])(?=[A-Z]))(?i:ts|t|dt|at|day)(\b|_)"
_NON_EVENT_TIMES = "release|launch|birth|publi|regist|signup|joined|duration|length|runtime"
_SECONDARY_TIMES = "ingest|load|etl|export|extract|snapshot|sync|insert|updat|modif|ship|deliver|expir"
_ATTRIBUTE_PREFIXES = {"user": "user|account|customer|member|last|first", "item": ITEM_NOUN}


def find_time_candidates(named_indices: list[int], names: Sequence[str], samples: Samples) -> list[int]:
    """Returns `named_indices` and then the other columns of times, except those such as a release date."""
    indices = named_indices + [index for index, name in enumerate(names) if _is_time(name, samples[index])]
    return [i for i in dict.fromkeys(indices) if not re.search(_NON_EVENT_TIMES, names[i].lower())]


def _is_time(name: str, sample: Sequence[str]) -> bool:
    if re.search(_TIME_WORDS, name):
        return "timestamp" in name.lower() or cells.are_times(sample)
    if cells.match_column(cells.DATE, sample):
        return True
    if re.search(f"({ID_SUFFIX}|code|phone|isbn|count|size|byte|price|view)s?$", normalize_name(name)):
        return False
    return cells.match_column(cells.COMPACT_DATE, sample) or cells.are_unix_times(sample, 1.2e9, 2e9)


def rank_time_candidates(
    indices: list[int], names: Sequence[str], samples: Samples, roles: Mapping[str, int]
) -> list[int]:
    """Sorts `indices` stably, the finest column that varies within users and within items first."""
    ids = {role: samples[roles[role]] for role in _ATTRIBUTE_PREFIXES if role in roles}
    pair_count, sort_keys = len(set(zip(*ids.values(), strict=True))), {}
    for index in indices:
        name, sample = names[index], cells.drop_missing(samples[index])
        # The number of user-item pairs that show the column to be an attribute of the user, or of the item.
        evidence = dict.fromkeys(_ATTRIBUTE_PREFIXES, 0)
        for role, keys in ids.items():
            if len(set(zip(keys, samples[index], strict=True))) == len(set(keys)) and len(set(sample)) > 1:
                evidence[role] = pair_count - len(set(keys))
        is_attribute = any(evidence[role] and re.match(_ATTRIBUTE_PREFIXES[role], name) for role in ids)
        if is_attribute or (evidence["item"] >= 20 and (name == "createdat" or name not in TIME_NAMES)):
            continue
        if cells.are_times(sample):
            coarseness = 0 if _has_time_of_day(sample) else 2
        else:
            coarseness = 0 if name == "timestamp" or cells.match_column(cells.TIME_OF_DAY, sample) else 1
        is_sparse, is_constant = 2 * len(sample) < len(samples[index]), len(set(sample)) == 1
        is_secondary = bool(re.search(_SECONDARY_TIMES, name))
        is_per_item, is_per_user = evidence["item"] > 1, evidence["user"] > 0
        sort_keys[index] = is_sparse, is_per_item, is_secondary, is_constant, is_per_user, coarseness
    return sorted(sort_keys, key=sort_keys.__getitem__)


def pair_date_and_time(
    roles: Mapping[str, int], names: Sequence[str], samples: Samples, time_format: str | None
) -> dict[str, int]:
    """Returns updates to `roles` if the time column and an unused one hold a date and a time of day."""
    sample = samples[roles["time"]]
    unused = [i for i in range(len(names)) if i not in roles.values()]
    unused = [i for i in unused if not re.search(_NON_EVENT_TIMES, names[i])]
    is_offset = cells.match_column(cells.NUMBER, sample) and not cells.are_times(sample)
    if is_time_of_day_format(time_format) or is_offset or cells.match_column(cells.TIME_OF_DAY, sample):
        dates = [i for i in unused if names[i] in DATE_NAMES or cells.match_column(cells.DATE, samples[i])]
        return {"date": dates[0]} if dates else {}
    if _has_time_of_day(sample) or cells.are_unix_times(sample):
        return {}
    times = [i for i in unused if cells.match_column(cells.TIME_OF_DAY, samples[i])]
    times += [i for i in unused if names[i] in ("hour", "hourmin") and cells.match_column(r"\d+", samples[i])]
    return {"time": times[0], "date": roles["time"]} if times else {}


def is_time_of_day_format(time_format: str | None) -> bool:
    """Returns whether `time_format` is a `strptime` pattern without a date."""
    return time_format is not None and "%" in time_format and not re.search("%-?[dejmbByYcx]", time_format)


def _has_time_of_day(sample: Sequence[str]) -> bool:
    if cells.match_column(cells.COMPACT_DATE, sample):
        return any(cell[8:].strip("0") for cell in sample)
    if cells.are_unix_times(sample):
        return any(cells.estimate_number(cell) % 86400 for cell in sample)
    return any(re.search(r":(?!00)|[ T](?!00|12:00(:00)? ?AM)\d\d?(:|$)", cell) for cell in sample)
