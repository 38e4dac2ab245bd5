"""Coordinate descent through a scorer's features (Bayer, He, Kanagal and Rendle, WWW 2017).

One factor of a feature moves that factor of its rows and, in an FM, their bias. A row's loss is a quadratic in
those two, so the pairs are read once for each factor, however many features there are.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrec.data.batching.length_buckets import Bucket
from jaxrec.ops.bucketed_matrix import join_rows, take
from jaxrec.ops.embedding import lookup
from jaxrec.ops.whole_data.loss import Side, compute_gram
from jaxrec.ops.whole_data.scorers import Scorer
from jaxrec.ops.whole_data.solvers import EPSILON


class FeatureGroups(NamedTuple):
    """G groups of features that share no row: the [G, M] feature of each row, or -1, and its value."""

    features: Any
    values: Any


def minimize_feature_coordinates(
    scorer: Scorer,
    table: Array,
    rows: Array,
    columns: Array,
    side: Side,
    groups: FeatureGroups,
    l2: float,
    axis_name: str | None = None,
) -> tuple[Array, Array]:
    """Minimises over each entry of `table` in turn. Returns the new table, and the `rows` computed from it."""
    is_biased, buckets = scorer.kind != "mf", side.pairs.parts
    factor_count, bias_index = table.shape[1] - is_biased, scorer.bias_index % rows.shape[1]
    column_gram, by_factor = compute_gram(columns, side.column_weights, axis_name), columns.T
    target_term = side.negative_target * jnp.matmul(side.column_weights, columns, precision="highest")

    def compute_errors(chunk: Bucket) -> Array:
        scores = jnp.einsum(
            "pwk,pk->pw", take(columns, chunk.columns), lookup(rows, chunk.rows), precision="highest"
        )
        return chunk.values[0] * scores - chunk.values[1]

    def update_coordinate(state: tuple, index: Array) -> tuple[tuple, None]:
        table, rows, errors = state
        # The V entries of a row that change. The column entry that multiplies a row's bias is 1.
        coordinates = jnp.stack([index, bias_index] if is_biased else [index])
        bias_values = [1] if is_biased else []
        column_values: Any = [[take(by_factor[index], bucket.columns), *bias_values] for bucket in buckets]
        sums = [
            (
                jnp.stack([(error * a).sum(axis=-1) for a in values], axis=-1),
                jnp.stack([(bucket.values[0] * a * b).sum(axis=-1) for a in values for b in values], axis=-1),
            )
            for bucket, error, values in zip(buckets, errors, column_values, strict=True)
        ]
        gradient, curvature = (x.T for x in join_rows(sums, side.pairs, axis_name))
        gram_rows, entry_count = column_gram[coordinates], len(coordinates)
        unobserved_term = jnp.matmul(gram_rows, rows, precision="highest") - target_term[coordinates, None]
        gradient += side.row_weights * unobserved_term
        curvature = curvature.reshape(entry_count, entry_count, -1)
        curvature += side.row_weights * gram_rows[:, coordinates, None]

        def update_group(state: tuple, group: FeatureGroups) -> tuple[tuple, None]:
            weights, deltas, gradient = state
            derivatives = [group.values * (index < factor_count)]
            if is_biased:
                other_features = rows[index] + deltas[0] - group.values * lookup(weights, group.features)
                bias_derivative = jnp.where(index < factor_count, other_features * (scorer.kind == "fm"), 1)
                derivatives.append(group.values * bias_derivative)
            jacobian = jnp.stack(derivatives)  # Of the V entries, with respect to the feature's weight.
            curvature_product = (curvature * jacobian).sum(axis=1)
            terms = [(jacobian * x).sum(axis=0) for x in (gradient, curvature_product)]
            by_row = jnp.stack([*terms, jnp.ones_like(jacobian[0])], axis=1)
            first, second, count = jax.ops.segment_sum(by_row, group.features, len(weights)).T
            step = jnp.where(count > 0, -(first + l2 * weights) / (second + l2 + EPSILON), 0)
            row_steps = lookup(step, group.features)
            gradient += curvature_product * row_steps
            return (weights + step, deltas + jacobian * row_steps, gradient), None

        initial = table[index], jnp.zeros_like(gradient), gradient
        (weights, deltas, _), _ = lax.scan(update_group, initial, groups)

        def update_errors(bucket: Bucket, error: Array, values: list) -> Array:
            terms = (lookup(x, bucket.rows)[..., None] * a for x, a in zip(deltas, values, strict=True))
            return error + bucket.values[0] * sum(terms)

        errors = list(map(update_errors, buckets, errors, column_values))
        return (table.at[index].set(weights), rows.at[coordinates].add(deltas), errors), None

    start = table.T, rows.T, [lax.map(compute_errors, bucket) for bucket in buckets]
    (table, rows, _), _ = lax.scan(update_coordinate, start, jnp.arange(table.shape[1]))
    return table.T, rows.T
