import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import CONFIG_DIRECTORY, assert_trees_equal, format_csv, make_cyclic_histories, make_rating_data

import jaxrec
from jaxrec.cli import compilation_cache

SMALL_FLAGS = ["--set", "dim=16,length=16,look_ahead=0", "--set", "batch_size=8,learning_rate=2e-2"]


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained_models():
    """The directory and the JSON result of each training run, by its flags."""
    return {}


@pytest.fixture
def train_once(run_cli, trained_models, tmp_path_factory):
    """A function that trains on `log.csv` once per module, copies the model to `model`, and returns the result."""

    def train_once(*flags):
        if flags not in trained_models:
            directory = tmp_path_factory.mktemp("model")
            trained_models[flags] = directory, run_cli("train log.csv --json --out", directory, *flags)
        directory, result = trained_models[flags]
        shutil.copytree(directory, "model")
        return result

    return train_once


def test_train_evaluate_and_recommend(run_cli, train_once):
    result = train_once("--epochs", 15, *SMALL_FLAGS)
    assert result["model"] == "nextitnet"
    assert result["test"]["recall@10"] > 0.9 > 0.5 > result["popularity"]["recall@10"]
    assert result["protocol"].items() >= {"split": "last", "seen": "remove", "queries": 150}.items()
    assert min(result["train_seconds"], result["targets_per_second"]) > 0

    evaluated = run_cli("evaluate model log.csv --json")
    assert (evaluated["test"], evaluated["protocol"]) == (result["test"], result["protocol"])
    top = run_cli("recommend model --history 13,14,15 -k 3 --json")
    assert (len(top), top[0]["item"], top[0]["source"]) == (3, "16", "nextitnet")
    history = make_cyclic_histories()["u0"]
    times = ",".join(str(1_700_000_000 + index) for index in range(len(history)))
    assert run_cli("recommend model --user u0 --json") == run_cli(
        f"recommend model --json --history-times {times} --history", ",".join(history)
    )


def test_inspect_reports_statistics_and_columns(run_cli):
    stats = run_cli("inspect log.csv --json")
    assert (stats["users"], stats["items"], stats["events"]) == (
        150,
        60,
        sum(map(len, make_cyclic_histories().values())),
    )
    assert "user: user, item: item, time: time" in run_cli("inspect log.csv")
    assert run_cli("inspect log.csv --min-user-events 10 --json")["history_length"]["min"] == 10
    assert run_cli("inspect log.csv --session-gap 0.5 --json")["users"] == stats["events"]


def test_models_lists_registry_and_options(run_cli):
    assert [model["name"] for model in run_cli("models --json")] == list(jaxrec.MODELS)
    assert "dilations" in run_cli("models nextitnet")


@pytest.mark.parametrize("flags", ["", "--markdown"])
def test_models_shows_when_a_conditional_option_applies(run_cli, flags):
    (line,) = (
        line
        for line in run_cli(f"models ials {flags}").splitlines()
        if line.lstrip("|` ").startswith("cg_steps")
    )
    assert "Applies only when solver" in line


def test_train_prints_baseline_and_protocol_and_creates_output_directory(run_cli):
    out = run_cli("train log.csv --order none --epochs 10 --metrics map,auc")
    assert [line.split()[0] for line in out.splitlines()[1:4]] == ["test", "fbgd", "popularity"]
    assert "split random, predict set, seen remove" in out
    (directory,) = Path("runs").iterdir()
    assert f"Saved the model to {directory}" in run_cli.err
    assert (
        out.splitlines()[2].split()
        == run_cli(f"evaluate {directory} log.csv --metrics map,auc").splitlines()[1].split()
    )


def test_evaluate_reproduces_test_file_metrics_after_refit(run_cli):
    Path("train.csv").write_text(
        format_csv({user: history[:-1] for user, history in make_cyclic_histories().items()})
    )
    Path("test.txt").write_text(
        "".join(f"{user} {history[-1]}\n" for user, history in make_cyclic_histories().items())
    )
    result = run_cli(
        "train train.csv --test test.txt --order file --model popularity --refit --out model --json"
    )
    assert result["protocol"].items() >= {"split": "given", "queries": 150}.items()
    assert (
        jaxrec.load("model").contents.item_counts.sum()
        == sum(map(len, make_cyclic_histories().values())) - 150
    )
    assert (
        run_cli("evaluate model test.txt --json")["test"]
        == run_cli("evaluate model train.csv --json")["test"]
        == result["test"]
    )


