"""fBGD, iALS, wALS, eALS and iCD against their papers' losses, and with side information."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_trees_close, fit, get_shelves, list_queries, make_context_data, score_all_items

import jaxrec
from jaxrec import EALS, FBGD, IALS, ICD, WALS, InputError, Interactions
from jaxrec.data.queries import Queries

KEY = jax.random.key(0)
ONE_DEVICE = jax.devices("cpu")[:1]
RNG = np.random.default_rng(0)
COUNTS = (RNG.random((30, 50)) < np.linspace(0.1, 0.6, 30)[:, None]) * RNG.integers(1, 4, (30, 50))
OBSERVED = COUNTS > 0
ITEMS_PER_USER, USERS_PER_ITEM = OBSERVED.sum(axis=1, keepdims=True), OBSERVED.sum(axis=0)
TRAIN = Interactions.from_pairs(*np.repeat(np.nonzero(COUNTS), COUNTS[OBSERVED], axis=1))
POPULARITY_OPTIONS = {"dim": 5, "negative_weight": 9, "popularity_exponent": 0.5, "l2": 0.3}
POPULARITY_WEIGHTS = 9 * USERS_PER_ITEM**0.5 / (USERS_PER_ITEM**0.5).sum()


def build_dense_loss(observed_weights, unobserved_weights, l2, l2_exponent=0):
    """Returns the weighted squared loss over the dense matrix, as a function of the user and item factors."""
    weights = np.where(OBSERVED, observed_weights, unobserved_weights)
    user_penalties, item_penalties = (l2 * weights.sum(axis, keepdims=True) ** l2_exponent for axis in (1, 0))
    return lambda users, items: (
        (weights * (users @ items.T - OBSERVED) ** 2).sum()
        + (user_penalties * users**2).sum()
        + (item_penalties * items.T**2).sum()
    )


def compute_rendle_loss(users, items):
    predictions = users @ items.T
    penalty = ((ITEMS_PER_USER + 0.2 * 50) * users**2).sum() + (
        (USERS_PER_ITEM + 0.2 * 30) * items.T**2
    ).sum()
    return (OBSERVED * (predictions - 1) ** 2).sum() + 0.2 * (predictions**2).sum() + 0.01 * penalty


compute_popularity_loss = build_dense_loss(1, POPULARITY_WEIGHTS, 0.3)
EXACT_OPTIONS = {"dim": 5, "solver": "exact"}
MODELS_AND_LOSSES = {
    "popularity": (IALS(solver="exact", **POPULARITY_OPTIONS), compute_popularity_loss),
    "hu": (IALS(convention="hu", alpha=4, l2=2, **EXACT_OPTIONS), build_dense_loss(1 + 4 * COUNTS, 1, 2)),
    "hu log": (
        IALS(convention="hu", confidence="log", alpha=4, l2=2, **EXACT_OPTIONS),
        build_dense_loss(1 + 4 * np.log1p(COUNTS), 1, 2),
    ),
    "rendle": (IALS(convention="rendle", alpha0=0.2, l2=0.01, **EXACT_OPTIONS), compute_rendle_loss),
    "aman": (WALS(scheme="aman", l2=0.01, **EXACT_OPTIONS), build_dense_loss(1, 1, 0.01, l2_exponent=1)),
    "amau": (WALS(scheme="amau", l2=0.01, **EXACT_OPTIONS), build_dense_loss(1, 0, 0.01, l2_exponent=1)),
    "uniform": (WALS(delta=0.3, l2=0.01, **EXACT_OPTIONS), build_dense_loss(1, 0.3, 0.01, l2_exponent=1)),
    "user": (
        WALS(scheme="user", delta=0.3, l2=0.01, **EXACT_OPTIONS),
        build_dense_loss(1, 0.3 * ITEMS_PER_USER / ITEMS_PER_USER.max(), 0.01, l2_exponent=1),
    ),
    "item": (
        WALS(scheme="item", delta=0.3, l2=0.01, **EXACT_OPTIONS),
        build_dense_loss(1, 0.3 * (30 - USERS_PER_ITEM) / (30 - USERS_PER_ITEM.min()), 0.01, l2_exponent=1),
    ),
}


def format_test_id(model):
    return f"{model.name}-{model.scorer}"


def get_factors(params):
    return jnp.asarray(params["users"]), jnp.asarray(params["items"])


@pytest.mark.parametrize("name", MODELS_AND_LOSSES)
def test_exact_solver_and_fold_in_minimize_paper_loss(name):
    model, compute_loss = MODELS_AND_LOSSES[name]
    recommender = fit(model, TRAIN, epochs=4, devices=ONE_DEVICE)
    users, items = get_factors(recommender.params)
    np.testing.assert_allclose(jax.grad(compute_loss, 1)(users, items), 0, atol=2e-3)
    new_users = recommender.model.encode(recommender.params, Queries(np.full(30, -1), TRAIN.histories), None)
    np.testing.assert_allclose(jax.grad(compute_loss)(new_users, items), 0, atol=2e-3)


@pytest.mark.parametrize(
    ("model_class", "options"), [(IALS, {"solver": "exact"}), (IALS, {}), (EALS, {}), (ICD, {})], ids=str
)
def test_reported_loss_matches_dense_loss_and_decreases(model_class, options):
    learner, losses = model_class(**POPULARITY_OPTIONS, **options).learner(TRAIN), []
    state = learner.init(KEY)
    for _ in range(12):
        losses.append(float(compute_popularity_loss(*get_factors(learner.params(state)))))
        state, stats = learner.epoch(state, KEY)
        assert stats.loss * OBSERVED.sum() == pytest.approx(losses[-1], rel=1e-4)
    assert np.diff(losses).max() < 0


def test_icd_without_features_equals_eals():
    icd, eals = (fit(model_class(**POPULARITY_OPTIONS), TRAIN, epochs=3) for model_class in (ICD, EALS))
    assert_trees_close(get_factors(icd.params), get_factors(eals.params), 1e-3)


def test_fbgd_equals_adagrad_on_dense_loss():
    learner = FBGD(learning_rate=0.05, **POPULARITY_OPTIONS).learner(TRAIN)
    state = learner.init(KEY)
    expected, accumulators = list(get_factors(learner.params(state))), [0, 0]
    for epoch in range(3):
        previous_state, (state, _) = state, learner.epoch(state, KEY)
        for side in (0, 1):
            gradient = jax.grad(compute_popularity_loss, side)(*expected)
            accumulators[side] += gradient**2
            expected[side] -= 0.05 * gradient / (jnp.sqrt(accumulators[side]) + 1e-7)
        if epoch == 0:
            step_sizes = np.abs(state[0].rows - previous_state[0].rows)
            assert step_sizes == pytest.approx(np.full((30, 5), 0.05), rel=0.02)
    assert_trees_close(list(get_factors(learner.params(state))), expected, 1e-4)


def test_unpenalized_aman_equals_truncated_svd():
    model = WALS(scheme="aman", l2=0, dim=2, solver="exact")
    users, items = get_factors(fit(model, TRAIN, epochs=150, devices=ONE_DEVICE).params)
    left, singular_values, right = np.linalg.svd(OBSERVED, full_matrices=False)
    np.testing.assert_allclose(users @ items.T, left[:, :2] * singular_values[:2] @ right[:2], atol=0.01)


def test_unpenalized_amau_reaches_zero_loss():
    recommender = fit(WALS(scheme="amau", l2=0, dim=2), TRAIN, epochs=60, devices=ONE_DEVICE)
    assert recommender.record["curve"][-1]["loss"] < 1e-3


@pytest.mark.parametrize("scheme", ["uniform", "user", "item"])
def test_wals_ensemble_averages_members_with_independent_negatives(scheme):
    model = WALS(scheme=scheme, members=3, negatives=1, dim=4).resolve(TRAIN)
    pairs, _ = model.build_training_pairs(TRAIN)
    labels = np.zeros((90, 150))
    labels[pairs.observed.compute_row_ids(), pairs.observed.values] = 2 * pairs.targets - 1
    blocks = [labels[30 * member : 30 * member + 30, 50 * member : 50 * member + 50] for member in range(3)]
    assert np.abs(labels).sum() == np.abs(blocks).sum()
    assert all(np.array_equal(block > 0, OBSERVED) for block in blocks)
    assert not np.array_equal(blocks[0], blocks[1])
    sampling_rates = (np.array(blocks) < 0).sum(axis=0) / 3
    user_rates, item_rates = (np.average(sampling_rates, axis, ~OBSERVED) for axis in (1, 0))
    assert (np.corrcoef(user_rates, ITEMS_PER_USER[:, 0])[0, 1] > 0.6) == (scheme == "user")
    assert (np.corrcoef(item_rates, USERS_PER_ITEM)[0, 1] < -0.6) == (scheme == "item")

    learner = model.learner(TRAIN, ONE_DEVICE)
    state, _ = learner.epoch(learner.init(KEY), KEY)
    member_scores = [
        users @ items.T for users, items in zip(np.split(state[0], 3), np.split(state[1], 3), strict=True)
    ]
    recommender = jaxrec.Recommender(model, learner.params(state), TRAIN)
    np.testing.assert_allclose(
        score_all_items(recommender, user=7), np.mean(member_scores, axis=0)[7], atol=1e-5
    )


@pytest.fixture(
    scope="module",
    params=[FBGD(dim=8), FBGD(dim=8, scorer="fm"), ICD(dim=8), ICD(dim=8, scorer="fm")],
    ids=format_test_id,
)
def feature_recommender(request, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("saved") / "model"
    fit(request.param, make_context_data(), devices=ONE_DEVICE).save(model_directory)
    return jaxrec.load(model_directory, devices=ONE_DEVICE)


def test_recommendations_depend_on_context_and_features(feature_recommender):
    def recommend_shelves(**request):
        return get_shelves(feature_recommender.recommend(k=3, **request))

    for (age_index, age), (time_index, time) in itertools.product(
        enumerate(("child", "adult")), enumerate(("day", "night"))
    ):
        context, expected = {"when": time}, {2 * age_index + time_index}
        user_features = {"age": age, "height": 1.25 + age_index / 2}
        history = [20 * age_index + item for item in (0, 1, 2, 10, 11, 12)]
        assert recommend_shelves(user=age_index, context=context) == expected
        # This user has features but no events.
        assert recommend_shelves(user=80 + age_index, context=context) == expected
        assert recommend_shelves(user_features=user_features, context=context) == expected
        assert recommend_shelves(history=history, context=context) == expected
    assert recommend_shelves(user=1) <= {2, 3}
    assert feature_recommender.recommend().source == "popularity"


def test_cold_start_items_are_recommended(feature_recommender):
    extended = feature_recommender.with_features(
        items={42: {"shelf": 2}, 3: {"shelf": 2}}, users={"ann": {"age": "adult", "height": 1.75}}
    )
    for user, when, item in ((0, "day", 40), (1, "night", 41), ("ann", "day", 42)):
        assert extended.recommend(user=user, context={"when": when}, allow=[40, 41, 42], k=1).items == [item]
    assert get_shelves(extended.similar(42, k=3)) == {2}
    np.testing.assert_array_equal(
        score_all_items(extended, user=5)[:42], score_all_items(feature_recommender, user=5)
    )


@pytest.mark.parametrize(
    "text", ["id,shelf\n50,2|7\n51,3|7\n", "shelf;code\n2;50\n3;51\n", "code shelf\n50 2\n51 3\n"]
)
def test_feature_table_with_only_new_items_is_read(feature_recommender, write_file, text):
    extended = feature_recommender.with_features(items=write_file(text))
    assert list(extended.items.ids[42:]) == [50, 51]
    assert [get_shelves(extended.similar(item, k=3, deny=[50, 51])) for item in (50, 51)] == [{2}, {3}]


@pytest.mark.parametrize(
    ("table", "message"),
    [({}, "no rows"), (pd.DataFrame({"shelf": [1]}, index=[50]), "Cannot infer the column of item ids")],
)
def test_feature_table_without_item_ids_raises(feature_recommender, table, message):
    with pytest.raises(InputError, match=message):
        feature_recommender.with_features(items=table)


def test_batched_requests_match_single_requests(feature_recommender):
    batched = feature_recommender.recommend_many(users=[0, 1], user_features=[{"age": "adult"}, None])
    single = (
        feature_recommender.recommend(user=0, user_features={"age": "adult"}),
        feature_recommender.recommend(user=1),
    )
    assert [top.scores for top in batched] == [pytest.approx(top.scores, abs=1e-5) for top in single]


def test_zero_is_valid_context_and_missing_field_is_imputed_with_mean():
    rows = [
        (user, item, item % 2, "ab"[item // 2 % 2]) for user in range(9) for item in range(user, user + 8)
    ]
    data = jaxrec.read(pd.DataFrame(rows, columns=["user", "item", "mobile", "zone"]), context="mobile,zone")
    recommender = fit(FBGD(dim=4), data, epochs=30, devices=ONE_DEVICE)

    def score_in_context(**context):
        return score_all_items(recommender, user=4, context=context)

    assert {item % 2 for item in np.argsort(-score_in_context(mobile=0))[:3]} == {0}
    mean_over_mobile = (score_in_context(zone="a", mobile=0) + score_in_context(zone="a", mobile=1)) / 2
    np.testing.assert_allclose(score_in_context(zone="a"), mean_over_mobile, atol=1e-5)
    mean_over_zones = (score_in_context(mobile=0, zone="a") + score_in_context(mobile=0, zone="b")) / 2
    for actual in (score_in_context(mobile=0), score_in_context(mobile=0, zone="unknown zone")):
        np.testing.assert_allclose(actual, mean_over_zones, atol=1e-5)


def test_loss_computed_from_recommend_scores_matches_training_loss(feature_recommender):
    data, model = make_context_data(), feature_recommender.model
    learner = model.learner(data, ONE_DEVICE)
    state = learner.epoch(learner.epoch(learner.init(KEY), KEY)[0], KEY)[0]
    recommender, expected = jaxrec.Recommender(model, learner.params(state), data), 0
    item_weights = recommender.params["facts"]["item_weights"]
    for user, (time_index, time) in itertools.product(range(80), enumerate(("day", "night"))):
        item_scores = score_all_items(recommender, user=user, context={"when": time})
        is_observed = np.isin(np.arange(42), data.histories.get_row(user)) & (
            np.arange(42) // 10 % 2 == time_index
        )
        expected += np.where(is_observed, (item_scores - 1) ** 2, item_weights * item_scores**2).sum()
    expected += model.l2 * sum(np.square(table).sum() for table in state[0][:2])
    assert learner.epoch(state, KEY)[1].loss * len(data) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("model", [FBGD(dim=4, scorer="fm"), ICD(dim=4, scorer="fm")], ids=format_test_id)
def test_feature_model_does_not_depend_on_device_count(model):
    one_device, all_devices = (
        fit(model, make_context_data(), epochs=2, devices=devices) for devices in (ONE_DEVICE, None)
    )
    assert_trees_close(one_device.params, all_devices.params, 2e-3)


def test_gradient_descent_diverges_with_shared_features_but_not_with_ids():
    options = {"dim": 8, "optimizer": "descent", "learning_rate": 0.02, "negative_weight": 0.3}
    id_model = FBGD(
        scorer="mf", use_context=False, use_user_features=False, use_item_features=False, **options
    )
    epoch_history = fit(id_model, make_context_data()).record["curve"]
    assert epoch_history[-1]["loss"] < epoch_history[0]["loss"] / 2
    with pytest.raises(InputError, match=r"diverged in epoch \d+. Lower `learning_rate`"):
        fit(FBGD(scorer="svdfeature", **options), make_context_data())


@pytest.mark.parametrize("model_class", [FBGD, ICD])
def test_use_previous_learns_item_transitions(model_class):
    data = Interactions.from_sequences([np.arange(start, start + 8) % 15 for start in range(90)])
    split = jaxrec.split(data, "last", seen="keep")
    without_previous, with_previous = (
        fit(model_class(dim=16, use_previous=use_previous), split.train, devices=ONE_DEVICE)
        for use_previous in (False, True)
    )
    assert jaxrec.evaluate(with_previous, split.test, "recall@1")["recall@1"] > 0.9
    assert jaxrec.evaluate(without_previous, split.test, "recall@1")["recall@1"] < 0.2
    assert with_previous.generate([3, 4, 5], length=3).items == [6, 7, 8]
    with pytest.raises(InputError, match="order of events with these options"):
        fit(model_class(use_previous=True), TRAIN)


def test_queries_and_seen_items_are_per_user_and_context():
    def read_rows(rows):
        return jaxrec.read(pd.DataFrame(rows, columns=["user", "item", "when"]), context="when")

    shared_rows = [("ann", item, when) for when in ("day", "night") for item in "abc"]
    train = read_rows([*shared_rows, ("ann", "d", "day"), ("bob", "e", "day")])
    test = read_rows([("ann", "d", "night"), ("ann", "e", "night"), ("ann", "e", "day")])
    split = jaxrec.split(train, "none", test=test, seen="remove")
    assert sorted(targets for _, _, targets in list_queries(split.test)) == [["d", "e"], ["e"]]
    recommender = fit(FBGD(dim=2), split.train, epochs=2, devices=ONE_DEVICE)
    report = jaxrec.evaluate(recommender, split.test, "recall@2")
    assert (report["recall@2"], report.protocol["seen_targets"]) == (1, 0)
    results = (
        recommender.recommend(user="ann", context=context, seen="remove")
        for context in ({"when": "night"}, {"when": "day"}, None, {"when": "nihgt"})
    )
    assert [sorted(top.items) for top in results] == [["d", "e"], ["e"], ["e"], ["e"]]


def test_values_are_equivalent_to_repeated_events(write_file):
    rows = [f"{user},{item},{COUNTS[user, item]}\n" for user, item in np.argwhere(OBSERVED)]
    model, data = MODELS_AND_LOSSES["hu"][0], jaxrec.read(write_file("user,item,count\n" + "".join(rows)))
    from_values, from_repeats = (fit(model, train, epochs=2, devices=ONE_DEVICE) for train in (data, TRAIN))
    assert_trees_close(get_factors(from_values.params), get_factors(from_repeats.params), 1e-4)


def test_negative_value_raises(write_file):
    data = jaxrec.read(write_file("user,item,count\nann,a,1\nbob,b,-2\n"), min_value=-5)
    for model in (MODELS_AND_LOSSES["hu"][0], FBGD(), WALS(), EALS(), ICD()):
        with pytest.raises(
            InputError, match=r"User 'bob' has the negative value -2 for item 'b'.*Raise `min_value`"
        ):
            fit(model, data)


@pytest.mark.parametrize(
    ("model_class", "options", "message"),
    [
        (
            IALS,
            {"convention": "hu", "negative_weight": 3},
            "'negative_weight' applies only when convention is",
        ),
        (IALS, {"alpha0": 0.1}, "'alpha0' applies only when convention is 'rendle'"),
        (IALS, {"convention": "rendle", "alpha": 3}, "'alpha' applies only when convention is not 'rendle'"),
        (IALS, {"convention": "rendle", "confidence": "log"}, "requires `confidence='none'`"),
        (IALS, {"solver": "exact", "cg_steps": 5}, "'cg_steps' applies only when solver is 'cg'"),
        (EALS, {"confidence": "none", "alpha": 3}, "'alpha' applies only when confidence is not 'none'"),
        (WALS, {"scheme": "aman", "delta": 0.5}, "'delta' applies only when scheme is not 'aman' or 'amau'"),
        (
            WALS,
            {"scheme": "aman", "members": 2},
            "'members' applies only when scheme is not 'aman' or 'amau'",
        ),
        (WALS, {"members": 2, "delta": 0.5}, "'delta' applies only when members is 0"),
        (WALS, {"negatives": 2}, "'negatives' applies only when members is not 0"),
        (FBGD, {"scorer": "mf", "use_previous": True}, "uses only ids"),
        (FBGD, {"use_user_features": True}, "Pass `user_features=`"),
    ],
)
def test_invalid_options_raise(model_class, options, message):
    with pytest.raises(InputError, match=message):
        model_class(**options).resolve(TRAIN)
