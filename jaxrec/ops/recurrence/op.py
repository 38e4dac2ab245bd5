"""The first-order linear recurrence, whose gradient is the same recurrence run backwards."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrec.distributed.hardware import Hardware
from jaxrec.ops.verification import Trial, round_size, select_implementation

MAX_TRIAL_ROWS, MAX_TRIAL_LENGTH = 128, 256


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def linear_recurrence(decay: Array, x: Array, implementation: str = "xla") -> Array:
    """Computes `h[t] = decay[t] * h[t - 1] + x[t]` from a zero state.

    Args:
        decay: [B, L, D].
        x: [B, L, D].
        implementation: "xla" or "hopper"; see `choose_implementation`.

    Returns:
        The [B, L, D] states.
    """
    return _scan(decay, x, implementation, reverse=False)


@functools.cache
def choose_implementation(batch_size: int, length: int, width: int, hardware: Hardware) -> str:
    """Returns the name of the implementation for [batch_size, length, width] inputs."""
    shape = round_size(batch_size, MAX_TRIAL_ROWS), round_size(length, MAX_TRIAL_LENGTH), width

    def create_inputs() -> tuple:
        return tuple(np.random.default_rng(0).random((3, *shape), np.float32))

    def evaluate(implementation: str, decay: Array, x: Array, cotangent: Array) -> Any:
        h, pull_back = jax.vjp(lambda *inputs: linear_recurrence(*inputs, implementation), decay, x)
        return h, pull_back(cotangent)

    trial = Trial("recurrence", {"shape": shape}, create_inputs, evaluate)
    return select_implementation(trial, ["hopper"] if hardware.capability == 9 else [], "xla", hardware)


def _scan(decay: Array, x: Array, implementation: str, reverse: bool) -> Array:
    if implementation == "hopper":
        from jaxrec.ops.recurrence.hopper_kernel import scan_lanes

        return scan_lanes(decay, x, reverse)
    return lax.platform_dependent(
        cpu=lambda: scan_sequentially(decay, x, reverse),
        default=lambda: scan_associatively(decay, x, reverse),
    )


def scan_sequentially(decay: Array, x: Array, reverse: bool) -> Array:
    """Scans in L steps, with the least arithmetic."""

    def step(h: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        h = inputs[0] * h + inputs[1]
        return h, h

    time_major = decay.swapaxes(0, 1), x.swapaxes(0, 1)
    return lax.scan(step, jnp.zeros_like(x[:, 0]), time_major, reverse=reverse)[1].swapaxes(0, 1)


def scan_associatively(decay: Array, x: Array, reverse: bool) -> Array:
    """Scans in 2 log L steps, with twice the arithmetic."""

    def compose(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return first[0] * second[0], first[1] * second[0] + second[1]

    return lax.associative_scan(compose, (decay, x), reverse=reverse, axis=1)[1]


def _forward(decay: Array, x: Array, implementation: str) -> tuple[Array, tuple[Array, Array]]:
    h = _scan(decay, x, implementation, reverse=False)
    return h, (decay, h)


def _backward(implementation: str, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    decay, h = saved
    next_decay = jnp.pad(decay[:, 1:], ((0, 0), (0, 1), (0, 0)))
    x_gradient = _scan(next_decay, cotangent, implementation, reverse=True)
    return x_gradient * jnp.pad(h[:, :-1], ((0, 0), (1, 0), (0, 0))), x_gradient


linear_recurrence.defvjp(_forward, _backward)