def test_evaluate_reproduces_split_with_filters_and_another_separator(run_cli):
    result = run_cli(
        "train log.csv --model popularity --min-user-events 8 --split users --seed 3 --out model --json"
    )
    Path("copy.tsv").write_text(Path("log.csv").read_text().replace(",", "\t"))
    assert run_cli("evaluate model copy.tsv --json")["protocol"] == result["protocol"]
    assert "would test it on training events" in run_cli("evaluate model log.csv --split last", status=2)


def test_evaluate_on_extended_file_uses_only_new_events(run_cli):
    assert run_cli("train log.csv --model popularity --split none --out model --json")["test"] is None
    assert "nothing to test" in run_cli("evaluate model log.csv", status=2)
    Path("longer.csv").write_text(
        Path("log.csv").read_text() + "u0,59,1800000000\nu0,58,1800000001\nu1,0,1800000002\n"
    )
    assert run_cli("evaluate model longer.csv --json")["protocol"]["targets"] == 3
    assert run_cli("evaluate model longer.csv --split last --json")["protocol"]["targets"] == 2


def test_filtered_events_are_not_evaluated_as_new(run_cli):
    run_cli("train log.csv --model popularity --min-user-events 9 --out model")
    user = max(make_cyclic_histories(), key=lambda user: len(make_cyclic_histories()[user]))
    Path("longer.csv").write_text(Path("log.csv").read_text() + f"{user},0,1800000000\n")
    assert run_cli("evaluate model longer.csv --json")["protocol"]["targets"] == 1


def test_new_run_deletes_stale_checkpoint(run_cli):
    for flags in ("--refit", "--seed 1", "--seed 1 --resume --refit"):
        result = run_cli(f"train log.csv --model popularity --out model --json {flags}")
    assert (result["resumed_at"], result["refit"]["resumed_at"]) == (1, 0)


@pytest.mark.parametrize("text", ["12,25,31\n14,15\n6\n7\n", "1,2,3\n4\n", "new,other\n1,2\n3,4\n", "5\n6\n"])
def test_every_line_of_queries_file_has_a_result(run_cli, train_once, text):
    train_once("--model", "popularity")
    Path("queries.txt").write_text(text)
    command = "recommend model --queries queries.txt -k 99 --json"
    if text.startswith("new"):  # The first line could be a header.
        assert "--format item-lines" in run_cli(command, status=2)
        command += " --format item-lines"
    for line, result in zip(text.split(), run_cli(command), strict=True):
        excluded = {str(item) for item in range(60)} - {entry["item"] for entry in result["items"]}
        assert excluded == set(line.split(",")) - {"new", "other"}


def test_resume_matches_uninterrupted_run(run_cli):
    for epochs, out in ((2, "a"), (4, "a"), (4, "b")):
        result = run_cli(f"train log.csv --epochs {epochs} --out {out} --resume --json", *SMALL_FLAGS)
        assert result["resumed_at"] == (2 if (epochs, out) == (4, "a") else 0)
    assert_trees_equal(jaxrec.load("a").params, jaxrec.load("b").params)


def test_recommend_for_queries_file_and_all_users(run_cli):
    run_cli("train log.csv --model fbgd --epochs 10 --out model")
    Path("queries.txt").write_text("13,14,15\nnovel,unknown,other\n")
    results = run_cli("recommend model --queries queries.txt -k 2 --json")
    assert [(result["query"], result["items"][0]["source"]) for result in results] == [
        ("1", "fbgd"),
        ("2", "popularity"),
    ]
    assert "unknown: 3, such as novel" in run_cli.err
    run_cli("recommend model --all-users -k 2 --out top.csv")
    rows = list(csv.DictReader(Path("top.csv").read_text().splitlines()))
    assert len(rows) == 300
    assert [row["item"] for row in rows if row["query"] == "u7"] == [
        e["item"] for e in run_cli("recommend model --user u7 -k 2 --json")
    ]


