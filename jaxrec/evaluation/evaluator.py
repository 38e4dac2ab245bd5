"""`evaluate`: the metrics of a recommender on a holdout."""

from collections.abc import Iterable
from dataclasses import asdict, replace

import numpy as np

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.holdout import Holdout
from jaxrec.data.provenance import EventSubset, find_trained_events
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.errors import InputError
from jaxrec.evaluation.metrics import DEFAULT_METRICS, RATING_METRICS, SUBSET_METRICS, Metric, parse_metrics
from jaxrec.evaluation.ranking_task import QUERY_BATCH_SIZE, RankingTask
from jaxrec.evaluation.report import Report
from jaxrec.evaluation.statistics import UserSums
from jaxrec.models.base import Model, require_rating_predictor
from jaxrec.serving.recommender import Recommender


def evaluate(
    recommender: Recommender,
    holdout: Holdout | None,
    metrics: str | Iterable[str] | None = None,
    *,
    popularity_penalty: float = 0.0,
) -> Report:
    """Evaluates the results that `recommend` or `predict` would return for the histories of `holdout`.

    Args:
        recommender: A fitted model. Held-out events that it was trained on are skipped, and it is an error
            if they are the majority.
        holdout: `split.test` or `split.validation`.
        metrics: Metric names, such as "recall@20,map", "coverage@10" or "rmse". Default: recall, NDCG and MRR
            at 10 and 20, or RMSE and MAE for ratings.
        popularity_penalty: The score penalty for popular items, as in `Recommender.recommend`.

    Returns:
        A mapping from metric names to values, with the protocol and confidence intervals.
    """
    if not isinstance(holdout, Holdout):
        raise InputError(
            "There is nothing to evaluate: the holdout is empty, or is not the .test or .validation of a split."
        )
    selected = resolve_metrics(metrics, recommender.model, holdout.protocol.predict)
    holdout = exclude_trained_events(recommender.contents.training, holdout)
    breakdown = _list_repeat_breakdown(selected) if holdout.protocol.seen == "keep" else {}
    report = compute_report(recommender, holdout, selected | breakdown, popularity_penalty)
    values = {name: report[name] for name in (report if metrics is None else selected)}
    return replace(report, metrics=values, breakdown={name: report[name] for name in breakdown})


def _list_repeat_breakdown(metrics: dict[str, Metric]) -> dict[str, Metric]:
    """Returns the `new_` and `repeat_` variants of the `metrics` that have them."""
    return {
        f"{subset}_{name}": Metric(f"{subset}_{metric.kind}", metric.k)
        for subset in ("new", "repeat")
        for name, metric in metrics.items()
        if f"{subset}_{metric.kind}" in SUBSET_METRICS
    }


def exclude_trained_events(training: Iterable[EventSubset], holdout: Holdout) -> Holdout:
    """Returns `holdout` without the targets that are in `training`. Raises if they are the majority."""
    is_trained = find_trained_events(training, holdout)
    trained_count, target_count = int(is_trained.sum()), int(holdout.is_target.sum())
    if 2 * trained_count > target_count:
        raise InputError(
            f"The model was trained on {trained_count:,} of the {target_count:,} held-out events. "
            "Fit it to split.train, and hold out events of the same split or later ones."
        )
    return holdout.exclude(is_trained, "trained")


def compute_report(
    recommender: Recommender, holdout: Holdout, metrics: dict[str, Metric], popularity_penalty: float = 0.0
) -> Report:
    """Computes `metrics` on a holdout that is known to be disjoint from the training set."""
    penalties, replay = recommender.router.compute_penalties(popularity_penalty), {}
    by_user: dict[str, UserSums] = {}
    user_count = int(np.logical_or.reduceat(holdout.is_target, holdout.interactions.offsets[:-1]).sum())
    protocol = asdict(holdout.protocol) | {"users": user_count, "skipped": dict(holdout.skipped)}
    if rating_metrics := {name: metric for name, metric in metrics.items() if metric.kind in RATING_METRICS}:
        queries, items, ratings = build_rating_queries(recommender, holdout)
        errors = np.abs(predict_in_batches(recommender, queries, items) - ratings.astype(float))
        target_users = holdout.interactions.histories.compute_row_ids()[holdout.is_target]
        users = np.unique(target_users, return_inverse=True)[1]
        for name, metric in rating_metrics.items():
            by_user[name] = UserSums.from_terms(users, errors ** RATING_METRICS[metric.kind], user_count)
        protocol |= {
            "ratings": len(ratings),
            "unknown_users": int(items.lengths[queries.users < 0].sum()),
            "unknown_items": int((items.values < 0).sum()),
        }
    if ranking_metrics := {name: metric for name, metric in metrics.items() if name not in rating_metrics}:
        with recommender.translate_memory_errors():
            task = RankingTask(recommender, holdout, ranking_metrics)
            accumulator = task.accumulate_metrics(recommender, penalties)
        if holdout.protocol.seen == "keep" and holdout.interactions.ordered:
            replay = task.compute_replay_metrics()
        by_user |= accumulator.by_user
        protocol |= {"candidates": "all", "items": len(recommender.items), **accumulator.counts}
        protocol |= {"popularity_penalty": popularity_penalty} if popularity_penalty else {}
        protocol |= {"use_request_time": True} if task.has_request_times else {}
    values = {
        name: metric.transform_mean(by_user[name].mean) if name in by_user else accumulator.get_value(name)
        for name, metric in metrics.items()
    }
    return Report(values, protocol, by_user, replay=replay)


def resolve_metrics(names: str | Iterable[str] | None, model: Model, predict: str) -> dict[str, Metric]:
    """Parses `names`, by default those of the task `predict`. Raises if one does not apply to `model`."""
    is_rating = predict == "rating"
    metrics = parse_metrics((RATING_METRICS if is_rating else DEFAULT_METRICS) if names is None else names)
    for name, metric in metrics.items():
        if metric.kind in RATING_METRICS:
            if not is_rating:
                raise InputError(f"{name} measures predicted ratings. Split with `predict='rating'`.")
            require_rating_predictor(model)
    return metrics


def resolve_validation_metric(
    name: str | None, model: Model, validation: Holdout | None
) -> tuple[str, Metric]:
    """Returns the name and the definition of the validation metric: `name`, or the task's default."""
    is_rating = model.predicts_ratings if validation is None else validation.protocol.predict == "rating"
    default_name, predict = ("rmse", "rating") if is_rating else ("ndcg@10", "set")
    metrics = resolve_metrics(name or default_name, model, predict)
    if len(metrics) > 1:
        raise InputError(f"`metric` must name one metric; got {name!r}.")
    return metrics.popitem()


def build_rating_queries(recommender: Recommender, holdout: Holdout) -> tuple[Queries, Ragged, np.ndarray]:
    """Returns the queries and their held-out items, in the model's indices, and the true ratings."""
    data, (queries, events) = holdout.interactions, holdout.build_event_targets()
    assert data.values is not None
    items = replace(events, values=data.events[events.values])
    return *recommender.query_builder.map_holdout(data, queries, items), data.values[events.values]


def predict_in_batches(recommender: Recommender, queries: Queries, items: Ragged) -> np.ndarray:
    """Returns the predicted ratings of `items.flatten()`, computed in batches."""
    batches = iter_slices(len(queries), QUERY_BATCH_SIZE)
    return np.concatenate([recommender.predict_indices(queries[rows], items[rows]) for rows in batches])
