"""The gaps that a stack reads, in training and in inference."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, create_random_recommender, create_small_model, fit

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.data.columns import MISSING_TIME, EventColumns
from jaxrec.data.queries import Queries
from jaxrec.data.ragged import Ragged
from jaxrec.distributed.devices import Devices

SECOND = 10**9


def make_timed_data(user_count=300):
    """Returns walks on a ring of 20 items, which go forward after a second and backward after a day."""
    rng = np.random.default_rng(0)
    is_forward = rng.random((user_count, 8)) < 0.6
    items = (rng.integers(20, size=(user_count, 1)) + np.where(is_forward, 1, -1).cumsum(axis=1)) % 20
    data = Interactions.from_sequences(items.tolist())
    times = SECOND * (1_700_000_000 + np.where(is_forward, 1, 86400).cumsum(axis=1))
    return replace(data, order="time").with_columns(times=times.ravel())


DATA = make_timed_data()


@pytest.mark.parametrize("train_on", ["all", "last"])
def test_batches_hold_the_gaps_around_each_event(train_on):
    model = create_small_model("nextitnet", use_request_time=True, train_on=train_on, length=5)
    batch = next(model.learner(DATA).batches(jax.random.key(0)))
    gaps_by_step = np.zeros(20)
    gaps_by_step[[1, 19]] = 1, 86400
    is_inner = batch.segment_position[:, 1:] > 0
    expected = np.where(is_inner, gaps_by_step[np.diff(batch.items) % 20], -1)
    np.testing.assert_array_equal(batch.gaps[:, 1:, 0], expected)
    np.testing.assert_array_equal(batch.gaps[:, :-1, 1][is_inner], expected[is_inner])
    assert (batch.gaps[:, 0, 0] == -1).all()


def test_request_time_predicts_the_direction_and_untimed_histories_still_work():
    split = jaxrec.split(DATA, "last", seen="keep")
    model = create_small_model("grurec", use_request_time=True, repeat_head=False, dropout=0, look_ahead=0)
    recommender = fit(model, split.train, epochs=10, devices=jax.devices()[:1])
    assert jaxrec.evaluate(recommender, split.test, "hit@1")["hit@1"] > 0.95
    untimed = replace(split.test, interactions=replace(DATA, order="file").with_columns(times=None))
    report = jaxrec.evaluate(recommender, untimed, "hit@1,hit@2")
    assert report["hit@1"] < 0.7
    assert report["hit@2"] > 0.95


def test_target_times_are_read_only_with_use_request_time():
    split = jaxrec.split(DATA, "last", seen="keep")
    recommender = create_random_recommender(create_small_model("grurec"), split.train)
    times = DATA.times + split.test.is_target * 10**6 * SECOND
    delayed = replace(split.test, interactions=DATA.with_columns(times=times))
    assert recommender.model.use_time
    assert jaxrec.evaluate(recommender, delayed, "mrr") == jaxrec.evaluate(recommender, split.test, "mrr")


@pytest.mark.parametrize(
    ("name", "options"),
    [("nextitnet", {"blocks": 1, "repeat_head": False}), ("sasrec", {}), ("gated-scan", {}), ("grurec", {})],
)
def test_batched_encoding_matches_one_pass_over_each_history(name, options):
    recommender = create_random_recommender(create_small_model(name, use_request_time=True, **options), DATA)
    model, params, rng = recommender.model, recommender.params, np.random.default_rng(0)
    items, times = rng.integers(0, 20, 90).astype(np.int32), (SECOND * 5 ** rng.integers(8, size=90)).cumsum()
    # Prefixes share one pass, unless a request's time differs from that of the next event.
    stops = np.array([1, 2, 3, 3, 4, 30, 31, 32, 33, 80])
    request_times = times[stops] + SECOND * np.array([0, 0, 9, 0, 0, 0, 99, 0, 0, 7])
    request_times[7] = times[20] = MISSING_TIME
    queries = Queries(
        0 * stops - 1, Ragged(items, 0 * stops, stops), EventColumns(times=times), request_times=request_times
    )

    padded_items, gaps = np.full((len(stops), 80), -1), np.full((len(stops), 80), np.nan, np.float32)
    for row, (stop, request_time) in enumerate(zip(stops, request_times, strict=True)):
        row_times = np.append(times[:stop], request_time).view("datetime64[ns]")
        padded_items[row, -stop:], gaps[row, -stop:] = (
            items[:stop],
            np.diff(row_times) / np.timedelta64(1, "s"),
        )
    expected = jax.jit(model.encode_padded)(params, padded_items, queries.users, gaps)
    assert_trees_close(model.encode(params, queries, Devices()), expected, 3e-4)


def test_time_options_need_times():
    untimed = Interactions.from_sequences([["a", "b"]])
    assert not jaxrec.SASRec().resolve(untimed).use_time
    for options in ({"use_time": True}, {"use_request_time": True}):
        with pytest.raises(InputError, match="is set to use times, and the data has none"):
            jaxrec.SASRec(**options).resolve(untimed)
    with pytest.raises(InputError, match="requires `use_time=True`"):
        jaxrec.SASRec(use_time=False, use_request_time=True)
