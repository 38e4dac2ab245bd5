"""The training state and the gradient step. A block of steps is one compiled scan over sharded batches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxrec.distributed.devices import (
    AXIS,
    Devices,
    concatenate_over_devices,
    get_global_row_indices,
    sum_over_devices,
)
from jaxrec.distributed.sharded_table import get_local_shard, is_sharded, to_local_indices
from jaxrec.objectives.base import Objective, StepInputs
from jaxrec.ops.embedding import Lookups, gather_lookups, lookup
from jaxrec.ops.sparse_optimizers import TableState
from jaxrec.training.flatten_params import FlatParams, Unflatten, flatten_dense_params
from jaxrec.training.hyperparameters import Hyperparameters, bind_hyperparameters
from jaxrec.types import Params


class TrainState(NamedTuple):
    """The state of gradient descent. Checkpoints store its leaves in this order.

    Attributes:
        params: The trained parameters.
        optimizer: The optimiser state of the dense parameters, and that of each sparse table by name.
        average: The moving average of the dense parameters, or None. Sparse tables are not averaged.
        step: int32 scalar, the number of completed steps.
        row_state: [B, ...] arrays that each batch row carries to the next step; see `Objective.init_row_state`.
        sampler_state: The latest result of `Objective.compute_sampler_state`.
    """

    params: Params
    optimizer: tuple[optax.OptState, dict[str, optax.OptState]]
    average: Params | None
    step: Array
    row_state: Any
    sampler_state: Any


class _DenseState(NamedTuple):
    params: FlatParams
    optimizer: optax.OptState
    average: FlatParams | None


class _Carry(NamedTuple):
    """One device's `TrainState` during a scan, with its small parameters flattened."""

    dense: _DenseState
    tables: dict[str, TableState]
    step: Array
    row_state: Any
    sampler_state: Any


@functools.lru_cache(maxsize=16)
def build_state_initializer(
    static_objective: Objective, has_average: bool, batch_size: int, devices: Devices, sharded_names: tuple
) -> Callable[[Array, Params, Hyperparameters], TrainState]:
    """Returns a function for `Devices.create`. Its `initial_params` replace random parameters."""

    def init_state(key: Array, initial_params: Params, hyperparameters: Hyperparameters) -> TrainState:
        objective = bind_hyperparameters(static_objective, hyperparameters)
        params = devices.split_tables(objective.init(key), sharded_names) | initial_params
        dense_params = {name: x for name, x in params.items() if name not in objective.sparse_tables}
        optimizer_states = (
            objective.optimizer().init(flatten_dense_params(params, objective)[0]),
            {name: objective.row_optimizer().init(params[name]) for name in objective.sparse_tables},
        )
        average = dense_params if has_average else None
        row_state = objective.init_row_state(batch_size)
        sampler_state = objective.compute_sampler_state(params)
        return TrainState(params, optimizer_states, average, jnp.int32(0), row_state, sampler_state)

    return init_state


@functools.lru_cache(maxsize=16)
def build_block_runner(
    static_objective: Objective, averaging: float, batch_size: int, devices: Devices, donate: bool
) -> Callable:
    """Returns a function that runs one step for each of a block's stacked batches, on all `devices`.

    It takes `(batches, key data, checkpoint request)` with a leading device axis, the state, the constants and
    the traced hyperparameters. It returns the new state and [4] sums: loss, weight, targets, checkpoint requests.
    """

    def run_block(
        shard: tuple[Any, Array, Array], state: TrainState, constants: Any, hyperparameters: Hyperparameters
    ) -> tuple[TrainState, Array]:
        objective = bind_hyperparameters(static_objective, hyperparameters)
        batches, key_data, checkpoint_request = shard
        key = jax.random.wrap_key_data(key_data)
        row_indices = get_global_row_indices(devices.get_shard_size(batch_size))
        # Seeds depend on a row's index in the global batch, and so not on the number of devices.
        fold_in = jax.vmap(jax.random.fold_in, (None, 0))
        step_keys = fold_in(key, state.step + jnp.arange(len(jax.tree.leaves(batches)[0])))
        seeds = jax.random.key_data(jax.vmap(fold_in, (0, None))(step_keys, row_indices))[..., 0]
        # Sampling for all steps at once keeps its many small kernels out of the loop.
        batches = jax.vmap(objective.add_samples, (0, None, 0, 0))(batches, constants, step_keys, seeds)

        carry, unflatten = _to_carry(state, objective, row_indices)
        run_step = functools.partial(_run_step, objective, averaging, unflatten, constants)
        carry, sums = lax.scan(run_step, carry, (batches, seeds))
        state = _from_carry(carry, unflatten, batch_size)
        return state, jnp.append(sums.sum(axis=0), sum_over_devices(checkpoint_request))

    return devices.map(run_block, updates=True, donate=donate)


def _to_carry(state: TrainState, objective: Objective, row_indices: Array) -> tuple[_Carry, Unflatten]:
    """Returns the carry of the batch rows `row_indices`, and the function that unflattens its dense parameters."""
    dense_optimizer, table_optimizers = state.optimizer
    params, unflatten = flatten_dense_params(state.params, objective)
    average = None if state.average is None else flatten_dense_params(state.average, objective)[0]
    tables = {}
    for name, optimizer in table_optimizers.items():
        rows = state.params[name]
        tables[name] = TableState(rows, optimizer, jnp.zeros(len(get_local_shard(rows)), jnp.int32))
    row_state = jax.tree.map(lambda x: lookup(x, row_indices), state.row_state)
    dense = _DenseState(params, dense_optimizer, average)
    return _Carry(dense, tables, state.step, row_state, state.sampler_state), unflatten


