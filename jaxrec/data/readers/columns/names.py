"""The conventional column names of each role. All are normalized, and listed in order of precedence."""

import re


def normalize_name(name: str) -> str:
    """Returns `userid` for `User ID`, `userId` and RecBole's `user_id:token`."""
    return re.sub(r":(token|float)(_seq)?$|\(.*\)$|[\W_]", "", name.strip().lower())


def match_name(pattern: str, name: str) -> bool:
    """Returns whether `pattern` matches all of `name`. Compiling every literal name would be slow."""
    return name == pattern if pattern.isalnum() else bool(re.fullmatch(pattern, name))


def _add_id_suffixes(stems: str) -> list[str]:
    return [stem + suffix for stem in stems.split() for suffix in ("id", "", "idx", "key", "code", "name")]


_SESSIONS = _add_id_suffixes("session usersession")
_USERS = _add_id_suffixes("user visitor customer reviewer member client account playlist")
_USERS += ["sid", "uid", "users"]
_ITEMS = _add_id_suffixes("item movie product track song article book game video anime recipe business")
_ITEMS += _add_id_suffixes("venue poi app content film stock sku asin parentasin isbn iid aid items")
_ARTISTS = _add_id_suffixes("artist")
_RATINGS = ["rating", "overall", "stars", "weight", "count", "cnt", "plays", "playcount"]
DATE_NAMES = ["eventdate", "date", "orderdate", "purchasedate", "tdat"]
TIME_NAMES = ["timestamp", "time", "datetime", "ts", "eventtime", "eventtimestamp", "unixtime"]
TIME_NAMES += ["unixreviewtime", "timeframe", "createdat", "invoicedate", *DATE_NAMES]
ID_NAMES = {"user": _SESSIONS + _USERS, "item": _ITEMS + _ARTISTS}
HEADER_NAMES = ID_NAMES | {"time": TIME_NAMES, "value": [*_RATINGS, "score", "value"]}
"""The literal names that identify a header row."""

ID_SUFFIX = "(id|uuid|guid|uri|hash|key|no|number)"
ITEM_NOUN = "(item|product|movie|track|song|article|video|recording|episode|news|listing|sku)"
CLICK_PATTERN = "(is|was|has)?click(ed)?"
LABEL_PATTERN = (
    "label|(is)?(liked?|recommended)|target|reward|relevance|votedup|feedback|vote|thumbs(up)?|interaction"
)
_PREFIX = "(?!prev|next|last|first|num|parent).*"
ROLE_PATTERNS = {
    "session": [*_SESSIONS, f"{_PREFIX}session{ID_SUFFIX}", f"visit{ID_SUFFIX}"],
    "user": [
        *_USERS,
        f"(user|customer|visitor)(pseudo|unique)?{ID_SUFFIX}",
        f"(anonymous|distinct){ID_SUFFIX}",
    ],
    "fallback_user": [
        f".*(user|customer|visitor){ID_SUFFIX}",
        f"(query|basket|order|transaction|invoice|buyer){ID_SUFFIX}",
    ],
    "item": [
        *(*_ITEMS, f"{_PREFIX}{ITEM_NOUN}s?{ID_SUFFIX}", f"{_PREFIX}{ITEM_NOUN}s?(name|title|url)"),
        *(f"{ITEM_NOUN}(s|ids|(id)?(list|seq|sequence))|sequence", "title", *_ARTISTS),
    ],
    "time": TIME_NAMES,
    "value": [
        *(*_RATINGS, "(book|movie|user|my|star|review)rating|ratings", CLICK_PATTERN, "score", "value"),
        *(LABEL_PATTERN, "(listen|click|view|purchase)count|clicks", "quantity|qty"),
    ],
    "event": [
        *("event(type|name|action)", "event", "(action|behaviou?r|interaction|activity|feedback)(type|name)"),
        *("behaviou?r", "action|interaction|activity", "type", "feedback|reaction|vote|swipe"),
        *("(order|transaction|payment|purchase)(type|status|state)", "status"),
    ],
}
"""Regular expressions for the candidate columns of each role."""
