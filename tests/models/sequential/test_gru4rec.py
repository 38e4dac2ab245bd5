"""GRU4Rec: its losses, its session-parallel training, and the authors' parameter formats."""

import itertools

import jax
import numpy as np
import pytest
from helpers import (
    assert_trees_close,
    create_small_model,
    fit,
    make_cyclic_histories,
    randomize_params,
    sample_normal,
    score_all_items,
)

import jaxrec
from jaxrec import GRU4Rec, InputError, Interactions
from jaxrec.experiments.assignments import parse_settings
from jaxrec.experiments.config import Config
from jaxrec.objectives.distributions import (
    AliasTable,
    compute_popularity_distribution,
    deduplicate_samples,
    estimate_capacity,
)
from jaxrec.objectives.sampled_losses import SAMPLED_LOSSES
from jaxrec.training.learner import has_finite_values

KEY = jax.random.key(0)
ONE_DEVICE = jax.devices("cpu")[:1]
TRAIN = Interactions.from_sequences(make_cyclic_histories(user_count=40))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


FORMULAS = {
    "cross-entropy": lambda i, j: -i + np.log(np.exp(i) + np.exp(j).sum()),
    "bpr": lambda i, j: -np.log(sigmoid(i - j)).mean(),
    "top1": lambda i, j: (sigmoid(j - i) + sigmoid(j**2)).mean(),
    "bpr-max": lambda i, j, penalty=0: -np.log(softmax(j) @ sigmoid(i - j)) + penalty * softmax(j) @ j**2,
    "top1-max": lambda i, j: softmax(j) @ (sigmoid(j - i) + sigmoid(j**2)),
    "logistic": lambda i, j: -np.log(sigmoid(i)) - np.log(1 - sigmoid(j)).mean(),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_loss_matches_its_formula_and_stays_finite(name):
    loss, positive, negatives = SAMPLED_LOSSES[name], sample_normal(4, seed=1), sample_normal(4, 6)
    mask = np.arange(6) != np.arange(4)[:, None]
    expected = [
        FORMULAS[name](i, j[row_mask]) for i, j, row_mask in zip(positive, negatives, mask, strict=True)
    ]
    np.testing.assert_allclose(jax.jit(loss)(positive, negatives, mask), expected, rtol=1e-5)
    loss_and_gradients = jax.value_and_grad(
        lambda *x: loss(*x, mask & (np.arange(4) > 0)[:, None]).sum(), (0, 1)
    )
    assert has_finite_values(jax.jit(loss_and_gradients)(500 * positive, 500 * negatives))


@pytest.mark.parametrize("name", FORMULAS)
def test_counts_are_equivalent_to_repeated_negatives(name):
    loss = jax.jit(SAMPLED_LOSSES[name])
    positive = sample_normal(1, seed=1)
    negatives = sample_normal(1, 4)
    counts = [2, 0, 1, 5]
    expected = FORMULAS[name](positive[0], np.repeat(negatives[0], counts))
    np.testing.assert_allclose(loss(positive, negatives, np.float32([counts])), [expected], rtol=1e-5)


def test_deduplication_preserves_all_samples_in_a_smaller_capacity():
    probabilities = compute_popularity_distribution(np.arange(1, 601), 1)
    capacity = estimate_capacity(probabilities, 1000)
    assert 400 < capacity < 600
    deduplicate = jax.jit(deduplicate_samples, static_argnums=(1, 2))
    for samples in np.random.default_rng(0).choice(600, (20, 1000), p=probabilities):
        items, counts = map(np.asarray, deduplicate(samples, 600, capacity))
        np.testing.assert_array_equal(items.repeat(counts.astype(int)), np.sort(samples))
        np.testing.assert_array_equal(items < 0, counts == 0)
    assert estimate_capacity(np.full(7000, 1 / 7000), 1000) == 1000


def test_losses_coincide_for_one_negative():
    arguments = sample_normal(5), sample_normal(5, 1, seed=1), np.ones((5, 1), bool)
    for loss in (SAMPLED_LOSSES["bpr-max"], SAMPLED_LOSSES["cross-entropy"]):
        np.testing.assert_allclose(loss(*arguments), SAMPLED_LOSSES["bpr"](*arguments), rtol=1e-5)
    np.testing.assert_allclose(
        SAMPLED_LOSSES["top1-max"](*arguments), SAMPLED_LOSSES["top1"](*arguments), rtol=1e-5
    )


def create_learner_and_state(model, train=TRAIN, devices=ONE_DEVICE):
    learner = model.learner(train, devices)
    state = learner.init(KEY)
    return learner, state._replace(params=randomize_params(state.params))


def sample_negatives(learner, step):
    key = jax.random.fold_in(KEY, step)
    sample = jax.jit(AliasTable.sample, static_argnums=2)
    return np.asarray(sample(learner.constants.alias_table, key, learner.objective.model.negatives))


@pytest.mark.parametrize(
    "options",
    [
        {"logq": 0.7},
        {"logq": 0.7, "negatives": 100},
        {"loss": "bpr-max", "bpreg": 0.3, "embedding": "separate", "embedding_dim": 5},
        {"loss": "top1", "embedding": "none", "dim": None, "layers": (6, 4)},
    ],
    ids=["cross-entropy", "repeats", "bpr-max", "top1"],
)
def test_step_loss_matches_scoring_each_session_separately(options):
    """With frozen weights, recomputes the losses from `recommend` while streams restart and finish."""
    train = Interactions.from_sequences([[0, 1, 2, 3, 1], [4, 5], [6], [2, 2, 7], [5, 0, 3], [7, 1]])
    options = {"negatives": 4} | options
    model = create_small_model(
        "gru4rec", batch_size=3, learning_rate=1e-30, popularity_exponent=0.75, **options
    )
    learner, state = create_learner_and_state(model, train)
    recommender, histories = jaxrec.Recommender(model, state.params, train), [[], [], []]
    counts = train.item_counts
    for step, batch in enumerate(learner.batches(KEY)):
        streams, negatives, losses = np.flatnonzero(batch.items >= 0), sample_negatives(learner, step), []
        targets = batch.targets.ravel()[streams]
        for target_index, stream in enumerate(streams):
            histories[stream] = [
                *histories[stream][: batch.segment_position[stream, 0]],
                int(batch.items[stream, 0]),
            ]
            logits = score_all_items(recommender, histories[stream])[[*targets, *negatives]]
            if model.loss == "cross-entropy":
                logits -= 0.7 * np.log([*counts[targets], *counts[negatives] ** 0.75])
            logits = {
                "bpr-max": np.where(logits >= 0, logits, 0.5 * np.expm1(logits)),
                "top1": np.tanh(logits),
            }.get(model.loss, logits)
            penalty = [0.3] if model.loss == "bpr-max" else []
            losses.append(
                FORMULAS[model.loss](logits[target_index], np.delete(logits, target_index), *penalty)
            )
        state, stats = learner.step(state, batch, KEY)
        assert (stats.loss, stats.targets) == (pytest.approx(np.mean(losses), rel=1e-4), len(streams))
    assert len(streams) < 3


def test_loss_is_the_full_softmax_if_every_item_is_a_candidate():
    train = Interactions.from_sequences([[item, (item + 1) % 5] for item in range(5)])
    model = create_small_model("gru4rec", batch_size=5, negatives=0, logq=0)
    learner, state = create_learner_and_state(model, train)
    recommender = jaxrec.Recommender(model, state.params, train)
    expected = [
        -jax.nn.log_softmax(score_all_items(recommender, [item]))[(item + 1) % 5] for item in range(5)
    ]
    assert learner.epoch(state, KEY)[1].loss == pytest.approx(np.mean(expected), rel=1e-5)


def test_update_is_adagrad_with_momentum_on_only_the_rows_read():
    learner, state = create_learner_and_state(
        create_small_model("gru4rec", batch_size=2, negatives=3, momentum=0.5, embedding="separate")
    )
    velocity = np.zeros_like(state.params["table"])
    for step, batch in zip(range(8), learner.batches(KEY), strict=False):
        before, (state, _) = state, learner.step(state, batch, KEY)
        columns = [*batch.targets.ravel(), *sample_negatives(learner, step)]
        for name, read_rows in {"table": columns, "item_bias": columns, "embedding": batch.items}.items():
            is_unread = ~np.isin(np.arange(len(TRAIN.items)), read_rows)
            trees = ((x.params[name], x.optimizer[1][name]) for x in (before, state))
            for old, new in zip(*map(jax.tree.leaves, trees), strict=True):
                np.testing.assert_array_equal(new[is_unread], old[is_unread])
        rows = np.unique(columns)
        square_sums, previous_square_sums = (
            np.asarray(x.optimizer[1]["table"][0].sum_of_squares)[rows] for x in (state, before)
        )
        change = np.asarray(state.params["table"] - before.params["table"])[rows]
        step_sizes = 0.1 * np.sqrt((square_sums - previous_square_sums) / (square_sums + 1e-6))
        np.testing.assert_allclose(np.abs(change - 0.5 * velocity[rows]), step_sizes, atol=1e-3)
        assert step or not previous_square_sums.any()
        velocity[rows] = change


def test_finished_streams_do_not_scale_up_other_gradients():
    train, sums = Interactions.from_sequences([[0, 1], [2, 3]]), []
    for batch_size in (2, 8):
        learner, state = create_learner_and_state(create_small_model("gru4rec", batch_size=batch_size), train)
        sums.append(learner.epoch(state, KEY)[0].optimizer[1]["table"][0].sum_of_squares)
    np.testing.assert_allclose(sums[0], 16 * sums[1], rtol=1e-4)


def test_step_without_targets_changes_nothing():
    learner, state = create_learner_and_state(create_small_model("gru4rec", momentum=0.9))
    batch = next(learner.batches(KEY))
    with_momentum, _ = learner.step(state, batch, KEY)
    after, _ = learner.step(with_momentum, jax.tree.map(lambda x: np.full_like(x, -1), batch), KEY)
    assert_trees_close(after[:2], with_momentum[:2], 0)


@pytest.mark.parametrize("embedding", ["shared", "separate", "none"])
def test_dropout_applies_to_the_carried_state_and_to_every_input_type(embedding):
    def compute_first_state(**options):
        learner, state = create_learner_and_state(
            create_small_model("gru4rec", dim=64, batch_size=32, embedding=embedding, **options)
        )
        return np.asarray(learner.step(state, next(learner.batches(KEY)), KEY)[0].row_state["state_0"])

    without_dropout, with_dropout = compute_first_state(), compute_first_state(dropout=0.25)
    assert (with_dropout == 0).mean() == pytest.approx(0.25, abs=0.04)
    np.testing.assert_allclose(
        with_dropout[with_dropout != 0], without_dropout[with_dropout != 0] / 0.75, atol=1e-5
    )
    assert (np.abs(compute_first_state(input_dropout=0.5) - without_dropout).max(axis=1) > 0.01).all()


def test_four_devices_match_one_with_an_uneven_batch():
    model = create_small_model(
        "gru4rec", batch_size=7, dropout=0.2, input_dropout=0.2, momentum=0.3, loss="bpr-max"
    )
    results = [
        learner.epoch(state, KEY)
        for learner, state in (create_learner_and_state(model, devices=x) for x in (ONE_DEVICE, None))
    ]
    assert_trees_close(*results, 1e-3)


def test_sessions_start_in_the_order_of_their_first_event(write_file):
    interactions = jaxrec.read(
        write_file("SessionId\tItemId\tTime\n1\t10\t5.5\n1\t11\t6.5\n2\t20\t1.25\n2\t21\t9.5\n")
    )
    batches = GRU4Rec(batch_size=1).learner(interactions).batches(KEY)
    assert [interactions.items.ids[batch.items.item()] for batch in batches] == ["20", "10"]


@pytest.mark.parametrize("loss", ["bpr-max", "top1-max", "bpr", "top1", "logistic"])
def test_every_loss_learns(loss):
    split = jaxrec.split(Interactions.from_sequences(make_cyclic_histories()), "last")
    recommender = fit(create_small_model("gru4rec", loss=loss), split.train, epochs=10, devices=ONE_DEVICE)
    assert jaxrec.evaluate(recommender, split.test)["recall@10"] > 0.9


PARAMETER_STRING = (
    "loss=bpr-max,constrained_embedding=False,embedding=12,elu_param=1,layers=20/30,n_epochs=3,batch_size=80,"
    "dropout_p_embed=0.5,dropout_p_hidden=0.05,learning_rate=0.05,momentum=0.4,n_sample=100,sample_alpha=0.4,bpreg=1.95"
)
PARAMETER_FILE = """from collections import OrderedDict
# Tuned.
gru4rec_params = OrderedDict([
('loss', 'bpr-max'), ('constrained_embedding', False), ('embedding', 12), ('elu_param', 1), ('layers', [20, 30]),
('n_epochs', 3), ('batch_size', 80), ('dropout_p_embed', 0.5), ('dropout_p_hidden', 0.05), ('learning_rate', 5e-2),
('momentum', 0.4), ('n_sample', 100), ('sample_alpha', 0.4), ('bpreg', 1.95)
])
"""


def test_official_strings_and_files_give_the_same_model(write_file):
    expected = GRU4Rec(
        loss="bpr-max", embedding="separate", embedding_dim=12, elu=1, layers=(20, 30), batch_size=80,
        input_dropout=0.5, dropout=0.05, momentum=0.4, negatives=100, popularity_exponent=0.4, bpreg=1.95,
    )  # fmt: skip
    files = [
        write_file(PARAMETER_FILE, "best.py"),
        write_file("\ufeff" + PARAMETER_FILE.replace("\n", "\r\n"), "windows.py"),
    ]
    for source in (
        PARAMETER_STRING,
        PARAMETER_STRING.replace(",", ", "),
        write_file(PARAMETER_STRING + "\n", "best.txt"),
        *files,
    ):
        config = Config.load(source)
        assert (config.model, config.epochs, GRU4Rec(**config.options)) == ("gru4rec", 3, expected)
    command_line_config = Config("gru4rec").apply_settings(parse_settings([PARAMETER_STRING]))
    assert GRU4Rec(**command_line_config.options) == expected


@pytest.mark.parametrize(
    ("string", "override", "expected"),
    [
        ("embedding=50", "", {"embedding": "shared"}),
        ("constrained_embedding=False", "", {"embedding": "none"}),
        (
            "layers=24,constrained_embedding=0,embedding=layersize",
            "",
            {"embedding": "separate", "embedding_dim": 24},
        ),
        ("constrained_embedding=True,embedding=9", "constrained_embedding=False", {"embedding": "separate"}),
        ("constrained_embedding=False,embedding=separate", "", {"embedding": "separate"}),
        ("layers=8/8", "dim=5", {"layers": (5, 5)}),
        ("loss=bpr-max,final_act=elu-0.25,adapt=adagrad,lmbd=0.0", "", {"activation": "elu", "elu": 0.25}),
        ("loss=xe_logit,final_act=softmax_logit", "", {"loss": "cross-entropy", "activation": "linear"}),
        ("loss=cross-entropy,elu_param=1", "", {"activation": "linear"}),
        ("layers=8", "", {"loss": "cross-entropy", "batch_size": 64, "popularity_exponent": 0.5}),
        ("final_act=elu-1", "", {"loss": "bpr-max", "batch_size": 32, "embedding": "none"}),
        ("loss=top1", "", {"activation": "linear", "learning_rate": 0.1, "popularity_exponent": 0.75}),
        ("final_act=tanh,embedding=50", "", {"embedding": "separate", "embedding_dim": 50}),
        ("final_act=tanh,constrained_embedding=True", "", {"embedding": "shared"}),
    ],
)
def test_official_settings_keep_their_meaning(string, override, expected):
    config = Config.load(string).apply_settings(parse_settings([override] if override else []))
    assert GRU4Rec(**config.options).resolve(TRAIN).options.items() >= expected.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gru4rec_params = dict(loss=open('ran', 'w').name)", "read, never run"),
        ("gru4rec_params = {'loss': 'bpr'}\ngru4rec_params['loss'] = 'top1'", "read, never run"),
        ("gru4rec_params = {'loss': 'bpr'}\ngru4rec_params.update(loss='top1')", "read, never run"),
        ("gru4rec_params = OrderedDict([('loss', 'bpr')", "read, never run"),
        ("loss=bpr,adapt=adam", "only adapt=adagrad"),
        ("loss=hinge", "one of cross-entropy"),
        ("loss=bpr,n_samples=5", "no option 'n_samples'"),
        ("constrained_embedding=maybe", "True or False"),
        ("batch_size=1,n_sample=0", "no negatives"),
    ],
)
def test_unsupported_settings_are_rejected(text, message, write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        GRU4Rec(**Config.load(write_file(text, "settings.py")).options)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"bpreg": 0.5},
        {"elu": 1},
        {"embedding_dim": 5},
        {"logq": 0, "loss": "bpr"},
        {"popularity_exponent": 1, "negatives": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_inapplicable_options_are_rejected(options):
    with pytest.raises(InputError, match=f"{next(iter(options))!r} applies only when"):
        GRU4Rec(**options).resolve(TRAIN)


def test_official_settings_default_to_no_logq_correction():
    assert GRU4Rec(**Config.load("layers=8").options).logq == 0
    assert GRU4Rec(**Config("gru4rec").apply_settings(parse_settings(["layers=8"])).options).logq == 1


def test_long_session_is_split_so_that_other_streams_are_not_idle():
    histories = [np.arange(5000) % 97, *np.arange(3000).reshape(-1, 5) % 89, [3]]
    learner = jaxrec.GRU4Rec(batch_size=8).learner(jaxrec.Interactions.from_sequences(histories))
    pairs = [
        (item, target)
        for batch in learner.batches(jax.random.key(0))
        for item, target in zip(batch.items.ravel(), batch.targets.ravel(), strict=True)
        if target >= 0
    ]
    assert sorted(pairs) == sorted(pair for history in histories for pair in itertools.pairwise(history))
    assert learner.batch_source.step_count < 1.5 * len(pairs) / 8
