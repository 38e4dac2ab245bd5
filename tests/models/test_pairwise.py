"""The pairwise models against their papers' update rules, sampling distributions and special cases.

As in the papers, `u` is a user, `i` an observed item, `j` a negative item and `y` the score matrix.
"""

import dataclasses
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import (
    assert_follows_distribution,
    assert_trees_close,
    fit,
    get_shelves,
    make_context_data,
    make_cyclic_histories,
    randomize_params,
    score_all_items,
)

import jaxrec
from jaxrec import BPR, GBPR, PITF, PRFM, TFMAP, BoostFM, CLiMF, GeoBPR, InputError, LambdaFM, SocialBPR
from jaxrec.models.pairwise import three_level
from jaxrec.models.pairwise.boostfm import add_component
from jaxrec.models.pairwise.objective import PairObjective
from jaxrec.objectives.base import StepInputs
from jaxrec.objectives.negatives import AdaptiveSampler
from jaxrec.ops.embedding import gather_lookups

KEY = jax.random.key(0)
ONE_DEVICE = jax.devices("cpu")[:1]
# User 4 has every item, and user 5 has no friend. Item 7 has no neighbour, and item 8 has no coordinates.
USER_ITEMS = {0: [0, 1, 4], 1: [1, 2, 3, 7], 2: [1, 3, 5], 3: [1, 6, 8], 4: range(9), 5: [7]}
OBSERVED = np.array([np.isin(np.arange(9), items) for items in USER_ITEMS.values()])
FRIENDS = {0: [1, 2, "unknown"], 3: [4]}
POSITIONS_IN_METRES = np.array([0, 80, 160, 240, 1000, 1080, 1160, 5000])
NEIGHBOURS = np.pad(np.abs(POSITIONS_IN_METRES[:, None] - POSITIONS_IN_METRES) == 80, (0, 1))
PAIRS = pd.DataFrame(np.argwhere(OBSERVED), columns=["user", "item"])
COORDINATES = {item: (metres / 111_195, 0) for item, metres in enumerate(POSITIONS_IN_METRES)}
TRAIN = jaxrec.read(PAIRS, friends=FRIENDS, coordinates=COORDINATES)


def format_test_id(model):
    return f"{model.name}-{getattr(model, 'sampler', '')}-{getattr(model, 'loss', '')}"


def sample_batch(model, train=TRAIN, group_count=160):
    """Returns a learner, random parameters, and `group_count` groups of 128 pairs sampled with them."""
    learner = dataclasses.replace(model, batch_size=128).learner(train, ONE_DEVICE)
    objective: PairObjective = learner.objective
    params, seeds = (
        randomize_params(jax.eval_shape(objective.init, KEY)),
        jax.random.bits(KEY, (group_count,)),
    )
    batch = jax.jit(objective.complete_batch)(np.zeros(group_count), params, learner.constants, None, seeds)
    return learner, params, jax.device_get(batch)


def get_indices(batch):
    """Returns the users of `batch`, followed by each column of compared items."""
    return np.asarray(batch.row_features[0][:, 0, 0]), *np.asarray(batch.comparison.items).T


def compute_batch_loss(learner, params, batch):
    objective: PairObjective = learner.objective

    @jax.jit
    def compute_loss(params, batch):
        rows = gather_lookups(params, objective.reads(batch))
        return objective.loss({}, rows, StepInputs(batch, objective.weights(batch)[0], None, None, None))[0]

    return compute_loss(params, batch)


def softplus(x):
    return np.logaddexp(0, x)


def get_tables(params):
    return {name: params[name] for name in ("users", "items")}


