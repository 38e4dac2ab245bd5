import math

import numpy as np
import pytest

from jaxrec import InputError
from jaxrec.evaluation.metrics import Hits, parse_metrics


def compute_metric(name, ranks, candidate_counts):
    hits = Hits.from_ranks(
        np.concatenate(ranks), np.array([len(r) for r in ranks]), np.array(candidate_counts)
    )
    return parse_metrics(name)[name](hits)


def compute_reference_metric(name, is_relevant, target_count):
    """`is_relevant` masks the targets in the ranked list; `target_count` includes those outside it."""
    kind, _, k = name.partition("@")
    top = is_relevant[: int(k)] if k else is_relevant
    hit_ranks = [rank for rank, is_hit in enumerate(top, 1) if is_hit]
    ideal_ranks = range(1, min(target_count, int(k or target_count)) + 1)
    correct_pair_count = sum(a and not b for i, a in enumerate(is_relevant) for b in is_relevant[i + 1 :])
    return {
        "recall": len(hit_ranks) / target_count,
        "hit": float(bool(hit_ranks)),
        "precision": len(hit_ranks) / int(k or 1),
        "mrr": 1 / hit_ranks[0] if hit_ranks else 0,
        "ndcg": sum(1 / math.log2(p + 1) for p in hit_ranks) / sum(1 / math.log2(p + 1) for p in ideal_ranks),
        "map": sum(sum(top[:p]) / p for p in hit_ranks) / target_count,
        "auc": correct_pair_count / (target_count * is_relevant.count(False)),
    }[kind]


@pytest.mark.parametrize(
    "name", parse_metrics("recall@5,hit@3,precision@5,precision@50,mrr@5,mrr,ndcg@3,ndcg,map@5,map,auc")
)
def test_metrics_match_definitions_with_ties_and_misses(name):
    rng = np.random.default_rng(0)
    ranks, expected = [], []
    for _ in range(100):
        scores = rng.integers(0, 8, 20)
        is_target = np.arange(20) < rng.integers(0, 7)
        miss_count = rng.integers(0, 2)
        if not is_target.any():
            miss_count += 1
        ranks.append([(scores >= score).sum() for score in scores[is_target]] + [0] * miss_count)
        worst_case = np.lexsort((is_target, -scores))
        expected.append(compute_reference_metric(name, is_target[worst_case].tolist(), len(ranks[-1])))
    assert compute_metric(name, ranks, [20] * 100) == pytest.approx(expected)


def test_average_precision_uses_full_ranking():
    assert compute_metric("map", [[3, 1]], [100]) == pytest.approx([5 / 6])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("recal@10", "Did you mean 'recall'"),
        ("recall", "cut-off"),
        ("ndcg@0", "cut-off"),
        ("auc@5", "no cut-off"),
        (" ,", "at least one"),
    ],
)
def test_invalid_metric_names_raise(names, message):
    with pytest.raises(InputError, match=message):
        parse_metrics(names)
