"""Rendle, Freudenthaler and Schmidt-Thieme, *Factorizing Personalized Markov Chains for Next-Basket
Recommendation*, WWW 2010, for baskets of one item, and with Adam instead of plain SGD.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrec.data.queries import Queries
from jaxrec.models.sequential.windowed import INIT_STDDEV, WindowModel, init_normal_tables
from jaxrec.ops.embedding import Lookups
from jaxrec.types import Params


@dataclass(frozen=True, kw_only=True)
class FMC(WindowModel):
    """A factorised Markov chain: scores are the last item's embedding times the next item's, trained with BPR."""

    name = "fmc"
    has_item_bias = False

    @property
    def recent(self) -> int:
        return 1

    def init(self, key: Array, user_count: int, item_count: int) -> Params:
        # With one table, a transition would score the same in both directions.
        item_table = item_count, self.dim, INIT_STDDEV
        return init_normal_tables(key, embedding=item_table, table=item_table)

    def reads(self, items: Array, users: Array) -> Lookups:
        return {"last": ("embedding", items[:, -1])}

    def query(self, params: Params, rows: dict[str, Array], seeds: Array | None, dtype: DTypeLike) -> Array:
        return rows["last"]


@dataclass(frozen=True, kw_only=True)
class FPMC(FMC):
    """FMC plus matrix factorisation: one product of [user, last item] with the next item's two vectors."""

    name = "fpmc"

    def init(self, key: Array, user_count: int, item_count: int) -> Params:
        users, embedding = (user_count, self.dim, INIT_STDDEV), (item_count, self.dim, INIT_STDDEV)
        table = item_count, 2 * self.dim, INIT_STDDEV
        return init_normal_tables(key, users=users, embedding=embedding, table=table)

    def reads(self, items: Array, users: Array) -> Lookups:
        return super().reads(items, users) | {"users": ("users", users)}

    def query(self, params: Params, rows: dict[str, Array], seeds: Array | None, dtype: DTypeLike) -> Array:
        return jnp.concatenate([rows["users"], rows["last"]], axis=1)

    def can_score(self, queries: Queries) -> np.ndarray:
        return super().can_score(queries) | (queries.users >= 0)
