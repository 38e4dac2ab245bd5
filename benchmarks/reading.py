"""Times reading a CSV file into indexed events, grouped by user and sorted by time, against pandas."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import results_file
from scale import run_in_new_process, write_events

import jaxrec


def read_with_jaxrec(path: Path) -> np.ndarray:
    return jaxrec.read(path).times


def read_with_pandas(path: Path, engine: str) -> np.ndarray:
    import pandas as pd

    table = pd.read_csv(path, engine=engine)
    for column in ("user_id", "item_id"):
        table[column] = pd.factorize(table[column], sort=True)[0].astype(np.int32)
    return table.sort_values(["user_id", "timestamp"], kind="stable")["timestamp"].to_numpy() * 10**9


def measure_reading(system: str, path: Path) -> tuple[float, int]:
    """Returns the seconds, including imports, and a checksum of the order of the events."""
    start_time = time.perf_counter()
    times = (
        read_with_jaxrec(path)
        if system == "jaxrec"
        else read_with_pandas(path, system.removeprefix("pandas "))
    )
    return time.perf_counter() - start_time, int((times // 10**9 * np.arange(len(times))).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "reading.json")
    arguments, systems = parser.parse_args(), ("jaxrec", "pandas c", "pandas pyarrow")
    with tempfile.TemporaryDirectory() as directory:
        write_events(Path(directory), arguments.rows, "csv", file_count=1)
        rounds = [
            [run_in_new_process(measure_reading, system, Path(directory, "part-0.csv")) for system in systems]
            for _ in range(3)
        ]
    assert len({checksum for results in rounds for _, checksum in results}) == 1
    seconds = {
        system: statistics.median(results[index][0] for results in rounds)
        for index, system in enumerate(systems)
    }
    print("  ".join(f"{system} {value:.2f} s" for system, value in seconds.items()))
    results_file.write_results(arguments.out, {"rows": arguments.rows, "seconds": seconds})


if __name__ == "__main__":
    main()
