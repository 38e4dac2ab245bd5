"""NextItNet: its layers, its loss and its default options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    CONFIG_DIRECTORY,
    assert_trees_close,
    create_random_recommender,
    create_small_model,
    fit,
    make_cyclic_histories,
    make_segment_positions,
    randomize_params,
    sample_normal,
)

import jaxrec
from jaxrec import InputError, Interactions, NextItNet
from jaxrec.data.batching.batch import SequenceBatch
from jaxrec.experiments.config import Config
from jaxrec.layers.convolution import CausalConv
from jaxrec.layers.nextitnet import DilatedStack
from jaxrec.objectives.softmax_losses import compute_softmax_cross_entropy, compute_target_weights
from jaxrec.ops.softmax import ExcludedItems

KEY = jax.random.key(0)


@pytest.mark.parametrize(("size", "dilation"), [(1, 1), (3, 2), (4, 5)])
def test_causal_convolution_matches_lax_conv(size, dilation):
    conv, x = CausalConv(5, size, dilation), sample_normal(1, 9, 4)
    params = randomize_params(jax.eval_shape(conv.init, KEY, x, make_segment_positions(9)))
    kernel, bias = params["params"]["kernel"].reshape(size, 4, 5), params["params"]["bias"]
    padding, dimension_numbers = [((size - 1) * dilation, 0)], ("NWC", "WIO", "NWC")
    expected = (
        jax.lax.conv_general_dilated(x, kernel, (1,), padding, None, (dilation,), dimension_numbers) + bias
    )
    np.testing.assert_allclose(jax.jit(conv.apply)(params, x, make_segment_positions(9)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("block", "dilations", "receptive_field"), [("b", (1, 2), 19), ("b", (1, 4), 31), ("a", (1, 2, 4), 15)]
)
def test_output_depends_on_exactly_its_receptive_field(block, dilations, receptive_field):
    stack = DilatedStack(dilations, block=block)
    x = sample_normal(1, 40, 16)
    segment_positions = make_segment_positions(40)
    params = randomize_params(jax.eval_shape(stack.init, KEY, x, segment_positions))
    sensitivity = np.abs(
        jax.jit(jax.grad(lambda x: stack.apply(params, x, segment_positions)[0, 35].sum()))(x)[0]
    ).sum(axis=1)
    assert stack.receptive_field == receptive_field
    assert np.flatnonzero(sensitivity)[[0, -1]].tolist() == [35 - receptive_field + 1, 35]


@pytest.mark.parametrize("block", ["a", "b"])
def test_packed_row_matches_separate_sequences(block):
    stack, x = DilatedStack((1, 2), block=block, rezero=True), sample_normal(1, 14, 7)
    params = randomize_params(jax.eval_shape(stack.init, KEY, x, make_segment_positions(14)))
    apply = jax.jit(stack.apply)
    expected = [
        apply(params, x[:, start : start + n], make_segment_positions(n))
        for start, n in ((0, 5), (5, 1), (6, 8))
    ]
    np.testing.assert_allclose(
        apply(params, x, make_segment_positions(5, 1, 8)), np.concatenate(expected, axis=1), atol=1e-5
    )


def test_zero_gates_make_the_stack_the_identity():
    x = sample_normal(1, 6, 8)
    np.testing.assert_array_equal(
        jax.jit(DilatedStack((1, 4), rezero=True).init_with_output)(KEY, x, make_segment_positions(6))[0], x
    )


@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("block", ["a", "b"])
def test_paper_config_matches_the_papers_formulas(block, residual):
    train = Interactions.from_sequences(make_cyclic_histories())
    options = Config.load(CONFIG_DIRECTORY / "paper/nextitnet.yaml").options | {
        "dim": 8,
        "block": block,
        "residual": residual,
    }
    model = NextItNet(**options)
    params = randomize_params(jax.eval_shape(model.learner(train).init, KEY).params)
    history = np.random.default_rng(0).integers(0, 60, 70)

    def apply_norm_and_relu(hidden, layer_params):
        standardized = (hidden - hidden.mean(1, keepdims=True)) / np.sqrt(hidden.var(1, keepdims=True) + 1e-8)
        return np.maximum((1 + layer_params["gain"]) * standardized + layer_params["bias"], 0)

    def apply_conv(hidden, layer_params, dilation):
        taps = layer_params["kernel"].reshape(-1, hidden.shape[1], len(layer_params["bias"]))
        padded = np.pad(hidden, (((len(taps) - 1) * dilation, 0), (0, 0)))
        return layer_params["bias"] + sum(
            padded[tap_index * dilation : tap_index * dilation + len(hidden)] @ tap
            for tap_index, tap in enumerate(taps)
        )

    hidden = np.float64(params["embedding"][history])
    for index, dilation in enumerate([1, 2, 1, 2, 1, 2]):
        branch, layer_params = hidden, params["stack"][f"block_{index}"]
        for n in range(3 if block == "a" else 2):
            convolution, layer_norm = layer_params[f"CausalConv_{n}"], layer_params[f"LayerNorm_{n}"]
            if block == "a":
                branch = apply_conv(apply_norm_and_relu(branch, layer_norm), convolution, dilation)
            else:
                branch = apply_norm_and_relu(apply_conv(branch, convolution, dilation * (n + 1)), layer_norm)
        hidden = hidden + branch if residual else branch
    logits = np.maximum(hidden[-1], 0) @ params["table"].T + params["item_bias"]

    top = jaxrec.Recommender(model, params, train).recommend(history, k=60, seen="keep")
    np.testing.assert_allclose(top.scores, logits[np.array(top.items, int)], atol=1e-4)


def test_initial_loss_is_that_of_a_uniform_distribution():
    train = Interactions.from_sequences(make_cyclic_histories())
    learner = create_small_model("nextitnet").learner(train, jax.devices()[:1])
    _, stats = learner.step(learner.init(KEY), next(learner.batches(KEY)), KEY)
    assert stats.loss == pytest.approx(np.log(60), abs=0.05)


@pytest.mark.parametrize("hide_seen", [False, True])
def test_look_ahead_and_smoothing_match_a_dense_cross_entropy(hide_seen):
    rng = np.random.default_rng(0)
    hidden, table, bias = sample_normal(6, 4), sample_normal(9, 4), sample_normal(9)
    items, allowed = np.array([[0, 1, 0, 2, 1, 1]]), np.ones((6, 9), bool)
    for row, seen in enumerate([[0], [0, 1], [0, 1], [0, 1, 2], [1], [1]] if hide_seen else []):
        allowed[row, seen] = False
    targets = rng.choice([-1, *range(3, 9)], (6, 3))
    weights = (rng.random((6, 3)) * (targets >= 0)).astype(np.float32)
    uniform = (allowed / allowed.sum(axis=1, keepdims=True))[:, None]
    labels = (weights[..., None] * (0.8 * jax.nn.one_hot(targets, 9) + 0.2 * uniform)).sum(axis=1)

    def compute_reference_loss(hidden, table, bias):
        return -(labels * jax.nn.log_softmax(jnp.where(allowed, hidden @ table.T + bias, -1e9))).sum()

    def compute_loss(*arrays):
        excluded = ExcludedItems(items, make_segment_positions(4, 2)) if hide_seen else None
        return compute_softmax_cross_entropy(*arrays, targets, weights, smoothing=0.2, excluded=excluded)

    assert_trees_close(
        *(
            jax.jit(jax.value_and_grad(f, (0, 1, 2)))(hidden, table, bias)
            for f in (compute_loss, compute_reference_loss)
        ),
        1e-4,
    )


def test_target_weights_discount_later_items_and_mask_repeats():
    targets = np.array([[[6, 5, 7], [5, 7, -1], [7, -1, -1], [5, -1, -1]]])
    batch = SequenceBatch(np.array([[5, 6, 5, 9]]), make_segment_positions(3, 1), targets)
    assert compute_target_weights(batch, 0.5, False).tolist() == [
        [[1, 0.5, 0.25], [1, 0.5, 0], [1, 0, 0], [1, 0, 0]]
    ]
    assert compute_target_weights(batch, 0.5, True).tolist() == [
        [[1, 0, 0.25], [0, 0.5, 0], [1, 0, 0], [1, 0, 0]]
    ]


def test_long_history_is_truncated_to_its_latest_events():
    recommender = create_random_recommender(
        create_small_model("nextitnet"), Interactions.from_sequences(make_cyclic_histories())
    )
    history = np.random.default_rng(0).integers(0, 60, 999)
    full_scores, window_scores, shorter_scores = (
        recommender.recommend(history[-n:], seen="keep").scores for n in (999, 31, 30)
    )
    assert full_scores == window_scores != shorter_scores


def make_interactions(user_count, length, item_count):
    rng = np.random.default_rng(0)
    events = (rng.integers(item_count, size=(user_count, 1)) + np.arange(length)) % item_count
    return Interactions.from_pairs(np.arange(user_count).repeat(length), events.ravel(), "file")


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (
            (2000, 160, 3000),
            {"recurrent_block": True, "length": 200, "look_ahead": 0, "hide_seen": True, "decay_epochs": 23},
        ),
        (
            (22_000, 7, 12_000),
            {"blocks": 2, "length": 50, "batch_size": 32, "look_ahead": 0.5, "dropout": 0.5},
        ),
        ((150_000, 4, 40_000), {"length": 32, "batch_size": 128, "look_ahead": 0.25, "decay_epochs": 9}),
    ],
    ids=["long histories", "short histories", "sessions"],
)
def test_defaults_depend_on_the_data(shape, expected):
    assert NextItNet().resolve(make_interactions(*shape)).options.items() >= expected.items()


def test_weight_decay_adapts_to_the_learning_rate_and_its_schedule():
    data = make_interactions(20_000, 7, 12_000)
    models = (
        NextItNet(**options).resolve(data)
        for options in ({}, {"learning_rate": 0.04}, {"schedule_type": "constant"})
    )
    assert [(x.learning_rate, x.weight_decay) for x in models] == [(0.004, 0.5), (0.04, 0.05), (0.001, 0.5)]


def test_explicit_options_override_and_adjust_the_defaults():
    data = make_interactions(100, 160, 300)
    model = NextItNet(dilations=[1, 2, 4], dropout=0, residual=False).resolve(data, seen="keep")
    assert (model.blocks, model.input_dropout, model.rezero, model.hide_seen) == (3, 0, False, False)
    assert NextItNet(blocks=5, dilations="1,2").resolve(data).stack().dilations == (1, 2, 1, 2, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dilation": 2}, "no option 'dilation'. Did you mean 'dilations'?"),
        ({"dim": 0}, "'dim' must be an integer, at least 2"),
        ({"dim": 8.5}, "'dim' must be an integer"),
        ({"dim": None}, "'dim' must be an integer"),
        ({"dropout": 1}, "below 1; got 1"),
        ({"learning_rate": "nan"}, "'learning_rate' must be a number"),
        ({"learning_rate": "inf"}, "'learning_rate' must be a number"),
        ({"block": "c"}, "one of a, b"),
        ({"dilations": []}, "a list of integers"),
        ({"dilations": "1,0"}, "a list of integers, at least 1"),
        ({"tied": "maybe"}, "true or false"),
        ({"residual": False, "rezero": True}, "rezero=False"),
    ],
)
def test_invalid_option_errors_name_the_option_and_the_valid_values(options, message):
    with pytest.raises(InputError, match=message):
        NextItNet(**options)


def test_single_event_histories_are_rejected():
    with pytest.raises(InputError, match="no training history has two"):
        fit(NextItNet(), Interactions.from_sequences([["a"], ["b"]]))
