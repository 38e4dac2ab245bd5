"""The timer and the validation that all systems in the comparison share.

A runner is a script that runs one job in its own process, so that its memory is measured separately and a peer can
be installed in another environment. This file therefore imports only NumPy.
"""

import contextlib
import fcntl
import functools
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np

K, QUERY_BATCH_SIZE = 20, 100
LOCK_VARIABLE = "JAXREC_BENCHMARK_LOCK"  # Names the lock file of processes that warm up concurrently.

Scorer = Callable[[np.ndarray, list[np.ndarray]], np.ndarray]
"""([Q] users, their histories) -> [Q, I] scores."""


@dataclass(frozen=True)
class Job:
    """Training lasts `min_seconds`, and then until Recall@20 reaches `goal` or `max_seconds` have passed."""

    data_path: str
    model: str
    options: dict[str, Any]
    platform: str = "cpu"
    devices: int = 1
    goal: float | None = None
    min_seconds: float = 3
    max_seconds: float = 30
    seconds_between_checks: float = 0.5
    setting: dict[str, Any] | None = None
    checkout: str | None = None


@dataclass(frozen=True)
class BenchmarkData:
    """Training sequences, and validation queries with their histories and targets. An unknown user is -1."""

    item_count: int
    events: np.ndarray
    offsets: np.ndarray
    query_users: np.ndarray
    query_events: np.ndarray
    query_offsets: np.ndarray
    targets: np.ndarray
    target_offsets: np.ndarray
    removes_seen: bool

    def save(self, path: Path) -> None:
        np.savez(path, **vars(self))

    @classmethod
    def load(cls, path: str) -> "BenchmarkData":
        with np.load(path) as file:
            return cls(**{name: x if x.ndim else x.item() for name, x in file.items()})

    @property
    def event_users(self) -> np.ndarray:
        """The user index of each event."""
        return np.arange(len(self.offsets) - 1).repeat(np.diff(self.offsets))

    def compute_recall(self, scorer: Scorer) -> float:
        """Returns Recall@K over all items. Ties count against the target."""
        histories, total = np.split(self.query_events, self.query_offsets[1:-1]), 0.0
        targets = np.split(self.targets, self.target_offsets[1:-1])
        for start in range(0, len(histories), QUERY_BATCH_SIZE):
            rows = slice(start, start + QUERY_BATCH_SIZE)
            scores = np.array(scorer(self.query_users[rows], histories[rows]))
            for row, history, query_targets in zip(scores, histories[rows], targets[rows], strict=True):
                if self.removes_seen:
                    row[history] = -np.inf
                total += np.mean(
                    (row[query_targets] > np.partition(row, -K - 1)[-K - 1]) & (query_targets >= 0)
                )
        return total / len(histories)


def begin_warm_up() -> None:
    """Keeps other processes from timing their work, until this one has called `begin_timing` or has ended."""
    _lock_device(fcntl.LOCK_SH)


def begin_timing() -> None:
    """Waits until no other process is warming up or timing."""
    _lock_device(fcntl.LOCK_EX)


def release_device() -> None:
    _lock_device(fcntl.LOCK_UN)


def _lock_device(operation: int) -> None:
    if path := os.environ.get(LOCK_VARIABLE):
        fcntl.flock(_open_lock_file(path), operation)


@functools.cache
def _open_lock_file(path: str) -> TextIO:
    return Path(path).open("a")


class Finished(Exception):
    """Raised through a system's training loop to end it."""


@dataclass
class Clock:
    """Accumulates training time, excluding warm-up and validation."""

    job: Job
    data: BenchmarkData
    seconds: float = 0
    target_count: float = 0
    warm_up_seconds: float | None = None
    seconds_to_goal: float | None = None
    recall: float | None = None
    _next_validation_seconds: float = 0
    _resume_time: float = field(default_factory=time.perf_counter)

    def start(self) -> None:
        self.warm_up_seconds = time.perf_counter() - self._resume_time
        begin_timing()
        self._resume_time = time.perf_counter()

    def tick(self, target_count: float, scorer: Scorer | None = None) -> None:
        """Records `target_count` finished targets and validates if due. Raises `Finished` at the end."""
        self.seconds += time.perf_counter() - self._resume_time
        self.target_count += target_count
        is_goal_pending = self.job.goal is not None and self.seconds_to_goal is None
        is_finished = self.seconds >= (self.job.max_seconds if is_goal_pending else self.job.min_seconds)
        is_validation_due = is_finished or self.seconds >= self._next_validation_seconds
        if is_goal_pending and is_validation_due and scorer is not None:
            self.recall = self.data.compute_recall(scorer)
            self._next_validation_seconds = max(
                1.15 * self.seconds, self.seconds + self.job.seconds_between_checks
            )
            self.seconds_to_goal = self.seconds if self.recall >= self.job.goal else None
        if is_finished:
            raise Finished
        self._resume_time = time.perf_counter()


Train = Callable[[Job, BenchmarkData, Clock], None]
"""Warms up, calls `clock.start`, and then trains and calls `clock.tick` until that raises."""


def measure_training(train: Train, job: Job, data: BenchmarkData) -> dict[str, Any]:
    clock = Clock(job, data)
    with contextlib.suppress(Finished):
        train(job, data, clock)
    return {
        "targets_per_second": clock.target_count / clock.seconds,
        "warm_up_seconds": clock.warm_up_seconds,
        "train_seconds": clock.seconds,
        "seconds_to_goal": clock.seconds_to_goal,
        "recall": clock.recall,
        "setting": job.setting,
    }


def find_fastest_setting(
    train: Train, job: Job, data: BenchmarkData, settings: Sequence[dict]
) -> dict[str, Any]:
    """Times `settings` in increasing size, until two in a row are no faster or a step takes seconds."""
    results: list[dict[str, Any]] = []
    for setting in settings:
        short_job = replace(job, setting=setting, goal=None, min_seconds=job.min_seconds / 2)
        results.append(measure_training(train, short_job, data))
        best = max(results, key=lambda result: result["targets_per_second"])
        if best not in results[-2:] or results[-1]["train_seconds"] > job.min_seconds:
            break
    return best


def main(
    train: Train,
    get_device_peak_bytes: Callable[[], int],
    settings: Sequence[dict] = (),
    goal_setting: dict | None = None,
) -> None:
    """Reads a job from the first argument, and writes the result to the file that the second names.

    A system with `settings` first reports its fastest. Its time to the goal is measured with `goal_setting`, since
    the fastest batch size is often too large to converge.
    """
    begin_warm_up()
    job = Job(**json.loads(sys.argv[1]))
    data = BenchmarkData.load(job.data_path)
    if settings and job.setting is None:
        result = {"fastest": find_fastest_setting(train, job, data, settings), "goal_setting": goal_setting}
    else:
        result = measure_training(train, job, data)
        release_device()
        result["peak_mib"] = (
            get_host_peak_bytes() if job.platform == "cpu" else get_device_peak_bytes()
        ) / 2**20
    Path(sys.argv[2]).write_text(json.dumps(result))


def get_host_peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `getrusage` starts from the peak of the parent.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def left_pad(histories: list[np.ndarray], length: int) -> np.ndarray:
    """Returns [Q, length]: each history's last item indices plus 1, left-padded with 0."""
    return np.stack(
        [np.pad(history[-length:] + 1, (max(0, length - len(history)), 0)) for history in histories]
    )
