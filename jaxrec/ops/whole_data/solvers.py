"""Solvers that minimise the L2-regularised loss over the rows, with the columns fixed.

Each takes [M, K] `rows`, [N, K] `columns`, a `Side` and [M] L2 `penalties`. It returns the loss before the
update, and the updated rows.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrec.data.batching.length_buckets import Chunking
from jaxrec.data.pairs import WeightedPairs
from jaxrec.ops.whole_data.loss import (
    RowSystems,
    Side,
    compute_gram,
    dot_rows,
    get_namespace,
    map_row_systems,
    multiply_matrices,
)

EPSILON = 1e-20  # Avoids division by zero for a row without weight, such as padding.
FOLD_IN = Chunking(max_entries=1 << 13, max_rows=128)


def exact(
    rows: Array,
    columns: Array,
    side: Side,
    penalties: Array,
    axis_name: str | None = None,
    free: int | None = None,
) -> tuple[Array, Array]:
    """Solves each row's normal equations, in O(pairs K² + M K³). Only the first `free` coordinates change."""

    def solve(chunk: RowSystems) -> tuple[Array, Array]:
        loss, half_gradient = chunk.compute_loss_and_half_gradient()
        return loss, chunk.x.at[:, :free].add(compute_newton_step(chunk, half_gradient[:, :free]))

    return map_row_systems(solve, jnp.asarray(rows), columns, side, penalties, axis_name)


def compute_newton_step(chunk: RowSystems, half_gradient: Any) -> Any:
    """Returns the Newton step of the first F coordinates, given their [P, F] `half_gradient`. In JAX or NumPy."""
    xp, free = half_gradient.__array_namespace__(), half_gradient.shape[1]
    free_columns = chunk.columns[..., :free]
    system = (free_columns * chunk.excess_weights[..., None]).mT @ free_columns
    system = system + chunk.weights[..., None] * chunk.gram[:free, :free]
    system += (chunk.penalties[..., None] + EPSILON) * xp.eye(free, dtype=half_gradient.dtype)
    if xp is np:
        return -np.linalg.solve(system, half_gradient[..., None])[..., 0]
    # On a CPU, a batched solve waits for XLA's threads while it holds one, so several at once deadlock.
    return -lax.platform_dependent(
        (system, half_gradient),
        cpu=functools.partial(lax.map, _solve_positive_definite),
        default=jax.vmap(_solve_positive_definite),
    )


def _solve_positive_definite(equation: tuple[Array, Array]) -> Array:
    return jax.scipy.linalg.solve(*equation, assume_a="pos")


def fold_in(
    pairs: WeightedPairs,
    columns: np.ndarray,
    gram: np.ndarray,
    negative_target_term: np.ndarray | float,
    penalties: np.ndarray,
    start: np.ndarray | None = None,
    free: int | None = None,
) -> np.ndarray:
    """Returns the regularised step from `start` to each row's minimum, in the first `free` coordinates.

    It runs in NumPy, so that a new history length needs no compilation.
    """
    start = np.zeros((len(pairs.observed), columns.shape[1]), np.float32) if start is None else start

    def step(rows: Any, indices: np.ndarray, excess: np.ndarray, targets: np.ndarray) -> np.ndarray:
        x, weights = start[rows], pairs.row_weights[rows, None]
        chunk = RowSystems(x, columns[indices], excess, targets, weights, 0, gram, negative_target_term)
        half_gradient = chunk.compute_loss_and_half_gradient()[1][:, :free]
        return compute_newton_step(chunk._replace(penalties=penalties[rows, None] + 1e-6), half_gradient)

    if len(start) == 1:  # Sorting one row into buckets would take as long as solving it.
        return step([0], *(x[None] for x in (pairs.observed.values, *pairs.compute_corrections()[:2])))
    matrix = Side.of(pairs, FOLD_IN).pairs
    steps = [
        step(*chunk)
        for bucket in matrix.parts
        for chunk in zip(bucket.rows, bucket.columns, *bucket.values, strict=True)
    ]
    return np.concatenate(steps)[matrix.row_positions]


