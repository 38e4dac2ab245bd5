"""Option declarations: help texts, and the rejection of options that would have no effect."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import pytest
from helpers import assert_trees_equal, fit, format_csv, make_cyclic_histories, make_rating_data

import jaxrec
from jaxrec import BPR, Ensemble, InputError, Interactions, ItemKNN
from jaxrec.experiments.search_space import build_default_space
from jaxrec.models.options import (
    find_inapplicable_options,
    get_conditions,
    get_option_fields,
    validate_option,
)

SEQUENCES, RATINGS = Interactions.from_sequences(make_cyclic_histories()), make_rating_data()
OPTIONS = [(cls, field) for cls in jaxrec.MODELS.values() for field in get_option_fields(cls).values()]
for_each_condition = pytest.mark.parametrize(
    ("model_class", "name", "condition"),
    [
        pytest.param(cls, field.name, condition, id=f"{cls.name}-{field.name}-{condition.name}")
        for cls, field in OPTIONS
        for condition in get_conditions(field)
    ],
)


def list_valid_values(model_class, name):
    """Returns some valid values of an option: its default last, unless that is `AUTO`."""
    field, option_type = get_option_fields(model_class)[name], get_type_hints(model_class)[name]
    is_enumerable = option_type is bool or get_origin(option_type) is Literal
    values = []
    for value in (get_args(option_type) or (False, True)) if is_enumerable else (0.371, 7, 1, 0):
        with suppress(InputError):
            values.append(validate_option(model_class, field, value))
    return [value for value in values if value != field.default] + (
        [] if field.default is None else [field.default]
    )


def get_enabling_options(model_class, name):
    """Returns options under which the option `name` applies."""
    options = {}
    for condition in get_conditions(get_option_fields(model_class)[name]):
        valid_values = [None, *list_valid_values(model_class, condition.name)]
        options |= get_enabling_options(model_class, condition.name)
        options[condition.name] = [value for value in valid_values if condition.is_met(value)][-1]
    return options


def get_disabling_options(model_class, condition):
    """Returns options that violate `condition`."""
    options = {}
    for term in condition.terms:
        value = next(x for x in list_valid_values(model_class, term.name) if not term.is_met(x))
        options |= get_enabling_options(model_class, term.name) | {term.name: value}
    return options


def resolve_model(model_class, options):
    return model_class(**options).resolve(RATINGS if model_class.has_feedback_option else SEQUENCES)


def test_every_option_has_a_descriptive_help_text():
    descriptions = {f"{cls.name}.{field.name}": field.metadata["description"] for cls, field in OPTIONS}
    for name, description in descriptions.items():
        assert len(description.split()) >= 3 and description.endswith("."), name
        assert not description.startswith(("Likewise", "How many", "Of ", "Its ")), name


@for_each_condition
def test_non_default_value_is_rejected_only_if_the_option_does_not_apply(model_class, name, condition):
    value = {name: list_valid_values(model_class, name)[0]}
    model = resolve_model(model_class, get_enabling_options(model_class, name) | value)
    assert getattr(model, name) == value[name]
    with pytest.raises(InputError, match=f"option '{name}' applies only when {condition.name} is"):
        resolve_model(model_class, get_disabling_options(model_class, condition) | value)


@for_each_condition
def test_inapplicable_option_is_reset_on_load_and_not_searched(model_class, name, condition):
    model = resolve_model(model_class, get_disabling_options(model_class, condition))
    assert name in find_inapplicable_options(model_class, model.options)
    assert name not in build_default_space(model)
    assert resolve_model(model_class, model.options) == model
    stored_options = model.options | {name: list_valid_values(model_class, name)[0]}
    assert model_class.from_stored_options(stored_options) == model


def test_config_may_list_the_derived_default_of_an_inapplicable_option():
    static_model = jaxrec.LambdaFM(sampler="static")
    listed = static_model.defaults(SEQUENCES, "remove")["candidates"]
    assert listed is not None
    assert jaxrec.LambdaFM(sampler="static", candidates=listed).resolve(SEQUENCES) == static_model.resolve(
        SEQUENCES
    )


@pytest.mark.parametrize("in_ensemble", [False, True])
def test_saved_model_with_an_inapplicable_option_loads_and_warm_starts(run_cli, in_ensemble):
    model = Ensemble(members=(BPR(dim=4), ItemKNN())) if in_ensemble else BPR(dim=4)
    fitted = fit(model, jaxrec.read("log.csv"), epochs=1)
    vars(fitted.model.submodels[0])["rho"] = 0.37  # Earlier versions accepted it with the uniform sampler.
    fitted.save("model")
    assert '"rho": 0.37' in json.dumps(json.loads(Path("model/model.json").read_text()))

    loaded = jaxrec.load("model")
    assert loaded.model.submodels[0].rho == BPR.rho
    assert_trees_equal(loaded.params, fitted.params)
    assert fit(loaded.model, jaxrec.read("log.csv"), start=loaded, epochs=1).model == loaded.model
    Path("new.csv").write_text(format_csv({"new-user": ["1", "2", "3"]}))
    run_cli("train new.csv --from model --split none --epochs 1")


def test_warm_start_drops_inherited_options_that_no_longer_apply(run_cli):
    run_cli("train log.csv --model bpr --set dim=4,sampler=adaptive,rho=0.37 --epochs 1 --out model")
    Path("new.csv").write_text(format_csv({"new-user": ["1", "2", "3"]}))
    command = "train new.csv --from model --split none --epochs 1 --json --set sampler=uniform"
    assert run_cli(command)["options"]["rho"] == BPR.rho
    assert "applies only when" in run_cli(f"{command},rho=0.37", status=2)


def test_compare_sets_a_shared_option_only_where_it_applies(run_cli):
    command = "compare log.csv --models item-knn,user-knn --json --set item-knn.similarity=bm25 --set k1=3"
    k1_by_label = {result["label"]: result["options"]["k1"] for result in run_cli(command)["results"]}
    assert k1_by_label == {"item-knn": 3, "user-knn": jaxrec.UserKNN.k1}


def test_tune_samples_an_option_only_where_it_applies(run_cli):
    command = "tune log.csv --model item-knn --trials 8 --json --search k1=1..3"
    assert "applies only when similarity" in run_cli(command, status=2)
    assert run_cli(f"{command} --search similarity=cosine,bm25 --out study")["trials"] == {"complete": 8}
    trial_lines = [line for line in run_cli.err.splitlines() if line.startswith("Trial")]
    assert {("bm25" in line, "k1=" in line) for line in trial_lines} == {(True, True), (False, False)}
    run_cli("train log.csv --config study")
