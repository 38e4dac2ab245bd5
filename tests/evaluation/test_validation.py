"""Validation with device-resident queries, compared with `evaluate`."""

import dataclasses
import gc
import weakref

import jax
import numpy as np
import pytest
from helpers import create_small_model, fit, make_cyclic_histories

import jaxrec
from jaxrec.distributed.devices import Devices
from jaxrec.distributed.hardware import Hardware
from jaxrec.engine.loop import TrainingLoop
from jaxrec.engine.timing import Stopwatch
from jaxrec.evaluation import device_queries, ranking_task
from jaxrec.evaluation.validation import Validator
from jaxrec.layers.gru import GRUStack
from jaxrec.models.sequential import inference
from jaxrec.serving import batch_scorer
from jaxrec.training.gradient import GradientLearner


class Accelerator(Devices):
    hardware = Hardware("gpu")


@pytest.fixture
def resident_queries(monkeypatch):
    """Forces the accelerator path on a CPU, with several batches and chunks. Returns the uploaded queries."""
    instances = []

    def record_upload(*arguments):
        instances.append(device_queries.upload_queries(*arguments))
        return instances[-1]

    monkeypatch.setattr(device_queries, "supports_resident_queries", lambda scorer: True)
    monkeypatch.setattr(ranking_task, "upload_queries", record_upload)
    monkeypatch.setattr(batch_scorer.BatchScorer, "choose_batch_size", lambda self, query_count: 16)
    monkeypatch.setitem(inference.MAX_ENCODING_POSITIONS, "cpu", 64)
    return instances


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        ("nextitnet", "last", {"seen": "remove"}),
        ("sasrec", "users", {"seen": "keep"}),
        ("gru4rec", "fraction", {"predict": "set", "seen": "remove"}),
        ("bpr", "users", {"seen": "remove"}),
    ],
)
def test_resident_queries_give_the_score_of_evaluate(name, method, options, resident_queries):
    split = jaxrec.split(jaxrec.Interactions.from_sequences(make_cyclic_histories()), method, **options)
    validator, scores = Validator(split.validation, "map"), []
    for epochs in (1, 3):
        recommender = fit(create_small_model(name), split.train, epochs=epochs)
        scores.append(validator.compute_score(recommender))
        assert scores[-1] == pytest.approx(jaxrec.evaluate(recommender, split.validation, "map")["map"])
    assert scores[0] != scores[1]
    assert [x is not None for x in resident_queries] == [True]


def test_resident_queries_reject_scores_that_are_not_finite(resident_queries):
    split = jaxrec.split(jaxrec.Interactions.from_sequences(make_cyclic_histories()), "last")
    recommender = fit(create_small_model("bpr"), split.train, epochs=1)
    params = recommender.params | {"items": np.full_like(recommender.params["items"], np.nan)}
    with pytest.raises(jaxrec.InputError, match="NaN or infinite"):
        Validator(split.validation, "ndcg@10").compute_score(recommender.with_contents(params=params))
    assert resident_queries


def test_fit_on_an_accelerator_compiles_ahead_and_validates_as_on_a_cpu():
    split, stopwatches = jaxrec.split(jaxrec.Interactions.from_sequences(make_cyclic_histories()), "last"), []

    def fit_on(devices):
        model = create_small_model("nextitnet", blocks=1)
        record = fit(model, split.train, validation=split.validation, epochs=3, devices=devices).record
        return [entry["validation"] for entry in record["curve"]]

    def count_compilations(function):
        def run_timed(*arguments, **options):
            with Stopwatch() as stopwatch:
                result = function(*arguments, **options)
            stopwatches.append(stopwatch)
            return result

        return run_timed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GradientLearner, "resume_epoch", count_compilations(GradientLearner.resume_epoch))
        patch.setattr(TrainingLoop, "_validate", count_compilations(TrainingLoop._validate))
        actual = fit_on(Accelerator(jax.devices()[:2]))
    assert {stopwatch.compilation_count for stopwatch in stopwatches} == {0}
    assert actual == pytest.approx(fit_on(jax.devices()[:2]), abs=1e-3)


def test_one_long_history_does_not_pad_every_resident_batch(resident_queries, monkeypatch):
    monkeypatch.setattr(device_queries, "MIN_PAIR_BUDGET", 0)
    histories = [np.arange(user, user + 4) for user in range(400)] + [np.arange(2000)]
    split = jaxrec.split(jaxrec.Interactions.from_sequences(histories), "fraction", predict="set")
    recommender = fit(jaxrec.Popularity(), split.train)
    score = Validator(split.validation, "map").compute_score(recommender)
    assert (score, resident_queries) == (jaxrec.evaluate(recommender, split.validation, "map")["map"], [None])


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomEncoding(jaxrec.NextItNet):
    def encode(self, params, queries, devices):
        return np.roll(super().encode(params, queries, devices), 1, axis=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomStack(jaxrec.NextItNet):
    uses_cache = True

    def stack(self, dtype=np.float32):
        return GRUStack((self.dim,))

    def network(self, dtype=np.float32):
        return super().network(dtype)


@pytest.mark.parametrize(
    "model",
    [
        create_small_model("rbm"),
        create_small_model("fbgd"),
        CustomEncoding(dim=8, blocks=1),
        CustomStack(dim=8),
    ],
    ids=lambda model: type(model).__name__,
)
def test_an_accelerator_validates_any_learner_and_subclass_as_evaluate_does(model):
    split = jaxrec.split(jaxrec.Interactions.from_sequences(make_cyclic_histories()), "last")
    devices = Accelerator(jax.devices()[:1])
    recommender = fit(model, split.train, validation=split.validation, epochs=2, devices=devices)
    expected = jaxrec.evaluate(recommender, split.validation)["ndcg@10"]
    assert recommender.record["best_score"] == pytest.approx(expected)


def test_a_prefetched_epoch_does_not_keep_its_learner_alive():
    learner = create_small_model("nextitnet").learner(
        jaxrec.Interactions.from_sequences(make_cyclic_histories())
    )
    learner.prefetch(jax.random.key(0))
    reference = weakref.ref(learner)
    gc.disable()
    try:
        del learner
        assert reference() is None
    finally:
        gc.enable()
