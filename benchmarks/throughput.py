"""Compares training throughput, memory, warm-up and time to a validation score with the peers, on this host."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import results_file
import workloads
from runners.harness import Job

RUNNERS = {
    "jaxrec": "ours.py",
    "recbole": "recbole_models.py",
    "rectools": "rectools_sasrec.py",
    "torch": "torch_nextitnet.py",
    "official": "official_gru4rec.py",
    "implicit": "implicit_models.py",
}
REAL_DATASETS = ("yoochoose", "ml-1m", "beauty", "gowalla")
SHAPES = [(3000, 5), (3000, 20), (3000, 50), (3000, 200), (100_000, 20), (1_000_000, 20)]
# Keeping freed memory spares PyTorch a page fault for every large temporary.
PEER_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
PEER_ENVIRONMENT |= {"OPENBLAS_NUM_THREADS": "1"}  # implicit starts its own threads.
HEADER = "| data | model | system | devices | targets/s | speedup | peak MiB | warm-up s | s to the goal |"


def query_hardware() -> tuple[str, str, int]:
    """Returns the platform, device kind and device count. Asks a subprocess, so as to hold no device."""
    code = "import jax; d = jax.local_devices(); print(d[0].platform, len(d), d[0].device_kind)"
    platform, count, kind = subprocess.check_output([sys.executable, "-c", code], text=True).split(maxsplit=2)
    return platform, kind.strip(), int(count)


def run_job(system: str, job: Job, peer_python: str) -> dict[str, Any]:
    """Runs `job` in a new process. A peer with a search runs twice, to exclude the search's memory."""
    python, environment = (sys.executable, {}) if system == "jaxrec" else (peer_python, PEER_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.json")
        command = [
            python,
            "-B",
            Path(__file__).parent / "runners" / RUNNERS[system],
            json.dumps(asdict(job)),
            result_path,
        ]
        empty_cache = {"TORCHINDUCTOR_CACHE_DIR": directory}  # An empty compilation cache, as jaxrec has.
        process = subprocess.run(
            command, env=os.environ | environment | empty_cache, capture_output=True, text=True
        )
        if process.returncode:
            return {
                "error": (process.stderr.strip().splitlines() or [f"exit status {process.returncode}"])[-1]
            }
        result = json.loads(result_path.read_text())
    if "fastest" not in result:
        return result
    fastest = result["fastest"]
    goal_result = run_job(system, replace(job, setting=result["goal_setting"]), peer_python)
    rate = max(fastest["targets_per_second"], goal_result.get("targets_per_second", 0))
    return goal_result | {"targets_per_second": rate, "fastest_setting": fastest["setting"]}


def run_workload(
    workload: workloads.Workload, arguments: argparse.Namespace, platform: str, device_count: int
) -> Iterator[dict]:
    device_counts = sorted({device_count, *(1 << power for power in range(device_count.bit_length()))})
    with tempfile.TemporaryDirectory() as directory:
        workload.data.save(path := Path(directory, "log.npz"))
        for case in workload.cases:
            if arguments.models and case.model not in arguments.models:
                continue
            job = Job(
                str(path),
                case.model,
                case.options,
                platform,
                goal=case.goal or workload.goal,
                checkout=arguments.gru4rec,
                min_seconds=arguments.seconds,
                max_seconds=arguments.goal_seconds,
                seconds_between_checks=workload.seconds_between_checks,
            )
            systems = [("jaxrec", count) for count in device_counts]
            systems += [(peer, 1) for peer in case.peers if peer in arguments.peers and platform != "tpu"]
            jaxrec_rate = None
            for system, count in systems:
                result = run_job(system, replace(job, devices=count), arguments.peer_python)
                jaxrec_rate = jaxrec_rate or (system == "jaxrec" and result.get("targets_per_second"))
                if jaxrec_rate and system != "jaxrec" and "error" not in result:
                    result["lead"] = jaxrec_rate / result["targets_per_second"]
                names = {"log": workload.name, "model": case.label, "system": system, "devices": count}
                yield names | {"goal": job.goal, "options": case.options} | result


def format_row(row: dict[str, Any]) -> str:
    names = "| {log} | {model} | {system} | {devices} |".format(**row)
    if "error" in row:
        return f"{names} failed: {row['error'][:100]} | | | | |"
    speedup = f"{row['lead']:.1f}x" if "lead" in row else ""
    if row["goal"] is None:
        time_to_goal = ""
    elif row["seconds_to_goal"]:
        time_to_goal = f"{row['seconds_to_goal']:.2f}"
    else:
        time_to_goal = f"over {row['train_seconds']:.0f}"
    template = "{targets_per_second:,.0f} | {0} | {peak_mib:,.0f} | {warm_up_seconds:.1f} | {1}"
    return f"{names} {template.format(speedup, time_to_goal, **row)} |"


def parse_arguments(command_line: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory of the real data sets")
    parser.add_argument(
        "--logs", nargs="+", choices=("synthetic", *REAL_DATASETS), help="default: all that are available"
    )
    parser.add_argument("--items", type=int, nargs="+", help="catalogue sizes, each run at every length")
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--models", nargs="+", help="default: all that have a case")
    parser.add_argument("--peers", nargs="*", choices=list(RUNNERS)[1:], default=list(RUNNERS)[1:])
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has the peers")
    parser.add_argument(
        "--gru4rec", metavar="DIRECTORY", help="a checkout of hidasib/GRU4Rec_PyTorch_Official"
    )
    parser.add_argument("--seconds", type=float, default=4, help="the minimum training time")
    parser.add_argument("--goal-seconds", type=float, default=20, help="the timeout for reaching the goal")
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "throughput.json")
    arguments = parser.parse_args(command_line)
    arguments.logs = arguments.logs or ["synthetic", *(REAL_DATASETS if arguments.data else ())]
    if arguments.data is None and arguments.logs != ["synthetic"]:
        parser.error("the real data sets need --data")
    if arguments.gru4rec is None:
        arguments.peers = [peer for peer in arguments.peers if peer != "official"]
    elif not Path(arguments.gru4rec, "gru4rec_pytorch.py").is_file():
        parser.error(f"{arguments.gru4rec} has no gru4rec_pytorch.py")
    return arguments


def main(command_line: list[str] | None = None) -> None:
    arguments, (platform, device, device_count) = parse_arguments(command_line), query_hardware()
    shapes = SHAPES
    if arguments.items or arguments.lengths:
        shapes = list(itertools.product(arguments.items or [3000], arguments.lengths or [20]))
    synthetic_workloads = (
        workloads.create_synthetic_workload(*shape, platform)
        for shape in shapes
        if "synthetic" in arguments.logs
    )
    real_workloads = (
        workloads.load_real_workload(name, arguments.data, platform)
        for name in arguments.logs
        if name in REAL_DATASETS
    )

    rows, lines = [], [HEADER, "|---|---|---|" + "--:|" * 6]
    print(*lines, sep="\n")
    for workload in itertools.chain(real_workloads, synthetic_workloads):
        for row in run_workload(workload, arguments, platform, device_count):
            rows.append(row)
            lines.append(format_row(row))
            print(lines[-1], flush=True)
            results_file.write_results(arguments.out, {"device": device, "rows": rows})
            arguments.out.with_suffix(".md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
