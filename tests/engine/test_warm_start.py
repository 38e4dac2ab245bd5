"""Warm-starting from a saved model."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    assert_trees_equal,
    create_small_model,
    fit,
    format_csv,
    get_histories,
    list_queries,
    make_context_data,
    make_cyclic_histories,
    score_all_items,
)

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.models.base import DotProductModel
from jaxrec.training.learner import EpochStats, Learner


@dataclasses.dataclass(frozen=True)
class ConstantLearner(Learner):
    initial_params: dict

    def init(self, key):
        return self.initial_params

    def epoch(self, state, key, progress=None):
        return state, EpochStats(None, 1)

    def params(self, state):
        return state

    def with_initial_params(self, params):
        return ConstantLearner(params)


def fit_custom_model(items, start=None, table_name="items", **attributes):
    """Fits a user-defined model in which an item's row is its id, or 0 if a warm start initialises it."""

    class CustomModel(DotProductModel):
        name = "custom"

        def build_learner(self, train, devices):
            rows = np.float32(train.items.ids)[:, None]
            layers = {"scale": np.ones(1), "network": {"kernel": np.ones((8, 8))}}
            return ConstantLearner(layers | {table_name: rows if start is None else 0 * rows})

        def encode(self, params, queries, devices):
            return np.ones((len(queries), 1), np.float32)

        def item_table(self, params):
            return params[table_name], None

    model = type("CustomModel", (CustomModel,), attributes | {"__module__": __name__})()
    return fit(model, Interactions.from_sequences({"user": items}), start=start)


@pytest.mark.parametrize("table_name", ["items", "embedding", "table", "item_bias"])
@pytest.mark.parametrize("items", [[2, 3, 4], [0, 1, 2, 3, 4]])
def test_table_with_a_conventional_name_is_realigned_without_a_declaration(table_name, items):
    fitted = fit_custom_model(items, fit_custom_model([1, 2, 3], None, table_name), table_name)
    expected = [item if item in (1, 2, 3) else 0 for item in fitted.items.ids]
    np.testing.assert_array_equal(fitted.params[table_name][:, 0], expected)


@pytest.mark.parametrize("items", [[2, 3, 4], [0, 1, 2, 3, 4]])
def test_undeclared_table_is_rejected_if_the_ids_differ(items):
    start = fit_custom_model([1, 2, 3], table_name="vectors")
    with pytest.raises(InputError, match=r"'vectors'.*declare it in CustomModel\.parameter_tables"):
        fit_custom_model(items, start, "vectors")
    assert_trees_equal(fit_custom_model([1, 2, 3], start, "vectors").params, start.params)


def test_declared_parameter_is_realigned_or_copied():
    def get_warm_started_rows(row_kinds):
        arguments = {"table_name": "vectors", "parameter_tables": {"vectors": row_kinds}}
        fitted = fit_custom_model([2, 3, 4], fit_custom_model([1, 2, 3], **arguments), **arguments)
        return fitted.params["vectors"][:, 0].tolist()

    assert get_warm_started_rows(("items",)) == [2, 3, 0]
    assert get_warm_started_rows(()) == [1, 2, 3]


@pytest.mark.parametrize("method", ["last", "time", "random", "users"])
def test_only_newer_events_are_held_out(method):
    old = make_cyclic_histories()
    extended = {user: [*items, "x", "y", "z"] for user, items in old.items()}
    split = jaxrec.split(
        Interactions.from_sequences(extended), method, known=Interactions.from_sequences(old)
    )
    assert len(split.interactions) == sum(map(len, extended.values()))
    assert {
        item
        for holdout in (split.validation, split.test)
        for _, _, targets in list_queries(holdout)
        for item in targets
    } <= set("xyz")


