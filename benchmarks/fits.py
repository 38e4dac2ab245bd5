"""Splits the time of a default `fit` into compilation, training and validation."""

import argparse
from pathlib import Path
from typing import Any

import jax
import results_file
from serving import measure_seconds

import jaxrec

DATASETS = {
    "gowalla": ("gowalla-lightgcn/train.txt.gz", "none", ("ials", "fbgd", "eals", "lambdafm")),
    "beauty": (
        "amazon-beauty/Beauty.txt.gz",
        "file",
        ("ials", "fbgd", "bpr", "mf", "fpmc", "caser", "gru4rec"),
    ),
}


def measure_fit(name: str, split: jaxrec.Split) -> dict[str, float]:
    jax.clear_caches()
    record: dict[str, Any] = {}
    model = jaxrec.MODELS[name]()
    total_seconds = measure_seconds(
        lambda: record.update(
            jaxrec.fit(model, split.train, validation=split.validation, progress=False).record
        )
    )
    parts = {part: record[f"{part}_seconds"] for part in ("compile", "train", "validation")}
    return {
        "epochs": record["epochs"],
        "fit": total_seconds,
        **parts,
        "percent": 100 * parts["validation"] / total_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets; see docs/performance.md")
    parser.add_argument("--logs", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--models", nargs="+", choices=jaxrec.MODELS, metavar="NAME")
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "fits.json")
    arguments, results = parser.parse_args(), []
    for dataset in arguments.logs:
        path, order, models = DATASETS[dataset]
        split = jaxrec.split(jaxrec.read(arguments.data / path, order=order))
        for model in arguments.models or models:
            result = measure_fit(model, split)
            print(
                dataset,
                model,
                *(f"{name} {value:.3g}" for name, value in result.items()),
                sep="  ",
                flush=True,
            )
            results.append({"log": dataset, "model": model} | result)
    results_file.write_results(arguments.out, results)


if __name__ == "__main__":
    main()
