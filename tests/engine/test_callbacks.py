import pytest
from helpers import create_small_model, fit, make_cyclic_histories
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import jaxrec
from jaxrec import Interactions


def test_callbacks_receive_every_epoch_and_can_stop_training(tmp_path):
    split, calls = jaxrec.split(Interactions.from_sequences(make_cyclic_histories())), []

    def stop_at_third_epoch(epoch):
        score = jaxrec.evaluate(epoch.recommender(), split.validation)["ndcg@10"]
        calls.append((epoch.epoch, epoch.validation == score))
        return epoch.epoch == 3

    callbacks = [stop_at_third_epoch, jaxrec.tensorboard(tmp_path)]
    record = fit(
        create_small_model("fmc"), split.train, validation=split.validation, callbacks=callbacks
    ).record
    assert (calls, record["epochs"], record["cut_short"]) == ([(1, True), (2, True), (3, True)], 3, True)
    events = EventAccumulator(str(tmp_path)).Reload().Tensors("fmc/loss")
    logged = [(event.step, make_ndarray(event.tensor_proto).item()) for event in events]
    assert logged == [(entry["epoch"], pytest.approx(entry["loss"])) for entry in record["curve"]]
