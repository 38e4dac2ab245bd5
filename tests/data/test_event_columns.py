"""A column that the library does not know follows its events through every operation."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxrec
from jaxrec import Interactions
from jaxrec.data.batching.batch import EventSequences
from jaxrec.data.batching.packed import PackedRows
from jaxrec.data.batching.streams import SequenceStreams
from jaxrec.data.batching.windows import Windows
from jaxrec.data.columns import EventColumns, StoredColumns
from jaxrec.data.features import Features
from jaxrec.data.merge import merge
from jaxrec.data.vocabulary import Categorical, Vocabulary


def create_data(seed=0, first_time=0, event_count=300):
    """Returns shuffled events with one custom column of each type. Each column encodes the item id."""
    rng = np.random.default_rng(seed)
    item_ids = rng.integers(1 + 10 * seed, 40 + 10 * seed, event_count)
    users, user_indices = Vocabulary.encode(rng.integers(20, size=event_count))
    items, events = Vocabulary.encode(item_ids)
    weights = sparse.csr_array(np.float32(item_ids[:, None]))
    return Interactions.from_indices(
        users,
        items,
        user_indices,
        events,
        "time",
        times=(first_time + rng.permutation(event_count)) * 10**9,
        price=np.float32(item_ids),
        size=np.float32(np.stack([item_ids, -item_ids], axis=1)),
        brand=Categorical(items, events),
        weight=Features({"weight": "number"}, Vocabulary.from_ids(["weight"]), weights),
    )


def assert_aligned(columns, item_ids):
    assert len(item_ids)
    brand = columns["brand"]
    decoded = columns["price"], -columns["size"][:, 1], brand.names.ids[brand.codes]
    for actual in (*decoded, columns["weight"].matrix.toarray()[:, 0]):
        assert actual.tolist() == item_ids.tolist()


TRANSFORMS = {
    "sort": lambda data: data,
    "split": lambda data: jaxrec.split(data).train,
    "drop_rare": lambda data: jaxrec.drop_rare(data, min_item_events=7),
    "cut_sessions": lambda data: jaxrec.cut_sessions(data, 20),
    "cut_windows": lambda data: jaxrec.cut_windows(data, 4),
    "reorder": lambda data: data.reorder(np.lexsort([data.events, data.histories.compute_row_ids()])),
    "merge": lambda data: merge(data, create_data(seed=1, first_time=150))[0],
    "warm_start": lambda data: jaxrec.split(create_data(seed=1, first_time=300), known=data).train,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_custom_columns_follow_their_events(name):
    data = TRANSFORMS[name](create_data())
    assert_aligned(data.columns, data.items.ids[data.events])


@pytest.mark.parametrize("predict", ["next", "set"])
def test_custom_columns_reach_queries(predict):
    holdout = jaxrec.split(create_data(), predict=predict).test
    queries, items = holdout.build_item_targets()[0][3:9], holdout.interactions.items
    assert_aligned(queries.columns, items.ids[queries.histories.values])
    known_items = items[np.arange(0, len(items), 2)]
    queries = queries.remap_indices(known_items.find(items.ids), None)
    assert_aligned(queries.columns, known_items.ids[queries.histories.values])


BATCH_SOURCES = {
    "packed": lambda events: PackedRows(events, 4, 9),
    "windows": lambda events: Windows.create_sliding(events, 4, 5, 1, True),
    "streams": lambda events: SequenceStreams.create_session_parallel(events, np.arange(20), 4),
}


@pytest.mark.parametrize("name", BATCH_SOURCES)
def test_custom_columns_are_batched_with_padding(name):
    data = create_data()
    source = BATCH_SOURCES[name](EventSequences(data.histories, None, data.columns))
    (batch,) = source.blocks(np.random.default_rng(0), source.step_count)
    assert (batch.items < 0).any()
    expected = np.where(batch.items < 0, 0, data.items.ids[batch.items])
    for actual in (batch.columns["price"], batch.columns["size"][..., 0], batch.columns["weight"][1][..., 0]):
        assert actual.tolist() == expected.tolist()
    np.testing.assert_array_equal(batch.columns["brand"], batch.items)
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(batch))


def test_custom_columns_round_trip_through_files(tmp_path):
    data = create_data()
    arrays, vocabularies, fields = data.columns.to_arrays("history_")
    assert arrays["history_brand"].itemsize == 1
    np.savez(tmp_path / "columns.npz", **arrays)
    ids, fields = json.loads(json.dumps([{key: x.ids.tolist() for key, x in vocabularies.items()}, fields]))
    with np.load(tmp_path / "columns.npz") as file:
        stored = StoredColumns(dict(file), {key: Vocabulary.from_ids(x) for key, x in ids.items()}, fields)
    columns = EventColumns.from_arrays([*data.columns, "absent"], stored, "history_")
    assert list(columns) == list(data.columns)
    assert_aligned(columns, data.items.ids[data.events])
    assert data.with_columns(**columns).fingerprint == data.fingerprint


def test_merge_fills_missing_float_columns_and_drops_other_missing_columns():
    known = create_data().with_columns(weight=None, price=None)
    later = create_data(seed=1, first_time=300).with_columns(size=None, brand=None)
    merged, is_new = merge(known, later)
    assert set(merged.columns) == {"times", "price", "size"}
    np.testing.assert_array_equal(np.isnan(merged.columns["price"]), ~is_new)
    np.testing.assert_array_equal(np.isnan(merged.columns["size"]).all(axis=1), is_new)


@pytest.mark.parametrize("name", ["price", "size", "brand", "weight"])
def test_column_with_wrong_row_count_raises(name):
    data = create_data()
    with pytest.raises(jaxrec.InputError, match=f"'{name}' has 299 rows for 300 events"):
        data.with_columns(**{name: data.columns[name][1:]})


def test_fingerprint_covers_custom_columns():
    data = create_data()
    assert data.with_columns(price=data.columns["price"] + 1).fingerprint != data.fingerprint


def test_fingerprint_of_standard_columns_is_stable():
    """Checkpoints and saved models store fingerprints."""
    columns = {"user": [1, 1, 2], "item": [5, 6, 5], "time": [3, 2, 1], "rating": [1, 2, 3]}
    frame = pd.DataFrame(columns).assign(city=list("aba"), event="view", session=[7, 8, 9])
    data = jaxrec.read(frame, context="city")
    assert set(data.columns) == {"times", "values", "context", "event_types", "sessions"}
    assert data.fingerprint == "300b843d436a1a62c5a07f3830fddc1160776a7ce15d6692bc7ea1c21ede7c83"
