"""The contract of every model that predicts ratings."""

import jax
import numpy as np
import pytest
from helpers import (
    assert_trees_close,
    assert_trees_equal,
    create_small_model,
    fit,
    make_rating_data,
    score_all_items,
)

import jaxrec
from jaxrec import InputError, Interactions

EPOCHS = 40
MODELS = {
    name: create_small_model(name) for name, model in jaxrec.MODELS.items() if model.has_feedback_option
} | {
    "autorec": create_small_model("autorec", l2=1),
    "autorec-user-deep-sigmoid": create_small_model(
        "autorec", l2=0.1, dropout=0.2, rows="user", blocks=2, activation="sigmoid"
    ),
    "autorec-item-sigmoid": create_small_model("autorec", l2=1, activation="sigmoid"),
    "rbm": create_small_model("rbm", l2=0.3),
    "ensemble": jaxrec.Ensemble(members=(create_small_model("mf"), jaxrec.ItemKNN()), weights=(1, 1)),
}
# The ratings of a new user who prefers the even items.
NEW_USER_RATINGS = {item: 4 - 2 * (item % 2) for item in range(22) if item % 5}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(f"rating-{name}")) for name in MODELS],
)
def model(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def split():
    return jaxrec.split(make_rating_data(), predict="rating")


@pytest.fixture(scope="module")
def recommender(model, split):
    return fit(model, split.train, epochs=EPOCHS)


def get_rating_triples(interactions, mask=slice(None)):
    return (
        interactions.users.ids[interactions.histories.compute_row_ids()[mask]],
        interactions.items.ids[interactions.events[mask]],
        interactions.values[mask],
    )


def test_learns_user_item_interactions(recommender, split):
    """Biases alone leave an error of about 1."""
    report = jaxrec.evaluate(recommender, split.test)
    assert report["mae"] <= report["rmse"] < (1.1 if recommender.model.name == "popularity" else 0.6)


def test_evaluation_measures_what_predict_returns(recommender, split):
    users, items, ratings = get_rating_triples(split.before_test, split.validation.is_target)
    order = np.random.default_rng(0).permutation(len(users))
    errors = recommender.predict(users[order], items[order]) - ratings[order]
    expected = {"rmse": np.sqrt(np.mean(errors**2)), "mae": np.abs(errors).mean()}
    assert dict(jaxrec.evaluate(recommender, split.validation)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("query", [{"user": 3}, {"history": NEW_USER_RATINGS}, {"history": [2, 4]}])
def test_recommend_ranks_by_the_predicted_rating(recommender, query):
    predicted = recommender.predict(query.get("user"), range(40), history=query.get("history"))
    # Each member of a blend clips its predictions to the rating scale.
    is_inside = np.abs(predicted - 3) < (1.2 if len(recommender.model.submodels) > 1 else 3)
    np.testing.assert_allclose(
        np.clip(score_all_items(recommender, **query), 1, 5)[is_inside], predicted[is_inside], atol=1e-4
    )
    assert is_inside.sum() > 10


def test_new_user_is_folded_in_from_ratings(recommender):
    liked, disliked = recommender.predict(None, [22, 23], history=NEW_USER_RATINGS)
    inverted = recommender.predict(
        None, [22, 23], history={item: 6 - x for item, x in NEW_USER_RATINGS.items()}
    )
    if recommender.model.name == "popularity":
        assert recommender.predict(None, 22, history={2: 5}) > recommender.predict(None, 22, history={2: 1})
    else:
        assert min(liked - disliked, inverted[1] - inverted[0]) > 0.5


def test_unknown_users_and_items_get_the_mean_and_the_known_bias(recommender, split):
    mean = split.train.values.mean()
    assert recommender.predict("unknown-user", "unknown") == pytest.approx(mean, abs=1e-5)
    high_bias_user, unbiased_user, low_bias_item, unbiased_item = recommender.predict(
        [0, 1, "x", "x"], ["unknown", "unknown", 5, 6]
    )
    assert (
        5 > high_bias_user > mean > unbiased_user > 1 and 1 < low_bias_item < mean < unbiased_item + 0.2 < 5
    )


def test_predictions_stay_inside_the_scale(recommender):
    assert all(1 <= recommender.predict(None, 7, history=dict.fromkeys(range(40), x)) <= 5 for x in (-99, 99))
    predicted = recommender.predict(*np.indices((120, 40)).reshape(2, -1))
    assert predicted.min() >= 1 and predicted.max() <= 5


def test_predictions_are_equivariant_to_the_rating_scale(model, recommender, split):
    other = fit(model, split.train.with_columns(values=split.train.values * 32 - 96), epochs=EPOCHS)
    np.testing.assert_allclose(
        other.predict(3, range(40)), recommender.predict(3, range(40)) * 32 - 96, atol=0.2
    )


def test_held_out_ratings_change_no_prediction(model, recommender, split):
    interactions = split.interactions.with_columns(
        values=np.where(split.in_test, 1, split.interactions.values)
    )
    other = jaxrec.split(interactions, predict="rating")
    assert other.train.fingerprint == split.train.fingerprint
    # Against ratings of 1, the mean error is the mean prediction minus 1.
    with_histories = recommender.with_contents(histories=split.before_test)
    expected = with_histories.predict(*get_rating_triples(interactions, split.in_test)[:2]).mean() - 1
    assert jaxrec.evaluate(recommender, other.test)["mae"] == pytest.approx(expected, abs=1e-5)


def test_save_and_load_preserve_predictions(recommender, tmp_path):
    recommender.save(tmp_path / "model")
    loaded = jaxrec.load(tmp_path / "model")
    assert loaded.model == recommender.model
    pairs = [0, 1, "unknown-user", 2], [5, "unknown", 7, 8]
    np.testing.assert_array_equal(loaded.predict(*pairs), recommender.predict(*pairs))
    assert loaded.recommend(NEW_USER_RATINGS) == recommender.recommend(NEW_USER_RATINGS)


def test_warm_start_with_new_ratings(recommender, split):
    users, items = np.divmod(np.arange(200), 20)
    new_ratings = Interactions.from_pairs(users + 200, items + 22, values=3 + (-1) ** (users + items))
    train = jaxrec.split(new_ratings, "none", known=split.train, predict="rating").train
    continued = fit(recommender.model, train, start=recommender, epochs=2)
    assert (len(continued.items), len(continued.users)) == (42, 130)
    assert (
        jaxrec.evaluate(continued, split.test)["rmse"]
        < jaxrec.evaluate(recommender, split.test)["rmse"] + 0.15
    )


def test_nan_parameters_are_an_error(recommender):
    params = jax.tree.map(lambda x: x * np.nan if x.dtype.kind == "f" else x, recommender.params)
    with pytest.raises(InputError, match="NaN"):
        recommender.with_contents(params=params).predict(0, 1)


@pytest.mark.parametrize("ratings", [[4, 4, 4, np.nan, 4], [0, -2, np.nan, np.nan, 1]])
def test_tiny_data_with_missing_and_repeated_ratings_stays_inside_its_scale(model, ratings):
    interactions = Interactions.from_pairs([1, 1, 2, 3, 1], ["a", "b", "b", "c", "a"], values=ratings)
    recommender = fit(model, jaxrec.split(interactions, "none", predict="rating").train, epochs=3)
    predicted = recommender.predict([1, 2, 3] * 3, list("aaabbbccc"))
    assert np.nanmin(ratings) <= predicted.min() <= predicted.max() <= np.nanmax(ratings)
    assert recommender.recommend(user=3, seen="remove").items in (["a", "b"], ["b", "a"])


def test_parameters_do_not_depend_on_resuming_or_device_count(model, split, tmp_path):
    fit(model, split.train, epochs=1, checkpoint=tmp_path / "state")
    resumed = fit(model, split.train, epochs=2, checkpoint=tmp_path / "state", resume=True)
    assert_trees_equal(resumed.params, fit(model, split.train, epochs=2).params)
    one = fit(model, split.train, epochs=2, devices=jax.devices("cpu")[:1])
    assert_trees_close(one.params, resumed.params, 1e-3)
