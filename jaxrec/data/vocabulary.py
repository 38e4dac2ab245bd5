"""Mappings between raw ids and indices."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from itertools import repeat
from typing import Any, Self
from uuid import UUID

import numpy as np

from jaxrec.data.array_utils import CHUNK_SIZE, iter_slices, remap_values
from jaxrec.errors import InputError

Id = int | str

_BYTE_ESCAPES = {byte: f"\\x{byte:02X}" for byte in (*range(32), *b"\"'\\", *range(127, 256))}
_FLOAT_TEXT = re.compile(r"(-?\d+)\.0+")
_SCIENTIFIC_TEXT = re.compile(r"-?\d+(\.\d+)?[eE]\+?\d+")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Distinct ids, all integers or all text. Lookups accept `7` and `"7"` alike; `"007"` is another id."""

    ids: np.ndarray

    @classmethod
    def from_ids(cls, ids: Iterable[Id]) -> Self:
        """Creates a vocabulary of distinct `ids`, in the given order."""
        return cls(np.fromiter(ids, object))

    @classmethod
    def encode(cls, ids: Sequence[Any] | np.ndarray) -> tuple[Self, np.ndarray]:
        """Returns the sorted vocabulary of a column of `ids`, and the column as int32 indices into it."""
        if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":
            if len(ids) and are_ids_dense(int(ids.min()), int(ids.max()), len(ids)):
                ids, is_used = ids.astype(np.int32, copy=False), np.zeros(int(ids.max()) + 1, bool)
                is_used[ids] = True
                codes = is_used.cumsum(dtype=np.int32) - 1
                return cls(np.flatnonzero(is_used).astype(object)), remap_values(ids, codes)
            distinct, indices = np.unique(ids, return_inverse=True)
        else:
            ids = convert_ids(ids)
            id_codes: dict[Id | None, int] = {}
            indices = np.fromiter((id_codes.setdefault(raw_id, len(id_codes)) for raw_id in ids), np.int32)
            if None in id_codes or "" in id_codes:
                raise InputError("An id must be an integer or non-empty text, not None, NaN or ''.")
            if len(set(map(type, id_codes))) > 1:
                return cls.encode([str(raw_id) for raw_id in ids])
            distinct = np.fromiter(id_codes, object)
        return cls(distinct).sort_and_reindex(indices)

    def sort_and_reindex(self, indices: np.ndarray) -> tuple[Self, np.ndarray]:
        """Returns this vocabulary sorted, and `indices` renumbered to match.

        Shorter ids come first, so that integer ids and their text give the same model.
        """
        if self.ids.dtype.kind in "iu" and self.ids.min(initial=0) >= 0:
            order = np.argsort(self.ids)
        else:
            text = self.ids.astype(np.dtypes.StringDType())
            order = np.argsort(text, kind="stable")
            order = order[np.argsort(np.strings.str_len(text)[order], kind="stable")]
        codes = np.empty(len(order), np.int32)
        codes[order] = np.arange(len(order))
        return type(self)(self.ids[order].astype(object, copy=False)), remap_values(indices, codes)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(self.ids[indices])

    def __contains__(self, raw_id: object) -> bool:
        return str(raw_id) in self._index

    def find(self, ids: Iterable[Id]) -> np.ndarray:
        """Returns the index of each id by exact spelling, or -1. Use `find_requested` for the ids of a request."""
        if ids is self.ids:  # Avoids building the index for millions of users.
            return np.arange(len(self), dtype=np.int32)
        return np.fromiter(map(self._index.get, map(str, ids), repeat(-1)), np.int32)

    def find_requested(self, ids: Iterable[Any]) -> tuple[np.ndarray, list[Id]]:
        """Returns the index of each id after `convert_ids`, or -1; and the ids that got -1.

        An id without an exact match may differ in outer whitespace, the `.0` of a printed float, or escapes.
        """
        ids = convert_ids(ids)
        indices = self.find(ids)
        if None in self and None in ids:  # A missing id must not match the text "None".
            indices[[raw_id is None for raw_id in ids]] = -1
        for position in np.flatnonzero(indices < 0).tolist():
            raw_id = ids[position]
            has_one_spelling = type(raw_id) is not str or (raw_id.isascii() and raw_id.isalnum())
            if not has_one_spelling or (raw_id is not None and self._has_float_text):
                indices[position] = self._find_other_spelling(str(raw_id))
        return indices, [ids[position] for position in np.flatnonzero(indices < 0).tolist()]

    def _find_other_spelling(self, text: str) -> int:
        if (index := self._index.get(_escape_bytes(text.encode(errors="replace")))) is not None:
            return index
        text = text.strip()
        if text not in self._index and (match := _FLOAT_TEXT.fullmatch(text)):
            text = match[1]
        index = self._index.get(text, self._index.get(f"{text}.0", -1))
        if index < 0 and _SCIENTIFIC_TEXT.fullmatch(text) and self._is_numeric:
            raise InputError(
                f"The id {text!r} is in scientific notation, which loses digits. Write all of them."
            )
        return index

    def union(self, other: "Vocabulary") -> Self:
        """Appends the ids of `other` that are new. If the id types differ, all become text."""
        new_ids = other.ids[self.find(other.ids) < 0]
        ids = np.concatenate([self.ids, new_ids])
        if len(self) and len(new_ids) and type(ids[0]) is not type(ids[-1]):
            return self.from_ids(map(str, ids))
        return type(self)(ids)

    @cached_property
    def digest(self) -> bytes:
        """A SHA-256 digest of the ids in order, equal for integers and their text."""
        digest = hashlib.sha256()
        for chunk in iter_slices(len(self), CHUNK_SIZE):
            digest.update(json.dumps(list(map(str, self.ids[chunk]))).encode())
        return digest.digest()

    @cached_property
    def _index(self) -> dict[str, int]:
        return dict(zip(map(str, self.ids), range(len(self)), strict=True))

    @cached_property
    def _has_float_text(self) -> bool:
        return any(map(str.endswith, self._index, repeat(".0")))

    @cached_property
    def _is_numeric(self) -> bool:
        return all(map(str.isdecimal, self._index))

    def __reduce__(self) -> tuple:
        """Omits the cached index, which is larger than the ids."""
        return type(self), (self.ids,)


