"""Conversions from published files to files that `read` accepts without options."""

import csv
import io
import pickle
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import IO, NoReturn

_MIN_MOVIE_RATINGS = 5


def normalize_line_endings(source: IO[bytes], target: IO[bytes]) -> None:
    target.writelines(line.replace(b"\r\n", b"\n") for line in source)


def prepend_header(source: IO[bytes], target: IO[bytes], *, header: str) -> None:
    target.write(f"{header}\n".encode())
    shutil.copyfileobj(source, target)


def convert_movielens_ratings(source: IO[bytes], target: IO[bytes]) -> None:
    """Converts `user::movie::rating::time` to 5-core histories, sorted by time and then by movie id.

    Every MovieLens user has at least 20 ratings and keeps over 5, so one filtering pass suffices.
    """
    histories = defaultdict(list)
    for line in source:
        user, movie, _, time = line.split(b"::")
        histories[int(user)].append((int(time), int(movie)))
    counts = Counter(movie for history in histories.values() for _, movie in history)
    for user_id, history in sorted(histories.items()):
        _write_history(target, user_id, (x for _, x in sorted(history) if counts[x] >= _MIN_MOVIE_RATINGS))


def convert_pickled_sessions(source: IO[bytes], target: IO[bytes]) -> None:
    """Converts a list of sessions to one line per session, numbered from 1."""
    for session_id, session in enumerate(_DataUnpickler(source).load(), 1):
        _write_history(target, session_id, session)


def convert_pickled_prefixes(source: IO[bytes], target: IO[bytes], *, first_id: int) -> None:
    """Converts SR-GNN's (prefixes, next items) to sessions. A session's prefixes shrink to length 1."""
    session_id, is_longest = first_id, True
    for prefix, next_item in zip(*_DataUnpickler(source).load(), strict=True):
        if is_longest:
            _write_history(target, session_id, [*prefix, next_item])
            session_id += 1
        is_longest = len(prefix) == 1


def convert_adjacency_matrix(source: IO[bytes], target: IO[bytes], *, user_count: int) -> None:
    """Converts LightGCN's square matrix over users and then items to each user's sorted items."""
    from scipy.sparse import load_npz  # It rejects pickles.

    for user, items in enumerate(load_npz(source).tocsr()[:user_count, user_count:].tolil().rows):
        _write_history(target, user, items)


def convert_lastfm_plays(source: IO[bytes], target: IO[bytes]) -> None:
    """Converts Last.fm 1K to `user,item,time`. Names have unbalanced quotes, so only tabs split fields."""
    text = io.TextIOWrapper(target, encoding="utf-8", newline="")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(("user", "item", "time"))
    for line in source:
        user, time, _, artist, track_id, track = line.decode(errors="replace").split("\t", 5)
        writer.writerow((user, track_id or " ".join(f"{artist} - {track}".split()), time))
    text.detach()


def _write_history(target: IO[bytes], user_id: int, items: Iterable[int]) -> None:
    target.write(f"{' '.join(map(str, (user_id, *items)))}\n".encode())


class _DataUnpickler(pickle.Unpickler):
    """Loads only built-in containers and numbers. A pickle can run code only through `find_class`."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"the pickle imports {module}.{name}, and only built-in data is loaded")
