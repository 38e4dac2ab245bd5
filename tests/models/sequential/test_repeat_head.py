"""The repeat head, and its loss and scores against a dense softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_trees_close,
    create_small_model,
    fit,
    make_segment_positions,
    randomize_params,
    sample_normal,
)

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.layers.repeat_head import RepeatHead, RepeatQuery
from jaxrec.models.sequential.repeats import add_repeat_logits
from jaxrec.objectives import softmax_losses
from jaxrec.ops.softmax.inputs import MASKED

ITEMS = np.array([[2, 0, 2, 5], [1, 4, -1, -1], [3, -1, -1, -1]])
LOGITS = np.where(ITEMS < 0, MASKED, sample_normal(3, 4))
TARGETS, WEIGHTS = np.array([[2, 1], [4, -1], [0, 3]]), np.float32([[1, 0.5], [1, 0], [2, 1]])
HIDDEN, TABLE, BIAS = sample_normal(3, 5), sample_normal(6, 5, seed=1), sample_normal(6, seed=2)


def compute_dense_scores(hidden, table, bias, logits):
    repeat_mass = jnp.einsum("rk,rki->ri", jnp.exp(logits), jax.nn.one_hot(ITEMS, len(table)))
    return jnp.log(jnp.exp(hidden @ table.T + bias) + repeat_mass)


def test_head_matches_its_formula():
    head, positions, items = RepeatHead(3), make_segment_positions(2, 5), np.arange(10, 17)[None]
    inputs = sample_normal(1, 7, 4), sample_normal(1, 7, 4, seed=1), items, positions
    params = randomize_params(jax.eval_shape(head.init, jax.random.key(0), *inputs)["params"])
    query = jax.device_get(jax.jit(head.apply)({"params": params}, *inputs))
    for index, lag in np.ndindex(7, 3):
        vector, key = inputs[0][0, index], inputs[1][0, index - lag]
        logit = vector @ params["query"]["kernel"] @ key / 2 + vector @ params["lag"]["kernel"][:, lag]
        expected = (items[0, index - lag], logit) if lag <= positions[0, index] else (-1, MASKED)
        assert (query.items[0, index, lag], query.logits[0, index, lag]) == pytest.approx(expected, rel=1e-4)


def test_scores_match_the_dense_reference():
    actual = jax.jit(add_repeat_logits)(HIDDEN @ TABLE.T + BIAS, RepeatQuery(HIDDEN, ITEMS, LOGITS), TABLE)
    assert_trees_close(actual, jax.jit(compute_dense_scores)(HIDDEN, TABLE, BIAS, LOGITS))


def compute_full_loss(hidden, table, bias, logits):
    repeats = softmax_losses.Repeats(ITEMS, logits)
    return softmax_losses.compute_softmax_cross_entropy(
        hidden, table, bias, TARGETS, WEIGHTS, repeats=repeats
    )


def compute_sampled_loss(hidden, table, bias, logits):
    """Samples every item once, which makes the estimate exact."""
    target_logits = jnp.take_along_axis(hidden @ table.T + bias, TARGETS, axis=1)
    arguments = hidden, TARGETS, target_logits, WEIGHTS, np.arange(len(table)), table, bias
    return softmax_losses.compute_sampled_cross_entropy(
        *arguments, repeats=softmax_losses.Repeats(ITEMS, logits)
    )


@pytest.mark.parametrize("compute_loss", [compute_full_loss, compute_sampled_loss])
def test_loss_and_gradients_match_the_dense_reference(compute_loss):
    def compute_expected(*arguments):
        log_probabilities = jax.nn.log_softmax(compute_dense_scores(*arguments))
        return -(WEIGHTS * jnp.take_along_axis(log_probabilities, TARGETS, axis=1)).sum()

    functions = compute_loss, compute_expected
    assert_trees_close(
        *(jax.jit(jax.value_and_grad(f, range(4)))(HIDDEN, TABLE, BIAS, LOGITS) for f in functions), 1e-4
    )


def test_default_head_learns_a_lag_for_items_that_have_one_history():
    """Each user cycles through three items, so only the lag predicts the next one."""
    triples = np.random.default_rng(0).permutation(300).reshape(-1, 3)
    model = create_small_model("grurec", look_ahead=0)
    recommender = fit(
        model, Interactions.from_sequences(np.tile(triples, 4).tolist()), epochs=6, devices=jax.devices()[:1]
    )
    assert recommender.model.repeat_head
    histories = np.tile(triples.T.reshape(-1, 3), 2)  # New combinations of items.
    predictions = [top.items[0] for top in recommender.recommend_many(histories.tolist(), k=1)]
    assert np.mean(predictions == histories[:, 0]) > 0.9


def test_head_and_hide_seen_exclude_each_other():
    train = Interactions.from_sequences([list(range(60))])
    assert not jaxrec.NextItNet().resolve(train).repeat_head
    assert not jaxrec.NextItNet(repeat_head=True).resolve(train).hide_seen
    assert not jaxrec.NextItNet(hide_seen=True).resolve(train, "keep").repeat_head
    with pytest.raises(InputError, match="Pass only one"):
        jaxrec.NextItNet(hide_seen=True, repeat_head=True)
