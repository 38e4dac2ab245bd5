"""Autoregressive decoding. Steps are dispatched asynchronously: the host never waits for a sampled item."""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrec.data.queries import Queries
from jaxrec.distributed.sharded_table import flatten_shards
from jaxrec.errors import InputError, check_count
from jaxrec.models.protocols import ItemScorer
from jaxrec.ops.top_k import top_k as select_top_k
from jaxrec.serving.batch_scorer import BatchScorer, check_finite
from jaxrec.serving.exclusions import Exclusions
from jaxrec.types import Params

MAX_LENGTH = 100_000


def generate_items(
    scorer: BatchScorer,
    query: Queries,
    exclusions: Exclusions,
    length: int,
    temperature: float | None,
    top_k: int | None,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the items that extend the history of a single query, and the score of each at its step."""
    check_count("length", length, maximum=MAX_LENGTH)
    check_count("`top_k`", 1 if top_k is None else top_k)
    check_count("`seed`", seed, 0, 2**31 - 1)
    if temperature is None:
        temperature = 0.0 if top_k is None else 1.0
    if not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
        raise InputError(f"`temperature` must be a finite number, at least 0; got {temperature!r}.")
    item_count, allows_repeats = scorer.item_count, exclusions.seen == "keep"
    is_excluded = exclusions.fill_excluded(np.zeros(item_count, bool), query, True)
    candidate_count = int((~is_excluded).sum())
    length = length if allows_repeats and candidate_count else min(length, candidate_count)
    top_k = min(top_k or item_count, item_count) if temperature else 1
    sample_item = functools.partial(_sample_item, scorer.model, top_k, allows_repeats, scorer.params)

    decoder = scorer.model.decode_incrementally(scorer.params, query, scorer.devices)
    item, steps = None, []
    state = is_excluded, jax.random.key(seed), np.float32(temperature)
    for _ in range(length):
        item, score, state = sample_item(decoder.send(item), *state)
        steps.append((item, score))
    steps = jax.device_get(steps)
    items, scores = (np.array([step[index] for step in steps]).ravel() for index in (0, 1))
    check_finite(scorer.model, np.isfinite(scores).all())
    return items.astype(np.int32), scores


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sample_item(
    model: ItemScorer,
    top_k: int,
    allows_repeats: bool,
    params: Params,
    encoded: Array,
    is_excluded: Array,
    key: Array,
    temperature: Array,
) -> tuple[Array, Array, tuple]:
    """Returns the [1, 1] sampled item, its score (NaN if any score is not finite), and the next state."""
    item_count = len(is_excluded)
    scores = model.score(flatten_shards(params), encoded)[:, :item_count]
    logits, items = jnp.where(is_excluded, -jnp.inf, scores), jnp.arange(item_count)[None]
    if top_k < item_count:
        logits, items = select_top_k(logits, top_k)
    key, step_key = jax.random.split(key)
    # The Gumbel-max trick. Scaling the noise instead of the logits avoids overflow at small temperatures.
    index = jnp.argmax(logits[0] + temperature * jax.random.gumbel(step_key, logits.shape[1:]))
    item = items[:, index, None]
    score = jnp.where(jnp.isfinite(scores.sum()), logits[0, index], jnp.nan)
    return item, score, (is_excluded if allows_repeats else is_excluded.at[item].set(True), key, temperature)
