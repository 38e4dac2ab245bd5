"""Behaviour that all causal stacks share, and the formulas of the stacks other than NextItNet's."""

import jax
import numpy as np
import pytest
from helpers import (
    CONFIG_DIRECTORY,
    create_random_recommender,
    create_small_model,
    make_cyclic_histories,
    make_segment_positions,
    randomize_params,
    sample_normal,
    score_all_items,
)

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.data.batching.batch import SequenceBatch
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import Devices
from jaxrec.experiments.config import Config
from jaxrec.layers.attention import AttentionStack, SelfAttention
from jaxrec.layers.cache import CACHE
from jaxrec.layers.gated_scan import GatedRecurrence, GatedScanStack
from jaxrec.layers.gru import GRUStack
from jaxrec.layers.nextitnet import DilatedStack

KEY = jax.random.key(0)
CACHED_STACKS = {
    "a": DilatedStack((1, 2), block="a", rezero=True),
    "b": DilatedStack((1, 2), rezero=True),
    "recurrent": DilatedStack((1,), rezero=True, is_recurrent=True),
    "scan": GatedScanStack(2),
    "gru": GRUStack((5, 6)),
}
STACKS = CACHED_STACKS | {"attention": AttentionStack(2), "positions": AttentionStack(1, position_count=14)}
TRAIN = Interactions.from_sequences(make_cyclic_histories())


def create_random_params(layer, *inputs):
    return {"params": randomize_params(jax.eval_shape(lambda: layer.init(KEY, *inputs))["params"])}


@pytest.mark.parametrize("name", STACKS)
def test_output_depends_only_on_earlier_events_of_its_segment(name):
    stack, x, segment_positions = STACKS[name], sample_normal(1, 14, 6), make_segment_positions(5, 1, 8)
    params = create_random_params(stack, x, segment_positions)
    apply = jax.jit(lambda x, segment_positions: stack.apply(params, x, segment_positions))
    gradient = jax.jit(jax.grad(lambda x: apply(x, segment_positions)[0, 10].sum()))(x)
    sensitivity = np.abs(gradient[0]).sum(axis=1)
    assert np.flatnonzero(sensitivity).tolist() == [6, 7, 8, 9, 10]
    expected = [
        apply(np.roll(x, -start, axis=1), make_segment_positions(14))[:, :n]
        for start, n in ((0, 5), (5, 1), (6, 8))
    ]
    np.testing.assert_allclose(apply(x, segment_positions), np.concatenate(expected, axis=1), atol=1e-4)


@pytest.mark.parametrize("chunk_length", [1, 7])
@pytest.mark.parametrize("name", CACHED_STACKS)
def test_cached_chunks_match_a_single_pass(name, chunk_length):
    stack = STACKS[name]
    x = sample_normal(2, 28, 6)
    segment_positions = np.vstack([make_segment_positions(28), make_segment_positions(7, 10, 11)])
    params, cache, outputs = create_random_params(stack, x, segment_positions), {}, []
    apply = jax.jit(
        lambda variables, x, segment_positions: stack.apply(variables, x, segment_positions, mutable=CACHE)
    )
    for indices in np.arange(28).reshape(-1, chunk_length):
        output, cache = apply(params | cache, x[:, indices], segment_positions[:, indices])
        outputs.append(output)
    np.testing.assert_allclose(
        np.concatenate(outputs, axis=1), jax.jit(stack.apply)(params, x, segment_positions), atol=1e-4
    )


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_gru_matches_its_formulas():
    stack, x = GRUStack((4,)), sample_normal(1, 6, 3)
    params = create_random_params(stack, x, make_segment_positions(6))
    cell, h, expected = params["params"]["gru_0"], np.zeros(4), []
    for embedding in x[0]:
        projected = np.split(embedding @ params["params"]["input_0"]["kernel"] + cell["bias"], 3)
        recurrent = np.split(h @ cell["kernel"], 3)
        r, z = sigmoid(projected[0] + recurrent[0]), sigmoid(projected[1] + recurrent[1])
        expected.append(h := (1 - z) * h + z * np.tanh(projected[2] + r * recurrent[2]))
    np.testing.assert_allclose(
        jax.jit(stack.apply)(params, x, make_segment_positions(6))[0], expected, atol=1e-5
    )


def test_gated_recurrence_matches_its_formulas():
    layer, x = GatedRecurrence(), sample_normal(1, 6, 5)
    params = create_random_params(layer, x, make_segment_positions(6))
    forget, value, output = (x[0] @ params["params"][f"Linear_{n}"]["kernel"] for n in range(3))
    h = value[:1]
    for g, v in zip(sigmoid(forget + np.arange(5))[1:], value[1:], strict=True):
        h = np.vstack([h, g * h[-1] + (1 - g) * v])
    expected = (
        (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5) * output * sigmoid(output)
    )
    np.testing.assert_allclose(
        jax.jit(layer.apply)(params, x, make_segment_positions(6))[0], expected, atol=1e-4
    )


