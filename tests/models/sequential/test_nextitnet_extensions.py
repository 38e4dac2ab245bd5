"""Users, context, item features, the sampled softmax and deepening."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import (
    assert_trees_close,
    assert_trees_equal,
    create_random_recommender,
    create_small_model,
    fit,
    make_cyclic_histories,
    randomize_params,
    sample_normal,
    score_all_items,
)
from scipy import sparse

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.data.features import Features
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.ops.feature_pooling import FeaturePooling

KEY = jax.random.key(0)
ONE_DEVICE = jax.devices("cpu")[:1]
TRAIN = Interactions.from_sequences(make_cyclic_histories())
FUSIONS = [(fusion, point) for fusion in ("add", "multiply", "concat") for point in ("input", "output")]


def make_walks(user_count=60, length=20):
    """Walks a cycle of 12 items. A step has size 1 in "town" and 5 at "sea", plus 6 for odd users."""
    rng, rows = np.random.default_rng(0), []
    for user in range(user_count):
        item = rng.integers(12)
        for time, place in enumerate(rng.choice(["town", "sea"], length)):
            rows.append((user, item, time, place, 1000.5 * rng.random()))
            item = (item + {"town": 1, "sea": 5}[place] + 6 * (user % 2)) % 12
    return pd.DataFrame(rows, columns=["user", "item", "time", "place", "noise"])


@pytest.fixture(scope="module")
def split():
    return jaxrec.split(jaxrec.read(make_walks(), context=["place", "noise"]), "fraction", seen="keep")


def create_walk_model(**options):
    defaults = {"dim": 32, "blocks": 1, "dropout": 0, "look_ahead": 0, "use_user": True, "use_time": False}
    return create_small_model("nextitnet", **defaults | options)


@pytest.fixture(scope="module")
def trained(split):
    return fit(create_walk_model(), split.train, epochs=60, devices=ONE_DEVICE)


def test_user_and_context_are_learned(split, trained):
    assert jaxrec.evaluate(trained, split.test, "recall@1")["recall@1"] > 0.95
    without_context = fit(create_walk_model(use_context=False), split.train, epochs=60, devices=ONE_DEVICE)
    assert jaxrec.evaluate(without_context, split.test, "recall@1")["recall@1"] < 0.65


@pytest.mark.parametrize(("fusion", "fusion_at"), FUSIONS)
def test_fusion_matches_its_formula_and_zero_embeddings_have_no_effect(split, fusion, fusion_at):
    """Without norms, and with zero gates, the network is the fusion and a ReLU."""
    recommender = create_random_recommender(
        create_walk_model(fusion=fusion, fusion_at=fusion_at, outer_norm=False, repeat_head=False),
        split.train,
    )
    params = recommender.params | {"stack": recommender.params["stack"] | {"gate_0": np.float32(0)}}
    names = recommender.contents.side_information["context"].features.names
    user = params["users"][3]
    context = np.array([1, 2.5]) @ params["context"][names.find(["place=sea", "noise"])]
    x = params["embedding"][4] if fusion_at == "input" else np.maximum(params["embedding"][4], 0)
    fused = {
        "add": lambda: x + user + context,
        "multiply": lambda: x * (1 + user) * (1 + context),
        "concat": lambda: x + np.hstack([x, user, context]) @ params["projection"]["kernel"],
    }[fusion]()
    request = {"user": 3, "context": {"place": ["town", "sea"], "noise": 2.5}}
    expected = params["embedding"] @ (np.maximum(fused, 0) if fusion_at == "input" else fused)
    np.testing.assert_allclose(
        score_all_items(recommender.with_contents(params=params), [7, 4], **request), expected, atol=1e-4
    )

    neutral = recommender.params | {"projection": jax.tree.map(np.zeros_like, params.get("projection", {}))}
    without_side = jaxrec.Recommender(
        create_walk_model(use_user=False, use_context=False, outer_norm=False, repeat_head=False),
        neutral,
        split.train,
    )
    np.testing.assert_array_equal(
        score_all_items(recommender.with_contents(params=neutral), [7, 4]),
        score_all_items(without_side, [7, 4]),
    )


def test_context_of_the_target_event_is_never_read(split, trained):
    events = make_walks()
    events.loc[events.time == 19, "place"] = "moon"
    datasets = split.interactions, jaxrec.read(events, context=["place", "noise"])
    first, second = (jaxrec.split(interactions, "last", seen="keep") for interactions in datasets)
    assert first.train.fingerprint == second.train.fingerprint
    assert jaxrec.evaluate(trained, first.test) == jaxrec.evaluate(trained, second.test)


def test_context_is_used_from_requests_saved_histories_and_generation(split, trained, tmp_path):
    trained.with_contents(histories=split.interactions).save(tmp_path / "model")
    loaded, user_events = jaxrec.load(tmp_path / "model"), make_walks().query("user == 4")
    actual = score_all_items(
        loaded, user_events.item, user=4, context={"place": user_events.place, "noise": user_events.noise}
    )
    np.testing.assert_allclose(score_all_items(loaded, user=4), actual, atol=1e-4)

    top = loaded.recommend(
        [1, "unknown-item", 2], user=4, context={"Place": ["moon", "town", " SEA"]}, k=1, seen="keep"
    )
    assert (top.items, top.unknown) == ([7], ["unknown-item", "place=moon"])
    assert loaded.generate([2], user=4, context={"place": "sea"}, length=3, repeats=True).items == [7, 0, 5]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"history": [1], "context": {"plaice": "sea"}}, "Did you mean 'place'"),
        ({"history": [1], "context": {"place": ["sea", "sea"]}}, "2 values for 1 events"),
        ({"history": [1], "context": {"noise": "loud"}}, "'loud' is not a number"),
        ({"history": [1], "context": "sea"}, "must map fields to values"),
        ({"user": 1, "context": {"place": "sea"}}, "pass `history` too"),
    ],
)
def test_invalid_context_is_rejected(trained, query, message):
    with pytest.raises(InputError, match=message):
        trained.recommend(**query)


def test_context_must_be_present_in_both_training_and_inference(split, trained):
    without_context = jaxrec.read(make_walks(user_count=70).query("user >= 60"))
    with pytest.raises(InputError, match="Training had context"):
        jaxrec.evaluate(trained, jaxrec.split(without_context, "last").test)
    with pytest.raises(InputError, match="Training had context"):
        jaxrec.split(split.interactions, test=without_context)
    with pytest.raises(InputError, match="reads no context"):
        create_random_recommender(create_walk_model(use_context=False), split.train).recommend(
            [1], context={"place": "sea"}
        )


@pytest.mark.parametrize("item_count", [12, 14], ids=["all items have events", "two have none"])
def test_exported_params_reproduce_the_training_loss(item_count):
    events = make_walks(user_count=1, length=14)
    features = {
        item: {"group": item % 3, "price": 10.5 * item} for item in [*events.item, *range(12, item_count)]
    }
    interactions = jaxrec.read(events, context=["place", "noise"], item_features=features)
    model = create_walk_model(tied=False, item_bias=True, label_smoothing=0, averaging=0)
    learner = model.learner(interactions, ONE_DEVICE)
    state = learner.init(KEY)
    state = state._replace(params=randomize_params(state.params))
    recommender, losses = jaxrec.Recommender(model, learner.params(state), interactions), []
    for end in range(1, 14):
        history = events[:end]
        logits = score_all_items(
            recommender, history.item, user=0, context={"place": history.place, "noise": history.noise}
        )
        losses.append(
            jax.nn.logsumexp(logits[interactions.item_counts > 0]) - logits[interactions.events[end]]
        )
    assert learner.epoch(state, KEY)[1].loss == pytest.approx(np.mean(losses), rel=1e-4)


def test_feature_pooling_is_a_scaled_matrix_product():
    rng = np.random.default_rng(0)
    matrix = np.float32(rng.normal(size=(200, 9)) * (rng.random((200, 9)) < np.linspace(0.02, 0.07, 9)))
    features = Features({}, Vocabulary.from_ids(range(9)), sparse.csr_array(matrix))
    table = sample_normal(9, 3)
    sums, is_nonzero = FeaturePooling.from_features(features), matrix != 0
    scaled = (
        matrix
        / np.sqrt((matrix**2).sum(0) / is_nonzero.sum(0))
        / np.sqrt(np.maximum(is_nonzero.sum(1), 1))[:, None]
    )
    assert 0 < len(sums.common) < 9
    np.testing.assert_allclose(sums(table), scaled @ table, atol=1e-5)


def add_cycle_features(histories):
    """Gives each item its cycle as a feature, and adds one item without events to each cycle."""
    cycles = {str(item): [item // 12] for item in range(60)} | {f"new{cycle}": [cycle] for cycle in range(5)}
    rows = [(user, item, time) for user, history in histories.items() for time, item in enumerate(history)]
    return jaxrec.read(pd.DataFrame(rows, columns=["user", "item", "time"]), item_features=cycles)


@pytest.mark.parametrize(
    "options", [{}, {"tied": False, "item_bias": True, "negatives": 20}], ids=["full", "sampled"]
)
def test_cold_start_item_works_as_candidate_and_as_history(options):
    recommender = fit(
        create_small_model("nextitnet", **options),
        add_cycle_features(make_cyclic_histories()),
        epochs=30,
        devices=ONE_DEVICE,
    )
    new = [f"new{cycle}" for cycle in range(5)]
    for cycle in range(5):
        assert recommender.recommend([12 * cycle, 12 * cycle + 1], allow=new).items[0] == new[cycle]
    assert all(int(item) // 12 == 1 for item in recommender.recommend(["new1"], deny=new, k=3).items)
    extended_scores = score_all_items(recommender.with_features(items={"later": [3]}), [1, 2])
    assert extended_scores[-1] == pytest.approx(
        extended_scores[recommender.items.find(["new3"])[0]], abs=1e-5
    )


@pytest.mark.parametrize("options", [{}, {"tied": False, "item_bias": True}], ids=["tied", "untied"])
def test_sampled_softmax_learns_and_updates_only_the_rows_read(options):
    model, split = create_small_model("nextitnet", negatives=10, **options), jaxrec.split(TRAIN, "last")
    assert (
        jaxrec.evaluate(fit(model, split.train, epochs=30, devices=ONE_DEVICE), split.test)["recall@10"] > 0.9
    )

    learner = dataclasses.replace(model, batch_size=1, length=3, look_ahead=0).learner(TRAIN, ONE_DEVICE)
    start = learner.init(KEY)
    after = learner.step(start, next(learner.batches(KEY)), KEY)[0].params
    table = "embedding" if model.tied else "table"
    assert 3 < (after[table] != start.params[table]).any(axis=1).sum() <= 10 + 6


def test_all_extensions_together_do_not_depend_on_the_device_count(split):
    interactions = jaxrec.read(
        make_walks(), context="place", item_features={item: [item % 3] for item in range(14)}
    )
    model = create_walk_model(negatives=6, batch_size=7, dropout=0.2, fusion="concat", sub_sessions=True)
    assert_trees_close(
        *(fit(model, interactions, epochs=1, devices=devices).params for devices in (ONE_DEVICE, None)), 1e-3
    )


@pytest.mark.parametrize(
    ("growth", "sources", "kept_gate_count"),
    [("append", [0, 1, 0, 1], 2), ("cross", [0, 1, 0, 1], 0), ("adjacent", [0, 0, 1, 1], 0)],
)
def test_deepening_copies_blocks_and_resets_gates(growth, sources, kept_gate_count):
    shallow = create_random_recommender(create_small_model("nextitnet", blocks=2), TRAIN)
    old, model = shallow.params["stack"], dataclasses.replace(shallow.model, blocks=4, growth=growth)
    new = model.deepen_params(shallow.model, shallow.params)["stack"]
    assert_trees_equal([new[f"block_{n}"] for n in range(4)], [old[f"block_{n}"] for n in sources])
    assert [new[f"gate_{n}"] for n in range(4)] == [
        old[f"gate_{n}"] if n < kept_gate_count else 0 for n in range(4)
    ]


def test_deepened_stack_starts_as_the_trained_function_and_keeps_training():
    interactions = jaxrec.read(
        make_walks(), context=["place", "noise"], item_features={item: [item % 3] for item in range(14)}
    )
    shallow = fit(create_walk_model(), interactions, epochs=3, devices=ONE_DEVICE)
    request = {"user": 1, "context": {"noise": 300}}
    frozen = fit(
        create_walk_model(blocks=3, learning_rate=1e-30),
        interactions,
        epochs=1,
        grow=shallow,
        devices=ONE_DEVICE,
    )
    np.testing.assert_allclose(
        score_all_items(frozen, [1, 2], **request), score_all_items(shallow, [1, 2], **request), atol=1e-4
    )
    assert (
        fit(create_walk_model(blocks=3), interactions, epochs=1, grow=shallow, devices=ONE_DEVICE).params[
            "stack"
        ]["gate_2"]
        != 0
    )


@pytest.mark.parametrize(
    ("model", "train", "message"),
    [
        (create_small_model("nextitnet", blocks=4, dim=8), TRAIN, "`dim` must stay 16"),
        (create_small_model("nextitnet", blocks=1), TRAIN, "must exceed that of `grow`, 2; got 1"),
        (
            create_small_model("nextitnet", blocks=4),
            jaxrec.split(TRAIN, "last").train,
            "trained on other events",
        ),
        (create_small_model("nextitnet", blocks=2), TRAIN, "must exceed that of `grow`, 2; got 2"),
        (
            create_small_model("nextitnet", blocks=4, dilations=(1, 2)),
            TRAIN,
            "preserves the trained function",
        ),
        (create_small_model("sasrec"), TRAIN, "must be a fitted 'sasrec' model"),
    ],
)
def test_deepening_rejects_incompatible_models_and_other_data(model, train, message):
    with pytest.raises(InputError, match=message):
        fit(model, train, grow=create_random_recommender(create_small_model("nextitnet", blocks=2), TRAIN))
