"""GPU goals: step times against the peers, the softmax against its floor, and the time to accuracy."""

import argparse
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import accuracy
import jax
import jax.numpy as jnp
import results_file
import sweeps
import throughput
import workloads
from runners import harness
from runners.harness import Job
from serving import measure_seconds

import jaxrec
from jaxrec.experiments.config import Config
from jaxrec.ops.softmax import choose_implementation, log_partition

ROOT = Path(__file__).parents[1]
H100_FLOPS = 800e12  # In bfloat16.
PAIRS = 138_493, 26_744, 20_000_000  # Users, items and pairs.
GRU4REC_ITEMS, GRU4REC_OPTIONS = 37_483, workloads.create_gru4rec_case(dim=480, batch_size=48).options


class Shape(NamedTuple):
    items: int
    length: int
    batch_size: int
    dim: int
    blocks: int


SHAPES = {  # Each with its goal: the speed-up over tuned PyTorch.
    "ml-1m": (Shape(3416, 200, 128, 64, 8), 3),
    "music-m": (Shape(20_000, 20, 256, 64, 4), 3),
    "music-l": (Shape(200_000, 100, 128, 64, 4), 5),
    "wide": (Shape(200_000, 100, 128, 256, 8), 2),
}
MILLION = Shape(1_000_000, 100, 128, 64, 4)


class Figure(NamedTuple):
    """`value` is None if a peer failed; `details` then say how."""

    name: str
    value: float | None
    goal: str
    details: dict[str, Any]


def create_paper_model(shape: Shape) -> jaxrec.NextItNet:
    sizes = {"length": shape.length, "batch_size": shape.batch_size, "dim": shape.dim, "blocks": shape.blocks}
    options = Config.load(ROOT / "configs/paper/nextitnet.yaml").options
    return jaxrec.NextItNet(**options | sizes | {"dilations": (1, 4)})


def create_interactions(shape: Shape, steps: int) -> jaxrec.Interactions:
    return workloads.create_sequences(shape.items, shape.length, user_count=steps * shape.batch_size)


def time_steps(shape: Shape, steps: int = 256, epochs: int = 3) -> dict[str, Any]:
    """Times full epochs of the public learner on one device, including batch construction."""
    learner: Any = create_paper_model(shape).learner(create_interactions(shape, steps), jax.devices()[:1])
    keys = list(jax.random.split(jax.random.key(0), 2 + epochs))
    start = time.perf_counter()
    state, _ = jax.block_until_ready(learner.epoch(learner.init(keys[0]), keys[0]))
    warm_up = time.perf_counter() - start
    scratch_bytes = learner.lower(state, keys[0]).compile().memory_analysis().temp_size_in_bytes
    learner.prefetch(keys[1])
    harness.begin_timing()
    start = time.perf_counter()
    for key, next_key in itertools.pairwise(keys[1:]):
        learner.prefetch(next_key)
        state, stats = learner.epoch(state, key)
    jax.block_until_ready(state)
    epoch = (time.perf_counter() - start) / epochs
    return {
        **shape._asdict(),
        **learner.describe(),
        "step_ms": 1000 * epoch / learner.batch_source.step_count,
        "targets_per_second": float(stats.targets) / epoch,
        "loss": float(stats.loss),
        "warm_up_seconds": warm_up,
        "scratch_mib": scratch_bytes / 2**20,
    }


def time_fit(shape: Shape, steps: int = 1024, epochs: int = 4) -> dict[str, Any]:
    """Returns the fraction of a `fit` that is spent training, after a first `fit` has compiled everything."""
    split = jaxrec.split(create_interactions(shape, steps), "users", seen="keep")
    arguments = {"validation": split.validation, "devices": jax.devices()[:1], "progress": False}
    jaxrec.fit(create_paper_model(shape), split.train, epochs=1, **arguments)
    harness.begin_timing()
    start = time.perf_counter()
    record = jaxrec.fit(create_paper_model(shape), split.train, epochs=epochs, **arguments).record
    return record | {"share": record["train_seconds"] / (time.perf_counter() - start)}


