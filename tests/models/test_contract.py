"""The contract of every registered model. A new model gets these tests through its registry entry."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers import (
    CYCLE_LENGTH,
    ITEM_COUNT,
    add_required_relations,
    assert_trees_close,
    assert_trees_equal,
    create_small_model,
    fit,
    format_csv,
    list_queries,
    make_cyclic_histories,
    score_all_items,
)

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.engine.timing import Stopwatch
from jaxrec.experiments.search_space import build_default_space
from jaxrec.models.base import DotProductModel
from jaxrec.models.options import find_inapplicable_options
from jaxrec.models.protocols import ItemSimilarity
from jaxrec.models.ratings.reconstruction_objective import ReconstructionModel
from jaxrec.training.hyperparameters import get_hyperparameters

HISTORY = ["13", "14", "15"]
POPULARITY_BASELINES = ("popularity", "session-popularity")  # They cannot learn the cycles.
VARIANTS = {  # The options that the defaults leave off on this data.
    "nextitnet-extended": (
        "nextitnet",
        {"use_request_time": True, "repeat_head": True, "recurrent_block": True, "blocks": 1}
        | {"schedule_type": "cosine", "clip_norm": 1},
    ),
}


def add_times(data):
    """Returns `data` with gaps that depend only on an event's position in its history."""
    positions = np.arange(len(data)) - data.offsets[:-1].repeat(data.lengths)
    return dataclasses.replace(data, order="time").with_columns(
        times=10**9 * (1_700_000_000 + 60 * positions**2)
    )


def get_epoch_count(model):
    """Returns enough epochs to learn the cycles. Sequence models need fewer, and theirs take longer."""
    return 8 if model.uses_order else 30


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in [*jaxrec.MODELS, *VARIANTS]],
)
def model(request):
    name, options = VARIANTS.get(request.param, (request.param, {}))
    return create_small_model(name, **options)


@pytest.fixture(scope="module")
def split():
    return jaxrec.split(
        add_times(Interactions.from_sequences(make_cyclic_histories() | {"one-event": ["0"]})), "last"
    )


@pytest.fixture(scope="module")
def recommender(model, split):
    return fit(model, split.train, epochs=get_epoch_count(model))


def test_learns_cyclic_histories(recommender, split):
    chance_recall = 10 / (ITEM_COUNT - 7)
    min_recall = 1.5 * chance_recall if recommender.model.name in POPULARITY_BASELINES else 0.9
    assert jaxrec.evaluate(recommender, split.test)["recall@10"] > min_recall


