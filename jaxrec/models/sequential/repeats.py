"""Adds the logits of a repeat head to the scores of the catalogue."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from jaxrec.distributed.sharded_table import ShardedTable, TableLike, to_local_indices
from jaxrec.layers.repeat_head import RepeatQuery
from jaxrec.models.protocols import ROUNDING_MARGIN, ReferenceScorer
from jaxrec.ops.softmax.inputs import MASKED


def add_repeat_logits(scores: Array, query: RepeatQuery, table: TableLike) -> Array:
    """Returns the [B, I] dot products `scores` with the rows of `table`, after adding the logits of `query`."""
    is_same_item = query.items[:, :, None] == query.items[:, None]
    item_logits = jax.nn.logsumexp(jnp.where(is_same_item, query.logits[:, None], MASKED), axis=2)
    items = query.items
    if isinstance(table, ShardedTable):
        items = to_local_indices(items, scores.shape[1], table.axis_name)
    entries = scores.at[jnp.arange(len(scores))[:, None], items]
    combined = jnp.logaddexp(entries.get(mode="clip"), item_logits)
    return entries.set(combined, mode="drop", wrap_negative_indices=False)


def raise_thresholds(score_references: ReferenceScorer) -> ReferenceScorer:
    """Adapts rank pruning to a `RepeatQuery`. The references' dot products stay valid as lower bounds."""

    def score_with_repeats(query: RepeatQuery, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, thresholds = score_references(query.vectors, targets)
        logits = logsumexp(np.where(query.items == targets[:, None], query.logits, MASKED), axis=1)
        return scores, np.logaddexp(thresholds, logits + ROUNDING_MARGIN * (1 + np.abs(logits)))

    return score_with_repeats