def test_warm_start_from_the_command_line(run_cli):
    run_cli("train log.csv --model ials --set dim=8 --out model")
    rows = "".join(
        f"n{user},{item},{1_800_000_000 + t}\n"
        for user in range(20)
        for t, item in enumerate([13, "x", 14, "y", 15])
    )
    Path("new.csv").write_text("user,item,time\n" + rows)
    Path("extended.csv").write_text(format_csv(make_cyclic_histories()) + rows)
    new_only, extended = (
        run_cli(f"train {name}.csv --from model --epochs 2 --out {name} --json")
        for name in ("new", "extended")
    )
    assert (new_only["options"]["dim"], new_only["data"]["users"], new_only["protocol"]["queries"]) == (
        8,
        170,
        20,
    )
    assert new_only["test"] == extended["test"] == run_cli("evaluate new new.csv --json")["test"]
    assert run_cli("recommend new --history x -k 1 --json")[0]["item"] in ("13", "14")

    assert "knows every event" in run_cli("train log.csv --from model", status=2)
    assert "different shape" in run_cli("train new.csv --from model --set dim=9", status=2)
    assert "is a ials, not a bpr" in run_cli("train new.csv --from model --model bpr", status=2)


def test_validation_on_events_of_the_start_model_is_rejected():
    interactions = Interactions.from_sequences(make_cyclic_histories())
    start, split = fit(jaxrec.ItemKNN(), interactions), jaxrec.split(interactions)
    with pytest.raises(InputError, match="was trained on events that are held out"):
        fit(jaxrec.ItemKNN(), split.train, validation=split.validation, start=start)


@pytest.mark.parametrize("name", ["fbgd", "lambdafm", "fm"])
def test_feature_and_context_vectors_survive_new_ids(name):
    interactions = make_context_data()
    start = fit(create_small_model(name), interactions, epochs=5)
    new_events = jaxrec.read(
        pd.DataFrame({"user": [-1, 3], "item": [-5, 1], "when": ["dawn", "day"]}), context="when"
    )
    train = jaxrec.split(new_events, "none", known=interactions).train
    barely_trained = fit(dataclasses.replace(start.model, learning_rate=1e-9), train, start=start, epochs=1)
    request = {"user": 3, "context": {"when": "night"}}
    # Feature scales depend on the training set, so the scores change slightly.
    known = barely_trained.items.find(start.items.ids[:40])
    np.testing.assert_allclose(
        score_all_items(barely_trained, **request)[known], score_all_items(start, **request)[:40], atol=0.03
    )


def test_known_values_are_kept_unless_newer_values_replace_them():
    known = Interactions.from_pairs([1, 1, 2], [5, 6, 5], values=[1, 2, 3])
    without_values = jaxrec.split(Interactions.from_pairs([3], [5]), "none", known=known).train
    np.testing.assert_array_equal(without_values.values, [1, 2, 3, np.nan])
    with_new_values = Interactions.from_pairs([2, 1, 1, 3], [5, 6, 5, 5], values=[5, np.nan, 4, 1])
    np.testing.assert_array_equal(
        jaxrec.split(with_new_values, "none", known=known).train.values, [4, 2, 5, 1]
    )


def test_warm_start_keeps_filters_and_uses_the_task_of_its_split(run_cli):
    run_cli("train log.csv --model item-knn --min-item-events 15 --out model")
    assert "knows every event" in run_cli("train log.csv --from model", status=2)
    Path("new.csv").write_text(format_csv({f"n{user}": ["1", "2", "rare"] for user in range(9)}))
    result = run_cli("train new.csv --from model --split random --out newer --json")
    assert result["protocol"]["predict"] == "set" and "rare" in jaxrec.load("newer").items


def test_later_files_are_read_with_the_saved_reader_options(run_cli):
    Path("old.csv").write_text("Kunde,item,date\nann,a,02/20/2026\nann,b,03/01/2026\nbob,c,02/21/2026\n")
    Path("new.csv").write_text("session,Kunde,item,date\n1,ann,b,03/01/2026\n1,ann,c,03/02/2026\n")
    run_cli("train old.csv --user-column Kunde --model popularity --split none --out old")
    run_cli("train new.csv --from old --split none --out new")
    assert get_histories(jaxrec.load("new").contents.histories) == {"ann": ["a", "b", "c"], "bob": ["c"]}
    train_result = run_cli(
        "train old.csv --test new.csv --user-column Kunde --model popularity --out both --json"
    )
    assert (
        train_result["protocol"]["targets"]
        == run_cli("evaluate old new.csv --json")["protocol"]["targets"]
        == 1
    )
    assert [row["query"] for row in run_cli("recommend old --queries new.csv --json")] == ["ann"]
