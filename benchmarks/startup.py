"""Times whole processes from a CSV file of pairs to every user's top 20, against implicit's ALS.

No compiled program is cached. Python's bytecode is, as in an installed package. Only the commands save the model
and write the recommendations. jaxrec's reading includes the import of DuckDB.
"""

import argparse
import compileall
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import results_file

import jaxrec

RUNNERS = Path(__file__).parent / "runners"
STAGES = ("imports", "reading", "compilation", "training", "ranking")

Seconds = dict[str, float]


def write_pairs(data: jaxrec.Interactions, path: Path) -> None:
    users = data.users.ids.repeat(data.histories.lengths)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("user", "item"), *zip(users, data.items.ids[data.events], strict=True)])


def time_commands(commands: list[list], environment: dict[str, str]) -> Seconds:
    """Runs `commands` in order. Returns the wall and CPU seconds, and the stages that the last one prints."""
    start_time, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
    for command in commands:
        process = subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{process.stderr.decode()[-4000:]}")
    totals = {"wall": time.perf_counter() - start_time, "cpu": get_child_cpu_seconds() - start_cpu_seconds}
    return json.loads(process.stdout or "{}") | totals


def get_child_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def measure_round(arguments: argparse.Namespace, directory: Path) -> dict[str, Seconds]:
    """Times each system once on `directory / "pairs.csv"`."""
    job = [directory / "pairs.csv", arguments.dim, arguments.epochs]
    train = ["train", job[0], "--model", arguments.model, "--split", "none", "--out", directory / "model"]
    train += ["--set", f"dim={arguments.dim}", "--epochs", arguments.epochs]
    recommend = ["recommend", directory / "model", "--all-users", "-k", 20, "--out", directory / "top.csv"]
    systems = {
        "jaxrec, script": [[sys.executable, RUNNERS / "startup_jaxrec.py", *job, arguments.model]],
        "jaxrec, commands": [[sys.executable, "-m", "jaxrec", *command] for command in (train, recommend)],
        "import jax": [[sys.executable, "-c", "import jax"]],
    }
    peer = [[arguments.peer_python, RUNNERS / "startup_implicit.py", *job]]
    results = {"implicit": time_commands(peer, {"OPENBLAS_NUM_THREADS": "1"})}
    environment = {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
    return results | {name: time_commands(commands, environment) for name, commands in systems.items()}


def print_table(results: dict[str, Seconds]) -> None:
    """Prints the seconds of each system, and the ratios of its totals to implicit's."""
    print("| system |", " | ".join(STAGES), "| wall s | CPU s |")
    print("|---|" + "--:|" * (len(STAGES) + 2))
    for system, seconds in results.items():
        cells = [f"{seconds[stage]:.1f}" if stage in seconds else "" for stage in STAGES]
        cells += [f"{seconds[x]:.1f} ({seconds[x] / results['implicit'][x]:.2f}x)" for x in ("wall", "cpu")]
        print(f"| {system} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A file that `jaxrec.read` reads.")
    parser.add_argument("--format", help="Its format, if that cannot be detected.")
    parser.add_argument(
        "--peer-python", default=sys.executable, help="An interpreter with implicit and pandas."
    )
    parser.add_argument("--model", default="ials", choices=jaxrec.MODELS, metavar="NAME")
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=3, help="The table has the medians over the rounds.")
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "startup.json")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(jaxrec.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as directory:
        write_pairs(jaxrec.read(arguments.data, format=arguments.format), Path(directory, "pairs.csv"))
        rounds = [measure_round(arguments, Path(directory)) for _ in range(arguments.rounds)]
    medians = {
        system: {name: statistics.median(results[system][name] for results in rounds) for name in seconds}
        for system, seconds in rounds[0].items()
    }
    print_table(medians)
    results_file.write_results(arguments.out, {"data": arguments.data.name, "seconds": medians})


if __name__ == "__main__":
    main()
