"""Properties of the device and the host on which kernels depend."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import psutil
from jax.typing import DTypeLike
from threadpoolctl import ThreadpoolController

Precision = Literal["auto", "float32", "bfloat16"]
_BLAS_LIMIT = threading.Lock()


@dataclass(frozen=True)
class Hardware:
    """A device type.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
        capability: NVIDIA's major compute capability, else 0.
        device: A JAX device of this type on which to verify kernels, or None to compile without one.
        precision: The name of `dtype`, or "auto" for the fastest that the device has.
    """

    platform: str = "cpu"
    capability: int = 0
    device: Any = field(default=None, repr=False)
    precision: Precision = field(default="auto", repr=False)

    @property
    def dtype(self) -> DTypeLike:
        """The operand type of matrix products in training. Accumulators and parameters stay float32."""
        if self.precision != "auto":
            return getattr(jnp, self.precision)
        return jnp.bfloat16 if self.platform == "tpu" or self.capability >= 8 else jnp.float32

    @property
    def tile_size(self) -> int:
        """The number of scores to hold at once: enough for a CPU's cache, or to saturate an accelerator."""
        return 3 << 20 if self.platform == "cpu" else 1 << 27


def get_free_host_bytes() -> int:
    """Returns the available host memory, capped at the container's limit."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


@contextmanager
def limit_blas_threads(*, for_jax: bool = False) -> Iterator[None]:
    """Limits BLAS to one thread, because idle OpenBLAS threads spin on the cores that XLA needs.

    The limit is process-wide, so only the first thread that enters sets and restores it.

    Args:
        for_jax: Whether to include SciPy's library, which JAX calls, at the cost of importing it.
    """
    if not _BLAS_LIMIT.acquire(blocking=False):
        yield
        return
    try:
        with _get_thread_pools(for_jax).limit(limits=1, user_api="blas"):
            yield
    finally:
        _BLAS_LIMIT.release()


@functools.cache
def _get_thread_pools(for_jax: bool) -> ThreadpoolController:
    if for_jax:
        import scipy.linalg  # noqa: F401

    return ThreadpoolController()