def test_attention_matches_jax_with_a_log_distance_bias():
    layer, x = SelfAttention(2), sample_normal(3, 6, 8)
    inputs = x, make_segment_positions(6).repeat(3, axis=0), lambda weights: weights
    params = create_random_params(layer, *inputs)
    heads = ((x @ params["params"][f"Linear_{n}"]["kernel"]).reshape(3, 6, 2, 4) for n in range(3))
    distance = np.abs(np.arange(6)[:, None] - np.arange(6))
    bias = -np.exp(params["params"]["log_power"])[:, None, None] * np.log(1 + distance)
    attend = jax.jit(jax.nn.dot_product_attention, static_argnames="is_causal")
    expected = attend(*heads, np.float32(bias[None]), is_causal=True)
    actual = jax.jit(layer.apply, static_argnums=3)(params, *inputs)
    np.testing.assert_allclose(actual, expected.reshape(x.shape), atol=1e-5)


@pytest.mark.parametrize("name", ["nextitnet", "sasrec", "gated-scan", "grurec", "gru4rec"])
def test_streamed_encoding_matches_a_single_pass(name):
    recommender, rng = create_random_recommender(create_small_model(name), TRAIN), np.random.default_rng(0)
    model, params, values = recommender.model, recommender.params, rng.integers(0, 60, 400).astype(np.int32)
    bounds = [(0, stop) for stop in (1, 2, 3, 40, 41, 100, 200)] + [
        (200, 203),
        (200, 201),
        (203, 400),
        (7, 8),
    ]
    queries = Queries(np.full(len(bounds), -1), Ragged(values, *np.transpose(bounds)))

    tails = queries.histories.take_last(model.window or 200)
    width = tails.lengths.max()
    batch = SequenceBatch(tails.to_padded(width), np.tile(np.arange(width), (len(bounds), 1)))
    expected = jax.jit(model.encode_chunk)(params, batch, {})[0][np.arange(len(bounds)), tails.lengths - 1]
    np.testing.assert_allclose(model.encode(params, queries, Devices()), expected, atol=2e-4)


def test_recurrence_reads_the_whole_history_and_attention_only_its_window():
    history = np.random.default_rng(0).integers(0, 60, 17).tolist()
    scan, attention = (
        create_random_recommender(create_small_model(name), TRAIN) for name in ("gated-scan", "sasrec")
    )
    assert np.abs(score_all_items(scan, history) - score_all_items(scan, history[1:])).max() > 1e-4
    assert (
        list(score_all_items(attention, history))
        == list(score_all_items(attention, history[1:]))
        != list(score_all_items(attention, history[2:]))
    )


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("grurec", {}, [1, 1, 1, 1]),
        ("grurec", {"train_on": "last"}, [0, 1, 1, 1]),
        ("grurec", {"train_on": "last", "sub_sessions": False}, [0, 0, 0, 1]),
        ("nextitnet", {}, [1, 1, 1, 1]),
        ("nextitnet", {"sub_sessions": True}, [3, 3, 2, 1]),
    ],
)
def test_loss_is_the_mean_over_prefixes_of_what_recommend_predicts(name, options, counts):
    history = [2, 0, 3, 0, 1]
    train = Interactions.from_sequences([history])
    recommender = create_random_recommender(
        create_small_model(name, dropout=0, look_ahead=0, label_smoothing=0, **options), train
    )
    losses = [
        -jax.nn.log_softmax(score_all_items(recommender, history[:end]))[history[end]] for end in range(1, 5)
    ]
    learner = recommender.model.learner(train, jax.devices()[:1])
    _, stats = learner.step(
        learner.init(KEY)._replace(params=recommender.params), next(learner.batches(KEY)), KEY
    )
    assert stats.loss == pytest.approx(np.average(losses, weights=counts), rel=1e-5)


@pytest.mark.parametrize(
    "path",
    sorted(set(CONFIG_DIRECTORY.rglob("*.yaml")) - set(CONFIG_DIRECTORY.glob("experiments/*"))),
    ids=lambda path: path.stem,
)
def test_every_config_builds_its_learner(path):
    config = Config.load(path)
    learner = jaxrec.MODELS[config.model](**config.options).learner(TRAIN)
    assert jax.tree.leaves(jax.eval_shape(learner.init, KEY))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sasrec", {"dim": 9}, "dim must be a multiple"),
        ("sasrec", {"dilations": 1}, "no option 'dilations'"),
        ("grurec", {"hidden_dim": 5}, "tied=False"),
        ("grurec", {"train_on": "last", "hide_seen": True}, "requires `train_on='all'`"),
        ("nextitnet", {"negatives": 5, "label_smoothing": 0.1}, "requires the full softmax"),
        ("nextitnet", {"use_context": True}, "the data has none. Pass `context=`"),
        ("nextitnet", {"use_item_features": True}, "Pass `item_features=`"),
        ("nextitnet", {"fusion": "concat"}, "nothing to fuse"),
        ("nextitnet", {"popularity_exponent": 1}, "applies only when negatives is not 0"),
        ("caser", {"loss": "softmax", "negatives": 9}, "applies only when loss is 'logistic'"),
        ("caser", {"horizontal_filters": 0, "filter_activation": "tanh"}, "'filter_activation' applies only"),
    ],
)
def test_inconsistent_options_are_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        create_small_model(name, **options).learner(TRAIN)