def test_terminal_output_escapes_ids(run_cli):
    Path("special.csv").write_text('user,item\nu,[red]x\nu,\x1b[2J\nv,"a,b"\n')
    run_cli("train special.csv --model popularity --split none --out model")
    out = run_cli('recommend model --history "a,b"')
    assert "[red]x" in out
    assert "\x1b" not in out
    assert "a,b" not in out


def test_set_overrides_config_file(run_cli):
    options = run_cli(
        "train log.csv --epochs 1 --json --config", CONFIG_DIRECTORY / "quick.yaml", *SMALL_FLAGS
    )["options"]
    assert (options["dim"], options["averaging"]) == (16, 0.99)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train absent.csv", "No such file"),
        ("train bad.csv", "Line 3, column 'time'"),
        ("train log.csv --model nextit", "Did you mean 'nextitnet'"),
        ("train log.csv --set dilation=2", "Did you mean 'dilations'"),
        ("train log.csv --set dim", "NAME=VALUE"),
        ("train log.csv --set dim=-3", "at least 2"),
        ("train log.csv --epochs 0", "epochs must be"),
        ("train log.csv --seed -1", "seed must be"),
        ("train log.csv --metrics recal@5", "Did you mean 'recall'"),
        ("train log.csv --order none --model nextitnet", "order of events"),
        ("train log.csv --order none --split last", "needs ordered events"),
        ("train log.csv --min-item-events 9999", "No events are left"),
        ("train log.csv --validation log.csv", "Pass --test too"),
        ("train log.csv --config absent.yaml", "Cannot read the config"),
        ("train log.csv --config bad.csv", "name: value"),
        ("train log.csv --model fbgd --resume", "differs in its model"),
        ("train log.csv --model fbgd --set learning_rate=1e30", "diverged"),
        ("recommend model", "exactly one"),
        ("recommend model --history 1 -k 0", "k must be"),
        ("recommend model --all-users --out top.txt", "must end in"),
        ("train log.csv --model fbgd --set learning_rate=1e9", "diverged"),
        ("recommend model --user u0 --out model/model.json", "inside the saved model"),
        ("recommend log.csv --user u0", "not a saved model"),
        ("evaluate model bad.csv", "Line 3"),
    ],
)
def test_invalid_input_prints_one_line_and_preserves_saved_model(run_cli, train_once, command, message):
    Path("bad.csv").write_text("user,item,time\nu,a,1\nu,b,soon\n")
    train_once("--model", "popularity")
    expected_files = read_all_files(".")
    if command.startswith("train"):
        command += " --out model"
    error = run_cli(command, status=2).splitlines()[-1]
    assert error.startswith("Error: ")
    assert message in error
    assert read_all_files(".") == expected_files


def test_train_checks_output_directory_before_training(run_cli):
    assert "not a saved model" in run_cli("train log.csv --out .", status=2)
    assert "targets/s" not in run_cli.err


@pytest.mark.parametrize(
    ("code", "heavy_module"),
    [
        ("main(['--help'])", "numpy"),
        ("main(['inspect', 'log.csv'])", "jax"),
        ("jaxrec.fit(jaxrec.Popularity(), jaxrec.Interactions.from_pairs([1], [2]))", "duckdb"),
    ],
)
def test_heavy_modules_are_imported_lazily(run_cli, code, heavy_module):
    script = "import jaxrec, sys, atexit\nfrom jaxrec.cli import main\n"
    script += f"atexit.register(lambda: print(*sys.modules))\n{code}"
    imported_modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "jaxrec.cli" in imported_modules
    assert heavy_module not in imported_modules


