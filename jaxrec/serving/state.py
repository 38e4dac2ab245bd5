"""The data of a fitted recommender."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from jaxrec.data.features import Features, SideTable
from jaxrec.data.interactions import Interactions
from jaxrec.data.provenance import EventSubset
from jaxrec.data.queries import Seen
from jaxrec.data.readers.side_tables.features import read_side_table
from jaxrec.data.readers.side_tables.item_sources import ItemSources
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.errors import InputError
from jaxrec.models.base import Model
from jaxrec.models.protocols import ColdStartItems
from jaxrec.types import Params


@dataclass(frozen=True, eq=False)
class RecommenderState:
    """Everything that a `Recommender` saves.

    Attributes:
        model: The model, with all options resolved.
        params: The parameters, whose tables are indexed by `users` and `items`.
        users: The users of the training set.
        items: The items of the training set, which are the candidates.
        item_counts: [I] number of training events of each item.
        histories: The stored history of each user. It may include events outside the training set.
        seen: The default of the `seen` argument of requests.
        record: JSON metadata of the training run.
        training: The events that the parameters were fitted to, which `evaluate` never uses as targets.
        in_test: Boolean mask of the events of `histories` that were the test set.
        fingerprint: The fingerprint of the training set.
        side_information: The feature vocabulary of each kind of side information that the model uses. Only the
            table "user_features" has rows.
    """

    model: Model
    params: Params
    users: Vocabulary
    items: Vocabulary
    item_counts: np.ndarray
    histories: Interactions
    seen: Seen
    record: dict[str, Any] = field(default_factory=dict)
    training: tuple[EventSubset, ...] = ()
    in_test: np.ndarray | None = None
    fingerprint: str = ""
    side_information: Mapping[str, SideTable] = field(default_factory=dict)

    @classmethod
    def from_training_set(cls, model: Model, params: Params, train: Interactions, seen: Seen) -> Self:
        """Returns the state of the resolved `model`, whose `params` were fitted to `train`."""
        view = model.select_training_data(train)
        no_ids, features = Vocabulary.from_ids(()), train.side_information
        tables = {kind: SideTable(no_ids, features[kind][:0]) for kind in model.side_information}
        if "user_features" in tables and train.user_features:
            tables["user_features"] = train.user_features
        state = cls(model, params, train.users, view.items, view.item_counts, train, seen)
        training = (EventSubset(train),)
        return replace(state, training=training, fingerprint=train.fingerprint, side_information=tables)

    def add_user_features(self, source: Any, encoding: str | None) -> Self:
        """Returns a copy in which the table `source` adds or replaces users' features."""
        table = read_side_table(
            source, "user", self.histories.users, encoding, like=self._get_features("user")
        )
        merged = self.side_information["user_features"].merge_rows(table)
        return replace(self, side_information={**self.side_information, "user_features": merged})

    def add_items(
        self,
        source: Any,
        encoding: str | None,
        embeddings: Any = None,
        text_model: str | os.PathLike | None = None,
    ) -> Self:
        """Returns a copy with the new items that have a known feature or text in `source`, or `embeddings`."""
        sources = ItemSources(source, embeddings, text_model=text_model)
        if not sources.has_table:
            return self
        table = sources.read_table(self.items, encoding, like=self._get_features("item"))
        if not isinstance(self.model, ColdStartItems):
            raise InputError(f"{self.model.name} cannot score new items from their features.")
        new_items = table.ids[table.has_features(table.ids) & (self.items.find(table.ids.ids) < 0)]
        return replace(
            self,
            params=self.model.with_new_items(self.params, table.lookup_features(new_items), len(self.items)),
            items=self.items.union(new_items),
            item_counts=np.pad(self.item_counts, (0, len(new_items))),
            fingerprint="",
        )

    def _get_features(self, role: str) -> Features:
        if (known := self.side_information.get(f"{role}_features")) is None:
            raise InputError(f"This model reads no {role} features. Train it with `{role}_features=`.")
        return known.features
