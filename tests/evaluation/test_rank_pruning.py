import numpy as np
import pytest
from helpers import create_small_model, fit

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.evaluation import rank_pruning
from jaxrec.serving.ranker import Ranker

METRICS = "recall@3,ndcg@3,map@2,mrr@3,hit@1,head_recall@3,tail_recall@2"
_RNG = np.random.default_rng(0)
# Skewed, with repeats, and with items that training never sees.
DATA = Interactions.from_sequences([(_RNG.random(size) ** 4 * 1500).astype(int) for size in [9] * 900])


@pytest.fixture
def ranked_counts(monkeypatch):
    """Records the number of targets of each full ranking."""
    counts, compute_ranks = [], Ranker.compute_ranks

    def count_targets(ranker, queries, targets, *arguments):
        counts.append(targets.lengths.sum())
        return compute_ranks(ranker, queries, targets, *arguments)

    monkeypatch.setattr(Ranker, "compute_ranks", count_targets)
    return counts


@pytest.mark.parametrize(
    ("name", "method", "seen"),
    [
        ("ials", "random", "remove"),
        ("lambdafm", "random", "keep"),
        ("mf", "last", "remove"),
        ("gru4rec", "fraction", "remove"),
        ("fpmc", "last", "keep"),
        ("deepfm", "last", "remove"),
    ],
)
def test_pruning_skips_most_targets_and_changes_no_metric(name, method, seen, ranked_counts, monkeypatch):
    split = jaxrec.split(DATA, method, seen=seen)
    recommender = fit(create_small_model(name), split.train, epochs=2)
    pruned, pruned_run_count = jaxrec.evaluate(recommender, split.test, METRICS), sum(ranked_counts)
    monkeypatch.setattr(rank_pruning, "MAX_TARGETS_PER_QUERY", 0)
    unpruned = jaxrec.evaluate(recommender, split.test, METRICS)
    assert (dict(pruned), pruned.protocol) == (dict(unpruned), unpruned.protocol)
    assert unpruned["recall@3"] > 0
    assert pruned_run_count < 0.5 * (sum(ranked_counts) - pruned_run_count)


def test_tied_reference_item_does_not_prune_target(ranked_counts):
    split = jaxrec.split(DATA, "last", seen="remove")
    recommender = fit(create_small_model("ials"), split.train, epochs=1)
    constant_recommender = recommender.with_contents(
        params=recommender.params | {"items": 0 * recommender.params["items"]}
    )
    report = jaxrec.evaluate(constant_recommender, split.test, "recall@3")
    miss_count = report.protocol["unknown_targets"] + report.protocol["seen_targets"]
    assert (report["recall@3"], sum(ranked_counts)) == (0, report.protocol["targets"] - miss_count)


@pytest.mark.parametrize("name", ["ials", "deepfm"])
def test_non_finite_rare_item_raises(name):
    split = jaxrec.split(DATA, "last")
    recommender = fit(create_small_model(name), split.train, epochs=1)
    items = np.array(recommender.params["items"])
    items[split.train.item_counts.argmin()] = np.nan
    with pytest.raises(InputError, match="NaN"):
        jaxrec.evaluate(
            recommender.with_contents(params=recommender.params | {"items": items}), split.test, "mrr@1"
        )
