"""The rating models against their papers' formulas, and the rating task."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_follows_distribution,
    assert_trees_close,
    create_small_model,
    fit,
    get_shelves,
    make_context_data,
    make_rating_data,
    randomize_params,
    score_all_items,
)
from scipy import sparse
from scipy.special import expit, softmax

import jaxrec
from jaxrec import FM, MF, RBM, AutoRec, DeepFM, InputError, Interactions
from jaxrec.models.ratings.reconstruction_objective import ReconstructionObjective
from jaxrec.objectives.base import StepInputs
from jaxrec.ops.dense_batch import SparseRows
from jaxrec.ops.embedding import gather_lookups

KEY = jax.random.key(0)
ONE_DEVICE = jax.devices("cpu")[:1]
DATA = make_rating_data(30)
RATINGS = sparse.csr_array((DATA.values, (DATA.histories.compute_row_ids(), DATA.events))).toarray()
USER_3_HISTORY = {item: rating for item, rating in enumerate(RATINGS[3]) if rating}


def build_batch_loss(model, visible_shape, rows, is_compact=False):
    """Returns the loss of these `rows` of `RATINGS` as a function of the parameters, and random parameters."""
    constants: SparseRows = dataclasses.replace(
        jax.device_put(SparseRows.from_csr(sparse.csr_array(RATINGS), len(rows), True)[0]),
        is_compact=is_compact,
        capacity=np.count_nonzero(RATINGS) + 3,
    )
    objective = ReconstructionObjective(model, len(RATINGS), visible_shape, is_compact)
    visible_biases = {"shared": np.zeros(visible_shape[1:]), "visible": np.zeros(visible_shape)}

    @jax.jit
    def compute_loss(params):
        batch = constants.densify(jnp.array(rows))
        step = StepInputs(
            batch, objective.weights(batch)[0], jnp.array(rows).astype(jnp.uint32), None, constants
        )
        return objective.loss(params, gather_lookups(params, objective.reads(batch)), step)[0]

    return compute_loss, randomize_params(jax.eval_shape(objective.init, KEY) | visible_biases)


@pytest.mark.parametrize(
    ("zero_weight", "activation", "blocks", "expected_widths"),
    [(0, "linear", 1, []), (1, "linear", 2, [4, 8]), (0.2, "sigmoid", 3, [4, 2, 4, 8])],
)
def test_autorec_batch_losses_sum_to_paper_loss(zero_weight, activation, blocks, expected_widths):
    model = AutoRec(dim=8, l2=3, dropout=0, zero_weight=zero_weight, activation=activation, blocks=blocks)
    batch_losses = [
        build_batch_loss(model.resolve(DATA), (40,), rows) for rows in ([*range(20), -1], range(20, 30))
    ]
    params = batch_losses[0][1]
    layers = [params[f"layer_{index}"] for index in range(2 * blocks - 2)]
    assert [len(layer["bias"]) for layer in layers] == expected_widths
    hidden = expit(RATINGS @ params["encoder"] + params["hidden"])
    for layer in layers:
        hidden = expit(hidden @ layer["kernel"] + layer["bias"])
    output = hidden @ params["decoder"][:, :-1].T + params["decoder"][:, -1] + params["offset"]
    errors = (output if activation == "linear" else 5 * expit(output)) - RATINGS
    kernels = params["encoder"], params["decoder"][:, :-1], *(layer["kernel"] for layer in layers)
    squared_norm = sum((kernel**2).sum() for kernel in kernels)
    expected = (np.where(RATINGS > 0, 1, zero_weight) * errors**2).sum() + 3 / 2 * squared_norm
    assert sum(loss(params) for loss, _ in batch_losses) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("model", "visible_shape"), [(AutoRec(dim=8), (40,)), (RBM(dim=8, gibbs_steps=2), (40, 5))]
)
def test_missing_entries_have_zero_gradient_in_full_and_compact_batches(model, visible_shape):
    model = model.resolve(DATA)
    full_loss, params = build_batch_loss(model, visible_shape, [4, -1, 7])
    compact_loss, _ = build_batch_loss(model, visible_shape, [4, -1, 7], is_compact=True)
    gradient = jax.jit(jax.grad(full_loss))(params)
    for table in model.column_tables:
        has_gradient = np.abs(gradient[table]).reshape(40, -1).sum(axis=1) > 0
        np.testing.assert_array_equal(has_gradient, RATINGS[[4, 7]].any(axis=0))
    assert_trees_close(jax.jit(jax.grad(compact_loss))(params), gradient, 1e-4)


def test_autorec_learns_sparse_data_with_compact_batches_on_any_device_count():
    data = make_rating_data(400)
    model = create_small_model("autorec", l2=1, rows="item", batch_size=2)
    is_train = np.random.default_rng(0).random(len(data)) < 0.25
    train = jaxrec.split(data.select(is_train), "none", predict="rating").train
    objective: ReconstructionObjective = model.learner(train).objective
    assert objective.sparse_tables == ("encoder", "decoder")
    one_device, four_devices = (
        fit(model, train, epochs=1, devices=jax.devices("cpu")[:count]) for count in (1, 4)
    )
    assert_trees_close(one_device.params, four_devices.params, 1e-3)
    recommender = fit(model, train, epochs=60, devices=ONE_DEVICE)
    errors = recommender.predict(data.histories.compute_row_ids(), data.events) - data.values
    assert np.abs(errors[~is_train]).mean() < 0.6


@pytest.mark.parametrize("options", [{}, {"zero_weight": 0.3}])
def test_autorec_fold_in_minimizes_loss(options):
    recommender = fit(AutoRec(dim=6, l2=2, **options), DATA, epochs=3, devices=ONE_DEVICE)
    codes, offset, ratings = recommender.params["items"], recommender.params["offset"], RATINGS[3]
    weighted_codes = codes.T * np.where(ratings > 0, 1, recommender.model.zero_weight)
    decoder = np.linalg.solve(weighted_codes @ codes + np.eye(7), weighted_codes @ (ratings - offset))
    np.testing.assert_allclose(
        score_all_items(recommender, USER_3_HISTORY), codes @ decoder + offset, atol=2e-3
    )


def test_autorec_with_zero_filling_has_higher_rmse_than_with_masking():
    split = jaxrec.split(make_rating_data(), predict="rating")
    masked, filled = (
        fit(
            create_small_model("autorec", l2=1, zero_weight=weight),
            split.train,
            epochs=40,
            devices=ONE_DEVICE,
        )
        for weight in (0, 1)
    )
    assert jaxrec.evaluate(filled, split.test)["rmse"] > 2 * jaxrec.evaluate(masked, split.test)["rmse"]


def test_rbm_matches_enumeration_of_joint_distribution():
    """The machine has two rated items with three levels, one unrated item and two hidden units."""
    model = RBM(dim=2, feedback="ratings")
    shapes = {"weights": (3, 3, 2), "visible": (3, 3), "shared": (3,), "hidden": (2,)}
    params = jax.tree.map(
        lambda x: 3 * x, randomize_params({name: np.zeros(shape) for name, shape in shapes.items()})
    )
    visible = np.array(
        [np.eye(4)[[a, b, 3], :3] for a, b in itertools.product(range(3), repeat=2)], np.float32
    )
    hidden = np.array(list(itertools.product((0, 1), repeat=2)), np.float32)
    joint = np.exp(
        np.einsum("vul,ulf,hf->vh", visible, params["weights"], hidden)
        + np.einsum("vul,ul->v", visible, params["visible"] + params["shared"])[:, None]
        + hidden @ params["hidden"]
    )
    hidden_given_visible = joint / joint.sum(axis=1, keepdims=True)
    visible_given_hidden = (joint / joint.sum(axis=0)).T
    hidden_probabilities = expit(model.compute_hidden_logits(params, visible))
    np.testing.assert_allclose(hidden_probabilities, hidden_given_visible @ hidden, rtol=1e-4)
    level_probabilities = model.compute_level_probabilities(model.compute_visible_logits(params, hidden))
    expected = np.einsum("hv,vul->hul", visible_given_hidden, visible)
    np.testing.assert_allclose(level_probabilities[:, :2], expected[:, :2], rtol=1e-4)
    np.testing.assert_allclose(
        -model.compute_free_energy(params, visible), np.log(joint.sum(axis=1)), atol=1e-5
    )

    rows: SparseRows = jax.device_put(
        SparseRows.from_csr(sparse.csr_array([[1.0, 3, 0]] * 4000), 4000, True)[0]
    )
    initial_visible, seeds = np.repeat(visible[2:3], 4000, axis=0), jax.random.bits(KEY, 4000)
    run_gibbs_step = jax.jit(model.run_gibbs_step, static_argnames="step")
    batch = jax.jit(SparseRows.densify)(rows, np.arange(4000))
    samples = np.asarray(run_gibbs_step(params, initial_visible, batch, seeds, step=0))
    assert (samples.sum(axis=2) == [1, 1, 0]).all()
    assert_follows_distribution(
        samples[:, :2].argmax(axis=2) @ [3, 1], np.float64(hidden_given_visible[2] @ visible_given_hidden)
    )


def test_rbm_predicts_expected_rating():
    recommender = fit(RBM(dim=4), DATA, epochs=2, devices=ONE_DEVICE)
    params = recommender.params
    hidden = expit(params["weights"][0, 4] + params["weights"][1, 1] + params["hidden"])
    logits = params["weights"] @ hidden + params["visible"] + params["shared"]
    expected = softmax(logits, axis=1) @ np.arange(1, 6)
    np.testing.assert_allclose(
        recommender.predict(None, range(40), history={0: 5, 1: 2}), expected, atol=1e-5
    )


def test_rbm_rejects_too_many_rating_levels():
    with pytest.raises(InputError, match="at most 21 distinct ratings; got 30"):
        fit(RBM(feedback="ratings"), Interactions.from_pairs(range(30), range(30), values=range(30)))


@pytest.mark.parametrize("feedback", ["ratings", "implicit"])
def test_mf_sweep_reports_loss_and_minimizes_over_items(feedback):
    model = MF(dim=3, l2=2, l2_per_pair=0.1, feedback=feedback).resolve(DATA)
    is_rated, learner = RATINGS > 0, model.learner(DATA, ONE_DEVICE)
    targets = (RATINGS - DATA.values.mean()) / DATA.values.std() if feedback == "ratings" else is_rated

    def compute_loss(users, items):
        predictions = users[:, :3] @ items[:, :3].T + 2 * (users[:, 3:] + items[:, 3])
        penalty = sum(
            (2 + 0.1 * is_rated.sum(axis=axis)) @ (table**2).sum(axis=1)
            for axis, table in ((1, users), (0, items))
        )
        return (np.where(is_rated, 1, model.zero_weight or 0) * (predictions - targets) ** 2).sum() + penalty

    state = learner.epoch(learner.init(KEY), KEY)[0]
    tables = [table[:, :-1] for table in jax.device_get(state)]
    assert learner.epoch(state, KEY)[1].loss * len(DATA) == pytest.approx(compute_loss(*tables), rel=1e-4)
    np.testing.assert_allclose(jax.grad(compute_loss, 1)(*tables), 0, atol=1e-3)

    recommender = fit(model, DATA, epochs=100, devices=ONE_DEVICE)
    np.testing.assert_allclose(
        score_all_items(recommender, USER_3_HISTORY), score_all_items(recommender, user=3), atol=0.01
    )


@pytest.mark.parametrize("model", [FM(dim=3), DeepFM(dim=3, hidden=(5, 4))])
def test_fm_and_deepfm_scores_match_formula(model):
    data = make_context_data()
    learner = model.learner(data, ONE_DEVICE)
    params = randomize_params(jax.eval_shape(learner.objective.init, KEY))
    inference_params = learner.export(params)
    statistics, recommender = inference_params["facts"], jaxrec.Recommender(model, inference_params, data)
    # User 3 is an adult of height 1.75, the context is night, and item 25 is on shelf 2.
    user_names, item_names, context_names = (
        data.side_information[name].names for name in ("user_features", "item_features", "context")
    )
    age, height = user_names.find(["age=adult", "height"])
    (night,), (shelf,) = context_names.find(["when=night"]), item_names.find(["shelf=2"])
    embeddings = np.array([
        params["users"][3],
        params["users"][80 + age] * statistics["user_scales"][age],
        params["users"][80 + height] * statistics["user_scales"][height] * 1.75,
        params["users"][80 + len(user_names) + night] * statistics["context_scales"][night],
        params["items"][25],
        params["items"][42 + shelf] * statistics["item_scales"][shelf],
    ])  # fmt: skip
    interactions = sum(a[:-1] @ b[:-1] for a, b in itertools.combinations(embeddings, 2))
    expected = fm_score = params["offset"] + embeddings[:, -1].sum() + interactions
    if isinstance(model, DeepFM):
        first_kernel = np.concatenate([params["entry_0"], params["entry_1"]]).reshape(-1, 5)
        activations = embeddings[:, :-1].ravel() @ first_kernel + params["layer_0"]["bias"]
        for layer in (params["layer_1"], params["layer_2"]):
            activations = np.maximum(activations, 0) @ layer["kernel"] + layer["bias"]
        expected = fm_score + activations[0]
        zero_output_layer = {"layer_2": jax.tree.map(np.zeros_like, params["layer_2"])}
        without_mlp = jaxrec.Recommender(model, inference_params | zero_output_layer, data)
        assert score_all_items(without_mlp, user=3, context={"when": "night"})[25] == pytest.approx(
            fm_score, abs=1e-5
        )
    assert score_all_items(recommender, user=3, context={"when": "night"})[25] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("model", [FM(dim=3), DeepFM(dim=3, hidden=(5, 4))])
def test_fm_and_deepfm_item_similarity_ignores_biases(model):
    learner = model.learner(DATA, ONE_DEVICE)
    params = randomize_params(jax.eval_shape(learner.objective.init, KEY))
    factors = params["items"][:, :3] / np.linalg.norm(params["items"][:, :3], axis=1, keepdims=True)
    top = jaxrec.Recommender(learner.objective.model, learner.export(params), DATA).similar(0, k=5)
    np.testing.assert_allclose(top.scores, np.sort(factors[1:] @ factors[0])[:-6:-1], atol=1e-5)


@pytest.mark.parametrize("name", ["fm", "deepfm"])
def test_fm_and_deepfm_learn_from_features_and_context(name):
    data = make_context_data()
    recommender = fit(create_small_model(name), data, epochs=30, devices=ONE_DEVICE)
    assert get_shelves(recommender.recommend(user=80, context={"when": "night"}, k=5)) == {1}
    assert get_shelves(
        recommender.recommend(user_features={"age": "adult"}, context={"when": "day"}, k=5)
    ) == {2}

    # A rating is 2, plus 1 at night, plus 1 on the last shelf.
    ratings = 2 + (data.context.matrix.indices == 1) + (data.events >= 30)
    rated_data = dataclasses.replace(data.with_columns(values=ratings.astype(np.float32)), task="rating")
    predictor = fit(create_small_model(name, l2=0.01), rated_data, epochs=30, devices=ONE_DEVICE)
    contexts = [{"when": when} for when in ("day", "night", "night")]
    np.testing.assert_allclose(
        predictor.predict([0, 0, 1], [0, 10, 30], contexts=contexts), [2, 3, 4], atol=0.25
    )
    extended = predictor.with_features(items={50: {"shelf": 3}, 51: {"shelf": 0}})
    np.testing.assert_allclose(
        extended.predict([1, 0], [50, 51], contexts=contexts[1::-1]), [4, 2], atol=0.35
    )


def test_deepfm_scores_catalogue_in_bounded_memory_and_few_candidates_on_host(monkeypatch):
    recommender = fit(create_small_model("deepfm"), DATA, epochs=1, devices=ONE_DEVICE)
    all_scores = score_all_items(recommender, user=3)
    params = recommender.params | {"items": np.zeros((100_000, 26), np.float32)}
    compiled = jax.jit(recommender.model.score).lower(params, np.zeros((64, 26), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (64 * 100_000 * 4)

    monkeypatch.setattr("jaxrec.serving.batch_scorer._compile_scoring", None)
    top = recommender.recommend(user=3, allow=[5, 6, 7], seen="keep")
    expected = {item: all_scores[item] for item in (5, 6, 7)}
    assert dict(zip(top.items, top.scores, strict=True)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("model_class", "options", "message"),
    [
        (AutoRec, {"zero_weight": 0, "feedback": "implicit"}, "requires `zero_weight` above 0"),
        (MF, {"zero_weight": 0.1}, "'zero_weight' applies only when feedback is 'implicit'"),
        (FM, {"negatives": 8}, "'negatives' applies only when feedback is 'implicit'"),
        (
            RBM,
            {"smoothness": 1, "feedback": "implicit"},
            "'smoothness' applies only when feedback is 'ratings'",
        ),
    ],
)
def test_option_that_conflicts_with_feedback_raises(model_class, options, message):
    with pytest.raises(InputError, match=message):
        fit(model_class(**options), DATA)


def test_default_feedback_follows_task_and_values():
    counts = DATA.with_columns(values=np.maximum(DATA.values - 3, 1))
    datasets = DATA, counts, jaxrec.split(DATA).train, jaxrec.split(counts, predict="rating").train
    assert [MF().resolve(data).predicts_ratings for data in datasets] == [True, False, False, True]
    knn_results = [jaxrec.ItemKNN().resolve(data).predicts_ratings for data in datasets]
    assert knn_results == [False, False, False, True]


def test_rating_task_requires_ratings():
    unrated, all_missing = DATA.with_columns(values=None), DATA.with_columns(values=DATA.values * np.nan)
    for call in (
        lambda: jaxrec.split(unrated, predict="rating"),
        lambda: jaxrec.split(all_missing, "none", predict="rating"),
        lambda: jaxrec.split(DATA, test=Interactions.from_pairs([1], ["new"]), predict="rating"),
        lambda: fit(MF(feedback="ratings"), unrated),
    ):
        with pytest.raises(InputError, match=r"needs a column of them.*`value=`"):
            call()


def test_rating_task_requires_rating_model_and_rating_split():
    split = jaxrec.split(DATA, predict="rating")
    with pytest.raises(InputError, match="bpr ranks items and predicts no ratings"):
        fit(jaxrec.BPR(), split.train, validation=split.validation)
    with pytest.raises(InputError, match="was trained on implicit feedback"):
        fit(jaxrec.ItemKNN(), DATA).predict(1, 2)
    with pytest.raises(InputError, match="rmse measures predicted ratings"):
        jaxrec.evaluate(fit(jaxrec.Popularity(), split.train), jaxrec.split(DATA).test, "rmse")


def test_evaluation_includes_ratings_of_unknown_users_and_items():
    test = Interactions.from_pairs(
        [1, 1, 1, 99, 99, 99], [77, 77, 78, 0, 1, 2], values=[1, 3, np.nan, 5, 5, 5]
    )
    split = jaxrec.split(DATA, test=test, predict="rating")
    recommender = fit(jaxrec.Popularity(), split.before_test)
    report = jaxrec.evaluate(recommender, split.test, "mae,recall@40")
    errors = recommender.predict([1, 1, 99, 99, 99], [77, 77, 0, 1, 2]) - [1, 3, 5, 5, 5]
    assert report["mae"] == pytest.approx(np.abs(errors).mean())
    assert report["recall@40"] == 0.5
    assert "5 ratings by 2 users, of which 2 are of items and 3 by users that training never saw" in str(
        report
    )


def test_validation_selects_epoch_with_lowest_rmse():
    noise = np.random.default_rng(0).normal(size=len(DATA)).astype(np.float32)
    split = jaxrec.split(DATA.with_columns(values=DATA.values + noise), predict="rating")
    model = create_small_model("fm", l2=0)
    record = fit(model, split.train, validation=split.validation, devices=ONE_DEVICE).record
    errors = [entry["validation"] for entry in record["curve"] if "validation" in entry]
    assert (record["metric"], record["best_score"]) == ("rmse", min(errors))
    assert errors[-1] > min(errors)


def test_predict_validates_arguments():
    recommender = fit(jaxrec.Popularity(feedback="ratings"), DATA)
    assert recommender.predict([], []).shape == (0,)
    assert recommender.predict("1", 2) == recommender.predict([1], ["2"])[0] == recommender.predict(1, [2])[0]
    for arguments, message in (
        ({"users": [1, 2], "items": [1, 2, 3]}, "2 users, 3 items"),
        ({"users": [1], "items": [1], "history": {1: 5}}, "`history` belongs to one user"),
        ({"users": None, "items": 1, "history": {1: "good"}}, "must be numbers"),
    ):
        with pytest.raises(InputError, match=message):
            recommender.predict(**arguments)