def _from_carry(carry: _Carry, unflatten: Unflatten, batch_size: int) -> TrainState:
    dense, tables = carry.dense, carry.tables
    return TrainState(
        unflatten(dense.params) | {name: table.rows for name, table in tables.items()},
        (dense.optimizer, {name: table.optimizer for name, table in tables.items()}),
        None if dense.average is None else unflatten(dense.average),
        carry.step,
        jax.tree.map(lambda x: x[:batch_size], concatenate_over_devices(carry.row_state)),
        carry.sampler_state,
    )


def _run_step(
    objective: Objective, averaging: float, unflatten: Unflatten, constants: Any, carry: _Carry, inputs: tuple
) -> tuple[_Carry, Array]:
    """Applies one update. Returns the new carry and the step's [3] sums of loss, weight and targets."""
    (batch, seeds), sampler_state = inputs, carry.sampler_state
    params = unflatten(carry.dense.params) | {name: table.rows for name, table in carry.tables.items()}
    if sampler_state is not None:
        should_refresh = (carry.step + 1) % objective.sampler_refresh_interval == 0
        sampler_state = lax.cond(
            should_refresh, lambda: objective.compute_sampler_state(params), lambda: carry.sampler_state
        )
    batch = objective.complete_batch(batch, params, constants, sampler_state, seeds)
    weights, target_count = objective.weights(batch)
    weight_sum, target_count = sum_over_devices((weights.sum(), target_count))
    # Dividing first makes the sum over devices the mean, however unevenly rows are masked.
    divisor = jnp.where(weight_sum > 0, objective.compute_loss_divisor(weight_sum), 1)
    step_inputs = StepInputs(batch, weights / divisor, seeds, carry.row_state, constants)

    lookups = objective.reads(batch)
    sparse_lookups = {role: entry for role, entry in lookups.items() if entry[0] in carry.tables}
    dense_lookups = {role: lookups[role] for role in lookups if role not in sparse_lookups}

    def compute_loss(flat_params: FlatParams, sparse_rows: dict[str, Array]) -> tuple[Array, Any]:
        dense_params = unflatten(flat_params)
        rows = sparse_rows | gather_lookups(dense_params, dense_lookups)
        return objective.loss(dense_params, rows, step_inputs)

    (loss, row_state), (gradient, row_gradients) = jax.value_and_grad(compute_loss, (0, 1), has_aux=True)(
        carry.dense.params, objective.gather_rows(params, sparse_lookups)
    )
    loss, gradient = sum_over_devices((loss, gradient))

    # Fused into the update, the gradient would read parameters out of order, and so force a GPU to copy them.
    vector = lax.platform_dependent(gradient.vector, cpu=lambda x: x, default=lax.optimization_barrier)
    gradient = gradient._replace(vector=vector)

    step = carry.step + 1
    # The average is short in early steps, so that it forgets the random initialisation.
    average_step_size = jnp.maximum(1 - averaging, 4 / (step + 4))
    has_targets = weight_sum > 0  # An epoch may be padded with empty steps. Momentum must not act in those.
    dense = _update_dense(carry.dense, gradient, objective, average_step_size, has_targets)
    tables = {}
    for name, table in carry.tables.items():
        indices, gradients = _collect_row_gradients(name, sparse_lookups, row_gradients)
        tables[name] = _update_rows(table, objective, jnp.where(has_targets, indices, -1), gradients)
    sums = jnp.stack([loss * divisor, weight_sum, target_count])
    return _Carry(dense, tables, step, row_state, sampler_state), sums


def _update_dense(
    state: _DenseState, gradient: FlatParams, objective: Objective, average_step_size: Array, condition: Array
) -> _DenseState:
    """Applies `gradient` and updates the moving average, if `condition` is true."""
    optimizer = objective.optimizer()

    def update(state: _DenseState) -> _DenseState:
        updates, optimizer_state = optimizer.update(gradient, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        average = state.average and optax.incremental_update(params, state.average, average_step_size)
        return _DenseState(params, optimizer_state, average)

    # On a CPU, a select would copy the state. On an accelerator, a branch would wait for the host.
    return lax.platform_dependent(
        cpu=lambda: lax.cond(condition, update, lambda x: x, state),
        default=lambda: jax.tree.map(functools.partial(jnp.where, condition), update(state), state),
    )


def _update_rows(table: TableState, objective: Objective, indices: Array, gradients: Array) -> TableState:
    """Applies the gradients of the rows that this device holds. Every device receives all gradients."""
    if is_sharded(table.rows):
        indices = to_local_indices(indices, len(table.slots), AXIS)
    local_table = jax.tree.map(get_local_shard, table, is_leaf=is_sharded)
    local_table = objective.row_optimizer().update(local_table, indices, gradients)
    return jax.tree.unflatten(jax.tree.structure(table), jax.tree.leaves(local_table))


def _collect_row_gradients(table_name: str, lookups: Lookups, row_gradients: Params) -> tuple[Array, Array]:
    """Returns the [N] indices and [N, ...] gradients of all devices' lookups in one table."""
    indices_by_role = {role: indices for role, (name, indices) in lookups.items() if name == table_name}
    indices = [x.ravel() for x in indices_by_role.values()]
    gradients = [lax.collapse(row_gradients[role], 0, x.ndim) for role, x in indices_by_role.items()]
    return concatenate_over_devices((jnp.concatenate(indices), jnp.concatenate(gradients)))
