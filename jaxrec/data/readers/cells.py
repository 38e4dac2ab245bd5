"""Classifying text cells, and samples of a column's cells, as numbers, times, lists or missing."""

import re
from collections.abc import Iterable, Sequence

Samples = Sequence[Sequence[str]]
"""The first cells of each column."""

SAMPLE_SIZE = 1000
MISSING_MARKERS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "(not set)"}
TOTAL_LABELS = ("total", "sum", "grand total")
BOOLEANS = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DAY = rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}|\d{{1,4}}[-/. ]{_MONTH}[-/. ]\d{{1,4}}|{_MONTH} \d\d?,? \d{{4}}"
GROUPED_NUMBER = r"\d{1,3}([,. \xa0]\d{3}){2,}"  # Two separators can only be thousands separators.
AMBIGUOUS_NUMBER = r"-?[1-9]\d?\d?\.\d{3}"  # An integer in many locales.
NUMBER = rf"[-+\u2212]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?|{GROUPED_NUMBER}"
DATE = rf"(?:[a-z]+, )?(?:{_DAY})(?:[ T,].{{0,40}})?|.{{0,30}} \d\d:\d\d:\d\d.{{0,30}}"
COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d([0-5]\d([0-5]\d(\d{3})?)?)?)?"
TIME_OF_DAY = r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?"
LIST = r"\[.*\]"
EVENT_TYPE = (
    r"pv|fav|like|dislike|buy|(play|watch|skip|return|remove|rate|share|listen)(s|e?d)?|"
    r"([\w ]*[ _]|page)?(view|click|cart|purchas|order|transaction|refund|impression|wishlist)[\w ]*"
)
_NUMBER = re.compile(NUMBER, re.IGNORECASE)


def has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def estimate_number(cell: str) -> float:
    """Returns the value of `cell`, or NaN. A single comma is assumed to be a decimal separator."""
    if not is_number(cell):
        return float("nan")
    is_grouped = not cell.isdecimal() and re.fullmatch(GROUPED_NUMBER, cell)
    return float(re.sub(r"\D", "", cell) if is_grouped else cell.replace(",", ".").replace("\u2212", "-"))


def drop_missing(column: Iterable[str]) -> list[str]:
    return [cell for cell in column if cell.lower() not in MISSING_MARKERS]


def is_majority(flags: Iterable[object]) -> bool:
    flags = list(map(bool, flags))
    return flags.count(True) > len(flags) / 2


def match_column(pattern: str, column: Iterable[str]) -> bool:
    """Returns whether `pattern` matches most of up to 200 non-missing cells.

    A few invalid cells must not change a column's type. They are reported later, with their line numbers.
    """
    cells = drop_missing(column)
    return is_majority(map(re.compile(pattern, re.IGNORECASE).fullmatch, cells[:: len(cells) // 200 + 1]))


def are_unix_times(column: Iterable[str], minimum: float = 3e8, maximum: float = 4e9) -> bool:
    """Returns whether most cells are Unix times in any unit, by default from 1979 to 2096."""
    numbers = map(estimate_number, drop_missing(column)[:200])
    return is_majority(any(minimum < x / 1000**power < maximum for power in range(4)) for x in numbers)


def are_times(column: Sequence[str]) -> bool:
    return match_column(f"{DATE}|{COMPACT_DATE}", column) or are_unix_times(column)
