"""Times batch recommendation against implicit, one warm request, and the start-up of the command line."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import results_file
from threadpoolctl import threadpool_limits

import jaxrec
from jaxrec.data.ratings import build_feedback_matrix
from jaxrec.engine.timing import Stopwatch


def measure_seconds(action: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def measure_all_users(recommender: jaxrec.Recommender, interactions: jaxrec.Interactions) -> dict[str, float]:
    """Times the top 20 unseen items from equal factors, interleaved. implicit gets its best thread count."""
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix

    with threadpool_limits(1, "blas"):
        peer, seen = AlternatingLeastSquares(), csr_matrix(build_feedback_matrix(interactions))
    peer.user_factors, peer.item_factors = (np.array(recommender.params[x]) for x in ("users", "items"))

    def recommend_with_implicit(thread_count: int | None) -> Any:
        with threadpool_limits(thread_count, "blas"):
            return peer.recommend(np.arange(len(interactions.users)), seen, N=20)[0]

    def recommend_with_jaxrec() -> list[list[Any]]:
        return [top.items for top in recommender.recommend_many(users=interactions.users.ids, k=20)]

    assert (
        np.mean(interactions.items.ids[recommend_with_implicit(None)] == np.array(recommend_with_jaxrec()))
        > 0.99
    )
    medians = np.median(
        [
            [
                measure_seconds(x)
                for x in (
                    recommend_with_jaxrec,
                    lambda: recommend_with_implicit(1),
                    lambda: recommend_with_implicit(None),
                )
            ]
            for _ in range(3)
        ],
        axis=0,
    )
    one_user_seconds = statistics.median(
        measure_seconds(lambda u=u: peer.recommend(u, seen[u], N=20)) for u in range(500)
    )
    return {
        "jaxrec_seconds": medians[0],
        "implicit_seconds": medians[1:].min(),
        "implicit_one_user_ms": 1e3 * one_user_seconds,
    }


def measure_one_request(recommender: jaxrec.Recommender) -> dict[str, float]:
    """Returns median latencies over 500 users and over histories of 1 to 500 items, with k from 1 to 100."""
    users, items = recommender.users.ids, recommender.items.ids
    requests = {
        "user_ms": lambda n: recommender.recommend(user=users[n], k=1 + n % 100),
        "history_ms": lambda n: recommender.recommend(items[: n + 1], k=1 + n % 100),
    }
    for request in requests.values():
        request(0)
    with Stopwatch() as stopwatch:
        latencies = {
            name: [measure_seconds(lambda n=n, request=request: request(n)) for n in range(500)]
            for name, request in requests.items()
        }
    return {name: 1e3 * statistics.median(x) for name, x in latencies.items()} | {
        "compilations": stopwatch.compilation_count
    }


def measure_command(*arguments: Any, cache_directory: Path, repeat_count: int) -> list[float]:
    command_line = [Path(sys.executable).with_name("jaxrec"), *arguments]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory)}
    return [
        measure_seconds(
            lambda: subprocess.run(command_line, env=environment, check=True, capture_output=True)
        )
        for _ in range(repeat_count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets; see docs/performance.md")
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "serving.json")
    arguments, results = parser.parse_args(), {}
    datasets = {
        "ials": jaxrec.read(arguments.data / "gowalla-lightgcn/train.txt.gz", order="none"),
        "nextitnet": jaxrec.read(arguments.data / "amazon-beauty/Beauty.txt.gz"),
    }
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        results["help"] = {
            "seconds": statistics.median(measure_command("--help", cache_directory=directory, repeat_count=9))
        }
        for name, interactions in datasets.items():
            learner = (model := jaxrec.MODELS[name]()).learner(interactions)
            # Random parameters take as long as trained ones; constant ones would cause ties.
            recommender = jaxrec.Recommender(
                model, learner.params(learner.init(jax.random.key(0))), interactions
            )
            recommender.save(directory / name)
            first, *later = measure_command(
                "recommend", directory / name, "--history", "1,2,3", cache_directory=directory, repeat_count=4
            )
            results[name] = measure_one_request(recommender) | {
                "first_command": first,
                "next_command": statistics.median(later),
            }
            results[name] |= measure_all_users(recommender, interactions) if name == "ials" else {}
    for name, measurements in results.items():
        print(name, *(f"{key} {value:.2f}" for key, value in measurements.items()), sep="  ")
    results_file.write_results(arguments.out, results)


if __name__ == "__main__":
    main()
