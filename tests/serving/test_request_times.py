"""Times in requests, in evaluation and in export. The parameters are random, so that every input matters."""

import functools
import json
import re
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import create_random_recommender, create_small_model, fit, score_all_items

import jaxrec
from jaxrec.data.columns import MISSING_TIME
from jaxrec.errors import InputError
from jaxrec.experiments.report import html
from jaxrec.experiments.report.results import Comparison, ModelResult

STACKS = ["nextitnet", "gated-scan", "sasrec", "grurec"]
START = 1_700_000_000_000  # The log is in milliseconds.
_RNG = np.random.default_rng(0)
LOG = pd.DataFrame(
    {
        "user": np.repeat([f"u{user}" for user in range(8)], 24),
        "item": _RNG.integers(20, size=8 * 24),
        "time": START + (1000 * 2 ** _RNG.integers(18, size=(8, 24))).cumsum(axis=1).ravel(),
    }
)
DATA = jaxrec.read(LOG)
HISTORY, TIMES = (LOG[column][LOG.user == "u3"].tolist() for column in ("item", "time"))
NOW = TIMES[-1] + 60_000


@functools.cache
def get_recommender(name="nextitnet", use_request_time=True):
    options = {"dilations": (1, 2), "blocks": 1} if name == "nextitnet" else {"blocks": 1}
    model = create_small_model(name, use_request_time=use_request_time, repeat_head=True, **options)
    return create_random_recommender(model, DATA)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def assert_different(first, second):
    assert np.abs(first - second).max() > 1e-2


@pytest.mark.parametrize("name", STACKS)
def test_an_explicit_history_with_times_scores_as_the_stored_one(name):
    score_items = functools.partial(score_all_items, get_recommender(name))
    expected = score_items(user="u3", time=NOW)
    assert_close(score_items(HISTORY, history_times=TIMES, time=NOW), expected)
    with_unknown_item = [*HISTORY[:-1], "new", HISTORY[-1]], [*TIMES[:-1], TIMES[-1] - 1, TIMES[-1]]
    assert_close(score_items(with_unknown_item[0], history_times=with_unknown_item[1], time=NOW), expected)
    assert_close(score_items(HISTORY, history_times=[None] * len(HISTORY)), score_items(HISTORY))
    assert_different(score_items(user="u3"), expected)
    assert_different(score_items(user="u3"), score_items(HISTORY))


def test_history_times_may_be_any_column():
    score_items = functools.partial(score_all_items, get_recommender(), HISTORY)
    column = pd.to_datetime(pd.Series(TIMES), unit="ms")
    columns = column, column.dt.tz_localize("UTC"), column.astype(str), column.to_numpy("datetime64[ns]")
    for times in (*columns, np.array(TIMES), map(str, TIMES)):
        assert_close(score_items(history_times=times), score_items(history_times=TIMES))


def test_queries_of_a_batch_have_independent_times():
    recommender = get_recommender()
    requests = [
        {"user": "u3", "time": NOW},
        {"user": "u3", "time": NOW + 10**8},
        {"user": "u3"},
        {"history": HISTORY, "history_times": TIMES, "time": NOW},
        {"history": HISTORY[:2], "history_times": TIMES[:2], "time": TIMES[1]},
        {"history": HISTORY},
        {"history": [], "history_times": [], "time": NOW},
    ]
    names = {"histories": "history", "users": "user", "times": "time", "history_times": "history_times"}
    results = recommender.recommend_many(**{x: [r.get(name) for r in requests] for x, name in names.items()})
    for result, request in zip(results, requests, strict=True):
        assert_close(result.scores, recommender.recommend(**request).scores)
    (shared,) = recommender.recommend_many(users=["u3"], times=str(NOW))
    assert_close(shared.scores, recommender.recommend(user="u3", time=NOW).scores)


