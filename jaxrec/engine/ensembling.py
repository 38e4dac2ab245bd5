"""Combines fitted recommenders into an ensemble, and splits an ensemble into its members."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from jaxrec.data.features import SideTable
from jaxrec.data.holdout import Holdout
from jaxrec.data.interactions import Interactions
from jaxrec.data.merge import merge
from jaxrec.data.provenance import find_trained_events
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.engine.blend_weights import fit_ranking_weights, fit_rating_weights
from jaxrec.errors import InputError
from jaxrec.evaluation import evaluate, resolve_validation_metric
from jaxrec.evaluation.metrics import RATING_METRICS
from jaxrec.models.ensemble import Ensemble
from jaxrec.models.ensemble.member import MODEL_PARAMS, build_index_maps, join_member_params
from jaxrec.serving.recommender import Recommender
from jaxrec.types import Params

_COUNT_KEYS = ("epochs", "best_epoch", "resumed_at")
_SECONDS_KEYS = ("train_seconds", "compile_seconds", "validation_seconds")


def blend(
    members: Sequence[Recommender],
    validation: Holdout | None = None,
    *,
    weights: Sequence[float] | None = None,
    metric: str | None = None,
) -> Recommender:
    """Combines fitted models by a weighted sum of their scores.

    A query that some members cannot score goes to the others in order of weight, as in `chain`.

    Args:
        members: Fitted models. Either all or none of them must predict ratings.
        validation: The holdout to fit the weights on. No member may have been trained on its events.
        weights: One weight per member, instead of fitted ones. With neither argument, the weights are equal.
        metric: The metric to fit the weights for, by default "ndcg@10". Ratings are fitted by least squares.

    Returns:
        A recommender that knows the users and items of all members.
    """
    ensemble = _join_members(members, weights=weights)
    if validation is None:
        return ensemble
    if not isinstance(validation, Holdout):
        raise InputError(
            f"validation must be a Holdout; got {type(validation).__name__}. "
            "Example: blend([first, second], split.validation)."
        )
    if any(find_trained_events(member.contents.training, validation).any() for member in members):
        raise InputError(
            "A member was trained on the validation events. Blend models that were fitted to split.train."
        )
    if weights is None:
        parsed_metric = resolve_validation_metric(metric, ensemble.model, validation)[1]
        if parsed_metric.kind in RATING_METRICS:
            fitted_weights = fit_rating_weights(members, validation)
        else:
            fitted_weights = fit_ranking_weights(ensemble, validation, parsed_metric)
        ensemble = _join_members(members, weights=fitted_weights.round(3).tolist())
    return _record_validation_score(ensemble, validation, metric)


def chain(members: Sequence[Recommender]) -> Recommender:
    """Combines fitted models into a fallback chain.

    Args:
        members: Fitted models, in order of priority.

    Returns:
        A recommender in which the first member that knows a query's user or one of its items scores the query.
        Popularity scores the remaining queries.
    """
    return _join_members(members, mode="chain")


def build_ensemble(
    model: Ensemble,
    members: Sequence[Recommender],
    validation: Holdout | None = None,
    metric: str | None = None,
) -> Recommender:
    """Returns the `blend` or the `chain` of the fitted `members`, according to `model.mode`."""
    if model.mode == "blend":
        return blend(members, validation, weights=model.weights, metric=metric)
    ensemble = chain(members)
    return ensemble if validation is None else _record_validation_score(ensemble, validation, metric)


def get_member_arguments(
    model: Ensemble, start: Recommender | None, checkpoint: str | os.PathLike | None
) -> list[dict[str, Any]]:
    """Returns the `model`, `start` and `checkpoint` arguments of `fit` for each member."""
    starts = start and _split_members(model, start)
    return [
        {
            "model": member,
            "start": starts and starts[index],
            "checkpoint": checkpoint and Path(checkpoint, f"member-{index + 1}"),
        }
        for index, member in enumerate(model.members)
    ]


def _split_members(model: Ensemble, start: Recommender) -> list[Recommender]:
    """Returns each member of the fitted ensemble `start` as a recommender with its own vocabularies."""
    assert isinstance(start.model, Ensemble)
    expected, actual = ([member.name for member in ensemble.members] for ensemble in (model, start.model))
    if actual != expected:
        raise InputError(f"`start` must be an ensemble of the same members, {expected}; got {actual}.")

    def get_vocabulary(params: Params, entity: str) -> Vocabulary:
        ids, index_map = getattr(start.contents, entity), params.get(entity)
        return ids if index_map is None else ids[np.argsort(index_map)[np.count_nonzero(index_map < 0) :]]

    return [
        start.with_contents(
            model=member,
            params=params[MODEL_PARAMS],
            users=get_vocabulary(params, "users"),
            items=get_vocabulary(params, "items"),
        )
        for member, _, params in start.model.get_members(start.params)
    ]


def _record_validation_score(ensemble: Recommender, validation: Holdout, metric: str | None) -> Recommender:
    metric = resolve_validation_metric(metric, ensemble.model, validation)[0]
    score = evaluate(ensemble, validation, metric)[metric]
    return ensemble.with_contents(record=ensemble.record | {"metric": metric, "best_score": score})


def _join_members(members: Sequence[Recommender], **options: Any) -> Recommender:
    """Returns an ensemble over the union of the vocabularies, with the first member's rule for seen items."""
    if not (isinstance(members, Sequence) and all(isinstance(member, Recommender) for member in members)):
        raise InputError(
            "members must be a list of fitted models, as jaxrec.fit and jaxrec.load return them."
        )
    model = Ensemble(members=tuple(member.model for member in members), **options)
    model.check_members_compatible()
    contents = [member.contents for member in members]
    users = reduce(Vocabulary.union, (x.users for x in contents))
    items = reduce(Vocabulary.union, (x.items for x in contents))
    params = [build_index_maps(x, users, items) | {MODEL_PARAMS: x.params} for x in contents]
    item_counts = [np.append(x.item_counts, 0)[x.items.find(items.ids)] for x in contents]
    subsets = {(id(subset.interactions), id(subset.mask)): subset for x in contents for subset in x.training}
    return members[0].with_contents(
        model=model,
        params=join_member_params(params),
        users=users,
        items=items,
        item_counts=np.max(item_counts, axis=0),
        histories=reduce(
            _add_new_users,
            sorted(
                (x.histories for x in contents), key=lambda x: (len(x), "times" in x.columns), reverse=True
            ),
        ),
        training=tuple(subsets.values()),
        record=_merge_records(members),
        fingerprint=contents[0].fingerprint if len({x.fingerprint for x in contents}) == 1 else "",
        side_information=_merge_side_tables(members),
    )