def test_generate_extends_history(run_cli, train_once):
    train_once("--epochs", 15, *SMALL_FLAGS)
    assert [step["item"] for step in run_cli("generate model --history 13,14 -n 3 --json")] == [
        "15",
        "16",
        "17",
    ]
    assert len(run_cli("generate model --user u0 -n 500 --top-k 5 --temperature 2 --repeats --json")) == 500
    assert run_cli("generate model --history 13,novel,14 -n 1").split()[:6] == [
        "step",
        "item",
        "score",
        "source",
        "1",
        "15",
    ]
    assert "unknown: 1, such as novel" in run_cli.err
    assert "--history or --user" in run_cli("generate model", status=2)


def test_grow_deepens_saved_model(run_cli):
    run_cli("train log.csv --epochs 1 --out small", *SMALL_FLAGS)
    options = run_cli("train log.csv --epochs 1 --grow small --set growth=cross,blocks=2 --out deep --json")[
        "options"
    ]
    assert (options["blocks"], options["dim"], options["growth"]) == (4, 16, "cross")
    assert "trained on other events" in run_cli("train log.csv --grow small --split fraction", status=2)
    assert "takes a trained nextitnet" in run_cli("train log.csv --grow small --model sasrec", status=2)


def test_train_accepts_gru4rec_file_and_parameter_string(run_cli):
    Path("clicks.txt").write_text(
        format_csv(make_cyclic_histories())
        .replace("user,item,time", "SessionId,ItemId,Time")
        .replace(",", "\t")
    )
    settings = "loss=bpr-max,layers=16/8,n_sample=8,batch_size=8,n_epochs=2"
    from_config, from_set = (
        run_cli(f"train clicks.txt --json {flags} {settings}")
        for flags in ("--config", "--model gru4rec --set")
    )
    assert (from_config["model"], from_config["epochs"]) == ("gru4rec", 2)
    assert from_config["options"]["layers"] == [16, 8]
    assert from_config["test"] == from_set["test"]


def test_sequence_model_uses_side_information_in_all_commands(run_cli):
    lines = format_csv(make_cyclic_histories()).splitlines()
    Path("log.csv").write_text("\n".join(f"{line},{n % 3 if n else 'hour'}" for n, line in enumerate(lines)))
    Path("items.csv").write_text("item,ring\n" + "".join(f"{item},{item // 12 % 5}\n" for item in range(62)))
    result = run_cli(
        "train log.csv --context hour --item-features items.csv --epochs 2 --out model --json",
        *SMALL_FLAGS,
    )
    assert (result["protocol"]["items"], result["data"]["context"]["features"]) == (62, 3)
    Path("items.csv").rename("moved.csv")
    assert run_cli("evaluate model log.csv --json")["test"] == result["test"]

    Path("queries.csv").write_text("user,item,hour\nq,13,1\nq,14,2\n")
    with_context = run_cli("recommend model --history 13,14 --context hour=1,2 --json")
    assert run_cli("recommend model --queries queries.csv --json")[0]["items"] == with_context
    assert with_context != run_cli("recommend model --history 13,14 --json")
    assert "gru4rec cannot use --context" in run_cli("train log.csv --context hour --model gru4rec", status=2)
    assert "no column 'place'" in run_cli("train log.csv --context place", status=2)


