"""Model comparison, hyperparameter tuning and experiment reproduction."""

import csv
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CONFIG_DIRECTORY,
    fit,
    format_csv,
    make_context_data,
    make_cyclic_histories,
    make_rating_data,
)
from scipy import stats

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.evaluation.statistics import UserSums, apply_holm_correction
from jaxrec.experiments import comparison, reproduction, runner

COMPARE = "compare log.csv --out c --json --models"
RATINGS_CSV = "user,item,rating\n" + "".join(f"{x % 11},{x % 13},{x % 5}\n" for x in range(140))


@pytest.fixture
def trained_models(monkeypatch):
    """The model name of each call to `runner.train`."""
    names, train = [], runner.train

    def record_call(dataset, config, *arguments, **options):
        names.append(config.model)
        return train(dataset, config, *arguments, **options)

    monkeypatch.setattr(runner, "train", record_call)
    return names


def test_intervals_and_p_values_match_students_t():
    a, b = np.random.default_rng(0).random((2, 40))
    first, second = (UserSums.from_terms(np.arange(40), x, 45) for x in (a, b))
    assert first.compute_interval() == pytest.approx(tuple(stats.ttest_1samp(a, 0).confidence_interval()))
    assert first.compute_p_value(second) == pytest.approx(stats.ttest_rel(a, b).pvalue)
    # Repeating each user's query adds no evidence.
    assert UserSums.from_terms(np.arange(40).repeat(5), a.repeat(5), 40).compute_interval() == pytest.approx(
        first.compute_interval()
    )
    assert (first.compute_p_value(first), UserSums.from_terms([0], [1.0], 1).compute_interval()) == (1, None)
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_rmse_interval_is_computed_from_per_user_squared_errors():
    split = jaxrec.split(make_rating_data(), predict="rating")
    recommender, interactions = fit(jaxrec.Popularity(), split.before_test), split.interactions
    users, items = interactions.histories.compute_row_ids()[split.in_test], interactions.events[split.in_test]
    squared_errors = (recommender.predict(users, items) - interactions.values[split.in_test]) ** 2
    expected = np.sqrt(UserSums.from_terms(users, squared_errors, 120).compute_interval())
    assert jaxrec.evaluate(recommender, split.test).interval("rmse") == pytest.approx(expected, abs=1e-5)


def test_compare_matches_train_and_continues_after_a_failure(run_cli):
    output = run_cli(
        f"{COMPARE} ensemble,popularity,geobpr,last-item-knn,ease,wals --epochs 1 --set ease.l2=7"
    )
    results = {result["label"]: result for result in output["results"]}
    train_output = run_cli("train log.csv --model ease --set l2=7 --json")["test"]
    assert results["ease"]["test"].items() > train_output.items()
    assert output["best"] == "last-item-knn" or output["best"] == "ensemble"
    assert results["popularity"]["p_value"] < 1e-6 and "needs coordinates" in results["geobpr"]["error"]
    low, high = results["popularity"]["intervals"]["ndcg@10"]
    assert low < results["popularity"]["test"]["ndcg@10"] < high

    assert json.loads(Path("c/results.json").read_text()) | {"out": "c"} == output
    rows = list(csv.DictReader(Path("c/results.csv").read_text().splitlines()))
    assert [row["model"] for row in rows] == list(results)
    assert float(rows[0]["coverage@10"]) == output["results"][0]["test"]["coverage@10"]
    assert run_cli("recommend c/models/ensemble --history 13,14 -k 1 --json")[0]["item"] == "15"


