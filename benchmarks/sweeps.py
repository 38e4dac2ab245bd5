"""Time and memory of a whole-data or pairwise model's `fit` on large synthetic data."""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import results_file
from runners.harness import begin_timing, get_host_peak_bytes

import jaxrec
from jaxrec.data.vocabulary import Vocabulary


def create_pairs(user_count: int, item_count: int, pair_count: int) -> jaxrec.Interactions:
    """Returns exactly `pair_count` distinct pairs, with long-tailed user activity and item popularity."""
    rng, keys = np.random.default_rng(0), np.empty(0, np.int64)
    while (missing := pair_count - len(keys)) > 0:
        user_indices, events = (
            (size * rng.random(missing) ** power).astype(np.int64)
            for size, power in ((user_count, 1.5), (item_count, 3))
        )
        keys = np.sort(np.append(keys, user_indices * item_count + events))
        keys = keys[np.diff(keys, prepend=-1) > 0]
    offsets = np.searchsorted(keys, item_count * np.arange(user_count + 1))
    events = rng.permutation(item_count).astype(np.int32)[keys % item_count]
    return jaxrec.Interactions(
        Vocabulary.from_ids(range(user_count)),
        Vocabulary.from_ids(range(item_count)),
        offsets,
        events,
        "none",
    )


def measure(model: str, data: jaxrec.Interactions, epochs: int = 3) -> dict[str, Any]:
    start = time.perf_counter()
    arguments = {"devices": jax.devices()[:1], "callbacks": [lambda epoch: begin_timing()], "progress": False}
    record = jaxrec.fit(jaxrec.MODELS[model](dim=64), data, epochs=epochs, **arguments).record
    return {
        "epoch_seconds": len(data) / record["curve"][-1]["targets_per_second"],
        "compile_seconds": record["compile_seconds"],
        "fit_seconds": time.perf_counter() - start,
        "host_peak_gib": get_host_peak_bytes() / 2**30,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("fbgd", "ials", "wals", "eals", "icd", "bpr", "lambdafm"))
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--pairs", type=int, default=20_000_000)
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "sweeps.json")
    arguments = parser.parse_args()
    result = measure(arguments.model, create_pairs(arguments.users, arguments.items, arguments.pairs))
    print("  ".join(f"{name} {value:.2f}" for name, value in result.items()))
    results_file.write_results(arguments.out, {"model": arguments.model, "pairs": arguments.pairs} | result)


if __name__ == "__main__":
    main()
