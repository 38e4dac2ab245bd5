"""Times fitting item-knn on Gowalla and recommending every user's top 20, against implicit's BM25."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import results_file
from accuracy import GOWALLA, GOWALLA_TEST
from implicit.nearest_neighbours import BM25Recommender
from scipy import sparse
from threadpoolctl import threadpool_limits

import jaxrec

K, NEIGHBOUR_COUNT, REPEAT_COUNT = 20, 100, 3

RecommendAll = Callable[[], list]
"""Returns a list of raw ids for each user."""


def fit_jaxrec(train: jaxrec.Interactions, **options: Any) -> RecommendAll:
    recommender = jaxrec.fit(jaxrec.ItemKNN(neighbours=NEIGHBOUR_COUNT, **options), train, progress=False)
    return lambda: [top.items for top in recommender.recommend_many(users=train.users.ids, k=K)]


def fit_implicit(train: jaxrec.Interactions) -> RecommendAll:
    pairs = sparse.csr_matrix((np.ones(len(train)), train.events.copy(), train.offsets.astype(np.int32)))
    model = BM25Recommender(K=NEIGHBOUR_COUNT)
    with threadpool_limits(1, "blas"):
        model.fit(pairs, show_progress=False)
    return lambda: train.items.ids[model.recommend(np.arange(len(train.users)), pairs, N=K)[0]].tolist()


def measure_system(build: Callable[[], RecommendAll], targets: list[set]) -> dict[str, float]:
    start_time = time.perf_counter()
    recommend_all = build()
    build_end_time = time.perf_counter()
    recommendations = recommend_all()
    seconds = {
        "build_seconds": build_end_time - start_time,
        "query_seconds": time.perf_counter() - build_end_time,
    }
    recalls = [
        len(user_targets.intersection(top)) / len(user_targets)
        for top, user_targets in zip(recommendations, targets, strict=True)
        if user_targets
    ]
    return seconds | {"recall@20": float(np.mean(recalls))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets; see docs/performance.md")
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "neighbours.json")
    arguments = parser.parse_args()
    train, test = (jaxrec.read(arguments.data / name, order="none") for name in (GOWALLA, GOWALLA_TEST))
    held_out = test.histories.take(test.users.find(train.users.ids))
    targets = [set(test.items.ids[held_out.get_row(user)]) for user in range(len(held_out))]
    systems = {
        "jaxrec cosine": lambda: fit_jaxrec(train),
        "jaxrec bm25": lambda: fit_jaxrec(train, similarity="bm25"),
        "implicit bm25": lambda: fit_implicit(train),
    }
    rounds = [
        {name: measure_system(build, targets) for name, build in systems.items()} for _ in range(REPEAT_COUNT)
    ]
    for name in systems:
        print(
            f"{name:14}",
            *(f"{key} {np.median([r[name][key] for r in rounds]):.4f}" for key in rounds[0][name]),
        )
    results_file.write_results(arguments.out, rounds)


if __name__ == "__main__":
    main()