def test_finished_runs_are_reused_unless_their_settings_change(run_cli, trained_models, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jaxrec.EASE, "solve", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run_cli(f"{COMPARE} popularity,ease", status=130)
    assert len(json.loads(Path("c/results.json").read_text())["results"]) == 1
    first = run_cli(f"{COMPARE} popularity,ease")
    assert run_cli(f"{COMPARE} popularity,ease") == first
    assert trained_models == ["popularity", "ease", "ease"]
    run_cli(f"{COMPARE} popularity,ease --set l2=3")
    run_cli(f"{COMPARE} popularity --seen keep")
    assert trained_models[3:] == ["ease", "popularity"]


def test_timed_out_run_resumes_with_a_longer_time_limit(run_cli):
    command = f"{COMPARE} fmc --epochs 3 --patience 5 --set dim=4 --minutes"
    (stopped,), (complete,) = (run_cli(command, minutes)["results"] for minutes in (1e-9, 0))
    assert [(x["epochs"], x["cut_short"]) for x in (stopped, complete)] == [(1, True), (3, False)]
    assert complete["curve"][0] == stopped["curve"][0]


def test_repeating_a_run_does_not_extend_train_seconds(run_cli):
    Path("e.yaml").write_text("data: log.csv\ntrain_seconds: 0\nentrants: {a: {model: fmc, dim: 4}}")
    runs = [run_cli("reproduce e.yaml --data . --out r --json")["e: e"]["results"][0] for _ in range(2)]
    assert [(result["epochs"], result["cut_short"]) for result in runs] == [(1, True)] * 2


def test_default_models_are_applicable_to_the_data():
    ordered, unordered = (
        set(comparison.list_applicable_models(x))
        for x in (Interactions.from_sequences(make_cyclic_histories()), make_context_data())
    )
    assert {
        "nextitnet",
        "gru4rec",
        "ials",
        "ease",
        "ensemble",
    } <= ordered and "geobpr" not in ordered | unordered
    assert {"pitf", "prfm", "icd"} <= unordered - ordered and "caser" not in unordered
    rating = comparison.list_applicable_models(jaxrec.split(make_rating_data(), predict="rating").train)
    assert set(rating) == {
        "popularity",
        "item-knn",
        "user-knn",
        "mf",
        "fm",
        "deepfm",
        "autorec",
        "rbm",
        "ensemble",
    }


def test_user_text_is_escaped_in_every_report(run_cli):
    Path("log.csv").write_text(
        "user,item,count\n" + "".join(f"<script>{u % 9},=1+{u % 7},-1\n" for u in range(40))
    )
    for name in ("=1+1.yaml", "<img src=x>$a$.yaml"):
        Path(name).write_text("model: popularity")
    stdout = run_cli("compare log.csv --min-value -1 --out c --models", "=1+1.yaml,<img src=x>$a$.yaml,ease")
    assert "User '<script>" in stdout

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update(
        [tag, *(x[:4] for name, x in attributes if "href" in name)]
    )
    parser.handle_data = texts.append
    parser.feed(Path("c/report.html").read_text(encoding="utf-8"))
    assert "svg" in tags and not tags & {"script", "img", "link", "http"}
    assert texts.count("<img src=x>$a$.yaml") == 3 and any("User '<script>" in text for text in texts)
    assert next(csv.DictReader(Path("c/results.csv").read_text().splitlines()))["model"] == "'=1+1.yaml"


def test_compare_rejects_invalid_arguments(run_cli):
    assert "Did you mean 'ials'" in run_cli(f"{COMPARE} ease,ialss", status=2)
    assert "None of the models has the option 'dim'" in run_cli(f"{COMPARE} ease --set dim=3", status=2)
    assert "needs a test set" in run_cli(f"{COMPARE} ease --split none", status=2)
    assert "Every model failed" in run_cli(f"{COMPARE} geobpr", status=2)
    assert "geobpr failed: geobpr needs coordinates. Pass --coordinates" in run_cli.err
    Path("report.html").write_text("user data")
    assert "not overwritten" in run_cli("compare log.csv --models ease --out .", status=2)
    assert Path("report.html").read_text() == "user data"


def test_tuning_resumes_and_writes_a_config_for_train(run_cli):
    command = "tune log.csv --model item-knn --search neighbours=1..30 --set shrinkage=3 --out t --json"
    command += " --split random --seed 4"
    first, second = run_cli(f"{command} --trials 3"), run_cli(f"{command} --trials 9")
    assert (sum(first["trials"].values()), sum(second["trials"].values())) == (3, 9)
    assert second["best"] >= first["best"] >= second["default"] == first["default"]
    result = run_cli("train log.csv --config t --split random --json")
    assert (result["best_score"], result["seed"], result["options"]["shrinkage"]) == (second["best"], 4, 3)
    assert "differs in its model or settings" in run_cli(f"{command} --set shrinkage=4", status=2)


def test_tuning_does_not_depend_on_the_test_set(run_cli):
    command = "tune log.csv --model ease --trials 6 --json --out"
    first = run_cli(command, "a")
    Path("log.csv").write_text(
        format_csv({user: [*items[:-1], "unknown-item"] for user, items in make_cyclic_histories().items()})
    )
    assert [run_cli(command, "b")[key] for key in ("options", "best")] == [first["options"], first["best"]]


def test_tuning_prunes_trials_and_continues_after_failures(run_cli):
    command = "tune log.csv --model fbgd --set dim=4,optimizer=descent --epochs 50"
    command += " --search learning_rate=0.0001..10"
    output = run_cli(f"{command} --trials 25 --out t --json")
    assert min(output["trials"][state] for state in ("complete", "pruned", "fail")) > 0
    assert output["best"] > output["default"]
    assert sum(run_cli(f"{command} --minutes 0 --out t --json")["trials"].values()) == 25


def test_tune_rejects_invalid_arguments(run_cli):
    assert "nothing to tune" in run_cli("tune log.csv --model popularity", status=2)
    assert "needs a validation set" in run_cli("tune log.csv --model ease --split none", status=2)
    assert "the lower first" in run_cli("tune log.csv --model ease --search l2=9..1", status=2)
    assert "above 0" in run_cli("tune log.csv --model ease --search l2=0..1", status=2)


def test_thesis_protocol_predicts_the_last_item_of_complete_windows(write_file):
    hours = {"a": [0, 1, 2, 3, 4, 7, 8], "b": [0, 5, 6], "c": [0, 1]}
    rows = [
        f"{user},{user}{index},{1_700_000_000 + 3600 * hour}\n"
        for user, user_hours in hours.items()
        for index, hour in enumerate(user_hours)
    ]
    windows = jaxrec.cut_windows(
        jaxrec.read(write_file("user,item,time\n" + "".join(rows))), 3, last_gap="2h"
    )
    assert windows.items.ids[windows.events].tolist() == ["a0", "a1", "a2", "b0", "b1", "b2"]
    windows = jaxrec.cut_windows(Interactions.from_sequences(make_cyclic_histories()), 3)
    queries, _ = jaxrec.split(windows, "users", predict="last", test_fraction=0.45).test.build_item_targets()
    assert set(queries.histories.lengths) == {2} and len(queries) == pytest.approx(
        0.45 * len(windows.users), abs=1
    )


@pytest.mark.parametrize(
    "path", sorted((CONFIG_DIRECTORY / "experiments").glob("*.yaml")), ids=lambda path: path.stem
)
def test_each_experiment_is_valid_and_documented(path):
    assert all(len(part.build_configs(path)) > 1 for part in reproduction.load_experiment(path).values())
    assert f"`{path.stem}" in (CONFIG_DIRECTORY.parent / "docs/reproduction.md").read_text(encoding="utf-8")


def test_experiment_runs_each_part(run_cli):
    Path("knn.yaml").write_text("model: last-item-knn\nneighbours: 3")
    Path("e.yaml").write_text("""
data: log.csv
items: 50
splitting: {method: users, predict: last}
settings: {neighbours: 5, shrinkage: 1}
entrants: {base: {model: popularity}, knn: {config: knn.yaml, shrinkage: 2}}
parts: {short: {windows: {length: 2}}, long: {windows: {length: 4}}, absent: {data: other.csv}}
""")
    output = run_cli("reproduce e.yaml --data . --out r --json")
    assert [part["data"]["history_length"]["max"] for part in output.values()] == [2, 4]
    assert output["e: long"]["data"]["items"] <= 50 and "absent: skipped" in run_cli.err
    assert output["e: long"]["results"][0]["options"].items() >= {"neighbours": 5, "shrinkage": 2}.items()
    assert Path("r/e/plot.svg").read_text().count(">knn<") == 2
    Path("e.yaml").write_text("data: log.csv\nentrants: {a: {model: ease}}\nsplitting: {metod: last}")
    with pytest.raises(InputError, match="Did you mean 'method'"):
        reproduction.load_experiment(Path("e.yaml"))


def test_compare_rejects_other_data_and_retrains_deleted_models(run_cli, trained_models):
    run_cli(f"{COMPARE} popularity")
    assert "other data" in run_cli(f"{COMPARE} popularity --split random", status=2)
    shutil.rmtree("c/models")
    run_cli(f"{COMPARE} popularity")
    assert trained_models == ["popularity"] * 2
    (result,) = run_cli(f"{COMPARE} ensemble --set members=ease/item-knn --set ease.l2=3")["results"]
    assert result["options"]["members"][0].items() >= {"model": "ease", "l2": 3}.items()


def test_searched_choices_are_exact_and_drop_inapplicable_options(run_cli):
    output = run_cli("tune log.csv --model item-knn --search similarity=cosine,bm25 --trials 8 --json")
    assert output["trials"] == {"complete": 8}
    run_cli("tune log.csv --model ease --search l2=1234,5678 --trials 4")
    assert set(re.findall(r"\bl2=(\d+)", run_cli.err)) == {"1234", "5678"}


def test_config_tuned_for_ratings_trains_on_ratings(run_cli):
    Path("rated.csv").write_text(RATINGS_CSV)
    tuned = run_cli("tune rated.csv --predict rating --model item-knn --trials 3 --out t --json")
    result = run_cli("train rated.csv --config t --json")
    assert (result["metric"], result["best_score"]) == ("rmse", tuned["best"])


def test_every_command_derives_split_task_and_seed_from_settings(run_cli, monkeypatch):
    Path("rated.csv").write_text(RATINGS_CSV)
    settings = "rated.csv --set feedback=ratings,seed=3 --epochs 1 --json"
    train_output = run_cli(f"train {settings} --model item-knn")
    tuned = run_cli(f"tune {settings} --model item-knn --trials 1")
    assert (tuned["metric"], tuned["default"]) == ("rmse", train_output["best_score"])
    monkeypatch.setattr(comparison, "list_applicable_models", lambda train: ["item-knn"])
    for models in ("", "--models item-knn"):
        assert run_cli(f"compare {settings} {models}")["results"][0]["test"] == train_output["test"]


def test_experiment_reads_its_test_file_like_train(run_cli):
    Path("data").mkdir()
    Path("data/train.csv").write_text(
        format_csv({user: items[:-1] for user, items in make_cyclic_histories().items()})
    )
    Path("data/test.csv").write_text(
        "user,item,time\n"
        + "".join(f"{user},{items[-1]},1800000000\n" for user, items in make_cyclic_histories().items())
    )
    Path("data/items.csv").write_text("item,ring\n" + "".join(f"{x},{x // 12}\n" for x in range(60)))
    Path("e.yaml").write_text("""
data: train.csv
reading: {item_features: items.csv, min_user_events: 2}
splitting: {test: test.csv}
entrants: {a: {model: popularity}}
""")
    (result,) = run_cli("reproduce e.yaml --data data --out r --json")["e: e"]["results"]
    train_output = run_cli(
        "train data/train.csv --test data/test.csv --min-user-events 2 --model popularity --json"
    )
    assert result["test"].items() > train_output["test"].items()