def time_softmax(row_count: int, item_count: int, width: int, calls: int = 50) -> dict[str, Any]:
    """Times the loss and all gradients. The floor is the time of four matrix products."""
    hardware, keys = jaxrec.Devices().hardware, jax.random.split(jax.random.key(0))
    name = choose_implementation(row_count, item_count, width, hardware, biased=True)
    op = functools.partial(log_partition, implementation=name, hardware=hardware)
    hidden, table = (
        jax.random.normal(key, (n, width)) / 4 for key, n in zip(keys, (row_count, item_count), strict=True)
    )
    step = functools.partial(
        jax.jit(jax.value_and_grad(op, (0, 1, 3))),
        hidden,
        table,
        jnp.ones(row_count) / row_count,
        jnp.zeros(item_count),
    )
    loss = float(step()[0])
    harness.begin_timing()
    call_seconds = measure_seconds(lambda: jax.block_until_ready([step()[0] for _ in range(calls)])) / calls
    return {
        "softmax": name,
        "loss": loss,
        "ms": 1e3 * call_seconds,
        "floor_ms": 8e3 * row_count * item_count * width / H100_FLOPS,
    }


def time_runner(system: str, model: str, options: dict, create_data: Callable, arguments: Any) -> dict:
    """Runs one runner of `throughput.py` on the data from `create_data`."""
    interactions = create_data()
    log = workloads.create_benchmark_data(interactions, jaxrec.split(interactions, "last", seen="keep").test)
    return _run_job(system, Job("", model, options, "gpu", min_seconds=2), log, arguments)


def time_lambdafm(arguments: Any) -> dict[str, Any]:
    workload = workloads.load_real_workload("gowalla", arguments.data, "gpu")
    contest = next(x for x in workload.cases if x.model == "lambdafm")
    job = Job("", contest.model, contest.options, "gpu", goal=contest.goal, min_seconds=0, max_seconds=5)
    return _run_job("jaxrec", job, workload.data, arguments)


