"""The training loop, driven by a model whose validation scores are scripted."""

import signal
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import create_small_model, fit, make_cyclic_histories

import jaxrec
from jaxrec import InputError, Interactions, Popularity
from jaxrec.models.base import Schedule
from jaxrec.training.learner import EpochStats, Learner

TARGET_RANKS = [4, 3, 1, 2, 2, 5, 1, 6]  # The rank of the validation target after each epoch.
interrupted_epochs = []


class ScriptedLearner(Learner):
    def init(self, key):
        return np.int32(0)

    def epoch(self, state, key, progress=None):
        if state + 1 in interrupted_epochs:
            signal.raise_signal(signal.SIGINT)
        return state + 1, EpochStats(np.float32(1), 10)

    def params(self, state):
        return {
            "counts": np.float32([7.5 - TARGET_RANKS[state - 1], 6, 5, 4, 3, 2, 1]),
            "epoch": np.int32(state),
        }


@dataclass(frozen=True, kw_only=True)
class ScriptedModel(Popularity):
    schedule = Schedule(epochs=4, max_epochs=8, patience=3)

    def build_learner(self, train, devices):
        return ScriptedLearner()


@pytest.fixture
def split():
    return jaxrec.split(Interactions.from_sequences({"u": [0, 1, 2, 3, 4, 5, 6, 0, 0]}), "last", seen="keep")


def test_early_stopping_keeps_the_best_epoch(split):
    recommender = fit(ScriptedModel(), split.train, validation=split.validation, metric="mrr")
    assert [entry["validation"] for entry in recommender.record["curve"]] == pytest.approx(
        [1 / rank for rank in TARGET_RANKS[:6]]
    )
    assert (recommender.params["epoch"], recommender.record["best_epoch"]) == (3, 3)
    assert fit(ScriptedModel(), split.train, validation=split.validation, patience=1).record["epochs"] == 4


def test_without_validation_the_last_epoch_is_kept(split):
    assert fit(ScriptedModel(), split.train).params["epoch"] == 4


def test_resume_after_interrupt_keeps_completed_epochs(split, tmp_path, monkeypatch):
    arguments = {"validation": split.validation, "checkpoint": tmp_path / "state", "resume": True}
    monkeypatch.setitem(globals(), "interrupted_epochs", [4])
    with pytest.raises(KeyboardInterrupt):
        fit(ScriptedModel(), split.train, **arguments)
    interrupted_epochs.clear()
    resumed = fit(ScriptedModel(), split.train, **arguments)
    assert (resumed.record["resumed_at"], resumed.record["epochs"], resumed.params["epoch"]) == (4, 6, 3)


def test_resuming_a_different_run_is_rejected(tmp_path):
    train = Interactions.from_sequences(make_cyclic_histories())
    arguments = {"checkpoint": tmp_path / "state", "resume": True}
    fit(create_small_model("fbgd"), train, epochs=3, **arguments)
    for model, data, overrides, message in [
        (create_small_model("fbgd", dim=4), train, {}, r"option dim \(16, not 4\)"),
        (
            create_small_model("fbgd"),
            Interactions.from_sequences(make_cyclic_histories(seed=1)),
            {},
            "training data",
        ),
        (create_small_model("fbgd"), train, {"seed": 1}, "seed"),
        (create_small_model("fbgd"), train, {"epochs": 2}, "at epoch 3"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(model, data, **arguments, **overrides)


def test_checkpoint_does_not_overwrite_an_unrelated_directory(split, tmp_path):
    (tmp_path / "arrays").write_text("user data")
    with pytest.raises(InputError, match="other than a checkpoint"):
        fit(ScriptedModel(), split.train, checkpoint=tmp_path)
    assert (tmp_path / "arrays").read_text() == "user data"


@pytest.mark.parametrize("name", ["nextitnet", "fbgd"])
def test_divergence_error_names_the_option_to_lower(name):
    with pytest.raises(InputError, match=r"diverged.*learning_rate"):
        fit(
            create_small_model(name, learning_rate=1e30),
            Interactions.from_sequences(make_cyclic_histories()),
            epochs=5,
        )


@pytest.mark.parametrize("arguments", [{"epochs": 0}, {"patience": -1}, {"seed": 2**40}, {"epochs": 1.5}])
def test_invalid_integer_arguments_are_rejected(split, arguments):
    with pytest.raises(InputError, match=f"{next(iter(arguments))} must be an integer"):
        fit(ScriptedModel(), split.train, **arguments)


def test_progress_is_written_to_stderr(split, capsys):
    jaxrec.fit(ScriptedModel(), split.train, validation=split.validation)
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert "epoch   3/8  loss 1.0000" in stderr
    assert "targets/s  validation ndcg@10 1.0000 *" in stderr


def test_record_separates_compile_time_and_excludes_padding_from_targets():
    record = fit(
        create_small_model("nextitnet", dim=10),
        Interactions.from_sequences(make_cyclic_histories()),
        epochs=1,
    ).record
    assert record["compile_seconds"] > 0
    assert record["targets_per_second"] * record["train_seconds"] == pytest.approx(
        sum(map(len, make_cyclic_histories().values())) - 150
    )
