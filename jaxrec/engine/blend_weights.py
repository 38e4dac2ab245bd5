"""Fits the weights of a blend on a validation set."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import scipy

from jaxrec.data.array_utils import pack_keys
from jaxrec.data.holdout import Holdout
from jaxrec.errors import InputError
from jaxrec.evaluation import Metric
from jaxrec.evaluation.evaluator import build_rating_queries, predict_in_batches
from jaxrec.evaluation.metrics import RANKING_METRICS, Hits
from jaxrec.models.ensemble import Ensemble
from jaxrec.serving.exclusions import Exclusions
from jaxrec.serving.ranker import Ranker
from jaxrec.serving.recommender import Recommender

MAX_QUERIES = 10_000
MIN_CANDIDATES = 64  # Per member. An item that no member ranks this high is unlikely to lead a blend.
MAX_CANDIDATES = 256
WEIGHT_GRID = (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
SWEEP_COUNT = 3


def fit_rating_weights(members: Sequence[Recommender], validation: Holdout) -> np.ndarray:
    """Returns the non-negative weights with sum 1 that minimise the squared rating error."""
    member_errors = []
    for member in members:
        queries, items, ratings = build_rating_queries(member, validation)
        member_errors.append(predict_in_batches(member, queries, items) - ratings.astype(float))
    errors = np.transpose(member_errors) / (np.linalg.norm(member_errors) or 1)
    # If the weights sum to 1, the blend's error is the weighted sum of the errors. The last row imposes that sum.
    weights, _ = scipy.optimize.nnls(
        np.vstack([errors, np.ones(len(members))]), np.append(np.zeros(len(errors)), 1)
    )
    return weights / weights.sum()


def fit_ranking_weights(ensemble: Recommender, validation: Holdout, metric: Metric) -> np.ndarray:
    """Returns weights for `metric` by coordinate ascent over `WEIGHT_GRID`, starting from the best member."""
    compute_metric = _build_metric_function(ensemble, validation, metric)
    unit_vectors = np.eye(len(ensemble.model.submodels))
    weights = max(unit_vectors, key=compute_metric)
    for unit_vector in np.tile(unit_vectors, (SWEEP_COUNT, 1)):
        if (others := weights * (1 - unit_vector)).any():
            proposals = [x * unit_vector + (1 - x) * others / others.sum() for x in WEIGHT_GRID]
            weights = max([weights, *proposals], key=compute_metric)
    return weights


def _build_metric_function(
    ensemble: Recommender, validation: Holdout, metric: Metric
) -> Callable[[np.ndarray], float]:
    """Returns `metric` as a function of the weights, with the members' top items as the only candidates."""
    if metric.kind not in RANKING_METRICS:
        raise InputError(
            f"The weights of a blend cannot be fitted for {metric.kind}. "
            "Pass a ranking metric, such as `metric='ndcg@10'`."
        )
    queries, targets = validation.build_item_targets()
    queries, targets = ensemble.query_builder.map_holdout(validation.interactions, queries, targets)
    with ensemble.translate_memory_errors():
        ranker, rows = next(ensemble.router.route(queries))
    scorer = ranker.scorer
    if scorer.model != ensemble.model or not isinstance(scorer.model, Ensemble):
        raise InputError(
            "No validation query can be scored by all members. Pass `weights=` or `mode='chain'`."
        )
    rows = rows[:: -(-len(rows) // MAX_QUERIES)]
    queries, targets, exclusions = queries[rows], targets[rows], Exclusions(validation.protocol.seen)
    terms = scorer.model.get_blend_terms(scorer.params)
    member_scorers = [replace(scorer, model=member, params=params) for _, member, params in terms]

    k = MIN_CANDIDATES if metric.k == np.inf else int(np.clip(2 * metric.k, MIN_CANDIDATES, MAX_CANDIDATES))
    top_lists = (Ranker(x).find_top_k(queries, k, exclusions) for x in member_scorers)
    items = np.sort(np.hstack([np.where(scores > -np.inf, top, -1) for scores, top in top_lists]), axis=1)
    is_candidate = np.diff(items, axis=1, prepend=-1) > 0  # Excludes duplicates and padding.
    member_scores = np.stack([x.score_items(queries, np.maximum(items, 0)) for x in member_scorers], axis=-1)
    target_keys = pack_keys(targets.compute_row_ids(), targets.flatten())
    is_target = np.isin(pack_keys(np.arange(len(items))[:, None], items), target_keys)
    target_rows, target_columns = np.nonzero(is_candidate & is_target)
    target_counts = np.bincount(target_rows, minlength=len(items))

    def compute_metric(weights: np.ndarray) -> float:
        scores = np.where(is_candidate, member_scores @ weights.astype(np.float32), -np.inf)
        ranks = (scores[target_rows] >= scores[target_rows, target_columns, None]).sum(axis=1)
        hits = Hits.from_ranks(ranks, target_counts, np.full(len(items), scorer.item_count))
        return metric(replace(hits, target_counts=targets.lengths)).mean()

    return compute_metric
