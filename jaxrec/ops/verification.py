"""Checks a fused kernel on its device before training relies on it, and caches the verdict."""

import functools
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from jax import lax

from jaxrec.distributed.hardware import Hardware

TOLERANCE = 0.03  # Relative error of each result. Rounding to bfloat16 gives up to a third of it.
MAX_SLOWDOWN = 1.1  # Smaller differences are within the noise of a short timing.
TIMING_ROUNDS, REPETITIONS = 10, 16

logger = logging.getLogger(__name__)


class Trial(NamedTuple):
    """An operation on one class of shapes.

    Attributes:
        operation: Its name, for the log and the cache.
        shape_class: JSON values that identify the inputs. Equal classes share a verdict.
        create_inputs: Returns seeded random arguments, as NumPy arrays.
        evaluate: `(implementation, *arguments)` -> a pytree of values and gradients.
    """

    operation: str
    shape_class: dict[str, Any]
    create_inputs: Callable[[], tuple]
    evaluate: Callable[..., Any]


def select_implementation(trial: Trial, candidates: Sequence[str], reference: str, hardware: Hardware) -> str:
    """Returns the first of `candidates` that compiles, matches `reference` and is no slower; else `reference`.

    If `hardware` has no device, a candidate only has to lower for CUDA.
    """
    if os.environ.get("JAXREC_FUSED_KERNELS", "").lower() in ("0", "false"):
        return reference
    for candidate in candidates:
        if (rejection := _get_verdict(trial, candidate, reference, hardware)) is None:
            return candidate
        logger.warning("The %s %s kernel is not used: %s.", candidate, trial.operation, rejection)
    return reference


def round_size(size: int, maximum: int) -> int:
    """Returns the size that stands for `size` in a shape class: the next power of 2, up to `maximum`."""
    return min(1 << (size - 1).bit_length(), maximum)


def _get_verdict(trial: Trial, candidate: str, reference: str, hardware: Hardware) -> str | None:
    """Returns why `candidate` is rejected, or None."""
    device = hardware.device
    key = {
        "operation": trial.operation,
        "implementations": [candidate, reference],
        "shape_class": trial.shape_class,
        "device": device and [device.device_kind, device.client.platform_version],
        "jax": jax.__version__,
        "source": _hash_kernel_source(),
    }
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    path = platformdirs.user_cache_path("jaxrec") / "kernels" / f"{name}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):  # A missing or damaged entry is recomputed.
        return json.loads(path.read_text())["rejection"]
    try:
        if device is None:
            traced = jax.jit(trial.evaluate, static_argnums=0).trace(candidate, *trial.create_inputs())
            traced.lower(lowering_platforms=("cuda",))
            return None
        verdict = _run_trial(trial, candidate, reference, device)
    except Exception as error:  # Pallas and cuDNN raise many types. The cause may be transient: do not cache.
        first_line = str(error).partition("\n")[0]
        return f"it raised {type(error).__name__} ({first_line})"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(key | verdict))
    return verdict["rejection"]


def _run_trial(trial: Trial, candidate: str, reference: str, device: Any) -> dict[str, Any]:
    inputs = jax.device_put(trial.create_inputs(), device)

    @functools.partial(jax.jit, static_argnums=0)
    def evaluate(name: str, *arguments: Any) -> Any:
        """Repeats the operation on the device. One call of a small one would time only its dispatch."""
        run = jax.jit(functools.partial(trial.evaluate, name))

        def repeat(_: Any, previous: Any) -> Any:
            return run(*lax.optimization_barrier((arguments, previous))[0])

        zeros = jax.tree.map(jnp.zeros_like, run.eval_shape(*arguments))
        return lax.fori_loop(0, REPETITIONS, repeat, zeros)

    with ThreadPoolExecutor() as pool:
        functions = list(
            pool.map(lambda name: evaluate.lower(name, *inputs).compile(), (candidate, reference))
        )
    actual, expected = (jax.tree.leaves(jax.device_get(function(*inputs))) for function in functions)
    rounds = [[_time_call(function, inputs) for function in functions] for _ in range(TIMING_ROUNDS)]
    error = float(np.max(list(map(_compute_relative_error, actual, expected))))
    seconds, reference_seconds = np.min(rounds, axis=0).tolist()
    rejection = None
    if not error <= TOLERANCE:
        rejection = f"its results differ from those of {reference} by {error:.1%}"
    elif seconds > MAX_SLOWDOWN * reference_seconds:
        rejection = f"it takes {seconds * 1e3:.3f} ms, and {reference} {reference_seconds * 1e3:.3f} ms"
    return {
        "rejection": rejection,
        "error": error,
        "seconds": seconds,
        "reference_seconds": reference_seconds,
    }


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30))


def _time_call(function: Callable, inputs: tuple) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*inputs))
    return (time.perf_counter() - start) / REPETITIONS


def _hash_kernel_source() -> str:
    """Editing a kernel, its reference or its trial invalidates the cache."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
