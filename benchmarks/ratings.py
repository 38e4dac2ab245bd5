"""RMSE on MovieLens 100K against Surprise: random 90/10 splits, and no model options.

Epochs and the ensemble's weights are chosen on a ninth of the 90%. Each model is then refitted on all of the 90%.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import results_file

import jaxrec
from jaxrec.engine.fit import refit

MODELS = ("popularity", "rbm", "user-knn", "item-knn", "mf", "fm", "deepfm", "autorec", "ensemble")

Result = tuple[str, float, float]
"""A system's name, its RMSE, and the seconds that it took to fit the 90% and predict the rest."""


def list_rating_triples(
    interactions: jaxrec.Interactions, rows: np.ndarray | slice = slice(None)
) -> list[tuple]:
    columns = (
        interactions.users.ids[interactions.histories.compute_row_ids()],
        interactions.items.ids[interactions.events],
        interactions.values,
    )
    return list(zip(*(column[rows].tolist() for column in columns), strict=True))


def measure_jaxrec(split: jaxrec.Split, names: list[str], seed: int) -> Iterator[Result]:
    for name in names:
        validated = jaxrec.fit(
            jaxrec.MODELS[name](), split.train, validation=split.validation, seed=seed, progress=False
        )
        start_time = time.perf_counter()
        recommender = refit(validated.model, validated.record, split.before_test, seed=seed, progress=False)
        yield name, jaxrec.evaluate(recommender, split.test)["rmse"], time.perf_counter() - start_time


def measure_surprise(split: jaxrec.Split, seed: int) -> Iterator[Result]:
    import pandas as pd
    import surprise

    peers = {
        "SVD": surprise.SVD(n_factors=100, n_epochs=50, lr_all=0.01, reg_all=0.1, random_state=seed),
        "KNNBaseline": surprise.KNNBaseline(
            sim_options={"name": "pearson_baseline", "user_based": False}, verbose=False
        ),
        "BaselineOnly": surprise.BaselineOnly(verbose=False),
    }
    ratings = surprise.Dataset.load_from_df(
        pd.DataFrame(list_rating_triples(split.before_test)), surprise.Reader(rating_scale=(1, 5))
    )
    train, test = ratings.build_full_trainset(), list_rating_triples(split.interactions, split.in_test)
    for name, peer in peers.items():
        start_time = time.perf_counter()
        yield (
            f"Surprise {name}",
            surprise.accuracy.rmse(peer.fit(train).test(test), verbose=False),
            time.perf_counter() - start_time,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets; see docs/performance.md")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "ratings.json")
    arguments = parser.parse_args()
    interactions = jaxrec.read(arguments.data / "ml-100k/u.data.gz")
    results: dict[str, list[dict[str, float]]] = defaultdict(list)
    for seed in range(arguments.splits):
        split = jaxrec.split(interactions, "random", predict="rating", seed=seed)
        for name, rmse, seconds in (
            *measure_surprise(split, seed),
            *measure_jaxrec(split, arguments.models, seed),
        ):
            results[name].append({"rmse": rmse, "seconds": seconds})
    for name, runs in results.items():
        rmse, seconds = (np.mean([run[key] for run in runs]) for key in ("rmse", "seconds"))
        print(f"{name:22} RMSE {rmse:.4f}  {seconds:5.1f} s")
    results_file.write_results(arguments.out, results)


if __name__ == "__main__":
    main()
