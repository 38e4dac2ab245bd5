"""Side information as rows of named features: of events (their context), of items and of users."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field as dataclass_field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from scipy import sparse

from jaxrec.data.pairs import get_ragged_rows
from jaxrec.data.ragged import Ragged
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError

FieldKind = Literal["category", "number", "text", "vector"]
DENSE_KINDS = ("text", "vector")
"""The kinds of field that give a dense vector. All text fields of a row share one."""


@dataclass(frozen=True, eq=False)
class Features:
    """Sparse feature rows. A category is a feature such as "genre=Drama" with the value 1; a number has its own.

    Attributes:
        fields: The kind of each source column.
        names: The name of each column of `matrix`.
        matrix: float32 [rows, names].
        vectors: float32 [rows, width] for each of the `DENSE_KINDS` in `fields`. A row of zeros is missing.
        text_model: The sentence encoder that computed `vectors["text"]`.
    """

    ARRAY_NAMES = ("data", "indices", "indptr", *DENSE_KINDS, "text_model")

    fields: Mapping[str, FieldKind]
    names: Vocabulary
    matrix: sparse.csr_array
    vectors: Mapping[str, np.ndarray] = dataclass_field(default_factory=dict)
    text_model: str | None = None

    @classmethod
    def from_vectors(cls, fields: Sequence[str], kind: FieldKind, vectors: np.ndarray) -> Self:
        """Creates features that are only the [rows, width] `vectors` of the `fields` of one dense `kind`."""
        matrix = sparse.csr_array((len(vectors), 0), dtype=np.float32)
        return cls(dict.fromkeys(fields, kind), Vocabulary.from_ids(()), matrix, {kind: vectors})

    @classmethod
    def stack_columns(cls, parts: Sequence[Self]) -> Self:
        """Concatenates the columns of `parts`, sorted by name."""
        fields = {field: kind for part in parts for field, kind in part.fields.items()}
        names = Vocabulary(np.concatenate([part.names.ids for part in parts]))
        matrix = sparse.hstack([part.matrix for part in parts], format="csr")
        vectors = {kind: array for part in parts for kind, array in part.vectors.items()}
        stacked = cls(
            fields,
            names,
            matrix,
            vectors,
            next((x.text_model for x in reversed(parts) if x.text_model), None),
        )
        return stacked.reindex(Vocabulary.from_ids(sorted(set(names.ids))))

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return replace(self, matrix=self.matrix[rows], vectors={k: x[rows] for k, x in self.vectors.items()})

    @property
    def columns(self) -> list[str]:
        """The column specifications that read the same fields from another file."""
        return [f"{field}:{kind}" for field, kind in self.fields.items()]

    @property
    def rows(self) -> Ragged:
        """The features of each row, as indices into `names`."""
        return get_ragged_rows(self.matrix)

    @property
    def is_nonempty(self) -> np.ndarray:
        """A Boolean mask of the rows that have a feature or a vector."""
        return np.any([self.rows.lengths > 0, *(x.any(axis=1) for x in self.vectors.values())], axis=0)

    @property
    def counts(self) -> np.ndarray:
        """The number of rows that have each feature."""
        return np.bincount(self.matrix.indices, minlength=len(self.names))

    @cached_property
    def field_indices(self) -> np.ndarray:
        """The index in `fields` of each feature's source column."""
        field_indices = np.empty(len(self.names), np.int32)
        text = np.strings.add(self.names.ids.astype(np.dtypes.StringDType()), "=")
        for index, field in sorted(enumerate(self.fields), key=lambda entry: len(entry[1])):
            field_indices[np.strings.startswith(text, f"{field}=")] = index
        return field_indices

    @cached_property
    def width(self) -> int:
        """The maximum number of features in a row, and at least 1."""
        return int(self.rows.lengths.max(initial=1))

    @property
    def scales(self) -> np.ndarray:
        """The root mean square of each feature's values: 1 for a category. Models divide by it."""
        squares = np.bincount(self.matrix.indices, np.float64(self.matrix.data) ** 2, len(self.names))
        return np.sqrt(np.where(squares > 0, squares / np.maximum(self.counts, 1), 1)).astype(np.float32)

    def describe_fields(self) -> str:
        """Returns a readable description of how each field was encoded."""
        sizes = np.bincount(self.field_indices, minlength=len(self.fields))

        def describe_field(kind: FieldKind, size: int) -> str:
            if kind in self.vectors:
                return f"{kind}, {self.vectors[kind].shape[1]:,} dimensions"
            return "nothing shared" if not size else kind if kind == "number" else f"{size:,} categories"

        fields = zip(self.fields.items(), sizes, strict=True)
        return ", ".join(f"{field} ({describe_field(kind, size)})" for (field, kind), size in fields)

    def compute_signatures(self) -> np.ndarray:
        """Returns a float64 hash of each row: a fixed random projection, equal only for equal rows."""
        return self.matrix @ np.random.default_rng(0).random(len(self.names))

    def reindex(self, names: Vocabulary) -> Self:
        """Returns the same rows over the features `names`. Other features are dropped."""
        matrix = self.matrix @ build_selection_matrix(names.find(self.names.ids), len(names))
        matrix.sort_indices()
        return replace(self, names=names, matrix=matrix)

    def conform(self, parts: Sequence[Self], row_count: int) -> Self:
        """Returns the `row_count` rows of `parts` with these fields and names. What `parts` lack is empty."""
        empty = self.take(np.full(row_count, -1)).reindex(Vocabulary.from_ids(()))
        stacked = self.stack_columns([empty, *parts]).reindex(self.names)
        for kind, vectors in stacked.vectors.items():
            self.check_vector_width(kind, vectors)
        return replace(stacked, fields=self.fields)

    def check_vector_width(self, kind: str, vectors: np.ndarray) -> None:
        """Raises an `InputError` unless `vectors` are as wide as these vectors of `kind`."""
        if (width := vectors.shape[1]) != (expected := self.vectors[kind].shape[1]):
            source = "`text_model`" if kind == "text" else "`item_embeddings`"
            raise InputError(f"The vectors of {source} have {width} dimensions; the model's have {expected}.")

    def drop_rare_features(self, min_row_count: int) -> Self:
        """Keeps only the features that at least `min_row_count` rows have."""
        return self.reindex(self.names[self.counts >= min_row_count])

    def take(self, rows: np.ndarray) -> Self:
        """Returns the given `rows`. The index -1 gives an empty row."""
        selection = build_selection_matrix(rows, len(self))
        vectors = {kind: selection @ array for kind, array in self.vectors.items()}
        return replace(self, matrix=(selection @ self.matrix).sorted_indices(), vectors=vectors)

    def union_by_group(self, groups: np.ndarray) -> Self:
        """Returns one row per group, numbered from 0, with the union of the categories of its rows."""
        sums = build_selection_matrix(groups, groups.max() + 1).T @ self.matrix
        return replace(self, matrix=sums.tocsr().sign())

    def check_same_fields(self, other: "Features | None") -> "Features":
        """Returns `other` if it has these fields with the same kinds, and otherwise raises an `InputError`."""
        if other is None or not self.fields.items() <= other.fields.items():
            raise InputError(
                f"Training had context, so read this data with it too: `context={self.columns}`."
            )
        return other

    def concatenate(self, other: "Features | None") -> Self:
        """Appends the rows of `other`, which must have these fields, over the union of both feature sets."""
        other = self.check_same_fields(other)
        names = Vocabulary.from_ids(sorted({*self.names.ids, *other.names.ids}))
        matrix = sparse.vstack([part.reindex(names).matrix for part in (self, other)], format="csr")
        return replace(self, names=names, matrix=matrix)

    def to_padded(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [..., width] feature indices and values of [...] `rows`, padded with -1 and 0."""
        selected = self.rows.take(rows.ravel())
        values = replace(selected, values=self.matrix.data).to_padded(self.width, 0)
        indices = selected.to_padded(self.width).astype(np.int32)
        return indices.reshape(*rows.shape, -1), values.reshape(*rows.shape, -1)

    def decode_rows(self, rows: slice) -> dict[str, list[list[Any]]]:
        """Returns each field's values in each of `rows`, in the form that a request uses."""
        part = self[rows]
        cells: dict[str, list[list[Any]]] = {field: [[] for _ in range(len(part))] for field in self.fields}
        entries = part.rows.compute_row_ids(), part.matrix.indices, part.matrix.data
        for row, index, value in zip(*entries, strict=True):
            field, name = list(self.fields)[self.field_indices[index]], self.names.ids[index]
            cells[field][row].append(value if self.fields[field] == "number" else name[len(field) + 1 :])
        return cells

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays that `from_arrays` takes, under those of `ARRAY_NAMES` that apply."""
        matrix = self.matrix
        arrays = {"data": matrix.data, "indices": np.int32(matrix.indices), "indptr": np.int64(matrix.indptr)}
        arrays |= {kind: self.vectors[kind] for kind in sorted(self.vectors)}
        return arrays if self.text_model is None else arrays | {"text_model": np.array(self.text_model)}

    @classmethod
    def from_arrays(
        cls,
        fields: Mapping[str, FieldKind],
        names: Vocabulary,
        data: Any,
        indices: Any,
        indptr: Any,
        text_model: Any = None,
        **vectors: np.ndarray,
    ) -> Self:
        """Creates features from the arrays of a CSR matrix, and any dense vectors."""
        matrix = sparse.csr_array((data, indices, indptr), (len(indptr) - 1, len(names)))
        return cls(fields, names, matrix, vectors, None if text_model is None else str(text_model))


@dataclass(frozen=True, eq=False)
class SideTable:
    """One row of features for each of `ids`. Splits do not filter it: it reveals no held-out event."""

    ids: Vocabulary
    features: Features

    def lookup_features(self, ids: Vocabulary) -> Features:
        """Returns one row for each of `ids`, which is empty for an id that the table lacks."""
        return self.features.take(self.ids.find(ids.ids))

    def has_features(self, ids: Vocabulary) -> np.ndarray:
        """Returns a Boolean mask of the `ids` that have a feature or a vector."""
        return np.append(self.features.is_nonempty, False)[self.ids.find(ids.ids)]

    def join_columns(self, other: "SideTable") -> Self:
        """Returns the fields of both tables, for the ids of either."""
        ids = self.ids.union(other.ids)
        return type(self)(ids, Features.stack_columns([x.lookup_features(ids) for x in (self, other)]))

    def merge_rows(self, other: "SideTable") -> Self:
        """Adds or replaces rows with those of `other`, which must have the same features."""
        ids = self.ids.union(other.ids)
        other_rows = other.ids.find(ids.ids)
        rows = np.where(other_rows < 0, np.arange(len(ids)), len(self.ids) + other_rows)
        matrix = sparse.vstack([self.features.matrix, other.features.matrix], format="csr")[rows]
        return type(self)(ids, replace(self.features, matrix=matrix))

    def inherit_vectors(self, earlier: "SideTable | None") -> Self:
        """Returns this table completed from the `earlier` table that it replaces.

        An id keeps its earlier vector if it has none here. A table of only `item_embeddings` replaces no features.
        """
        if earlier is None or not (earlier.features.vectors or self.features.vectors):
            return self
        ids = self.ids.union(earlier.ids)
        old, new = earlier.lookup_features(ids), self.lookup_features(ids)
        for kind in new.vectors.keys() & old.vectors.keys():
            old.check_vector_width(kind, vectors := new.vectors[kind])
            if kind != "text" or new.text_model == old.text_model:
                np.copyto(vectors, old.vectors[kind], where=~vectors.any(axis=1, keepdims=True))
        if set(new.fields.values()) != {"vector"}:
            dense_fields = {field: kind for field, kind in old.fields.items() if kind in old.vectors}
            old = replace(old.reindex(Vocabulary.from_ids(())), fields=dense_fields)
        return type(self)(ids, Features.stack_columns([old, new]))

    def restrict(self, ids: Vocabulary) -> Self:
        """Returns the table of `ids`, without the features that none of them has."""
        return type(self)(ids, self.lookup_features(ids).drop_rare_features(1))


def build_selection_matrix(indices: np.ndarray, column_count: int) -> sparse.csr_array:
    """Returns the [N, column_count] one-hot matrix of `indices`. The index -1 gives an empty row."""
    is_valid = indices >= 0
    entries = np.ones(is_valid.sum(), np.float32), indices[is_valid], np.append(0, np.cumsum(is_valid))
    return sparse.csr_array(entries, shape=(len(indices), column_count))