@dataclass(frozen=True, eq=False)
class Categorical:
    """A column of labels, as int32 `codes` that index `names`."""

    names: Vocabulary
    codes: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.names, self.codes[rows])

    def concatenate(self, other: "Categorical") -> Self:
        """Appends the rows of `other`, and its new labels."""
        names = self.names.union(other.names)
        return type(self)(names, np.concatenate([self.codes, names.find(other.names.ids)[other.codes]]))

    def count_labels(self) -> dict[str, int]:
        """Returns the number of rows of each label that occurs."""
        counts = zip(self.names.ids, np.bincount(self.codes).tolist(), strict=False)
        return {str(name): count for name, count in counts if count}


def are_ids_dense(minimum: int, maximum: int, count: int) -> bool:
    """Returns whether `count` integer ids in this range can index a table of that size, instead of hashing."""
    return 0 <= minimum <= maximum < count < 2**31


def convert_ids(values: Iterable[Any]) -> list[Any]:
    """Converts each value to an `Id`, or to None for None and NaN. Both reading and requests use it.

    Integral floats become integers. Bytes, UUIDs, decimals and dates become text. Any other type raises.
    """
    if not isinstance(values, list | tuple) and hasattr(values, "__array__"):
        array = np.asarray(values)
        if array.dtype.kind == "f" and np.all(_is_exact_integer(array)):
            array = array.astype(np.int64)
        # Other kinds would lose their precision or unit in `tolist`.
        values = array.tolist() if array.dtype.kind in "iuUO" else array
    values = list(values)
    return values if set(map(type, values)) <= {int, str} else list(map(_convert_id, values))


def _convert_id(value: Any) -> Id | None:
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give the name of an enum member.
    if isinstance(value, float | np.floating):
        if _is_exact_integer(value):
            return int(value)
        if not np.isnan(value):
            raise InputError(f"{value} is a float, not an exact id. Pass ids as integers or text.")
        return None
    if value is None:
        return None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return _escape_bytes(value)
    if isinstance(value, UUID | Decimal | date):
        return str(value)
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        return _convert_id(np.asarray(value)[()])
    raise InputError(
        f"An id must be an integer or non-empty text, not the {type(value).__name__} {repr(value)[:60]}. "
        "Pass ids as one flat list."
    )


def _escape_bytes(value: bytes) -> str:
    """Returns the text to which DuckDB, and so `read`, converts a binary cell."""
    return value.decode("latin-1").translate(_BYTE_ESCAPES)


def _is_exact_integer(floats: Any) -> Any:
    """Tests for integral floats below 2**53 (2**24 in float32), above which integers share a float."""
    if isinstance(floats, float):
        return floats.is_integer() and abs(floats) < 2**53
    return (np.floor(floats) == floats) & (np.abs(floats) < 2.0 ** (np.finfo(floats.dtype).nmant + 1))
