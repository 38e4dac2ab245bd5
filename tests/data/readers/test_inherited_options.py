"""With `like=`, only the cleaning options of the reference data may lack their column."""

import json

import numpy as np
import pandas as pd
import pytest

from jaxrec import InputError, read

EVENTS = pd.DataFrame({"user": 1, "item": [1, 2, 3], "rating": [2, 5, 5], "event": ["buy", "buy", "view"]})
PAIRS = EVENTS[["user", "item"]]


@pytest.mark.parametrize(
    ("reference_options", "options", "message"),
    [
        ({}, {"min_value": 4}, "needs a column of values"),
        ({"min_value": 3}, {"min_value": 4}, "needs a column of values"),
        ({"ignore_events": "view"}, {"ignore_events": "view", "min_value": 4}, "needs a column of values"),
        ({}, {"ignore_events": "view"}, "needs a column of event types"),
        ({"min_value": 4}, {"min_value": 4, "ignore_events": "view"}, "needs a column of event types"),
    ],
)
def test_new_option_without_its_column_raises(reference_options, options, message):
    with pytest.raises(InputError, match=message):
        read(PAIRS, like=read(EVENTS, **reference_options).source, **options)


def test_options_are_inherited_through_several_saved_sources():
    options = {"min_value": np.float32(4), "ignore_events": ["view"]}
    data = read(EVENTS, **options)
    for _ in range(2):
        data = read(PAIRS, like=json.loads(json.dumps(data.source)), **options)
        assert len(data) == 3


@pytest.mark.parametrize(
    "command",
    ["evaluate model log.csv", "train log.csv --from model --out updated"],
    ids=["evaluate", "from"],
)
@pytest.mark.parametrize("flag", ["--min-value 4", "--ignore-events view"])
def test_command_rejects_a_new_option_without_its_column(run_cli, command, flag):
    run_cli("train log.csv --model popularity --out model")
    assert "needs a column of" in run_cli(f"{command} {flag}", status=2)