def test_factor_model_uses_features_and_context_in_all_commands(run_cli):
    rows = [
        f"{user},{item},{('day', 'night')[int(item) % 2]}\n"
        for user, history in make_cyclic_histories().items()
        for item in history
    ]
    Path("log.csv").write_text("user,item,when\n" + "".join(rows))
    Path("items.csv").write_text("item,ring\n" + "".join(f"{item},{item // 12}\n" for item in range(60)))
    Path("users.csv").write_text(
        "user,ring\n" + "".join(f"{u},{int(h[0]) // 12}\n" for u, h in make_cyclic_histories().items())
    )
    run_cli(
        "train log.csv --context when --item-features items.csv --user-features users.csv --out model --set dim=16"
    )

    def list_items(command):
        return [int(entry["item"]) for entry in run_cli(f"{command} -k 3 --json")]

    assert {
        (x // 12, x % 2) for x in list_items("recommend model --user-features ring=1 --context when=night")
    } == {(1, 1)}
    Path("new.csv").write_text("item,ring\n70,1\n71,2\n")
    Path("new_users.csv").write_text("user,ring\nann,2\n")
    assert list_items(
        "recommend model --user ann --user-features new_users.csv --item-features new.csv --allow 70,71"
    ) == [71, 70]
    assert len(run_cli("recommend model --all-users --context when=day --json")) == 150
    Path("queries.csv").write_text("user,item,When\nq,13,day\nq,14,night\n")
    expected = run_cli("recommend model --history 13,14 --context when=night --json")
    assert run_cli("recommend model --queries queries.csv --json")[0]["items"] == expected
    Path("later.csv").write_text("user,item,when\nu0,70,day\n")
    reports = (
        run_cli(f"evaluate model later.csv --json {flags}") for flags in ("", "--item-features new.csv")
    )
    assert [report["protocol"]["unknown_targets"] for report in reports] == [1, 0]
    assert {item // 12 for item in list_items("similar model --item 13")} == {1}
    assert "no item 'novel'" in run_cli("similar model novel", status=2)
    assert "ials cannot use --context" in run_cli("train log.csv --context when --model ials", status=2)


def test_train_with_friends_and_coordinates(run_cli):
    Path("friends.csv").write_text("user,friend\nu0,u1\nu1,nobody\n")
    Path("coordinates.csv").write_text(
        "item,lat,lon\n" + "".join(f"{item},{item / 1000},0\n" for item in range(60))
    )
    stats = run_cli("inspect log.csv --friends friends.csv --coordinates coordinates.csv --json")
    assert (stats["friendships"], stats["items_with_coordinates"]) == (1, 60)
    for model, option, path in (
        ("social-bpr", "friends", "friends.csv"),
        ("geobpr", "coordinates", "coordinates.csv"),
    ):
        assert f"Pass --{option}" in run_cli(f"train log.csv --model {model}", status=2)
        assert f"choose one of {model}" in run_cli(f"train log.csv --model bpr --{option} {path}", status=2)
        result = run_cli(f"train log.csv --model {model} --{option} {path} --epochs 30 --out model --json")
        Path(path).unlink()
        assert result["test"]["recall@10"] > 0.9
        assert run_cli("evaluate model log.csv --json")["test"] == result["test"]


@pytest.fixture
def ratings_file(run_cli):
    data = make_rating_data()
    rows = zip(data.histories.compute_row_ids(), data.events, data.values, strict=True)
    Path("ratings.csv").write_text("user,item,rating\n" + "".join(f"{u},{i},{x}\n" for u, i, x in rows))


def test_train_and_predict_ratings(run_cli, ratings_file):
    result = run_cli("train ratings.csv --predict rating --out model --json")
    assert (result["model"], result["protocol"]["split"], list(result["test"])) == (
        "mf",
        "random",
        ["rmse", "mae"],
    )
    assert result["test"]["rmse"] < 0.5 < 0.9 < result["popularity"]["rmse"]
    assert run_cli("evaluate model ratings.csv --json")["test"] == result["test"]

    model = jaxrec.load("model")
    assert run_cli("predict model --user 3 --items 4,novel --json") == [
        {"user": "3", "item": item, "rating": pytest.approx(model.predict(3, item))}
        for item in ("4", "novel")
    ]
    assert "unknown user or item: 1" in run_cli.err
    Path("pairs.csv").write_text("user;item\n7;9\n7;2\n3;4\n")
    rows = list(csv.DictReader(run_cli("predict model --pairs pairs.csv").splitlines()))
    assert [float(row["rating"]) for row in rows] == pytest.approx(model.predict([7, 7, 3], [9, 2, 4]))

    new_user_ratings = {"1": 2, "2": 4, "3": 2}
    (prediction,) = run_cli("predict model --history 1,2,3 --ratings 2,4,2 --items 6 --json")
    assert prediction["rating"] == pytest.approx(model.predict(None, 6, history=new_user_ratings))
    Path("queries.csv").write_text("user,item,rating\nq,1,2\nq,2,4\nq,3,2\n")
    (result,) = run_cli("recommend model --queries queries.csv --json")
    assert result["items"] == run_cli("recommend model --history 1,2,3 --ratings 2,4,2 --json")
    assert [entry["item"] for entry in result["items"]] == model.recommend(new_user_ratings).items


def test_invalid_rating_requests_are_rejected(run_cli, ratings_file):
    assert "--value-column" in run_cli("train log.csv --predict rating", status=2)
    assert "predicts no ratings" in run_cli("train ratings.csv --predict rating --model ials", status=2)
    assert "predicts no ratings" in run_cli(
        "train ratings.csv --predict rating --model ials --split none", status=2
    )
    run_cli("train ratings.csv --model ease --out model")
    assert "predicts no ratings" in run_cli("predict model --user 1 --items 2", status=2)
    assert "2 numbers for the 1 items" in run_cli("recommend model --history 1 --ratings 2,3", status=2)
    assert "Pass --items" in run_cli("predict model --user 1", status=2)


def test_ensemble_from_names_matches_ensemble_from_saved_members(run_cli, ratings_file):
    train = "train ratings.csv --predict rating --json"
    from_names = run_cli(f"{train} --model ensemble --set members=mf,item-knn,mf.dim=2 --out from_names")
    run_cli(f"{train} --model mf --set dim=2 --out mf")
    run_cli(f"{train} --model item-knn --out knn")
    from_members = run_cli(f"{train} --member mf --member knn --out from_members")
    assert (from_members["test"], from_members["options"]) == (from_names["test"], from_names["options"])
    assert run_cli("evaluate from_members ratings.csv --json")["test"] == from_names["test"]
    assert "other events" in run_cli(f"{train} --member mf --member knn --seed 1", status=2)

    refitted = run_cli(f"{train} --member mf --member knn --refit --out from_members")
    assert refitted["options"] == from_names["options"] and refitted["test"] != from_names["test"]
    assert "member" in run_cli(
        "train ratings.csv --predict rating --member knn --member mf --set mode=chain --out from_names"
    )
    assert {entry["source"] for entry in run_cli("recommend from_names --user 3 --json")} == {"item-knn"}
    run_cli("train ratings.csv --model ease --out from_names")


def test_popularity_penalty_applies_to_evaluate_and_recommend(run_cli):
    run_cli("train log.csv --model item-knn --out model")
    unpenalised, penalised = (
        run_cli(f"evaluate model log.csv --metrics novelty@10 --popularity-penalty {x} --json")
        for x in (0, 3)
    )
    assert penalised["test"]["novelty@10"] > unpenalised["test"]["novelty@10"]
    top = run_cli("recommend model --history 1 --popularity-penalty 3 --json")
    assert [entry["item"] for entry in top] == jaxrec.load("model").recommend([1], popularity_penalty=3).items


@pytest.mark.parametrize(("mode", "is_used"), [(None, True), (0o755, False)])
def test_compilation_cache_requires_private_directory_and_evicts_oldest_entries(
    run_cli, tmp_path, monkeypatch, mode, is_used
):
    directory = tmp_path / "cache/compiled"
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(compilation_cache.platformdirs, "user_cache_path", lambda _: directory.parent)
    if mode:
        directory.mkdir(mode, parents=True)
    run_cli("inspect log.csv")
    assert os.environ.get("JAX_COMPILATION_CACHE_DIR") == (str(directory) if is_used else None)

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(compilation_cache, "MAX_ENTRIES", 4)
    for index in range(5):
        (directory / f"{index}-cache").touch()
        os.utime(directory / f"{index}-cache", (9 - index, 9 - index))
    run_cli("inspect log.csv")
    assert sorted(path.name for path in directory.iterdir()) == [
        f"{index}-cache" for index in range(2 if is_used else 5)
    ]


@pytest.mark.parametrize(
    "environment", [{"JAX_NUM_CPU_DEVICES": "4"}, {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}]
)
def test_compilation_cache_is_disabled_for_multiple_cpu_devices(environment, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(compilation_cache.platformdirs, "user_cache_path", lambda _: tmp_path)
    compilation_cache.enable_compilation_cache()
    assert os.environ == environment