@pytest.mark.parametrize("name", ["nextitnet", "sasrec"])
def test_the_first_generated_item_happens_at_the_request_time(name):
    recommender = get_recommender(name)
    generated = recommender.generate(HISTORY, history_times=TIMES, time=NOW, length=3)
    for step, time in enumerate([NOW, None, None]):
        history, times = HISTORY + generated.items[:step], TIMES + [NOW, None][:step]
        expected = recommender.recommend(history, history_times=times, time=time, k=1)
        assert_close(generated.scores[step], expected.scores[0])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"history": [1, 2], "history_times": [START]}, "1 times for a history of 2 items"),
        ({"history": [1, 2], "history_times": START}, "must be a list"),
        ({"history": [1, 2, 3], "history_times": [START + 1, None, START]}, "oldest first"),
        ({"history": [1], "history_times": ["soon"]}, "`history_times` has the invalid time 'soon'"),
        (
            {"history": [1], "history_times": [NOW], "time": NOW - 1},
            "before the last event of the history at",
        ),
        ({"user": "u3", "time": "2020-01-01"}, "2020-01-01 UTC, before the last event .* of user 'u3'"),
        ({"user": "u3", "time": NOW // 1000}, "a number in ms"),
        ({"user": "u3", "history_times": TIMES}, "Pass `history` too"),
    ],
)
def test_invalid_times_are_errors_for_every_model(arguments, message):
    for recommender in (get_recommender(), fit(jaxrec.Popularity(), DATA)):
        with pytest.raises(InputError, match=message):
            recommender.recommend(**arguments)


def test_recommend_many_needs_one_time_per_query():
    with pytest.raises(InputError, match="`times` is shorter than `users`"):
        list(get_recommender().recommend_many(users=["u3", "u3"], times=[NOW]))


def test_unusable_times_are_ignored_with_one_warning(caplog):
    untimed = fit(jaxrec.Popularity(), jaxrec.read(LOG, time="none"))
    cases = [
        (untimed, {"history": [1], "history_times": [5]}, "reads no times"),
        (get_recommender(use_request_time=False), {"user": "u3", "time": NOW}, "`use_request_time=True`"),
        (get_recommender(), {"history": [1], "time": NOW}, "Pass `history_times` too"),
    ]
    for recommender, request, message in cases:
        recommender = recommender.with_contents()
        caplog.clear()
        expected = recommender.recommend(request.get("history"), user=request.get("user"))
        assert [recommender.recommend(**request) for _ in range(2)] == [expected] * 2
        assert len(caplog.messages) == 1 and message in caplog.text


