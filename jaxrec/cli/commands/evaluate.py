"""`jaxrec evaluate`."""

from typing import Annotated, Any

from typer import Option

import jaxrec
from jaxrec.cli import options
from jaxrec.cli.printing import print_json, print_metrics


def evaluate(
    directory: options.ModelDirectory,
    paths: options.DataPaths,
    read_flags: options.ReadFlags,
    method: Annotated[
        str | None, Option("--split", help="Split new data with this method and use only its test set.")
    ] = None,
    predict: options.Predict = None,
    seen: options.Seen = None,
    metrics: options.Metrics = None,
    popularity_penalty: options.PopularityPenalty = 0.0,
    as_json: options.JsonFlag = False,
) -> None:
    """Evaluate a saved model on DATA, or on its original test set if DATA is its training file."""
    from jaxrec.experiments.datasets import evaluate_file

    recommender = jaxrec.load(directory)
    read_options = options.get_explicit_flags(read_flags)
    protocol: dict[str, Any] = {"method": method, "predict": predict, "seen": seen}
    report = evaluate_file(
        recommender, paths, read_options, metrics=metrics, popularity_penalty=popularity_penalty, **protocol
    )
    if as_json:
        results = {"test": dict(report) | report.breakdown, "replay": report.replay or None}
        print_json({"model": recommender.model.name, **results, "protocol": report.protocol})
    else:
        print_metrics(report.list_rows(recommender.model.name))
        print(report.describe_protocol())