def test_bpr_step_equals_sum_of_paper_updates():
    model = BPR(dim=3, item_bias=True, optimizer="sgd", learning_rate=0.05, l2=0.1, batch_size=40)
    learner = model.learner(TRAIN, ONE_DEVICE)
    objective: PairObjective = learner.objective
    state = learner.init(KEY)
    state = state._replace(params=randomize_params(state.params))
    seed = jax.random.key_data(jax.random.fold_in(jax.random.fold_in(KEY, 0), 0))[:1]
    batch = jax.jit(objective.complete_batch)(np.zeros(1), state.params, learner.constants, None, seed)
    users, items = np.pad(state.params["users"], ((0, 0), (0, 1)), constant_values=1), state.params["items"]
    expected_users, expected_items = users.copy(), items.copy()
    for u, i, j in zip(*get_indices(batch), strict=True):
        slope = 1 / (1 + np.exp(users[u] @ (items[i] - items[j]))) if j >= 0 else 0
        expected_users[u] += 0.05 * (slope * (items[i] - items[j]) - 0.1 * users[u])
        expected_items[i] += 0.05 * (slope * users[u] - 0.1 * items[i])
        if j >= 0:
            expected_items[j] += 0.05 * (-slope * users[u] - 0.1 * items[j])
    next_state, _ = learner.step(state, next(learner.batches(KEY)), KEY)
    assert_trees_close(next_state.params, {"users": expected_users[:, :3], "items": expected_items})


def test_loss_is_log_2_at_zero_and_unsampled_rows_are_unchanged():
    learner = BPR(batch_size=8).learner(
        jaxrec.Interactions.from_sequences(make_cyclic_histories()), ONE_DEVICE
    )
    state, batch = learner.init(KEY), next(learner.batches(KEY))
    zero_state = state._replace(params=jax.tree.map(jnp.zeros_like, state.params))
    assert learner.step(zero_state, batch, KEY)[1] == (pytest.approx(np.log(2)), 8)
    next_params = learner.step(state, batch, KEY)[0].params
    changed_row_counts = jax.tree.map(lambda a, b: (a != b).any(axis=1).sum(), state.params, next_params)
    assert 1 < changed_row_counts["users"] <= 8 < changed_row_counts["items"] <= 16


@pytest.mark.parametrize("exponent", [0, 0.5, 1])
def test_pairs_are_sampled_by_user_activity(exponent):
    u, i, j = get_indices(sample_batch(BPR(activity_exponent=exponent))[2])
    assert_follows_distribution(
        9 * u + i, (OBSERVED * OBSERVED.sum(axis=1, keepdims=True) ** (exponent - 1.0)).ravel()
    )
    np.testing.assert_array_equal(np.where(j < 0, u == 4, ~OBSERVED[u, j]), True)


BPR_OPTIONS = {"dim": 4, "l2": 0.02, "item_bias": True, "learning_rate": 0.1, "activity_exponent": 1}


@pytest.mark.parametrize(
    ("model", "train"),
    [
        (PRFM(**BPR_OPTIONS), TRAIN),
        (LambdaFM(sampler="uniform", **BPR_OPTIONS), TRAIN),
        (GBPR(group_size=1, **BPR_OPTIONS), TRAIN),
        (SocialBPR(**BPR_OPTIONS), jaxrec.read(PAIRS, friends={0: []})),
        (SocialBPR(**BPR_OPTIONS), jaxrec.read(PAIRS, friends={0: ["unknown", 0]})),
        (GeoBPR(radius=0, **BPR_OPTIONS), TRAIN),
    ],
    ids=["prfm", "lambdafm", "gbpr", "no friends", "unknown friends", "geobpr"],
)
def test_special_case_equals_bpr(model, train):
    actual, expected = (
        fit(x, train, epochs=5, devices=ONE_DEVICE).params for x in (model, BPR(**BPR_OPTIONS))
    )
    assert_trees_close(get_tables(actual), get_tables(expected))


UNPENALIZED_OPTIONS = {"dim": 3, "l2": 0, "item_bias": False}


@pytest.mark.parametrize("group_weight", [0, 0.8])
def test_gbpr_scores_observed_item_by_group_mean(group_weight):
    learner, params, batch = sample_batch(
        GBPR(group_size=3, group_weight=group_weight, **UNPENALIZED_OPTIONS)
    )
    (u, i, j), peers = get_indices(batch), np.asarray(batch.comparison.peers)
    y, peer_counts = params["users"] @ params["items"].T, (peers >= 0).sum(axis=1)
    assert (peer_counts == np.minimum(OBSERVED.sum(axis=0)[i] - 1, 2)).all()
    assert ((peers < 0) | (OBSERVED[peers, i[:, None]] & (peers != u[:, None]))).all()
    peer_masks = (2 ** peers[(u == 1) & (i == 1)]).sum(axis=1)
    assert_follows_distribution(peer_masks, 1.0 * np.isin(np.arange(32), [5, 9, 17, 12, 20, 24]))
    group_means = (y[u, i] + ((peers >= 0) * y[peers, i[:, None]]).sum(axis=1)) / (1 + peer_counts)
    expected = softplus(y[u, j] - group_weight * group_means - (1 - group_weight) * y[u, i])[j >= 0].sum()
    assert compute_batch_loss(learner, params, batch) == pytest.approx(expected, rel=1e-4)


