"""Measures the time and peak memory of each stage, from files to recommendations, on growing synthetic data."""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import results_file

import jaxrec

ITEM_COUNT, EVENTS_PER_USER = 100_000, 20
# Small, so that two cores finish an epoch. The memory that the events take does not depend on these.
OPTIONS: dict[str, dict[str, Any]] = {
    "nextitnet": {"dim": 16, "blocks": 1, "negatives": 64, "look_ahead": 0, "length": 50, "batch_size": 128},
    "fbgd": {"dim": 16},
    "ials": {"dim": 16},
    "bpr": {"dim": 16},
}


def write_events(
    directory: Path,
    event_count: int,
    suffix: str,
    has_times: bool = True,
    prefix: str = "",
    file_count: int = 4,
) -> None:
    """Writes unordered events over long-tailed items. With a `prefix`, ids are text."""
    import duckdb

    duckdb.execute("SET enable_progress_bar = false")

    user = f"hash(i, 1) % {event_count // EVENTS_PER_USER}"
    item = f"pow(hash(i, 2) / 2.0 ^ 64, 3) * {ITEM_COUNT - 1}"
    user, item = (f"'{prefix}' || ({x})::BIGINT" if prefix else f"({x})::BIGINT" for x in (user, item))
    time_column = ', 1600000000 + (hash(i, 3) % 50000000)::BIGINT AS "timestamp"' if has_times else ""
    for part in range(file_count):
        rows = f"range({part * event_count // file_count}, {(part + 1) * event_count // file_count}) AS t(i)"
        table = duckdb.sql(f"SELECT {user} AS user_id, {item} AS item_id {time_column} FROM {rows}")
        (table.write_csv if suffix == "csv" else table.write_parquet)(
            str(directory / f"part-{part}.{suffix}")
        )


def run_in_new_process(function: Callable, *arguments: Any) -> Any:
    """Calls `function` in a new process, so that its peak memory is measured separately."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def measure_stage(results: dict[str, Any], name: str) -> Iterator[None]:
    """Records the block's time and peak memory in `results[name]`, by resetting Linux's high-water mark."""
    Path("/proc/self/clear_refs").write_text("5")
    start_time = time.perf_counter()
    yield
    peak_gib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    results[name] = {"seconds": round(time.perf_counter() - start_time, 2), "peak_gib": round(peak_gib, 2)}
    print(f"  {name:<10}{results[name]['seconds']:>9.1f} s{peak_gib:>7.2f} GiB", flush=True)


def measure_training(directory: Path, model: str | None) -> dict[str, Any]:
    results: dict[str, Any] = {}
    with measure_stage(results, "read"):
        data = jaxrec.read(directory / "events")
    if model is None:
        return results
    with measure_stage(results, "split"):
        split = jaxrec.split(data, "time" if data.ordered else "random", test_fraction=0.001)
    with measure_stage(results, "fit"):
        untrained = jaxrec.MODELS[model](**OPTIONS[model])
        recommender = jaxrec.fit(
            untrained,
            split.train,
            validation=split.validation,
            epochs=1,
            checkpoint=directory / "state",
            progress=False,
        )
    with measure_stage(results, "evaluate"):
        jaxrec.evaluate(recommender, split.test)
    with measure_stage(results, "save"):
        recommender.with_contents(histories=data).save(directory / "model")
    return results


def measure_serving(directory: Path) -> dict[str, Any]:
    results: dict[str, Any] = {}
    with measure_stage(results, "load"):
        recommender = jaxrec.load(directory / "model")
    with measure_stage(results, "recommend"):
        users = recommender.users.ids[::1000]
        assert sum(map(len, recommender.recommend_many(users=users))) == 10 * len(users)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=float, nargs="+", default=[1e6, 1e7, 1e8])
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv")
    parser.add_argument("--model", choices=OPTIONS, help="without one, the files are only read")
    parser.add_argument("--text-ids", action="store_true")
    parser.add_argument("--no-times", action="store_true")
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "scale.json")
    arguments, results = parser.parse_args(), {}
    for event_count in map(int, arguments.events):
        print(f"{event_count:,} events", flush=True)
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            (directory / "events").mkdir()
            prefix = "a-long-text-id-" if arguments.text_ids else ""
            run_in_new_process(
                write_events,
                directory / "events",
                event_count,
                arguments.format,
                not arguments.no_times,
                prefix,
            )
            results[event_count] = run_in_new_process(measure_training, directory, arguments.model)
            results[event_count] |= run_in_new_process(measure_serving, directory) if arguments.model else {}
    results_file.write_results(
        arguments.out, {"model": arguments.model, "format": arguments.format, "events": results}
    )


if __name__ == "__main__":
    main()