@pytest.mark.parametrize("seen", ["keep", "remove"])
@pytest.mark.parametrize("predict", ["next", "set"])
def test_evaluate_and_recommend_give_equal_ranks(recommender, split, predict, seen):
    holdout = jaxrec.split(split.interactions, "fraction", predict=predict, seen=seen).test
    users, histories, targets = zip(*list_queries(holdout), strict=True)
    queries, ranks, times = holdout.build_item_targets()[0], [], {}
    if recommender.model.uses_event_times:
        event_times = dataclasses.replace(queries.histories, values=queries.columns["times"].view("M8[ns]"))
        times["history_times"] = list(map(event_times.get_row, range(len(queries))))
    if recommender.model.uses_request_time and queries.request_times is not None:
        times["times"] = queries.request_times.view("M8[ns]")
    tops = recommender.recommend_many(histories, users=users, k=ITEM_COUNT, seen=seen, **times)
    for top, query_targets in zip(tops, targets, strict=True):
        item_scores = dict(zip(top.items, top.scores, strict=True))
        best_score = max(item_scores[item] for item in query_targets)
        ranks.append(
            1 + sum(score >= best_score for item, score in item_scores.items() if item not in query_targets)
        )
    assert jaxrec.evaluate(recommender, holdout, "mrr")["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))


def test_evaluation_never_reads_the_stored_histories(recommender, split):
    with_all_histories = recommender.with_contents(histories=split.interactions)
    assert jaxrec.evaluate(with_all_histories, split.test) == jaxrec.evaluate(recommender, split.test)


def test_repeated_target_is_a_miss_when_seen_items_are_removed(recommender):
    interactions = Interactions.from_sequences({"new": ["0", "1", "2", "0"]})
    removed, kept = (
        jaxrec.evaluate(recommender, jaxrec.split(interactions, "last", seen=seen).test, "hit@60")
        for seen in ("remove", "keep")
    )
    assert (removed["hit@60"], removed.protocol["seen_targets"], kept["hit@60"]) == (0, 1, 1)


def test_unknown_target_counts_as_a_miss(recommender):
    interactions = Interactions.from_sequences({"a": ["0", "1", "unknown"], "b": ["unknown", "2"]})
    report = jaxrec.evaluate(recommender, jaxrec.split(interactions, "last").test, "hit@60")
    assert (report["hit@60"], report.protocol["unknown_targets"]) == (0.5, 1)
    assert report.protocol["fallback_queries"] == (recommender.model.name != "popularity")


def test_report_states_its_protocol(recommender, split):
    report = jaxrec.evaluate(recommender, split.test)
    assert (
        report.protocol.items()
        >= {"split": "last", "candidates": "all", "seen": "remove", "queries": 150}.items()
    )
    assert (
        "split last, predict next, seen remove; 150 queries of 150 users, each ranking all 60 items"
        in str(report)
    )


def test_rank_pruning_does_not_change_metrics(recommender, split, monkeypatch):
    metrics = "recall@1,ndcg@2"
    unpruned = jaxrec.evaluate(recommender, split.test, metrics)
    monkeypatch.setattr("jaxrec.evaluation.rank_pruning.ITEMS_PER_REFERENCE", 2)
    monkeypatch.setattr("jaxrec.evaluation.rank_pruning.MIN_REFERENCES_PER_RANK", 1)
    assert dict(jaxrec.evaluate(recommender, split.test, metrics)) == dict(unpruned)


def test_constant_scores_give_zero_metrics(recommender, split):
    constant = recommender.with_contents(params=jax.tree.map(np.zeros_like, recommender.params))
    assert set(jaxrec.evaluate(constant, split.test, "recall@20,ndcg@20,auc").values()) == {0}


def test_nan_scores_are_an_error_and_are_not_saved(recommender, split, tmp_path):
    broken = recommender.with_contents(
        params=jax.tree.map(lambda x: x * np.nan if x.dtype.kind == "f" else x, recommender.params)
    )
    for operation in (
        lambda: jaxrec.evaluate(broken, split.test),
        lambda: broken.recommend(HISTORY),
        lambda: broken.save(tmp_path / "m"),
    ):
        with pytest.raises(InputError, match="NaN"):
            operation()
    assert not list(tmp_path.iterdir())


def test_one_non_finite_item_or_user_vector_is_an_error(split):
    recommender = fit(jaxrec.IALS(dim=4), split.train, epochs=1)
    for table, row, value in [("items", 7, np.nan), ("items", 7, np.inf), ("users", 5, np.nan)]:
        corrupted = np.array(recommender.params[table])
        corrupted[row, 2] = value
        broken = recommender.with_contents(params=recommender.params | {table: corrupted})
        with pytest.raises(InputError, match="NaN"):
            list(broken.recommend_many(users=broken.users.ids))
        with pytest.raises(InputError, match="NaN"):
            broken.recommend(user=broken.users.ids[5])


def test_changing_held_out_targets_changes_no_parameter(model, recommender, split):
    histories = {user: [*history[:-2], "unknown", "0"] for user, history in make_cyclic_histories().items()}
    histories["one-event"] = ["0"]
    other = fit(
        model,
        jaxrec.split(add_times(Interactions.from_sequences(histories)), "last").train,
        epochs=get_epoch_count(model),
    )
    assert_trees_equal(other.params, recommender.params)
    assert other.recommend(k=ITEM_COUNT) == recommender.recommend(k=ITEM_COUNT)


def test_shuffled_rows_give_the_same_training_set(write_file):
    header, *rows = format_csv(make_cyclic_histories()).splitlines(keepends=True)
    shuffled = np.random.default_rng(0).permutation(rows)
    datasets = (
        jaxrec.read(write_file(header + "".join(rows))),
        jaxrec.read(write_file(header + "".join(shuffled))),
    )
    assert jaxrec.split(datasets[0]).train.fingerprint == jaxrec.split(datasets[1]).train.fingerprint


def test_large_k_returns_each_candidate_once(recommender):
    top = recommender.recommend(HISTORY, k=10**9)
    assert sorted(top.items, key=int) == [str(item) for item in range(ITEM_COUNT) if str(item) not in HISTORY]
    assert top.scores == sorted(top.scores, reverse=True)
    assert recommender.recommend(HISTORY, k=3).items == top.items[:3]


def test_allow_and_deny(recommender):
    top = recommender.recommend(HISTORY, allow=[0, "7", "13", "unknown", 8], deny=["8"])
    assert sorted(top.items) == ["0", "7"]
    assert recommender.recommend(HISTORY, deny=range(ITEM_COUNT)).items == []
    assert recommender.recommend(HISTORY, allow=[]).items == []


def test_item_zero_is_a_real_item(recommender):
    assert recommender.recommend(["0"]).source == recommender.model.name
    assert "0" not in recommender.recommend([0], k=ITEM_COUNT).items
    assert "0" in recommender.recommend(["11"], k=ITEM_COUNT).items


def test_all_items_of_a_long_history_count_as_seen(recommender):
    history = ["59"] + [str(step % CYCLE_LENGTH) for step in range(5000)]
    assert set(recommender.recommend(history, k=ITEM_COUNT).items) == {
        str(item) for item in range(CYCLE_LENGTH, 59)
    }


def test_user_with_one_event_gets_recommendations(recommender):
    top = recommender.recommend(user="one-event")
    assert (len(top), top.source) == (10, recommender.model.name)
    assert "0" not in top.items


@pytest.mark.parametrize(
    "query", [{}, {"user": "unknown-user"}, {"history": []}, {"history": ["unknown", "007"]}]
)
def test_unscorable_query_falls_back_to_popularity(recommender, split, query):
    top = recommender.recommend(**query, k=5)
    assert (top.source, top.unknown) == ("popularity", query.get("history", []))
    assert top.scores == sorted(split.train.item_counts, reverse=True)[:5]


def test_unknown_items_in_a_history_are_skipped_and_reported(recommender):
    top = recommender.recommend(["13", "unknown", 14, "15"])
    assert (top.items, top.unknown) == (recommender.recommend(HISTORY).items, ["unknown"])


def test_batched_queries_match_single_queries(recommender):
    histories = [HISTORY, [], ["0"], *make_cyclic_histories(user_count=30, seed=1).values()]
    for history, top in zip(histories, recommender.recommend_many(histories), strict=True):
        single = recommender.recommend(history)
        assert (top.source, top.scores) == (single.source, pytest.approx(single.scores, abs=1e-4))


def test_save_and_load_preserve_recommendations(recommender, tmp_path):
    recommender.save(tmp_path / "model")
    loaded = jaxrec.load(tmp_path / "model")
    assert loaded.model == recommender.model
    for query in ({"history": HISTORY}, {"user": "u3"}, {"user": "unknown-user"}):
        assert loaded.recommend(**query) == recommender.recommend(**query)


@pytest.mark.parametrize("name", ["item-knn", "ensemble"])
def test_save_and_load_preserve_ids_that_resemble_numbers_or_nulls(name, write_file, tmp_path):
    model = create_small_model(name)
    ids = ["007", "7", "NA", "null", "1e5", str(2**53 + 1)]
    fit(model, jaxrec.read(write_file(format_csv({"007": ids, "7": ids[::-1]}))), epochs=1).save(
        tmp_path / "model"
    )
    top = jaxrec.load(tmp_path / "model").recommend([7], seen="remove")
    assert sorted(top.items) == sorted(set(ids) - {"7"})


def test_tiny_data_trains_and_stays_finite(model):
    """There are fewer sessions than rows in a batch, and more factors than users."""
    recommender = fit(type(model)(), Interactions.from_sequences([["a", "b"], ["b", "c"]]), epochs=3)
    top = recommender.recommend(["a"])
    assert sorted(top.items) == ["b", "c"]
    assert np.isfinite(top.scores).all()


@pytest.fixture(scope="module")
def large_split():
    """Only the last pairs have products that overflow. All other histories have one event, which is cheap."""
    size = 50_000
    users = np.append(np.arange(size), [size - 1] * 2)
    items = np.append(np.arange(size), [size - 2, size - 3])
    return jaxrec.split(add_times(Interactions.from_pairs(users, items, "file", values=items % 5)), "last")


def test_users_times_items_above_2_to_the_31(model, large_split, monkeypatch):
    split, size = large_split, len(large_split.interactions.items)
    if model.name == "ease":
        monkeypatch.setattr("jaxrec.models.neighbours.ease.get_free_host_bytes", lambda: 16 << 30)
        with pytest.raises(InputError, match=r"needs 27\.9 GiB of memory for 50,000 items, and 16\.0 GiB"):
            fit(model, split.before_test)
        return
    if isinstance(model, ReconstructionModel):  # With implicit feedback it would reconstruct every pair.
        model = create_small_model(model.name, feedback="ratings")
    recommender = fit(model, split.before_test, epochs=1, devices=jax.devices()[:1])
    assert set(range(size)) - set(recommender.recommend(user=size - 1, k=size).items) == {size - 1, size - 2}
    assert jaxrec.evaluate(recommender, split.test, f"hit@{size - 2}")[f"hit@{size - 2}"] == 1


def test_resuming_gives_the_parameters_of_an_uninterrupted_run(model, split, tmp_path):
    arguments = {"validation": split.validation, "checkpoint": tmp_path / "state", "resume": True}
    epochs = max(5, model.schedule.validate_every + 2)  # Two validations follow the resumption.
    fit(model, split.train, epochs=3, **arguments)
    resumed = fit(model, split.train, epochs=epochs, **arguments)
    uninterrupted = fit(model, split.train, epochs=epochs, validation=split.validation)
    assert resumed.record["resumed_at"] > 0
    assert [entry["loss"] for entry in resumed.record["curve"]] == [
        entry["loss"] for entry in uninterrupted.record["curve"]
    ]
    assert_trees_equal(resumed.params, uninterrupted.params)


def test_four_devices_give_the_parameters_and_metrics_of_one(model, split):
    one, four = (fit(model, split.train, epochs=2, devices=jax.devices("cpu")[:count]) for count in (1, 4))
    assert_trees_close(one.params, four.params, 1e-3)
    four = four.with_contents(params=jax.device_get(one.params))  # Rounding would break exact ties.
    assert dict(jaxrec.evaluate(one, split.test)) == pytest.approx(dict(jaxrec.evaluate(four, split.test)))


def test_custom_training_loop(model, split):
    learner, key = model.learner(add_required_relations(model, split.train)), jax.random.key(0)
    state = learner.init(key)
    for epoch in range(learner.max_epochs or get_epoch_count(model)):
        state, stats = learner.epoch(state, jax.random.fold_in(key, epoch))
    assert stats.targets > 0
    recommender = jaxrec.Recommender(model, learner.params(state), split.train)
    assert jaxrec.evaluate(recommender, split.test)["recall@20"] > 0.5


def test_changing_traced_options_does_not_recompile(model, split):
    resolved = model.resolve(split.train)
    fixed = {"delta", *find_inapplicable_options(type(resolved), vars(resolved))}
    other = dataclasses.replace(
        resolved,
        **{name: 0.9 * float(x) for name, x in get_hyperparameters(resolved).items() if name not in fixed},
    )
    first = fit(model, split.train, validation=split.validation, epochs=1)
    with Stopwatch() as stopwatch:
        second = fit(other, split.train, validation=split.validation, epochs=1)
    assert stopwatch.compilation_count == 0
    assert (first.recommend(HISTORY) == second.recommend(HISTORY)) == (
        other == resolved or model.name == "user-knn"
    )


def test_warm_start_with_new_users_and_items(recommender, split):
    new_histories = {f"new{user}": ["13", "14", "x", "y", "15"] for user in range(30)}
    train = jaxrec.split(Interactions.from_sequences(new_histories), "none", known=split.train).train
    model = recommender.model
    if hasattr(model, "learning_rate") and model.name != "boostfm":  # The warm start must keep its scores.
        frozen = fit(dataclasses.replace(model, learning_rate=1e-9), train, start=recommender, epochs=1)
        known_item_scores = frozen.recommend(user="u3", deny=["x", "y"]).scores
        assert known_item_scores == pytest.approx(recommender.recommend(user="u3").scores, abs=0.03)
    # One epoch suffices for a model that solves for its parameters.
    uses_gradients = any(hasattr(submodel, "learning_rate") for submodel in model.submodels)
    continued = fit(model, train, start=recommender, epochs=10 if uses_gradients else 1)
    is_baseline = model.name in POPULARITY_BASELINES
    assert jaxrec.evaluate(continued, split.test)["recall@20"] > (0.4 if is_baseline else 0.9)
    assert "y" in continued.recommend(["13", "14", "x"], user="new0", k=20).items or is_baseline


def test_exported_vectors_rank_as_recommend_does(recommender, tmp_path):
    if not isinstance(recommender.model, DotProductModel):
        with pytest.raises(InputError, match="none to export"):
            jaxrec.export(recommender, tmp_path)
        return
    length = jaxrec.export(recommender, tmp_path)["encoder_length"]
    items, users = (np.load(tmp_path / f"{side}.npy") for side in ("items", "users"))
    item_ids, user_ids = (
        json.loads((tmp_path / f"{side}_ids.json").read_text()) for side in ("item", "user")
    )
    user, order = user_ids.index("u3"), recommender.items.find(item_ids)
    is_plain = np.ones(ITEM_COUNT, bool)
    if getattr(recommender.model, "repeat_head", False):  # The tests of export cover the repeat terms.
        is_plain = ~np.isin(item_ids, HISTORY + make_cyclic_histories()["u3"])
    assert np.std((items @ users[user] - score_all_items(recommender, user="u3")[order])[is_plain]) < 1e-4
    assert bool(length) == recommender.model.needs_order
    if length:
        encoder = jax.export.deserialize(bytearray((tmp_path / "encoder.jax").read_bytes()))
        histories = [HISTORY, make_cyclic_histories()["u3"] * 12]
        padded = np.int32(
            [([-1] * length + list(map(item_ids.index, history)))[-length:] for history in histories]
        )
        expected = [
            score_all_items(recommender, HISTORY),
            score_all_items(recommender, histories[1], user="u3"),
        ]
        actual = encoder.call(padded, np.int32([-1, user])) @ items.T
        np.testing.assert_allclose(actual[:, is_plain], np.array(expected)[:, is_plain], atol=1e-3)


def test_default_search_space_contains_the_defaults_and_has_valid_bounds(model, split):
    resolved = model.resolve(split.train)
    space = build_default_space(resolved)
    assert bool(space) != (model.name in POPULARITY_BASELINES or len(model.submodels) > 1)
    for name, search_range in space.items():
        bounds = getattr(search_range, "choices", None) or (search_range.low, search_range.high)
        assert min(bounds) <= getattr(resolved, name) <= max(bounds)
        assert all(
            getattr(dataclasses.replace(model, **{name: x}).resolve(split.train), name) == x for x in bounds
        )


def test_parameters_with_another_item_count_are_rejected(recommender):
    with_extra_item = add_times(Interactions.from_sequences(make_cyclic_histories() | {"other": ["a"]}))
    with pytest.raises(InputError, match="for 60 items and the data has 61"):
        jaxrec.Recommender(recommender.model, recommender.params, with_extra_item).recommend(HISTORY)


def test_unordered_pairs_are_not_learned_as_sequences(model):
    pairs = Interactions.from_pairs([1, 1, 2, 2], [5, 6, 6, 7])
    if model.uses_order:
        with pytest.raises(InputError, match="order of events"):
            fit(model, pairs)
    else:
        # The default model reuses the compiled code of the test on tiny data, which has the same shapes.
        assert fit(type(model)(), pairs, epochs=1).recommend(user="1").items == [7]


def test_generate_matches_repeated_recommend(recommender):
    if not recommender.model.uses_order:
        with pytest.raises(InputError, match="cannot extend a history"):
            recommender.generate(HISTORY)
        return
    history = make_cyclic_histories()["u3"] * 3
    sequence = recommender.generate(history, user="u3", length=8)
    assert len(sequence) == 8
    for step, (item, score) in enumerate(zip(sequence.items, sequence.scores, strict=True)):
        top = recommender.recommend(history + sequence.items[:step], user="u3", k=1)
        assert (top.items, top.scores) == ([item], pytest.approx([score], abs=1e-4))


def test_similar_items(recommender):
    has_similarity = isinstance(
        recommender.model, ItemSimilarity
    ) and recommender.model.build_similarity_stages(recommender.params)
    assert bool(has_similarity) != (recommender.model.name in (*POPULARITY_BASELINES, "user-knn"))
    if not has_similarity:
        with pytest.raises(InputError, match="has no item similarity"):
            recommender.similar("13")
        return
    top, model = recommender.similar(13, k=2, deny=["14"]), recommender.model
    assert (len(top), top.source, {"13", "14"} & set(top.items)) == (2, model.name, set())
    if model.needs_order and isinstance(model, DotProductModel):
        # Items of one cycle have different predecessors, so their vectors need not be similar.
        table = np.asarray(model.item_table(recommender.params)[0])
        cosines = table @ table[13] / np.linalg.norm(table, axis=1) / np.linalg.norm(table[13])
        assert top.scores == pytest.approx(np.sort(np.delete(cosines, [13, 14]))[:-3:-1], abs=1e-5)
    else:
        assert [int(item) // CYCLE_LENGTH for item in top.items] == [1, 1]
    with pytest.raises(InputError, match="no item 'unknown'"):
        recommender.similar("unknown")


def test_items_without_events_are_candidates_only_with_item_features(model, write_file):
    interactions = jaxrec.read(
        write_file(format_csv(make_cyclic_histories())),
        item_features={item: [item // CYCLE_LENGTH % 5] for item in range(ITEM_COUNT + 2)},
    )
    model = model.resolve(interactions)
    assert len(model.select_training_data(interactions).items) == (
        ITEM_COUNT + 2 if model.can_use("item_features") else ITEM_COUNT
    )
    assert jaxrec.Recommender(model, {}, interactions).items is model.select_training_data(interactions).items


def test_unknown_option_is_rejected(model):
    with pytest.raises(InputError, match="has no option 'depth'"):
        type(model)(depth=3)