LINKS = np.zeros((6, 6), int)
LINKS[[0, 0, 3], [1, 2, 4]] = 1
PATH_COUNTS = {
    "social-bpr": (LINKS + LINKS.T) @ OBSERVED * ~OBSERVED,
    "geobpr": OBSERVED @ NEIGHBOURS.astype(int) * ~OBSERVED,
}


@pytest.mark.parametrize(
    "model", [SocialBPR(**UNPENALIZED_OPTIONS), GeoBPR(radius=100, **UNPENALIZED_OPTIONS)], ids=format_test_id
)
def test_three_level_samples_and_loss_match_paper(model):
    (learner, params, batch), path_counts = sample_batch(model), PATH_COUNTS[model.name]
    (u, i, related, unrelated), y = get_indices(batch), params["users"] @ params["items"].T
    expected = np.zeros((6, 9, 10, 10))  # By user, item, related and unrelated item. Index 9 stands for -1.
    for user, item in np.argwhere(OBSERVED):
        is_related = (path_counts[user] > 0) & (NEIGHBOURS[item] | (model.name == "social-bpr"))
        is_unrelated = ~OBSERVED[user] & ((path_counts[user] == 0) | ~is_related.any())
        marginals = (
            np.append(mask, not mask.any()) / max(mask.sum(), 1) for mask in (is_related, is_unrelated)
        )
        expected[user, item] = np.outer(*marginals)
    # All eight draws from two neighbours may be the visited one.
    is_rejected = (related < 0) & (expected[u, i, -1].sum(axis=1) == 0)
    assert is_rejected.mean() < 2**-8
    samples = np.ravel_multi_index((u, i, related, unrelated), expected.shape, "wrap")
    assert_follows_distribution(samples[~is_rejected], expected.ravel())

    upper_loss = softplus((y[u, related] - y[u, i]) / (1 + path_counts[u, related]))[related >= 0].sum()
    lower_loss = softplus(y[u, unrelated] - y[u, np.where(related < 0, i, related)])[unrelated >= 0].sum()
    assert compute_batch_loss(learner, params, batch) == pytest.approx(upper_loss + lower_loss, rel=1e-4)


def test_preference_levels_do_not_depend_on_chunk_size(monkeypatch):
    expected = SocialBPR().learner(TRAIN, ONE_DEVICE).constants.tables
    monkeypatch.setattr(three_level, "RELATED_PAIRS_CHUNK_SIZE", 5)
    assert_trees_close(SocialBPR().learner(TRAIN, ONE_DEVICE).constants.tables, expected, 0)


def test_too_many_related_pairs_raise(monkeypatch):
    monkeypatch.setattr(three_level, "MAX_RELATED_PAIRS", 5)
    with pytest.raises(InputError, match="over 5 pairs of a user and a related item"):
        SocialBPR().learner(TRAIN, ONE_DEVICE)


def compute_exact_climf_loss(y):
    pair_terms = jax.nn.log_sigmoid(y[:, :, None] - y[:, None]) * OBSERVED[:, None]
    return -(OBSERVED * (jax.nn.log_sigmoid(y) + pair_terms.sum(axis=2))).sum()


def compute_exact_tfmap_loss(y):
    ranks = (jax.nn.sigmoid(y[:, None] - y[:, :, None]) * OBSERVED[:, None]).sum(axis=2)
    return OBSERVED.sum() - ((OBSERVED * jax.nn.sigmoid(y) * ranks).sum(axis=1) / OBSERVED.sum(axis=1)).sum()


