"""What a new process imports and compiles."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, fit

import jaxrec
from jaxrec.engine.timing import Stopwatch
from jaxrec.models.registry import Registry
from jaxrec.models.whole_data import sweeps
from jaxrec.ops.top_k import top_k_numpy_batch

ONE_DEVICE = jax.devices("cpu")[:1]
RNG = np.random.default_rng(0)
TRAIN = jaxrec.Interactions.from_pairs(RNG.integers(0, 70, 900), RNG.zipf(1.3, 900) % 150)
PAIRS_CSV = "user,item\n" + "".join(f"u{user},i{(user + x) % 12}\n" for user in range(20) for x in range(4))

SCRIPT = """
import json, sys
import jaxrec

data = jaxrec.read(sys.argv[1])
recommender = jaxrec.fit(jaxrec.IALS(), data)
assert len(list(recommender.recommend_many(users=data.users.ids, k=3))) == 20
print(json.dumps(list(sys.modules)))
"""


def test_ials_imports_no_neural_network_or_checkpoint_library(write_file):
    command = [sys.executable, "-c", SCRIPT, write_file(PAIRS_CSV)]
    modules = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert "jaxrec.models.whole_data.ials" in modules
    assert not {"flax", "optax", "orbax"} & set(modules)


def test_train_command_imports_only_the_chosen_model(write_file, tmp_path):
    script = "import atexit, sys, jaxrec.cli\natexit.register(lambda: print(*sys.modules))\njaxrec.cli.main()"
    arguments = ["--model", "ials", "--set", "dim=4", "--split", "none", "--out", tmp_path / "model"]
    command = [sys.executable, "-c", script, "train", write_file(PAIRS_CSV), *arguments]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "jaxrec.models.whole_data.ials" in modules
    assert not {"flax", "optax"} & set(modules)


def test_registry_imports_a_class_only_on_lookup():
    registry = Registry({"missing": "no_such_module:Missing", "ials": "jaxrec.models.whole_data.ials:IALS"})
    assert list(registry) == ["missing", "ials"] and "missing" in registry
    assert registry["ials"] is jaxrec.IALS is jaxrec.models.IALS
    registry["missing"] = jaxrec.BPR
    assert list(reversed(registry.values())) == [jaxrec.IALS, jaxrec.BPR]


def test_registry_names_match_class_names():
    assert [model_class.name for model_class in jaxrec.MODELS.values()] == list(jaxrec.MODELS)


@pytest.mark.parametrize("model", [jaxrec.IALS(dim=6), jaxrec.WALS(dim=3, members=2)], ids=lambda x: x.name)
def test_numpy_sweeps_compile_nothing_and_match_xla(model, monkeypatch):
    learner = model.learner(TRAIN, ONE_DEVICE)
    key = jax.random.key(0)
    state = learner.init(key)
    with Stopwatch() as stopwatch:
        learner.params(learner.epoch(state, key)[0])
    assert stopwatch.compilation_count == 0

    actual = fit(model, TRAIN, epochs=3, devices=ONE_DEVICE)
    monkeypatch.setattr(sweeps, "MAX_HOST_SWEEP_SIZE", 0)
    assert type(model.learner(TRAIN, ONE_DEVICE)) is sweeps.SweepLearner
    expected = fit(model, TRAIN, epochs=3, devices=ONE_DEVICE)
    assert_trees_close(actual.params, expected.params, 1e-3)
    assert actual.record["curve"][-1]["loss"] == pytest.approx(expected.record["curve"][-1]["loss"], rel=1e-4)


def test_initial_factors_do_not_depend_on_the_shared_shape(monkeypatch):
    key, pair_counts = jax.random.key(0), [np.arange(3), np.arange(7)]
    actual = sweeps.init_factors(key, pair_counts, 4)
    monkeypatch.setattr(sweeps, "MAX_SHARED_INIT_SIZE", 0)
    assert_trees_close(actual, sweeps.init_factors(key, pair_counts, 4), 0)


def test_numpy_sweeps_resume_exactly_and_warm_start(tmp_path):
    model, arguments = jaxrec.IALS(dim=6), {"devices": ONE_DEVICE, "checkpoint": tmp_path, "resume": True}
    partial = fit(model, TRAIN, epochs=2, **arguments)
    expected = fit(model, TRAIN, epochs=4, devices=ONE_DEVICE)
    resumed = fit(model, TRAIN, epochs=4, **arguments)
    assert resumed.record["resumed_at"] == 2
    np.testing.assert_array_equal(resumed.params["items"], expected.params["items"])
    warm_started = fit(model, TRAIN, epochs=2, start=partial, devices=ONE_DEVICE)
    assert warm_started.record["curve"][0]["loss"] < 1.01 * expected.record["curve"][2]["loss"]


@pytest.mark.parametrize("filters", [{}, {"seen": "keep", "deny": [1, 2]}, {"allow": [1, 2, 3, 50]}], ids=str)
def test_numpy_ranking_compiles_nothing_and_matches_xla(filters):
    on_host = fit(jaxrec.IALS(dim=6), TRAIN, epochs=3, devices=ONE_DEVICE)
    on_devices = jaxrec.Recommender(on_host.model, on_host.params, TRAIN)
    with Stopwatch() as stopwatch:
        results = list(on_host.recommend_many(users=TRAIN.users.ids, k=3, **filters))
    assert stopwatch.compilation_count == 0
    expected_results = on_devices.recommend_many(users=TRAIN.users.ids, k=3, **filters)
    for actual, expected in zip(results, expected_results, strict=True):
        assert actual.items == expected.items
        assert actual.scores == pytest.approx(expected.scores, abs=1e-5)


@pytest.mark.parametrize(("item_count", "k"), [(1, 1), (7, 7), (100, 1), (1000, 5), (1001, 40)])
def test_numpy_top_k_matches_stable_sort(item_count, k):
    rng = np.random.default_rng(0)
    scores = rng.integers(-50, 50, (6, item_count)).astype(np.float32)
    scores[0], scores[1], scores[2, 1:], scores[3, -1] = 0, -np.inf, -np.inf, 99
    expected_items = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best, items = top_k_numpy_batch(scores, k)
    np.testing.assert_array_equal(best, np.take_along_axis(scores, expected_items, axis=1))
    np.testing.assert_array_equal(items[best > -np.inf], expected_items[best > -np.inf])