def _add_new_users(histories: Interactions, other: Interactions) -> Interactions:
    """Returns `histories` with the histories of the users that only `other` has."""
    is_new = histories.users.find(other.users.ids) < 0
    if not is_new.any():
        return histories
    order = "file" if histories.order == "time" else histories.order
    new_histories = replace(other.select(is_new.repeat(other.lengths)), order=order)
    histories = histories.with_columns(context=histories.context if other.context else None)
    return merge(histories, new_histories)[0]


def _merge_side_tables(members: Sequence[Recommender]) -> dict[str, SideTable]:
    tables: dict[str, SideTable] = {}
    for name, table in (entry for member in members for entry in member.contents.side_information.items()):
        first, other = tables.setdefault(name, table).features, table.features
        if (
            not np.array_equal(first.names.ids, other.names.ids)
            or first.vectors.keys() != other.vectors.keys()
        ):
            raise InputError(
                f"The members were trained with different `{name}`. Train them on the same data."
            )
    return tables


def _merge_records(members: Sequence[Recommender]) -> dict[str, Any]:
    records = [{"model": member.model.name, **member.record} for member in members]
    totals = {key: sum(record.get(key, 0) for record in records) for key in _COUNT_KEYS + _SECONDS_KEYS}
    target_count = sum(x.get("targets_per_second", 0) * x.get("train_seconds", 0) for x in records)
    return totals | {
        "targets_per_second": target_count / (totals["train_seconds"] or 1),
        "cut_short": any(record.get("cut_short") for record in records),
        "curve": [],
        "members": records,
    }
