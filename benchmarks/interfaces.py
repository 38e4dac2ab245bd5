"""Times every model's `fit`, `evaluate`, `recommend` and command line on synthetic data."""

import argparse
import dataclasses
import functools
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import results_file
from serving import measure_command, measure_seconds

import jaxrec
from jaxrec.data.relations import Coordinates, Friends

SIZES = {"small": (1_234, 777, 23_000), "large": (9_876, 12_345, 150_000)}  # Users, items and events.
DIM = 50
COLUMNS = {
    "fit": "fit s",
    "compile": "compile s",
    "epoch": "epoch s",
    "floor": "lower bound s",
    "evaluate": "evaluate s",
    "one": "one request ms",
    "all": "all users s",
    "command": "command s",
}


def create_skewed_interactions(user_count: int, item_count: int, event_count: int) -> jaxrec.Interactions:
    """Returns histories of 3 to thousands of events over long-tailed items, with friends and coordinates."""
    rng = np.random.default_rng(0)
    user_ids = np.append(
        np.arange(user_count).repeat(3), user_count * rng.random(event_count - 3 * user_count) ** 3
    ).astype(int)
    interactions = jaxrec.Interactions.from_pairs(
        user_ids,
        (item_count * rng.random(event_count) ** 2).astype(int),
        "file",
        values=rng.integers(1, 6, event_count),
    )
    return dataclasses.replace(
        interactions,
        friends=Friends(interactions.users, rng.integers(user_count, size=(5 * user_count, 2))),
        coordinates=Coordinates(interactions.items, rng.random((len(interactions.items), 2))),
    )


@functools.cache
def measure_peak_rates() -> tuple[float, float]:
    """Returns the device's FLOP/s in a large matrix product, and its bytes per second in a sum."""
    matrix, vector = jnp.ones((2048, 2048)), jnp.ones(1 << 26)
    product_seconds, sum_seconds = (
        min(measure_seconds(lambda operation=operation: operation().block_until_ready()) for _ in range(5))
        for operation in (lambda: matrix @ matrix, vector.sum)
    )
    return 2 * len(matrix) ** 3 / product_seconds, vector.nbytes / sum_seconds


def estimate_min_epoch_seconds(recommender: jaxrec.Recommender) -> float:
    """Returns a lower bound on an epoch's seconds.

    Each target takes three products with the network and the scored items, and updates two rows.
    """
    model, record = recommender.model, recommender.record
    if not hasattr(model, "dim"):
        return math.nan
    target_count, weight_count = record["targets_per_second"] * record["train_seconds"], 0
    if model.needs_order:
        network = [x for name, x in recommender.params.items() if name not in model.parameter_tables]
        scored_item_count = len(recommender.items) if "softmax" in record else model.negatives
        weight_count = sum(x.size for x in jax.tree.leaves(network)) + scored_item_count * DIM
    return target_count * max(6 * weight_count / measure_peak_rates()[0], 16 * DIM / measure_peak_rates()[1])


def measure_model(name: str, interactions: jaxrec.Interactions, directory: Path | None) -> dict[str, float]:
    """Times one epoch with validation, and inference. All times but that of one request include compilation."""
    model_class, outputs = jaxrec.MODELS[name], dict[str, Any]()
    model = model_class(
        **{field.name: DIM for field in dataclasses.fields(model_class) if field.name == "dim"}
    )
    split = jaxrec.split(interactions, "last", seen="remove")
    jax.clear_caches()
    arguments: dict[str, Any] = {"validation": split.validation, "epochs": 1, "progress": False}
    result = {
        "fit": measure_seconds(lambda: outputs.update(fitted=jaxrec.fit(model, split.train, **arguments)))
    }
    recommender, users = outputs["fitted"], interactions.users.ids
    record = recommender.record
    result |= {
        "compile": record["compile_seconds"],
        "epoch": record["train_seconds"],
        "floor": estimate_min_epoch_seconds(recommender),
    }
    result["evaluate"] = measure_seconds(lambda: jaxrec.evaluate(recommender, split.test))
    result["one"] = 1e3 * statistics.median(
        measure_seconds(lambda u=u: recommender.recommend(user=u)) for u in users[::-40][:31]
    )
    result["all"] = measure_seconds(lambda: list(recommender.recommend_many(users=users)))
    if directory is not None:
        recommender.save(directory / name)
        result["command"] = measure_command(
            "recommend",
            directory / name,
            "--user",
            str(users[0]),
            cache_directory=directory / name,
            repeat_count=1,
        )[0]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(jaxrec.MODELS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--no-command", action="store_true", help="do not time `jaxrec recommend`")
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "interfaces.json")
    arguments, results = parser.parse_args(), []
    print("Peaks: {:.3g} FLOP/s and {:.3g} bytes/s.".format(*measure_peak_rates()))
    print("| data | model |", " | ".join(COLUMNS.values()), "|\n|---|---|" + "--:|" * len(COLUMNS))
    for size in arguments.sizes:
        interactions = create_skewed_interactions(*SIZES[size])
        for name in arguments.models:
            with tempfile.TemporaryDirectory() as directory:
                result = measure_model(name, interactions, None if arguments.no_command else Path(directory))
            print(
                f"| {size} | {name} |",
                " | ".join(f"{x:.2g}" if x < 10 else f"{x:.0f}" if x > 0 else "" for x in result.values()),
                "|",
                flush=True,
            )
            results.append({"size": size, "model": name} | result)
    results_file.write_results(arguments.out, results)


if __name__ == "__main__":
    main()
