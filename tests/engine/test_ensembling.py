import numpy as np
import pytest
from helpers import (
    ITEM_COUNT,
    create_small_model,
    fit,
    get_shelves,
    make_context_data,
    make_cyclic_histories,
    make_rating_data,
    score_all_items,
)

import jaxrec
from jaxrec import Ensemble, InputError, Interactions, ItemKNN, LastItemKNN, Popularity

SPLIT = jaxrec.split(Interactions.from_sequences(make_cyclic_histories()), "last")
HISTORY = ["13", "14", "15"]


@pytest.fixture(scope="module")
def members():
    return [fit(model, SPLIT.train) for model in (Popularity(), ItemKNN(), LastItemKNN())]


def test_blend_adds_standardized_scores(members):
    member_scores = np.array([score_all_items(member, HISTORY) for member in members])
    z_scores = (member_scores - member_scores.mean(axis=1, keepdims=True)) / member_scores.std(
        axis=1, keepdims=True
    )
    blend = jaxrec.blend(members, weights=[1, 3, 0])
    np.testing.assert_allclose(score_all_items(blend, HISTORY), [0.25, 0.75, 0] @ z_scores, atol=1e-5)
    np.testing.assert_allclose(
        score_all_items(jaxrec.blend(members), HISTORY), z_scores.mean(axis=0), atol=1e-5
    )
    assert [blend.recommend(x).source for x in (HISTORY, [])] == ["ensemble", "popularity"]


def test_fitted_weights_beat_every_member_and_equal_weight_pair(members):
    fitted = jaxrec.blend(members, SPLIT.validation, metric="mrr@10")
    alternatives = [jaxrec.blend(members, weights=x) for x in (*np.eye(3), *(1 - np.eye(3)))]
    best_score = max(jaxrec.evaluate(alternative, SPLIT.validation)["mrr@10"] for alternative in alternatives)
    assert fitted.record["best_score"] == jaxrec.evaluate(fitted, SPLIT.validation)["mrr@10"] >= best_score


def test_rating_weights_minimize_squared_error():
    noise = np.random.default_rng(0).normal(size=len(interactions := make_rating_data())).astype(np.float32)
    split = jaxrec.split(interactions.with_columns(values=interactions.values + noise), predict="rating")
    members = [
        fit(model, split.train) for model in (create_small_model("mf", l2=0.1, l2_per_pair=0), Popularity())
    ]
    fitted = jaxrec.blend(members, split.validation)
    weight = fitted.model.weights[0]
    assert 0.1 < weight < 0.9 and sum(fitted.model.weights) == pytest.approx(1, abs=2e-3)
    for other_weight in (0, weight - 0.02, weight + 0.02, 1):
        alternative = jaxrec.blend(members, weights=[other_weight, 1 - other_weight])
        assert jaxrec.evaluate(alternative, split.validation)["rmse"] > fitted.record["best_score"]


def test_chain_falls_back_to_the_next_member(tmp_path):
    recent = fit(LastItemKNN(), Interactions.from_sequences({"new": ["13", "x"], "u0": ["x", "y"]}))
    old = fit(ItemKNN(), SPLIT.train)
    jaxrec.chain([recent, old]).save(tmp_path / "chain")
    chain = jaxrec.load(tmp_path / "chain")
    assert len(chain.items) == ITEM_COUNT + 2

    results = list(chain.recommend_many([["13"], ["14"], ["unknown-item"], ["14", "y"]], k=2))
    assert [top.source for top in results] == ["last-item-knn", "item-knn", "popularity", "last-item-knn"]
    assert [top.items for top in results] == [
        ["x", "y"],
        old.recommend(["14"], k=2).items,
        old.recommend(k=2).items,
        ["x", "13"],
    ]
    assert chain.recommend(user="new", k=1).items == ["y"]
    assert chain.similar("14", k=2).items == old.similar("14", k=2).items

    nested = jaxrec.chain([jaxrec.blend([recent, old]), old])
    assert [nested.recommend([item]).source for item in ("13", "14", "x")] == [
        "ensemble",
        "item-knn",
        "last-item-knn",
    ]


def test_chain_predicts_with_the_first_member_that_knows_user_and_item():
    interactions = make_rating_data()
    partial_model, full_model = (
        fit(ItemKNN(feedback="ratings"), subset)
        for subset in (interactions.select(interactions.events < 10), interactions)
    )
    expected = [
        partial_model.predict(3, 4),
        full_model.predict(3, 25),
        partial_model.predict("unknown-user", "unknown-item"),
    ]
    np.testing.assert_allclose(
        jaxrec.chain([partial_model, full_model]).predict([3, 3, "unknown-user"], [4, 25, "unknown-item"]),
        expected,
        rtol=1e-6,
    )


def test_side_information_reaches_only_the_members_that_use_it():
    model = Ensemble(members=(ItemKNN(), create_small_model("fm")), weights=(1, 2))
    recommender = fit(model, make_context_data(), epochs=30).with_features(items={42: {"shelf": 2}})
    top = recommender.recommend(user=0, context={"when": "night"}, k=3)
    assert (top.source, get_shelves(top)) == ("ensemble", {1})
    top = recommender.recommend(user_features={"age": "adult"}, context={"when": "day"}, k=11)
    assert (top.source, get_shelves(top)) == ("fm", {2})


def test_members_and_their_options_are_parsed_from_text():
    model = jaxrec.models.create_model(
        "ensemble", {"members": "MF/item-knn", "mf.dim": "3", "item_knn.neighbours": 5}
    )
    assert model == Ensemble(members=[jaxrec.MF(dim=3), ItemKNN(neighbours=5)]) == Ensemble(**model.options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"members": "mf"}, "from 2 to 16 members"),
        ({"members": "mf/itemknn"}, "Did you mean 'item-knn'"),
        ({"members": "mf/ease", "bpr.dim": 3}, "names no member"),
        ({"members": "mf/ease", "ease.dim": 3}, "has no option 'dim'"),
        ({"members": "mf/ease", "weights": "1,2,3"}, "one for each"),
        ({"members": "mf/ease", "weights": "0,0"}, "not all 0"),
        ({"members": "mf/ease", "weights": "1,-1"}, "a list of numbers, at least 0"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        jaxrec.models.create_model("ensemble", options)


def test_blend_rejects_members_with_different_tasks(members):
    with pytest.raises(InputError, match="popularity does, item-knn does not"):
        jaxrec.blend([fit(Popularity(feedback="ratings"), make_rating_data()), members[1]])


def test_blend_rejects_members_trained_on_validation_events(members):
    for interactions in (
        SPLIT.before_test,
        SPLIT.interactions,
        jaxrec.split(SPLIT.interactions, "random").train,
    ):
        with pytest.raises(InputError, match="was trained on the validation events"):
            jaxrec.blend([members[0], fit(ItemKNN(), interactions)], SPLIT.validation)
    repeated_split = jaxrec.split(Interactions.from_pairs(np.arange(200) % 7, np.arange(200) % 5))
    train_only_members = [fit(model, repeated_split.train) for model in (Popularity(), ItemKNN())]
    assert jaxrec.blend(train_only_members, repeated_split.validation).record["best_score"] > 0
