"""Coordination between hosts. All run one program on the same data, and only the primary writes files."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrec.errors import InputError


def initialize_hosts(
    coordinator: str | None = None, host_count: int | None = None, host_index: int | None = None
) -> None:
    """Joins a multi-host job. Without arguments, JAX detects the hosts from Slurm or the TPU slice.

    Args:
        coordinator: The "address:port" at which the primary host listens.
        host_count: Number of hosts in the job.
        host_index: Index of this host, from 0.
    """
    if len({value is None for value in (coordinator, host_count, host_index)}) > 1:
        raise InputError("Pass all of `coordinator`, `host_count` and `host_index`, or none of them.")
    # By default JAX would listen on every interface and query cloud metadata services.
    options: dict[str, Any] = {
        "coordinator_bind_address": coordinator,
        "cluster_detection_method": "deactivate",
    }
    try:
        jax.distributed.initialize(coordinator, host_count, host_index, **options if coordinator else {})
    except (ValueError, IndexError) as error:
        raise InputError(
            f"Cannot join the other hosts ({str(error).rstrip('.')}). "
            "Outside Slurm and TPUs, pass `coordinator` as ADDRESS:PORT, `host_count` and `host_index` (from 0)."
        ) from error


def is_primary_process() -> bool:
    return jax.process_index() == 0


def gather_from_hosts(value: Any) -> np.ndarray:
    """Returns every host's `value`, stacked on a new leading axis. All hosts must call it."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    # Before JAX 0.12.2, rows come in the order of the devices, which on some TPU slices is not that of the hosts.
    indices, values = multihost_utils.process_allgather((np.int32(jax.process_index()), np.asarray(value)))
    return values[np.argsort(indices)]


def is_true_on_any_host(condition: Any) -> bool:
    """Returns whether `condition` is true on any host. All hosts must call it."""
    return bool(gather_from_hosts(bool(condition)).any())


def broadcast_from_primary(number: float) -> float:
    """Returns the primary host's `number` bit for bit, so that rounding cannot make hosts decide differently."""
    return float(gather_from_hosts(np.array([number], np.float64).view(np.uint32))[0].view(np.float64)[0])


def is_same_on_all_hosts(value: Any) -> bool:
    """Returns whether all hosts have this JSON `value`."""
    digests = gather_from_hosts(np.frombuffer(hashlib.sha256(json.dumps(value).encode()).digest(), np.uint8))
    return bool((digests == digests[0]).all())


def check_same_on_all_hosts(get_value: Callable[[], Any], message: str) -> None:
    """Raises `InputError(message)` unless `get_value` returns the same JSON value on all hosts."""
    if jax.process_count() > 1 and not is_same_on_all_hosts(get_value()):
        raise InputError(message)


def run_on_primary(action: Callable[[], object]) -> None:
    """Runs `action` on the primary host. The other hosts wait for it, and raise if it raises."""
    try:
        if is_primary_process():
            action()
    except Exception:
        is_true_on_any_host(True)
        raise
    if is_true_on_any_host(False):
        raise InputError("The primary host has stopped with an error. Its log has the cause.")