def test_times_and_their_unit_survive_saving_and_new_histories(tmp_path):
    recommender = get_recommender()
    expected = score_all_items(recommender, user="u3", time=NOW)
    in_seconds = jaxrec.read(LOG.assign(time=LOG.time // 1000))
    recommender.with_contents(histories=in_seconds).save(tmp_path / "model")
    assert_close(score_all_items(jaxrec.load(tmp_path / "model"), user="u3", time=NOW), expected)


def test_stored_times_survive_a_merge_with_untimed_events(tmp_path):
    untimed = jaxrec.Interactions.from_sequences({"u3": [1], "new": [2, 3]})
    merged = jaxrec.split(untimed, "none", known=DATA).interactions
    assert merged.times is None and merged.order == "file"
    get_recommender().with_contents(histories=merged).save(tmp_path / "model")
    score_items = functools.partial(score_all_items, jaxrec.load(tmp_path / "model"))
    assert_close(score_items(user="u3"), score_items([*HISTORY, 1], history_times=[*TIMES, None]))
    assert_close(score_items(user="new"), score_items([2, 3]))


def test_an_ensemble_passes_times_to_its_members():
    members = [fit(jaxrec.Popularity(), DATA), get_recommender()]
    ensemble = jaxrec.blend([member.with_contents(training=()) for member in members], weights=(1, 1))
    score_items = functools.partial(score_all_items, ensemble)
    assert_close(score_items(user="u3", time=NOW), score_items(HISTORY, history_times=TIMES, time=NOW))
    assert_different(score_items(user="u3", time=NOW), score_items(user="u3"))
    assert evaluate_unchecked(ensemble, jaxrec.split(DATA, "fraction").test).protocol["use_request_time"]


def evaluate_unchecked(recommender, holdout, metric="mrr"):
    """Evaluates random parameters, which were fitted to no event."""
    return jaxrec.evaluate(recommender.with_contents(training=()), holdout, metric)


@pytest.mark.parametrize("name, use_request_time", [("nextitnet", False), *((name, True) for name in STACKS)])
def test_evaluate_ranks_as_recommend_at_the_time_of_each_target(name, use_request_time):
    recommender, holdout = get_recommender(name, use_request_time), jaxrec.split(DATA, "fraction").test
    ranks = []
    for target in np.flatnonzero(holdout.is_target):
        history = LOG[target // 24 * 24 : target]
        time = LOG.time[target] if use_request_time else None  # Otherwise it must not leak into `evaluate`.
        top = recommender.recommend(history.item, history_times=history.time, time=time, k=20)
        ranks.append(top.items.index(LOG.item[target]) + 1)
    report = evaluate_unchecked(recommender, holdout)
    assert report["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert report.protocol.get("use_request_time", False) == use_request_time
    assert ("request time" in str(report)) == ("use_request_time" in repr(report)) == use_request_time


def test_a_set_is_requested_at_its_first_target_only_if_it_follows_the_history():
    holdout = jaxrec.split(DATA, "fraction", predict="set").test
    expected = LOG[holdout.is_target].groupby("user").time.min() * 10**6
    assert holdout.build_item_targets()[0].request_times.tolist() == expected.tolist()
    interleaved = replace(holdout, is_target=np.arange(len(DATA)) % 24 == 5)
    assert set(interleaved.build_item_targets()[0].request_times) == {MISSING_TIME}
    for unordered in (interleaved, jaxrec.split(DATA, "random").test):
        assert "use_request_time" not in evaluate_unchecked(get_recommender(), unordered).protocol


def test_a_comparison_names_the_models_that_read_the_request_time(tmp_path):
    record = dict.fromkeys(["epochs", "best_epoch", "best_score", "cut_short", "targets_per_second"], 0)
    record |= {"curve": [], "train_seconds": 1, "compile_seconds": 1}
    results, holdout = [], jaxrec.split(DATA, "fraction").test
    for label, use_request_time in (("plain", False), ("timed", True)):
        recommender = get_recommender(use_request_time=use_request_time).with_contents(record=record)
        results.append(
            ModelResult.from_run(label, recommender, evaluate_unchecked(recommender, holdout), "mrr")
        )
    comparison = Comparison(DATA.describe(), {}, "mrr", results)
    comparison.write(tmp_path)
    assert [x["use_request_time"] for x in comparison.to_json()["results"]] == [False, True]
    assert pd.read_csv(tmp_path / "results.csv").use_request_time.tolist() == [False, True]
    assert ">timed read the request time" in html.render_report(comparison)


def score_exported(directory, vectors, repeat_items, repeat_logits):
    scores = np.load(directory / "items.npy") @ vectors
    np.logaddexp.at(scores, repeat_items, repeat_logits)
    return scores


@pytest.mark.parametrize("name", ["gated-scan", "sasrec"])
def test_the_full_export_reproduces_recommend(name, tmp_path, caplog):
    recommender = get_recommender(name)
    manifest = jaxrec.export(recommender, tmp_path)
    assert manifest["omitted"]["users.npy"] == ["request time", "repeat terms"] and "omit" in caplog.text
    user = json.loads((tmp_path / "user_ids.json").read_text()).index("u3")
    rows = (
        np.load(tmp_path / f"{x}.npy")[user] for x in ("users", "user_repeat_items", "user_repeat_logits")
    )
    assert_close(score_exported(tmp_path, *rows), score_all_items(recommender, user="u3"))

    length, event_counts = manifest["encoder_length"], (3, len(HISTORY))
    indices, gaps = recommender.items.find_requested(HISTORY)[0].tolist(), np.diff([*TIMES, NOW]) / 1000
    items = np.int32([([-1] * length + indices[-count:])[-length:] for count in event_counts])
    gaps = np.float32([[*[np.nan] * length, *gaps[-count:]][-length:] for count in event_counts])
    encoder = jax.export.deserialize(bytearray((tmp_path / "full_encoder.jax").read_bytes()))
    outputs = jax.device_get(encoder.call(items, np.int32([-1, -1]), gaps))
    for count, *row in zip(event_counts, *outputs, strict=True):
        expected = score_all_items(recommender, HISTORY[-count:], history_times=TIMES[-count:], time=NOW)
        assert_close(score_exported(tmp_path, *row), expected)


def test_the_example_of_the_manual_reproduces_recommend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recommender, variables = get_recommender(), {}
    jaxrec.export(recommender, "vectors")
    page = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    for code in re.findall(r"^```python\n(.*?)^```", page, re.S | re.M):
        exec(code.replace('["1", "2", "3"]', "[1, 2, 1]"), variables)
    *times, time = (1000 * seconds for seconds in (*variables["event_times"], variables["request_time"]))
    assert variables["top"] == recommender.recommend([1, 2, 1], history_times=times, time=time).items


def test_the_plain_export_has_the_dot_products_of_a_history_without_times(run_cli):
    recommender = get_recommender(use_request_time=False)
    recommender.save("model")
    assert "encoder.jax omits: event times, repeat terms." in run_cli("export model --out vectors --length 2")
    encoder = jax.export.deserialize(bytearray(Path("vectors/encoder.jax").read_bytes()))
    (scores,) = encoder.call(np.int32([[0, 1]]), np.int32([-1])) @ np.load("vectors/items.npy").T
    assert_close(scores[2:], score_all_items(recommender, [0, 1])[2:])

    plain = fit(create_small_model("ials"), DATA, epochs=1)
    assert jaxrec.export(plain, "vectors")["omitted"] == {}
    assert not [*Path("vectors").glob("*repeat*"), *Path("vectors").glob("*encoder*")]


def test_commands_take_times(run_cli, write_file):
    recommender = get_recommender()
    recommender.save("model")
    history, times = HISTORY[-3:], TIMES[-3:]
    expected = recommender.recommend(history, history_times=times, time=NOW, k=1).scores
    moments = pd.to_datetime([*times, NOW], unit="ms")
    forms = [
        ([*times, NOW], ""),
        (moments.strftime("%Y-%m-%dT%H:%M:%S"), ""),
        ([time // 1000 for time in (*times, NOW)], "--time-format s"),
    ]
    for (*cells, now), flags in forms:
        rows = "".join(f"q,{item},{cell}\n" for item, cell in zip(history, cells, strict=True))
        flags, path = (
            f"model --json --time {now} {flags}",
            write_file("query,item,time\n" + rows, "queries.csv"),
        )
        assert_close(run_cli(f"recommend {flags} -k 1 --queries", path)[0]["items"][0]["score"], expected)
        flags += " --history {},{},{} --history-times {},{},{}".format(*history, *cells)
        for command in ("recommend -k 1", "generate -n 1"):
            assert_close(run_cli(f"{command} {flags}")[0]["score"], expected)
    assert "--time-format s" in run_cli("recommend model --queries", path, status=2)
    assert "--time has the invalid time 'x'" in run_cli("recommend model --user u3 --time x", status=2)
    assert "--history too" in run_cli("recommend model --all-users --history-times 1", status=2)
    assert "Unknown unit" in run_cli("recommend model --user u3 --time 1 --time-format days", status=2)
    assert "no effect" in run_cli("recommend model --user u3 --time-format s", status=2)
