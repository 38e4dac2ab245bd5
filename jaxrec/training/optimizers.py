"""The learning rate schedule, Muon and gradient clipping, for the flat parameters of a gradient step."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrec.distributed.sharded_table import is_sharded
from jaxrec.training.flatten_params import FlatParams

ScheduleType = Literal["constant", "linear", "cosine"]
FINAL_RATE_FRACTION = 0.05  # Training can continue past the end of the decay.
MUON_MOMENTUM = 0.9
ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that both share a rate (Liu et al., 2025).


def build_schedule(
    peak_rate: float, schedule_type: ScheduleType, warmup_steps: int, decay_steps: int
) -> optax.ScalarOrSchedule:
    """Returns the product of `peak_rate`, a linear warm-up, and a decay over the first `decay_steps` steps."""
    if schedule_type == "constant" and not warmup_steps:
        return peak_rate  # A schedule would add a counter to the optimiser state that checkpoints store.
    decay = optax.constant_schedule(1.0)
    if schedule_type == "linear":
        decay = optax.linear_schedule(1.0, FINAL_RATE_FRACTION, decay_steps)
    elif schedule_type == "cosine":
        decay = optax.cosine_decay_schedule(1.0, decay_steps, FINAL_RATE_FRACTION)
    return lambda step: peak_rate * jnp.minimum((step + 1) / (warmup_steps + 1), 1) * decay(step)


def add_muon(
    optimizer: optax.GradientTransformation, learning_rate: optax.ScalarOrSchedule, weight_decay: float
) -> optax.GradientTransformation:
    """Returns an optimiser that applies Muon to `FlatParams.matrices`, and `optimizer` to the rest."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.chain(
        optax.contrib.scale_by_muon(
            beta=MUON_MOMENTUM, weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: axes, tree)
        ),
        optax.stateless_with_tree_map(lambda x, _: ADAM_UPDATE_RMS * max(x.shape[1:]) ** 0.5 * x),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    labels = FlatParams(vector="other", large_arrays="other", tables="other", matrices="muon")  # type: ignore[arg-type]
    return optax.partition({"muon": muon, "other": optimizer}, labels)


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Returns `optax.clip_by_global_norm` for gradients that may have sharded tables."""

    def compute_squared_norm(x: Any) -> Array:
        return lax.psum(jnp.square(x.rows).sum(), x.axis_name) if is_sharded(x) else jnp.square(x).sum()

    def clip(gradient: FlatParams, _: FlatParams | None) -> FlatParams:
        norm = jnp.sqrt(sum(map(compute_squared_norm, jax.tree.leaves(gradient, is_leaf=is_sharded))))
        return optax.tree.scale(max_norm / jnp.maximum(norm, max_norm), gradient)

    return optax.stateless(clip)