@pytest.mark.parametrize(
    ("model_class", "exact_loss", "tolerance"),
    [(CLiMF, compute_exact_climf_loss, 0.004), (TFMAP, compute_exact_tfmap_loss, 0.0005)],
)
def test_sampled_listwise_loss_and_gradient_are_unbiased(model_class, exact_loss, tolerance):
    learner, params, batch = sample_batch(model_class(dim=3, l2=0, activity_exponent=1), group_count=4000)

    def compute_sampled_mean(params, batch):
        return compute_batch_loss(learner, params, batch) / batch.is_valid.sum()

    def compute_exact_mean(params):
        return exact_loss(params["users"] @ params["items"].T) / OBSERVED.sum()

    sampled = jax.jit(jax.value_and_grad(compute_sampled_mean))(params, batch)
    assert_trees_close(sampled, jax.jit(jax.value_and_grad(compute_exact_mean))(params), tolerance)
    u, _, second_items, *negative_columns = get_indices(batch)
    assert OBSERVED[u, second_items].all()
    assert all((j >= 0).any() and not OBSERVED[u, j][j >= 0].any() for j in negative_columns)


def compute_fm_score(features, weights, factors):
    return features @ weights + np.einsum("a,b,ab->", features, features, np.triu(factors @ factors.T, 1))


