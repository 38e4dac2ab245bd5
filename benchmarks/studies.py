"""Compares each specialised pairwise model with an equally tuned baseline, on the data that it is meant for.

Every model tries six settings on validation. The best is then tested with three seeds.
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import results_file
from accuracy import FRAPPE, FRAPPE_CONTEXT

import jaxrec

EPOCHS, SEED_COUNT, METRICS = 150, 3, ("recall@20", "ndcg@10")
LASTFM = "hetrec-lastfm-2k/user_{}.dat.gz"

GridSearch = tuple[str, dict[str, list[Any]]]
"""A model's name, and the values to try for each option."""


class Study(NamedTuple):
    load_split: Callable[[Path], jaxrec.Split]
    searches: dict[str, GridSearch]


def load_gowalla(data_directory: Path) -> jaxrec.Split:
    train, tune, test, coordinates_path = (
        data_directory / f"gowalla-poi/Gowalla_{part}.txt.gz"
        for part in ("train", "tune", "test", "poi_coos")
    )
    return jaxrec.split(
        jaxrec.read(train, coordinates=coordinates_path), validation=jaxrec.read(tune), test=jaxrec.read(test)
    )


def load_foursquare(data_directory: Path) -> jaxrec.Split:
    train, test, coordinates_path = (
        data_directory / f"foursquare-librec/{part}.txt.gz"
        for part in ("trainData", "testData", "FoursquareLocation")
    )
    return jaxrec.split(jaxrec.read(train, coordinates=coordinates_path), test=jaxrec.read(test))


def load_lastfm_artists(data_directory: Path) -> jaxrec.Split:
    return jaxrec.split(
        jaxrec.read(
            data_directory / LASTFM.format("artists"), friends=data_directory / LASTFM.format("friends")
        )
    )


def load_lastfm_tags(data_directory: Path) -> jaxrec.Split:
    interactions = jaxrec.read(
        data_directory / LASTFM.format("taggedartists"), item="tagID", context="artistID", time="none"
    )
    return jaxrec.split(interactions, seen="remove")


def load_frappe(data_directory: Path) -> jaxrec.Split:
    return jaxrec.split(jaxrec.read(data_directory / FRAPPE, context=FRAPPE_CONTEXT[1]))


def create_grid(*l2: float, **others: list[Any]) -> dict[str, list[Any]]:
    return {"l2": list(l2), "learning_rate": [0.05, 0.15]} | others


def create_boosting_searches(sampler: str, *l2: float) -> dict[str, GridSearch]:
    return {
        f"one FM of rank 64, {sampler}": ("lambdafm", create_grid(*l2, sampler=[sampler])),
        f"boostfm 4 x 16, {sampler}": (
            "boostfm",
            create_grid(*l2, sampler=[sampler], dim=[16], rounds=[4], passes=[100]),
        ),
    }


STUDIES = {
    "gowalla-poi": Study(
        load_gowalla,
        {
            "bpr": ("bpr", create_grid(0.003, 0.01, 0.03)),
            "geobpr": ("geobpr", create_grid(0.003, 0.01, 0.03, learning_rate=[0.1], radius=[100, 500])),
        },
    ),
    "foursquare": Study(
        load_foursquare,
        {
            "bpr": ("bpr", create_grid(0.03, 0.06, 0.1)),
            "geobpr": ("geobpr", create_grid(0.03, 0.06, 0.1, learning_rate=[0.1], radius=[100, 500])),
        },
    ),
    "lastfm-friends": Study(
        load_lastfm_artists,
        {
            "bpr": ("bpr", create_grid(0.004, 0.01, 0.025)),
            "social-bpr": ("social-bpr", create_grid(0.01, 0.025, 0.06)),
            "climf": ("climf", create_grid(0.001, 0.003, 0.01, learning_rate=[0.003, 0.01])),
        },
    ),
    "lastfm-tags": Study(
        load_lastfm_tags,
        {
            "bpr": ("bpr", create_grid(0.001, 0.004, 0.015)),
            "pitf": ("pitf", create_grid(0.0001, 0.0005, 0.002)),
        },
    ),
    "frappe": Study(
        load_frappe,
        {
            "bpr": ("bpr", create_grid(0.001, 0.004, 0.015)),
            "lambdafm without context": ("lambdafm", create_grid(0.004, 0.015, 0.04, use_context=[False])),
            "lambdafm": ("lambdafm", create_grid(0.001, 0.003, 0.01)),
            "tfmap": ("tfmap", create_grid(0.01, 0.03, 0.06, learning_rate=[0.005, 0.02])),
        },
    ),
    "lastfm-boosting": Study(
        load_lastfm_artists,
        create_boosting_searches("static", 0.004, 0.01, 0.025)
        | create_boosting_searches("dynamic", 0.01, 0.02, 0.04),
    ),
}


def run_search(split: jaxrec.Split, search: GridSearch) -> dict[str, Any]:
    name, choices = search

    def fit(options: dict[str, Any], seed: int) -> jaxrec.Recommender:
        model = jaxrec.MODELS[name](**options)
        return jaxrec.fit(
            model, split.train, validation=split.validation, epochs=EPOCHS, seed=seed, progress=False
        )

    settings = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    trials = [fit(options, 0) for options in settings]
    validation = [fitted.record["best_score"] for fitted in trials]
    best_index = int(np.argmax(validation))
    runs = [trials[best_index], *(fit(settings[best_index], seed) for seed in range(1, SEED_COUNT))]
    reports = [jaxrec.evaluate(fitted, split.test, METRICS) for fitted in runs]
    jax.clear_caches()
    return {
        "settings": settings,
        "validation": validation,
        "chosen": {
            option: settings[best_index][option] for option, values in choices.items() if len(values) > 1
        },
        "epochs": [fitted.record["best_epoch"] for fitted in runs],
        "test": {metric: [report[metric] for report in reports] for metric in METRICS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets; see docs/performance.md")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "studies.json")
    arguments, results = parser.parse_args(), {}
    for name in arguments.studies:
        split = STUDIES[name].load_split(arguments.data)
        for label, search in STUDIES[name].searches.items():
            result = results[f"{name}: {label}"] = run_search(split, search)
            summaries = (f"{np.mean(x):.4f} ± {np.std(x, ddof=1):.4f}" for x in result["test"].values())
            print(name, label, *summaries, result["chosen"], result["epochs"], sep=" | ", flush=True)
            results_file.write_results(arguments.out, results)


if __name__ == "__main__":
    main()
