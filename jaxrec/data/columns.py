"""Per-event columns, as one mapping that is sliced, merged, batched and saved generically.

Each operation depends on a column's type and never on its name, so a new column needs no code here.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrec.data.array_utils import compute_offsets, map_in_threads, stable_argsort
from jaxrec.data.features import Features, FieldKind
from jaxrec.data.ragged import Ragged
from jaxrec.data.vocabulary import Categorical, Vocabulary
from jaxrec.errors import InputError

Column = np.ndarray | Categorical | Features
MISSING_TIME = np.iinfo(np.int64).min  # NumPy's NaT, among int64 nanoseconds.


class StoredColumns(NamedTuple):
    """Columns in serialisable form. The mappings may hold unrelated entries too.

    Attributes:
        arrays: The numeric data, for an `.npz` file.
        vocabularies: The labels or feature names of each `Categorical` or `Features` column.
        fields: The `fields` of each `Features` column, for JSON.
    """

    arrays: dict[str, np.ndarray]
    vocabularies: dict[str, Vocabulary]
    fields: dict[str, dict[str, FieldKind]]


class EventColumns(Mapping[str, Any]):
    """An immutable mapping from names to columns with one row per event. A column given as None is omitted."""

    def __init__(self, **columns: Column | None) -> None:
        self._columns = {name: column for name, column in columns.items() if column is not None}

    def __getitem__(self, name: str) -> Any:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def replace(self, **changes: Column | None) -> Self:
        """Returns a copy with columns added or replaced. None removes a column."""
        return type(self)(**self._columns | changes)

    def select(self, names: Iterable[str]) -> Self:
        """Returns those of the columns `names` that exist."""
        return type(self)(**{name: self.get(name) for name in names})

    def take(self, events: slice | np.ndarray) -> Self:
        """Indexes every column with a slice, an index array or a Boolean mask."""
        return type(self)(**{name: column[events] for name, column in self.items()})

    def sort_within_groups(self, groups: Ragged, keys: np.ndarray | None) -> Self:
        """Reorders N events so that each group's events are contiguous and stably sorted by `keys`.

        Arrays are gathered chunk by chunk in threads, without a permutation of all events.

        Args:
            groups: The event indices of each group.
            keys: [N] integer sort keys, or None to keep the order of `groups`.
        """
        offsets = compute_offsets(groups.lengths)
        arrays = {name: np.empty_like(x) for name, x in self.items() if isinstance(x, np.ndarray)}
        others = self.select(name for name in self if name not in arrays)
        permutation = np.empty(offsets[-1] if others else 0, np.int64)

        def sort_chunk(chunk: slice) -> None:
            indices, destination = groups[chunk].flatten(), slice(offsets[chunk.start], offsets[chunk.stop])
            if keys is not None:
                indices = indices[_argsort_within_groups(groups[chunk].compute_row_ids(), keys[indices])]
            for name, array in arrays.items():
                self[name].take(indices, axis=0, out=array[destination], mode="clip")
            if others:
                permutation[destination] = indices

        map_in_threads(sort_chunk, groups.iter_chunks())
        return self.replace(**arrays, **others.take(permutation))

    def drop_unused_features(self) -> Self:
        """Removes the features that no event has from each `Features` column."""
        pruned = {name: x.drop_rare_features(1) for name, x in self.items() if isinstance(x, Features)}
        return self.replace(**pruned)

    def concatenate(self, other: "EventColumns", event_count: int, other_event_count: int) -> Self:
        """Appends the events of `other`.

        A floating-point column that one side lacks is filled with NaN there. `other` must have every
        `Features` column of this mapping. Any other column is kept only if both sides have it.
        """
        columns: dict[str, Column] = {}
        for name, column in {**other, **self}.items():
            first, second = self.get(name), other.get(name)
            if isinstance(first, Features):
                columns[name] = first.concatenate(second)
            elif first is not None and second is not None:
                is_array = isinstance(first, np.ndarray)
                columns[name] = np.concatenate([first, second]) if is_array else first.concatenate(second)
            elif isinstance(column, np.ndarray) and column.dtype.kind == "f":
                padding = (event_count, 0) if first is None else (0, other_event_count)
                padding_by_axis = [padding] + [(0, 0)] * (column.ndim - 1)
                columns[name] = np.pad(column, padding_by_axis, constant_values=np.nan)
        return type(self)(**columns)

    def gather_padded(self, indices: np.ndarray) -> dict[str, Any]:
        """Returns the rows at [...] event `indices` as a pytree of dense arrays. The index -1 is padding.

        An array is padded with 0. A `Categorical` gives its codes, padded with -1. A `Features` column gives
        the [..., width] feature indices and values of `Features.to_padded`.
        """
        batch: dict[str, Any] = {}
        for name, column in self.items():
            if isinstance(column, Features):
                batch[name] = column.to_padded(indices)
            else:
                array, fill = (column.codes, -1) if isinstance(column, Categorical) else (column, 0)
                batch[name] = array[indices]
                batch[name][indices < 0] = fill
        return batch

    def to_arrays(self, prefix: str = "") -> StoredColumns:
        """Returns the columns in serialisable form, under keys that start with `prefix` and their name."""
        stored = StoredColumns({}, {}, {})
        for name, column in self.items():
            key = prefix + name
            if isinstance(column, Features):
                stored.vocabularies[key], stored.fields[key] = column.names, dict(column.fields)
                stored.arrays.update({f"{key}_{part}": array for part, array in column.to_arrays().items()})
            elif isinstance(column, Categorical):
                stored.vocabularies[key] = column.names
                # The narrowest signed type: one byte per event for up to 127 labels.
                stored.arrays[key] = column.codes.astype(np.min_scalar_type(-len(column.names) - 1))
            else:
                stored.arrays[key] = column
        return stored

    @classmethod
    def from_arrays(cls, names: Iterable[str], stored: StoredColumns, prefix: str = "") -> Self:
        """Inverts `to_arrays` for those of the columns `names` that `stored` holds."""

        def load_column(key: str) -> Column | None:
            if key in stored.fields:
                keys = {part: f"{key}_{part}" for part in Features.ARRAY_NAMES}
                parts = {part: stored.arrays[name] for part, name in keys.items() if name in stored.arrays}
                return Features.from_arrays(stored.fields[key], stored.vocabularies[key], **parts)
            if key in stored.vocabularies:
                return Categorical(stored.vocabularies[key], stored.arrays[key].astype(np.int32))
            return stored.arrays.get(key)

        return cls(**{name: load_column(prefix + name) for name in names})


def fill_missing_times(times: np.ndarray | None, count: int) -> np.ndarray:
    """Returns `times`, or `count` missing times if it is None."""
    return np.broadcast_to(np.int64(MISSING_TIME), count) if times is None else times


def convert_values(numbers: Iterable[Any]) -> np.ndarray:
    """Converts ratings or counts to a float32 column. A missing value becomes NaN."""
    try:
        values = np.fromiter(numbers, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"Ratings and counts must be numbers: {error}.") from None
    if np.isinf(values).any():
        raise InputError("Ratings and counts must be finite.")
    return values


def _argsort_within_groups(group_ids: np.ndarray, keys: np.ndarray) -> np.ndarray | slice:
    """Returns an index that stably sorts `keys` within each group. `group_ids` must be sorted."""
    if np.all((keys[1:] >= keys[:-1]) | (group_ids[1:] > group_ids[:-1])):
        return slice(None)
    order = stable_argsort(keys)
    return order[stable_argsort(group_ids[order])]
