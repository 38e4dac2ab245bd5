"""Joining the items' features, text and vectors into one table."""

import logging
import os
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jaxrec.data.features import Features, SideTable
from jaxrec.data.readers.side_tables.features import read_side_table
from jaxrec.data.readers.side_tables.keys import KeySpec
from jaxrec.data.readers.side_tables.vectors import VECTOR_FIELD, read_vector_table
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError

logger = logging.getLogger(__name__)


class ItemSources(NamedTuple):
    """The arguments `item_features`, `item_embeddings`, `item_text` and `text_model` of `read`."""

    features: Any = None
    embeddings: Any = None
    text_columns: Sequence[str | int] = ()
    text_model: str | os.PathLike | None = None

    @property
    def has_table(self) -> bool:
        return self.features is not None or self.embeddings is not None

    def check_text_arguments(self) -> None:
        if self.text_columns and self.features is None:
            raise InputError("`item_text` names columns of a table. Pass the table as `item_features=`.")
        if self.text_model is not None and not self.text_columns:
            raise InputError("`text_model` has nothing to embed. Name the columns with `item_text=`.")

    def read_table(
        self, items: Vocabulary, encoding: str | None, *, id_name: str = "", like: Features | None = None
    ) -> SideTable:
        """Reads and joins the tables. The arguments are those of `read_side_table`."""
        features, embeddings, tables = self.features, self.embeddings, []
        if like is not None:
            if list(like.fields) == [VECTOR_FIELD]:  # The model's only table may be passed as either.
                features, embeddings = None, features if embeddings is None else embeddings
            if embeddings is not None and "vector" not in like.vectors:
                raise InputError("This model was trained without `item_embeddings`, so it cannot read them.")
        if features is not None:
            text_model = self.text_model or (None if like is None else like.text_model)
            table = read_side_table(
                features,
                "item",
                items,
                encoding,
                id_name=id_name,
                like=like,
                text_columns=self.text_columns,
                text_model=text_model,
                skips_vectors=embeddings is not None,
            )
            tables.append(table)
        if embeddings is not None:
            tables.append(
                read_vector_table(embeddings, KeySpec("item", items, id_name), encoding, like is not None)
            )
        table = reduce(SideTable.join_columns, tables)
        if like is None:
            _report_missing_vectors(table, items)
            return table
        if embeddings is None and "vector" in like.vectors:
            logger.warning("The model reads item vectors, but the new items have no `item_embeddings`.")
        if features is None and len(like.fields) > 1:
            logger.warning("The model reads item features, but the new items have only `item_embeddings`.")
        return SideTable(table.ids, like.conform([table.features], len(table.ids)))


def _report_missing_vectors(table: SideTable, items: Vocabulary) -> None:
    for kind, vectors in table.features.vectors.items():
        if missing_count := (table.ids[np.flatnonzero(vectors.any(axis=1))].find(items.ids) < 0).sum():
            logger.warning("%s of the %s items have no %s.", f"{missing_count:,}", f"{len(items):,}", kind)