def _run_job(system: str, job: Job, log: harness.BenchmarkData, arguments: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        log.save(path := Path(directory, "log.npz"))
        harness.release_device()  # The runner takes the lock itself.
        return throughput.run_job(
            system, replace(job, data_path=str(path), checkout=arguments.gru4rec), arguments.peer_python
        )


def time_sweeps(model: str) -> dict[str, Any]:
    return sweeps.measure(model, sweeps.create_pairs(*PAIRS))


def time_default_fit(path: Path, limit: float) -> dict[str, Any]:
    """Times a whole default `fit`, and tests the best epoch of its first `limit` seconds of training."""
    split, early = jaxrec.split(jaxrec.read(path), "last", seen="remove"), []
    jax.devices()

    def keep_early_best(epoch: Any) -> None:
        if epoch.train_seconds <= limit and all(epoch.validation > x.validation for x, _ in early):
            early[:] = [(epoch, epoch.recommender())]

    start = time.perf_counter()
    recommender = jaxrec.fit(
        jaxrec.NextItNet(),
        split.train,
        validation=split.validation,
        callbacks=[keep_early_best],
        progress=False,
    )
    record = recommender.record | {"fit_seconds": time.perf_counter() - start}
    return record | {
        "ndcg@10": jaxrec.evaluate(recommender, split.test)["ndcg@10"],
        "early_epoch": early[0][0].epoch,
        "early_ndcg@10": jaxrec.evaluate(early[0][1], split.test)["ndcg@10"],
    }


def _run_measurement(function: Callable, *arguments: Any) -> Any:
    harness.begin_warm_up()
    try:
        return function(*arguments)
    finally:
        harness.release_device()


def start_process(function: Callable, *arguments: Any) -> Future:
    """Calls `function` in a new process. Processes warm up concurrently, and are timed one at a time."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    return pool.submit(_run_measurement, function, *arguments)


def compute_speedup(
    name: str, jaxrec_result: dict[str, Any], peer_result: dict[str, Any], goal: float
) -> Figure:
    has_failed = "error" in jaxrec_result | peer_result
    ratio = None if has_failed else jaxrec_result["targets_per_second"] / peer_result["targets_per_second"]
    return Figure(name, ratio, f"at least {goal}", {"jaxrec": jaxrec_result, "peer": peer_result})


def measure_networks(arguments: argparse.Namespace) -> Iterator[Figure]:
    futures = []
    for shape, _ in SHAPES.values():
        options = shape._asdict() | {"learning_rate": 1e-3}
        create_data = functools.partial(create_interactions, shape, 256)
        peer = start_process(time_runner, "torch", "nextitnet", options, create_data, arguments)
        futures.append((start_process(time_steps, shape), peer))
    for (name, (_, goal)), (jaxrec_result, peer_result) in zip(SHAPES.items(), futures, strict=True):
        yield compute_speedup(
            f"{name}: times tuned PyTorch", jaxrec_result.result(), peer_result.result(), goal
        )


def measure_large_catalogues(arguments: argparse.Namespace) -> Iterator[Figure]:
    futures = start_process(time_fit, SHAPES["music-l"][0]), start_process(time_steps, MILLION, 16)
    fit_record, million = (future.result() for future in futures)
    yield Figure("music-l: training's share of a fit", fit_record["share"], "at least 0.85", fit_record)
    yield Figure("a million items: MiB of scratch memory", million["scratch_mib"], "under 1024", million)


def measure_softmaxes(arguments: argparse.Namespace) -> Iterator[Figure]:
    futures = {width: start_process(time_softmax, 16_384, 137_000, width) for width in (64, 128, 256)}
    for width, future in futures.items():
        result = future.result()
        ratio = result["ms"] / result["floor_ms"]
        yield Figure(f"softmax of width {width}: times its floor", ratio, "at most 1.4", result)


def measure_sessions(arguments: argparse.Namespace) -> Iterator[Figure]:
    if arguments.gru4rec:
        job = (
            "gru4rec",
            GRU4REC_OPTIONS,
            functools.partial(workloads.create_sequences, GRU4REC_ITEMS, 4, 1_000_000),
        )
        jaxrec_result, peer_result = [
            start_process(time_runner, system, *job, arguments) for system in ("jaxrec", "official")
        ]
        yield compute_speedup(
            "gru4rec: times the official code", jaxrec_result.result(), peer_result.result(), 50
        )


def measure_pairs(arguments: argparse.Namespace) -> Iterator[Figure]:
    goals = {"fbgd": 8, "ials": 60, "bpr": 133}
    for name, future in {name: start_process(time_sweeps, name) for name in goals}.items():
        result = future.result()
        yield Figure(
            f"{name}: ms for 20 M pairs", 1e3 * result["epoch_seconds"], f"under {goals[name]}", result
        )


def measure_lambdafm(arguments: argparse.Namespace) -> Iterator[Figure]:
    if arguments.data:
        result = start_process(time_lambdafm, arguments).result()
        yield Figure("lambdafm: s to its goal on Gowalla", result.get("seconds_to_goal"), "under 3", result)


def measure_default_fit(arguments: argparse.Namespace) -> Iterator[Figure]:
    """The first run verifies the kernels unless their verdicts are cached. Both runs compile everything else."""
    if arguments.data:
        first, record = (
            start_process(time_default_fit, arguments.data / accuracy.ML_1M, 2).result() for _ in range(2)
        )
        yield Figure("ML-1M: NDCG@10 after 2 s of training", record["early_ndcg@10"], "at least 0.20", record)
        yield Figure(
            "ML-1M: validation's share", record["validation_seconds"] / record["fit_seconds"], "under 0.1", {}
        )
        for name, run in (("first", first), ("second", record)):
            seconds = run["fit_seconds"] - run["train_seconds"] - run["validation_seconds"]
            yield Figure(f"ML-1M: s of compiling and set-up, {name} run", seconds, "under 8", run)


PARTS = {
    "nextitnet": measure_networks,
    "softmax": measure_softmaxes,
    "gru4rec": measure_sessions,
    "pairs": measure_pairs,
    "lambdafm": measure_lambdafm,
    "large": measure_large_catalogues,
    "accuracy": measure_default_fit,
}


def run_parts(arguments: argparse.Namespace) -> Iterator[Figure]:
    """The part "accuracy" times its compilation too, so it runs alone."""
    if "accuracy" in arguments.parts:
        yield from measure_default_fit(arguments)
    with ThreadPoolExecutor(len(PARTS)) as pool:
        parts = {pool.submit(list, PARTS[x](arguments)): x for x in arguments.parts if x != "accuracy"}
        for future in as_completed(parts):
            error = future.exception()
            yield from [Figure(parts[future], None, "", {"error": repr(error)})] if error else future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--data", type=Path, help="the directory of data sets, for the parts accuracy and lambdafm"
    )
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument(
        "--gru4rec", metavar="DIRECTORY", help="a checkout of hidasib/GRU4Rec_PyTorch_Official"
    )
    parser.add_argument("--out", type=Path, default=results_file.RESULTS_DIRECTORY / "gpu.json")
    arguments, figures = parser.parse_args(), []
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The peers share the GPU.
    if jax.default_backend() != "gpu":
        sys.exit("JAX sees no GPU. Install jaxrec with its cuda extra.")

    with tempfile.NamedTemporaryFile() as lock_file:
        os.environ[harness.LOCK_VARIABLE] = lock_file.name
        for figure in run_parts(arguments):
            text = f"failed: {figure.details}" if figure.value is None else f"{figure.value:.3g}"
            print(f"{figure.name:44} {text} (goal: {figure.goal})", flush=True)
            figures.append(figure._asdict())
            results_file.write_results(arguments.out, figures)


if __name__ == "__main__":
    main()