def test_margin_matches_full_factorization_machine_in_training_and_serving():
    data, model = make_context_data(), PRFM(dim=3, l2=0, item_bias=True)
    learner, params, batch = sample_batch(model, data, group_count=1)
    (row_indices, row_values), (item_indices, item_values) = batch.row_features, batch.item_features
    row_feature_count, item_feature_count = len(params["users"]), len(params["items"])
    # The linear weights of the row features are arbitrary, since they cancel.
    weights = np.append(np.arange(row_feature_count), params["items"][:, 3])
    factors = np.vstack([params["users"], params["items"][:, :3]])

    def compute_score(pair, column):
        row = np.bincount(np.maximum(row_indices[pair, 0], 0), row_values[pair, 0], row_feature_count)
        item = np.bincount(
            np.maximum(item_indices[pair, column], 0), item_values[pair, column], item_feature_count
        )
        return compute_fm_score(np.concatenate([row, item]), weights, factors)

    margins = np.array([compute_score(pair, 0) - compute_score(pair, 1) for pair in range(128)])
    assert compute_batch_loss(learner, params, batch) == pytest.approx(softplus(-margins).sum(), rel=1e-4)
    recommender = jaxrec.Recommender(model, learner.export(params), data)
    for u, i, j, margin in itertools.islice(zip(*get_indices(batch), margins, strict=True), 5):
        item_scores = score_all_items(recommender, user=u, context={"when": ("day", "night")[i // 10 % 2]})
        assert item_scores[i] - item_scores[j] == pytest.approx(margin, abs=1e-4)


@pytest.mark.parametrize("has_repeats", [False, True])
def test_item_from_other_context_is_negative_only_with_repeats(has_repeats):
    rows = [(0, 0, "day"), (0, 1, "night"), (1, 2, "day"), (1, 3, "night")] * (2 if has_repeats else 1)
    data = jaxrec.read(pd.DataFrame(rows, columns=["user", "item", "when"]), context="when")
    assert PRFM().resolve(data).l2 == (0.003 if has_repeats else 0.015)
    _, i, j = get_indices(sample_batch(PRFM(), data, group_count=4)[2])
    assert set(j[i == 0]) == ({1, 2, 3} if has_repeats else {2, 3})


@pytest.mark.parametrize("model_class", [PITF, TFMAP])
def test_tensor_model_scores_match_formula(model_class):
    data = dataclasses.replace(make_context_data().without_item_features, user_features=None)
    learner, params, _ = sample_batch(model_class(dim=3), data, group_count=1)
    (user, night), items = params["users"][[7, 81]], params["items"]
    expected = (
        items[:, :3] @ user + items[:, 3:] @ night if model_class is PITF else items @ (user * (1 + night))
    )
    recommender = jaxrec.Recommender(model_class(dim=3), learner.export(params), data)
    np.testing.assert_allclose(
        score_all_items(recommender, user=7, context={"when": "night"}), expected, atol=1e-5
    )


LAMBDAFM_VARIANTS = [
    LambdaFM(dim=8, sampler=sampler, loss=loss, l2=0.03)
    for sampler, loss in [
        ("dynamic", "hinge"),
        ("static", "exponential"),
        ("weighted", "cross-entropy"),
        ("uniform", "fidelity"),
    ]
]


@pytest.mark.parametrize(
    "model", [*LAMBDAFM_VARIANTS, BoostFM(dim=4, rounds=2, passes=20), PITF(dim=8)], ids=format_test_id
)
def test_recommendations_depend_on_context_and_features(model, tmp_path):
    fit(model, make_context_data(), epochs=40, devices=ONE_DEVICE).save(tmp_path / "model")
    recommender = jaxrec.load(tmp_path / "model", devices=ONE_DEVICE)
    for age_group in (0, 1):
        history = [20 * age_group + item for item in (0, 1, 2, 10, 11, 12)]
        for request in ({"user": age_group}, {"history": history}):
            top = recommender.recommend(k=3, context={"when": "night"}, **request)
            assert get_shelves(top) == {2 * age_group + 1}
    if model.name != "pitf":
        extended = recommender.with_features(items={42: {"shelf": 2}})
        for user, when, item in ((0, "day", 40), (1, "night", 41), (81, "day", 42)):
            top = extended.recommend(user=user, context={"when": when}, allow=[40, 41, 42], k=1)
            assert top.items == [item]


def test_use_previous_learns_item_transitions():
    data = jaxrec.Interactions.from_sequences([np.arange(start, start + 8) % 15 for start in range(90)])
    recommender = fit(LambdaFM(dim=16, use_previous=True), data, devices=ONE_DEVICE)
    assert recommender.generate([3, 4, 5], length=3, repeats=False).items == [6, 7, 8]


@pytest.mark.parametrize("options", [{"sampler": "popularity"}, {"sampler": "adaptive", "rho": 0.3}], ids=str)
def test_bpr_sampler_learns_and_does_not_depend_on_device_count(options):
    split = jaxrec.split(jaxrec.Interactions.from_sequences(make_cyclic_histories()), "last")
    model = BPR(dim=8, batch_size=384, **options)
    one_device, all_devices = (fit(model, split.train, epochs=2, devices=x) for x in (ONE_DEVICE, None))
    assert_trees_close(one_device.params, all_devices.params, 1e-3)
    recommender = fit(model, split.train, epochs=60, devices=ONE_DEVICE)
    assert jaxrec.evaluate(recommender, split.test)["recall@10"] > 0.9


def test_adaptive_sampler_state_is_refreshed_every_i_ln_i_draws():
    learner = BPR(dim=2, sampler="adaptive", batch_size=5).learner(TRAIN, ONE_DEVICE)
    objective: PairObjective = learner.objective
    states = [learner.init(KEY)]
    for _ in range(8):
        states.append(learner.step(states[-1], np.zeros(1, np.int8), KEY)[0])
    interval = objective.sampler_refresh_interval
    assert interval == pytest.approx(9 * np.log(9) / 5, abs=1.1)
    for step, state in enumerate(states):
        items_at_refresh = states[max(step // interval * interval - 1, 0)].params["items"]
        np.testing.assert_allclose(state.sampler_state[1], items_at_refresh.std(axis=0), atol=1e-6)


def test_stateful_sampler_rejects_item_features():
    class AdaptivePRFM(PRFM):
        def negatives(self):
            return AdaptiveSampler(0.1)

    with pytest.raises(InputError, match="AdaptiveSampler does not support item features"):
        AdaptivePRFM().learner(make_context_data(), ONE_DEVICE)


def test_boostfm_scores_are_weighted_sum_of_components():
    data, model = make_context_data(), BoostFM(dim=3, rounds=3, item_bias=True)
    learner = model.learner(data, ONE_DEVICE)
    first = randomize_params(learner.component_learner.init(KEY).params)
    second = jax.tree.map(lambda x: x[::-1], first)
    merged = add_component(add_component(learner.init(KEY).tables, first, 0.7, 0), second, 2.0, 1)

    def score_items(tables):
        return score_all_items(
            jaxrec.Recommender(model, learner.component_learner.export(tables), data), user=3
        )

    np.testing.assert_allclose(
        score_items(merged), 0.7 * score_items(first) + 2 * score_items(second), atol=2e-3
    )


def test_boosting_round_weights_pairs_by_ensemble_auc_and_component_by_its_auc():
    learner = BoostFM(dim=2, rounds=2, passes=3, item_bias=False, sampler="uniform").learner(
        TRAIN, ONE_DEVICE
    )
    states = [learner.init(KEY)]
    for _ in range(3):
        states.append(learner.epoch(states[-1], KEY)[0])
    assert_trees_close(states[3], states[2], 0)

    for round_index in (0, 1):
        tables = states[round_index].tables
        distribution, ensemble_aucs = learner.compute_pair_distribution(tables), learner.estimate_aucs(tables)
        np.testing.assert_allclose(
            distribution, np.exp(-ensemble_aucs) / np.exp(-ensemble_aucs).sum(), rtol=1e-5
        )
        constants = learner.component_learner.constants._replace(pair_weights=distribution * OBSERVED.sum())
        component_learner = dataclasses.replace(learner.component_learner, constants=constants)
        init_key, *pass_keys = jax.random.split(jax.random.fold_in(KEY, round_index), 4)
        component = component_learner.init(init_key)
        for key in pass_keys:
            component, _ = component_learner.epoch(component, key)
        aucs = learner.estimate_aucs(component.params)
        weight = np.log(distribution @ (1 + aucs) / (distribution @ (1 - aucs))) / 2
        columns = slice(2 * round_index, 2 * round_index + 2)
        actual = {name: table[:, columns] for name, table in states[round_index + 1].tables.items()}
        assert_trees_close(
            actual, {name: weight**0.5 * table for name, table in component.params.items()}, 1e-4
        )


def test_pair_auc_is_fraction_of_unobserved_items_with_lower_score():
    learner = BoostFM(dim=2, rounds=1, item_bias=False).learner(
        jaxrec.read(PAIRS[PAIRS.user != 4]), ONE_DEVICE
    )
    observed = np.delete(OBSERVED, 4, axis=0)
    np.testing.assert_allclose(
        learner.compute_pair_distribution(learner.init(KEY).tables), 1 / observed.sum()
    )
    params = randomize_params(learner.init(KEY).tables)
    y = params["users"] @ params["items"].T
    expected = [(y[u, i] > y[u, ~observed[u]]).mean() for u, i in np.argwhere(observed)]
    np.testing.assert_allclose(learner.estimate_aucs(params), expected, atol=0.2)


def test_boostfm_stops_after_last_round():
    recommender = fit(
        BoostFM(dim=2, rounds=1, passes=3, item_bias=False), TRAIN, epochs=9, devices=ONE_DEVICE
    )
    assert recommender.record["epochs"] == 1


def test_pair_weight_multiplies_loss():
    learner, params, _ = sample_batch(BPR(**UNPENALIZED_OPTIONS))
    objective: PairObjective = learner.objective
    constants = learner.constants._replace(pair_weights=np.arange(OBSERVED.sum(), dtype=np.float32))
    batch = jax.jit(objective.complete_batch)(
        np.zeros(1), params, constants, None, jax.random.bits(KEY, (1,))
    )
    (u, i, j), y = get_indices(batch), params["users"] @ params["items"].T
    pair_indices = np.cumsum(OBSERVED).reshape(OBSERVED.shape) - 1
    expected = (pair_indices[u, i] * softplus(y[u, j] - y[u, i]))[j >= 0].sum()
    assert compute_batch_loss(learner, params, batch) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("fold_in", ["mean", "regression"])
def test_new_history_is_encoded_from_mean_item_vector(fold_in):
    recommender = fit(BPR(dim=3, item_bias=False, fold_in=fold_in), TRAIN, devices=ONE_DEVICE)
    users, items = recommender.params["users"], recommender.params["items"]
    history_means = OBSERVED @ items / OBSERVED.sum(axis=1, keepdims=True)
    projection = np.eye(3) if fold_in == "mean" else np.linalg.lstsq(history_means, users)[0]
    expected = items @ (items[[2, 6]].mean(axis=0) @ projection)
    np.testing.assert_allclose(score_all_items(recommender, [2, 6, 2]), expected, atol=0.02)


@pytest.mark.parametrize(
    "model",
    [BPR(sampler="adaptive"), GBPR(), SocialBPR(), GeoBPR(), BoostFM(passes=2), TFMAP(), *LAMBDAFM_VARIANTS],
    ids=format_test_id,
)
def test_training_terminates_when_all_pairs_are_observed(model):
    all_pairs = pd.DataFrame(itertools.product((0, 1), (0, 1)), columns=["user", "item"])
    data = jaxrec.read(all_pairs, friends={0: [1]}, coordinates={0: (0, 0), 1: (0, 0)})
    recommender = fit(model, data, epochs=3, devices=ONE_DEVICE)
    assert recommender.recommend(user=0).items == []
    assert recommender.recommend([0]).items == [1]


@pytest.mark.parametrize(
    "model", [BPR(sampler="adaptive"), GBPR(), GeoBPR(), LambdaFM(rho=0.1), TFMAP()], ids=format_test_id
)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_step_lowers_for_accelerators(model, platform):
    learner = model.learner(TRAIN, jax.devices("cpu")[:2])
    assert "stablehlo.scatter" in learner.lower(learner.init(KEY), KEY, platform).as_text()


@pytest.mark.parametrize(
    ("model_class", "options", "message"),
    [
        (SocialBPR, {}, "social-bpr needs friends. Pass `friends=`"),
        (GeoBPR, {}, "geobpr needs coordinates. Pass `coordinates=`"),
        (BoostFM, {"rounds": 64, "dim": 128}, "`rounds` times `dim` must be at most 4,096"),
        (LambdaFM, {"sampler": "static", "rho": 0}, "`sampler='static'` requires `rho` above 0"),
        (BPR, {"optimizer": "sgd", "learning_rate": 1e4}, "diverged in epoch .* Lower `learning_rate`"),
        (BPR, {"rho": 0.5}, "'rho' applies only when sampler is 'adaptive'"),
        (BPR, {"popularity_exponent": 1}, "'popularity_exponent' applies only when sampler is 'popularity'"),
        (LambdaFM, {"margin": 2}, "'margin' applies only when sampler is 'weighted'"),
        (LambdaFM, {"sampler": "static", "candidates": 10}, "'candidates' applies only when sampler is"),
        (BoostFM, {"sampler": "weighted", "rho": 0.1}, "'rho' applies only when sampler is"),
        (
            GBPR,
            {"group_size": 1, "group_weight": 0.8},
            "'group_weight' applies only when group_size is not 1",
        ),
    ],
)
def test_invalid_configuration_raises(model_class, options, message):
    with pytest.raises(InputError, match=message):
        jaxrec.fit(model_class(**options), jaxrec.read(PAIRS), devices=ONE_DEVICE, progress=False)


def test_documented_custom_sampler_and_loss(tmp_path):
    page = (Path(__file__).parents[2] / "docs/pairwise-models.md").read_text(encoding="utf-8")
    example = next(block for block in page.split("```") if "class SquaredHinge" in block).removeprefix(
        "python"
    )
    split = jaxrec.split(jaxrec.Interactions.from_sequences(make_cyclic_histories()), "last")
    namespace = {"jaxrec": jaxrec, "split": split}
    exec(example, namespace)
    recommender = namespace["recommender"]
    assert jaxrec.evaluate(recommender, split.test)["recall@10"] > 0.7
    learner, params, batch = sample_batch(recommender.model, group_count=1)
    assert isinstance(learner.objective.model, namespace["SquaredHinge"])
    (u, i, j), y = get_indices(batch), params["users"] @ params["items"][:, :-1].T + params["items"][:, -1]
    losses = recommender.model.terms(np.stack([y[u, i], y[u, j]], axis=1)[:, None], batch.comparison)
    np.testing.assert_allclose(losses, (j >= 0) * np.maximum(1 - y[u, i] + y[u, j], 0) ** 2, rtol=1e-5)
    recommender.save(tmp_path / "model")
    assert jaxrec.load(tmp_path / "model").recommend(["13"]) == recommender.recommend(["13"])


@pytest.mark.parametrize(
    ("user_count", "options", "expected"),
    [
        (1000, {}, (0.04, False, 8)),
        (2000, {}, (0.06, True, 8)),
        (5000, {}, (0.06, False, 32)),
        (20_000, {}, (0.04, False, 128)),
        (2000, {"dim": 16}, (0.04, False, 16)),
        (2000, {"rho": 0.1}, (0.04, False, 16)),
    ],
)
def test_lambdafm_defaults_regularise_small_logs(user_count, options, expected):
    users = np.arange(user_count).repeat(10)
    items = (users + np.tile(np.arange(10), user_count)) % user_count
    model = LambdaFM(**options).resolve(jaxrec.Interactions.from_pairs(users, items))
    assert (model.l2, model.item_bias, model.candidates) == expected
