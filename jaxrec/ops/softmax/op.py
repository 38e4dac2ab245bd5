"""`log_partition`: one differentiable operation over four implementations."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrec.distributed.hardware import Hardware
from jaxrec.distributed.sharded_table import ShardedTable, TableLike, get_local_shard, slice_local_rows
from jaxrec.ops.softmax.cudnn import compute_with_attention
from jaxrec.ops.softmax.hopper import compute_on_hopper
from jaxrec.ops.softmax.inputs import (
    MASKED,
    ExcludedItems,
    Implementation,
    LogPartitionInputs,
    LogPartitionTerms,
)
from jaxrec.ops.softmax.xla import compute_chunked, compute_unchunked

IMPLEMENTATIONS: dict[str, Implementation] = {
    "plain": compute_unchunked,
    "chunked": compute_chunked,
    "cudnn": compute_with_attention,
    "hopper": compute_on_hopper,
}
SUPPORTS_EXCLUSION = ("plain", "chunked")


def log_partition(
    hidden: Array,
    table: TableLike,
    weights: Array,
    bias: TableLike | None = None,
    excluded: ExcludedItems | None = None,
    *,
    extra_logits: Array | None = None,
    implementation: str = "chunked",
    hardware: Hardware = Hardware(),
) -> Array:
    """Computes `sum(weights * logsumexp(hidden @ table.T + bias, axis=1))` without saving the logits.

    Args:
        hidden: [R, D] query vectors of any float type.
        table: [I, D] item vectors. If it is `ShardedTable`, each device scores all rows against its shard.
        weights: [R] non-negative row weights. Zero masks a row.
        bias: [I] item biases.
        excluded: Items to exclude from each row's sum. Only "plain" and "chunked" support it.
        extra_logits: float32 [R], one more logit in each row's sum.
        implementation: "plain", "chunked", "cudnn" or "hopper"; see `choose_implementation`.
        hardware: Determines the operand type of the products and the chunk size.

    Returns:
        A float32 scalar.
    """
    if excluded is not None and implementation not in SUPPORTS_EXCLUSION:
        raise ValueError(
            f"`excluded` requires an implementation in {SUPPORTS_EXCLUSION}; got {implementation!r}."
        )
    kernel, axis_name = IMPLEMENTATIONS[implementation], None
    if isinstance(table, ShardedTable):
        bias = jnp.where(table.get_valid_mask(), 0.0 if bias is None else get_local_shard(bias), MASKED)
        table, axis_name = table.rows, table.axis_name
    # The kernels accumulate in float32. Differentiating the casts gives each gradient its input's type.
    operands = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (hidden, table, bias, weights))
    return _log_partition(kernel, hardware, axis_name, *operands, excluded, extra_logits)


def _forward(
    kernel: Implementation,
    hardware: Hardware,
    axis_name: str | None,
    hidden: Array,
    table: Array,
    bias: Array | None,
    weights: Array,
    excluded: ExcludedItems | None,
    extra_logits: Array | None,
) -> tuple[Array, tuple[LogPartitionTerms, Array | None]]:
    # The sum is a scalar, so its gradients are known, up to a factor, in the forward pass.
    rows = hidden, weights, excluded, extra_logits
    if axis_name is not None:
        rows = lax.all_gather(rows, axis_name, tiled=True)
    hidden, all_weights, excluded, all_extra_logits = rows
    terms = kernel(
        LogPartitionInputs(hidden, table, bias, all_weights, excluded, hardware, axis_name, all_extra_logits)
    )
    if axis_name is not None:
        hidden_gradient = lax.psum_scatter(terms.hidden, axis_name, tiled=True)
        terms = terms._replace(lse=slice_local_rows(terms.lse, axis_name), hidden=hidden_gradient)
    extra_gradient = None if extra_logits is None else weights * jnp.exp(extra_logits - terms.lse)
    return (weights * terms.lse).sum(), (terms, extra_gradient)


def _backward(
    kernel: Implementation,
    hardware: Hardware,
    axis_name: str | None,
    gradients: tuple[LogPartitionTerms, Array | None],
    cotangent: Array,
) -> tuple[Array | None, ...]:
    terms, extra_gradient = jax.tree.map(lambda gradient: cotangent * gradient, gradients)
    return terms.hidden, terms.table, terms.bias, terms.lse, None, extra_gradient


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _log_partition(*arguments: object) -> Array:
    return _forward(*arguments)[0]  # type: ignore[arg-type]


_log_partition.defvjp(_forward, _backward)
