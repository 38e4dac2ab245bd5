"""No protocol lets a model score by reading a copy of its target, and no single user dominates a metric."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import fit, list_queries, make_cyclic_histories, make_rating_data
from test_cleaning import START, create_noise

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.data.ragged import Ragged
from jaxrec.evaluation.replay import compute_replay_ranks
from jaxrec.models.sequential.defaults import compute_training_defaults

KNN_ARGUMENTS = "--model item-knn --out model --json"


def create_messy_frame(seed):
    """Returns rows with duplicates, ties, several event types, sessions and an outlier user."""
    rng = np.random.default_rng(seed)
    users = np.append(rng.integers(40, size=rng.choice([120, 500])), [40] * 600)
    columns = {
        "user": users,
        "item": rng.integers(15, size=len(users)),
        "time": START + 60 * rng.integers(np.where(users == 40, 300, 12)),
        "event": rng.choice(["view", "cart", "purchase"], len(users)),
        "rating": rng.choice([1, 3, 4, 4, 5], len(users)),
    }
    frame = pd.DataFrame(columns).assign(session=lambda x: x.time // 200)
    frame = pd.concat([frame, frame.sample(frac=0.3, random_state=seed), frame[::4].assign(event="watch")])
    return frame.sample(frac=1, random_state=seed)


def list_event_keys(data, with_time):
    columns = data.users.ids.repeat(data.lengths), data.items.ids[data.events], data.times
    return list(zip(*(columns if with_time else columns[:2]), strict=True))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("order", ["time", "none"])
def test_no_target_has_a_copy_in_training_or_in_its_history(order, seed):
    frame, options = create_messy_frame(seed), {"order": order, "session": "session" if seed % 2 else "none"}
    data, train, test = (jaxrec.read(rows, **options) for rows in (frame, frame[:-200], frame[-400:]))
    methods = ["random", "users", "given", *(["last", "time", "fraction"] if data.ordered else [])]
    tasks = ["set", "rating", *(["next", "last"] if data.ordered else [])]
    for method, predict in itertools.product(methods, tasks):
        if method == "given":
            split = jaxrec.split(train, test=test, predict=predict, seed=seed)
        else:
            split = jaxrec.split(data, method, predict=predict, seed=seed)
        assert split.test is not None or predict == "last" or method == "given"
        with_time = data.ordered and (method, predict) != ("random", "rating")
        for holdout in filter(None, (split.validation, split.test)):
            keys = list_event_keys(holdout.interactions, with_time)
            targets = list(itertools.compress(keys, holdout.is_target))
            visible = set(list_event_keys(split.train, with_time))
            visible.update(itertools.compress(keys, ~holdout.is_target))
            assert not visible & set(targets), (method, predict)
            assert predict in ("set", "rating") or len(set(targets)) == len(targets), (method, predict)


def test_copies_not_removed_by_reading_are_not_targets():
    data = Interactions.from_sequences({"u": "abcc", "v": "abcd"})
    times = np.array([1, 2, 3, 3, 1, 2, 3, 4])
    timed = replace(data, order="time").with_columns(times=times)
    holdout = jaxrec.split(timed, "last").test
    assert (list_queries(holdout), holdout.skipped) == ([("v", list("abc"), ["d"])], {"copy": 1})


@pytest.mark.parametrize("defect", ["duplicated", "two types", "sorted ties", "repeats without times"])
def test_defects_do_not_make_noise_predictable(defect, run_cli):
    frame = create_noise(user_count=500)
    {
        "duplicated": pd.concat([frame, frame]),
        "two types": pd.concat([frame.assign(event_type="click"), frame.assign(event_type="watch")]),
        "sorted ties": frame.assign(time=START).sort_values(["user", "item"]),
        "repeats without times": pd.concat([frame, frame[::2]])[["user", "item"]],
    }[defect].to_csv("noise.csv", index=False)
    model = "item-knn" if defect == "repeats without times" else "last-item-knn"
    assert run_cli(f"train noise.csv --model {model} --out model --json")["test"]["recall@10"] < 0.07


@pytest.mark.parametrize("columns", [["time"], []])
def test_duplicated_ratings_do_not_change_rmse(columns):
    frame = create_noise(item_count=20).assign(
        rating=lambda x: np.array([1, 3, 4, 4, 5])[(x.item + x.user) % 5]
    )
    errors = []
    for rows in (frame, pd.concat([frame, frame])):
        split = jaxrec.split(jaxrec.read(rows[["user", "item", "rating", *columns]]), predict="rating")
        errors.append(jaxrec.evaluate(fit(jaxrec.Popularity(), split.train), split.test)["rmse"])
    assert errors[0] == errors[1]


def test_seen_keep_reports_new_and_repeat_metrics_and_replay_baseline(run_cli):
    frame = create_noise()
    purchases = frame[frame.user < 150].assign(event="purchase", time=frame.time + 1)
    pd.concat([frame.assign(event="view"), purchases]).to_csv("funnel.csv", index=False)
    result = run_cli(f"train funnel.csv {KNN_ARGUMENTS}")
    test = result["test"]
    assert result["protocol"].items() >= {"seen": "keep", "targets": 200, "repeated_targets": 150}.items()
    assert result["replay"]["recall@10"] == result["replay"]["mrr@10"] == 0.75
    for name in ("recall@10", "ndcg@20", "mrr@10"):
        assert test[name] == pytest.approx(0.25 * test[f"new_{name}"] + 0.75 * test[f"repeat_{name}"])
    assert run_cli("evaluate model funnel.csv --json")["test"] == test
    assert "replaying the history  0.7500" in run_cli("evaluate model funnel.csv")
    report = jaxrec.evaluate(jaxrec.load("model"), jaxrec.split(jaxrec.read("funnel.csv")).test, "recall@10")
    assert (list(report), list(report.breakdown)) == (["recall@10"], ["new_recall@10", "repeat_recall@10"])


@pytest.mark.parametrize("depth", [3, np.inf])
def test_replay_ranks_match_a_reference(depth):
    rng = np.random.default_rng(0)
    events, starts = rng.zipf(1.5, 600).clip(max=40).astype(np.int32), rng.integers(300, size=100)
    histories = Ragged(events, starts, starts + rng.integers(300, size=100))
    targets = Ragged.from_rows(rng.choice(42, rng.integers(1, 4), replace=False) for _ in range(100))
    expected = []
    for query, item in zip(targets.compute_row_ids(), targets.flatten(), strict=True):
        latest = list(dict.fromkeys(histories.get_row(query)[::-1]))
        expected.append(latest.index(item) + 1 if item in latest else 0)
    ranks = compute_replay_ranks(histories, targets, depth)
    np.testing.assert_array_equal(np.minimum(ranks, depth + 1), np.minimum(expected, depth + 1))


def test_outlier_user_does_not_change_defaults():
    frame = create_noise(length=4)
    bot = pd.DataFrame({"user": 999, "item": np.arange(20_000) % 20, "time": START + np.arange(20_000)})
    clean, with_bot = (jaxrec.split(jaxrec.read(rows)) for rows in (frame, pd.concat([frame, bot])))
    assert with_bot.protocol == clean.protocol
    defaults = [
        compute_training_defaults(jaxrec.NextItNet(batch_size=8), split.interactions, "remove")
        for split in (clean, with_bot)
    ]
    by_step_count = {"weight_decay": 0, "decay_epochs": 0}
    assert defaults[0] | by_step_count == defaults[1] | by_step_count


@pytest.mark.parametrize("method", ["time", "users"])
def test_outlier_user_does_not_dominate_test_set(method):
    rows = [(f"s{n}", n % 20 * 3 + step, START + 60 * n + step) for n in range(600) for step in range(3)]
    bot_items = np.random.default_rng(0).integers(60, size=800)
    rows += [("bot", item, START + 50 * n) for n, item in enumerate(bot_items)]
    split = jaxrec.split(jaxrec.read(pd.DataFrame(rows, columns=["session", "item", "time"])), method)
    report = jaxrec.evaluate(fit(jaxrec.MODELS["last-item-knn"](), split.train), split.test)
    assert report["recall@10"] > 0.9
    assert report.protocol["users"] >= 59
    assert f"of {report.protocol['users']} users" in str(report)


def test_user_column_is_kept_beside_session_column(run_cli):
    rng = np.random.default_rng(0)
    rows = [
        (user, 5 * user + n // 4, user % 10 * 10 + rng.integers(10), START + 86400 * n + user)
        for user, n in itertools.product(range(100), range(20))
    ]
    pd.DataFrame(rows, columns=["user_id", "session_id", "item_id", "time"]).to_csv("visits.csv", index=False)
    summary = run_cli(f"train visits.csv {KNN_ARGUMENTS}")["data"]
    assert summary.items() >= {"users": 100, "sessions": 500}.items()
    items = jaxrec.load("model").recommend(user=42, k=5, seen="keep").items
    assert {int(item) // 10 for item in items} == {2}
    split = jaxrec.split(jaxrec.read("visits.csv"), "time")
    assert split.in_test.sum() == 200
    sessions = split.interactions.sessions
    assert not set(sessions[split.in_test]) & set(sessions[~split.in_test])


DATA_FACTORIES = {
    "timed": lambda: jaxrec.read(create_noise()),
    "unordered": lambda: jaxrec.read(create_noise(), order="none"),
    "sequences": lambda: Interactions.from_sequences(make_cyclic_histories()),
    "unnamed": lambda: Interactions.from_sequences(make_cyclic_histories().values()),
}


@pytest.mark.parametrize("kind", DATA_FACTORIES)
def test_evaluating_on_training_events_raises(kind, tmp_path):
    data = DATA_FACTORIES[kind]()
    split, model = jaxrec.split(data), jaxrec.Popularity()
    leaky, valid = fit(model, data), fit(model, split.train)
    leaky.with_contents(histories=split.train).save(tmp_path / "leaky")
    valid.with_contents(histories=data).save(tmp_path / "valid")
    descendants = fit(model, split.train, start=leaky), jaxrec.blend([valid, leaky])
    for recommender in (leaky, jaxrec.load(tmp_path / "leaky"), *descendants):
        with pytest.raises(InputError, match=r"was trained on (\d+) of the \1 held-out events"):
            jaxrec.evaluate(recommender, split.test)
    with pytest.raises(InputError, match="was trained on"):
        fit(model, data, validation=split.validation)
    loaded = jaxrec.load(tmp_path / "valid")
    assert jaxrec.evaluate(loaded, split.test).protocol["skipped"] == {}
    ((subset, mask),) = loaded.contents.training
    trained = subset.select(np.ones(len(subset), bool) if mask is None else mask)
    assert trained.fingerprint == split.train.fingerprint
    assert (subset is loaded.contents.histories) == data.ordered


def test_few_trained_events_are_skipped_and_reported():
    data = jaxrec.read(create_noise())
    split = jaxrec.split(data)
    train = data.select(~split.in_test | (data.histories.compute_row_ids() < 30))
    report = jaxrec.evaluate(fit(jaxrec.Popularity(), train), split.test)
    assert (report.protocol["targets"], report.protocol["skipped"]) == (170, {"trained": 30})
    assert "30 in the model's training set" in str(report)


@pytest.mark.parametrize("refit", [False, True])
def test_saved_model_records_whether_it_trained_on_validation_events(refit, run_cli):
    run_cli(f"train log.csv {KNN_ARGUMENTS}", *(["--refit"] if refit else []))
    recommender, split = jaxrec.load("model"), jaxrec.split(jaxrec.read("log.csv"))
    if refit:
        with pytest.raises(InputError, match="was trained on 150"):
            jaxrec.evaluate(recommender, split.validation)
    else:
        assert jaxrec.evaluate(recommender, split.validation).protocol["targets"] == 150


def test_sample_of_training_file_is_scored_on_its_test_events(run_cli):
    data = make_rating_data()
    frame = pd.DataFrame(
        {"user": data.histories.compute_row_ids(), "item": data.events, "rating": data.values}
    )
    frame.to_csv("ratings.csv", index=False)
    frame[:600].to_csv("sample.csv", index=False)
    run_cli("train ratings.csv --predict rating --model popularity --out model")
    expected = int(jaxrec.load("model").contents.in_test[:600].sum())
    protocol = run_cli("evaluate model sample.csv --json")["protocol"]
    assert (protocol["ratings"], protocol["skipped"]) == (expected, {"known": 600 - expected})


@pytest.mark.parametrize("order", ["none", "file"])
def test_training_twice_on_a_file_without_times_adds_it_once(order, run_cli):
    frame = create_noise()[["user", "item"]]
    frame[frame.index % 8 < 6].to_csv("old.csv", index=False)
    frame[(frame.index % 8 >= 6) & (frame.user < 100)].to_csv("new.csv", index=False)
    run_cli(f"train old.csv --order {order} {KNN_ARGUMENTS}")
    assert run_cli("train new.csv --from model --out model --json")["data"]["events"] == 1400
    assert "knows every event" in run_cli("train new.csv --from model --out model", status=2)
    assert len(jaxrec.load("model").contents.histories) == 1400


def test_test_file_rows_that_are_not_targets_are_reported(run_cli):
    run_cli(f"train log.csv {KNN_ARGUMENTS}")
    rows = [f"{user},1,{START + 10**6}\n" for user in ("u1", "u2", "new1", "new2", "new3")]
    Path("purchases.csv").write_text("user,item,time\n" + "".join(rows))
    protocol = run_cli("evaluate model purchases.csv --json")["protocol"]
    assert (protocol["targets"], protocol["skipped"]) == (2, {"history": 3})
    assert "3 serving only as history" in run_cli("evaluate model purchases.csv")


def test_compare_selects_by_validation_metric(run_cli):
    """The second-to-last item follows from the one before, and the last is the most popular."""
    rows = [
        (user, item, START + step)
        for user in range(200)
        for step, item in enumerate([*((user + np.arange(5)) % 50), "hit"])
    ]
    rows += [(f"single{user}", "hit", START) for user in range(100)]
    pd.DataFrame(rows, columns=["user", "item", "time"]).to_csv("shift.csv", index=False)
    result = run_cli(
        "compare shift.csv --models popularity,last-item-knn --metrics recall@1 --out runs --json"
    )
    assert result["best"] == "last-item-knn"
    assert [entry["test"]["recall@1"] for entry in result["results"]] == [0, 1]


def test_start_and_grow_are_mutually_exclusive():
    data = Interactions.from_sequences(make_cyclic_histories())
    fitted = fit(jaxrec.Popularity(), data)
    with pytest.raises(InputError, match="`start` and `grow`"):
        fit(jaxrec.NextItNet(), data, start=fitted, grow=fitted)


@pytest.mark.parametrize("change", ["dates", "milliseconds", "sessions"])
def test_events_are_recognised_in_another_export(change):
    frame = create_noise()
    known = jaxrec.read(frame, session_gap="2h" if change == "sessions" else None)
    later = {
        "dates": lambda: jaxrec.read(frame.assign(time=pd.to_datetime(frame.time, unit="s").dt.date)),
        "milliseconds": lambda: jaxrec.read(frame.assign(time=1000 * frame.time + frame.item)),
        "sessions": lambda: jaxrec.read(frame[frame.index % 8 > 1], session_gap="2h"),
    }[change]()
    with pytest.raises(InputError, match="Every event of the held-out file is in the training data"):
        jaxrec.split(known, test=later)
    with pytest.raises(InputError, match=r"was trained on (\d+) of the \1"):
        jaxrec.evaluate(fit(jaxrec.Popularity(), known), jaxrec.split(later).test)


def test_overlap_of_untimed_sequences_is_history():
    known = Interactions.from_sequences({"u": "abcde", "v": "abcde"})
    split = jaxrec.split(known, "none", test=Interactions.from_sequences({"u": "cdef", "v": "ef"}))
    assert [(user, targets) for user, _, targets in list_queries(split.test)] == [
        ("u", ["f"]),
        ("v", ["e"]),
        ("v", ["f"]),
    ]
    known, test = (
        Interactions.from_sequences(lines) for lines in (["abcdefgh", "xy", "yz"], ["abcdefgh", "zx"])
    )
    assert jaxrec.split(known, "none", test=test).test.skipped == {"known": 8, "history": 1}


def test_outlier_user_with_many_contexts_does_not_dominate_queries():
    bot = pd.DataFrame({"user": 999, "item": np.arange(5000) % 300})
    frame = pd.concat([create_noise()[["user", "item"]], bot]).assign(
        city=lambda x: "c" + (x.index % 997).astype(str)
    )
    holdout = jaxrec.split(jaxrec.read(frame, context="city")).test
    assert 999 not in {user for user, _, _ in list_queries(holdout)}
    assert holdout.skipped["outlier_user"] > 400
