"""Friendships between users and coordinates of items. Splits do not filter either."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from jaxrec.data.pairs import count_pairs
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError

EARTH_RADIUS = 6_371_009  # The mean radius, in metres.
MAX_NEIGHBOURS = 50_000_000


@dataclass(frozen=True, eq=False)
class Friends:
    """Links between users. Each of the int32 [N, 2] `rows` is a user and a friend, as indices into `ids`."""

    ids: Vocabulary
    rows: np.ndarray

    def build_adjacency(self, users: Vocabulary, mutual: bool = True) -> sparse.csr_array:
        """Returns the binary [U, U] adjacency matrix of `users`, without self-links; symmetric if `mutual`."""
        links = users.find(self.ids.ids)[self.rows]
        links = links[(links >= 0).all(axis=1) & (links[:, 0] != links[:, 1])]
        matrix = count_pairs(links[:, 0], links[:, 1], (len(users), len(users)))
        return (matrix + matrix.T if mutual else matrix).sign().tocsr()


@dataclass(frozen=True, eq=False)
class Coordinates:
    """Item locations. `rows` is the [N, 2] latitude and longitude of `ids`, in degrees."""

    ids: Vocabulary
    rows: np.ndarray

    def find_neighbours(self, items: Vocabulary, metres: float) -> sparse.csr_array:
        """Returns a binary [I, I] matrix of the other `items` within a great-circle distance of `metres`."""
        from scipy.spatial import KDTree

        table_rows = self.ids.find(items.ids)
        located_items = np.flatnonzero(table_rows >= 0)
        latitude, longitude = np.radians(self.rows[table_rows[located_items]]).T
        points = np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)
        # Chord length is monotonic in arc length, and has no discontinuity at the date line.
        tree, chord = KDTree(np.stack(points, axis=1)), 2 * np.sin(metres / EARTH_RADIUS / 2)
        sample_counts = tree.query_ball_point(tree.data[:: tree.n // 1000 + 1], chord, return_length=True)
        if tree.n and sample_counts.mean() * tree.n > MAX_NEIGHBOURS:
            raise InputError(
                f"Within {metres:g} m, items have over {MAX_NEIGHBOURS:,} neighbours. Lower `radius`."
            )
        first, second = located_items[tree.query_pairs(chord, output_type="ndarray")].T
        return count_pairs(np.append(first, second), np.append(second, first), (len(items), len(items)))