def conjugate_gradient(
    rows: Array, columns: Array, side: Side, penalties: Array, axis_name: str | None = None, steps: int = 2
) -> tuple[Array, Array]:
    """Runs conjugate-gradient `steps` from `rows` (Takács et al., RecSys 2011), in O(steps pairs K + (M + N) K²).

    It works in the eigenbasis of the Gram matrix. There the Hessian of the unobserved pairs is diagonal, so it is
    cheap to apply and serves as a preconditioner. It runs in JAX or NumPy.
    """
    xp = get_namespace(rows, columns, side, penalties)
    # NumPy would raise on the Gram matrix of a diverged table. The result is non-finite either way.
    spectrum, basis = xp.linalg.eigh(xp.nan_to_num(compute_gram(columns, side.column_weights, axis_name)))
    spectrum, columns = xp.maximum(spectrum, 0), multiply_matrices(columns, basis)
    mean_squares = xp.square(columns).mean(axis=0)

    def solve(chunk: RowSystems) -> tuple[Array, Array]:
        (loss, half_gradient), x = chunk.compute_loss_and_half_gradient(), chunk.x
        observed = xp.maximum(chunk.excess_weights.sum(axis=1, keepdims=True), 0) * mean_squares
        diagonal = chunk.weights * spectrum + chunk.penalties
        preconditioner = 1 / (diagonal + observed + EPSILON)
        direction = -preconditioner * half_gradient
        residual_norm = -dot_rows(half_gradient, direction)
        for step in range(1, steps + 1):
            scores, unobserved_term = chunk.compute_scores(direction), diagonal * direction
            weighted_scores = chunk.excess_weights * scores
            curvature = dot_rows(weighted_scores, scores) + dot_rows(unobserved_term, direction)
            step_size = residual_norm / (xp.maximum(curvature, 0) + EPSILON)
            x += step_size * direction
            if step == steps:
                break
            half_gradient += step_size * (chunk.combine_columns(weighted_scores) + unobserved_term)
            preconditioned = preconditioner * half_gradient
            previous_norm, residual_norm = residual_norm, dot_rows(half_gradient, preconditioned)
            direction = residual_norm / (previous_norm + EPSILON) * direction - preconditioned
        return loss, x

    rows = multiply_matrices(rows, basis)
    loss, rows = map_row_systems(solve, rows, columns, side, penalties, axis_name, spectrum)
    return loss, multiply_matrices(rows, basis.T)


def coordinate_descent(
    rows: Array, columns: Array, side: Side, penalties: Array, axis_name: str | None = None
) -> tuple[Array, Array]:
    """Minimises over each coordinate in turn (He et al., SIGIR 2016), in O(pairs K + (M + N) K²)."""

    def sweep(chunk: RowSystems) -> tuple[Array, Array]:
        weights, by_coordinate = chunk.weights[:, 0], jnp.moveaxis(chunk.columns, 2, 0)
        curvatures = (
            (chunk.excess_weights * by_coordinate**2).sum(axis=2)
            + weights * jnp.diag(chunk.gram)[:, None]
            + chunk.penalties.T
        )

        def step(state: tuple[Array, Array], coordinate: tuple[Array, ...]) -> tuple[tuple, Array]:
            (errors, deltas), (index, values, gram_row, curvature, initial_term) = state, coordinate
            half_gradient = (errors * values).sum(axis=1) + initial_term + weights * (gram_row @ deltas)
            delta = -half_gradient / (curvature + EPSILON)
            errors += chunk.excess_weights * values * delta[:, None]
            return (errors, deltas.at[index].set(delta)), delta

        initial_terms = chunk.apply_unobserved_hessian(chunk.x) - chunk.weights * chunk.negative_target_term
        errors = chunk.excess_weights * chunk.compute_scores(chunk.x) - chunk.weighted_targets
        coordinates = jnp.arange(len(by_coordinate)), by_coordinate, chunk.gram, curvatures, initial_terms.T
        _, deltas = lax.scan(step, (errors, jnp.zeros_like(initial_terms.T)), coordinates)
        return chunk.compute_loss_and_half_gradient()[0], chunk.x + deltas.T

    return map_row_systems(sweep, jnp.asarray(rows), columns, side, penalties, axis_name)
