"""The result of a request."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxrec.data.vocabulary import Id, Vocabulary


@dataclass(frozen=True, slots=True)
class Recommendations:
    """A ranked list of items, best first.

    Attributes:
        items: Raw item ids. There are fewer than requested if there are too few candidates.
        scores: The score of each item. Scores are comparable only within one list.
        source: The name of the scoring model; "popularity" if the fitted model could not score the query.
        unknown: The inputs that were ignored because they are not in the training set: ids of the history,
            then context or feature values as "field=value", then ids of `allow`.
    """

    items: list[Id]
    scores: list[float]
    source: str
    unknown: list[Id]

    def __len__(self) -> int:
        return len(self.items)


def build_recommendations(
    vocabulary: Vocabulary,
    scores: np.ndarray,
    items: np.ndarray,
    sources: Iterable[str],
    unknown_inputs: Iterable[list[Id]],
    unknown_allowed: list[Id],
) -> Iterator[Recommendations]:
    """Yields one list per row of the [Q, k] `scores` and `items`, lazily to limit garbage collection."""
    lengths, ids = (scores > -np.inf).sum(axis=1).tolist(), vocabulary.ids.take(items, mode="clip")
    for length, row_ids, row_scores, source, unknown in zip(
        lengths, ids, scores, sources, unknown_inputs, strict=True
    ):
        if unknown_allowed:  # It may hold millions of ids, so it is shared where possible.
            unknown = unknown + unknown_allowed if unknown else unknown_allowed
        yield Recommendations(row_ids[:length].tolist(), row_scores[:length].tolist(), source, unknown)
