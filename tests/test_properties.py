"""Property-based tests with Hypothesis, and a comparison of the metrics with trec_eval."""

import csv
import math
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import ir_measures
import numpy as np
import pandas as pd
import pytest
from helpers import fit
from hypothesis import given, settings, strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

import jaxrec
from jaxrec import Interactions
from jaxrec.data.batching.batch import EventSequences
from jaxrec.data.batching.packed import PackedRows
from jaxrec.data.ragged import Ragged
from jaxrec.data.split_methods import SPLIT_METHODS
from jaxrec.data.targets import find_protocol_copies
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.evaluation.metrics import Hits, parse_metrics

# Even without a database, Hypothesis keeps caches, by default in the working directory.
HYPOTHESIS_DIRECTORY = TemporaryDirectory(prefix="jaxrec-hypothesis-")
set_hypothesis_home_dir(HYPOTHESIS_DIRECTORY.name)


def create_settings(example_count):
    return settings(max_examples=example_count, derandomize=True, database=None, deadline=None)


@st.composite
def draw_interactions(draw, orders):
    """Draws short and long histories with repeats and ties. Each event's value is its unique number."""
    lengths = draw(st.lists(st.integers(1, 12), min_size=1, max_size=8))
    size, order = sum(lengths), draw(st.sampled_from(orders))
    items, times = (
        np.array(draw(st.lists(st.integers(0, 9), min_size=size, max_size=size))) for _ in range(2)
    )
    users, user_indices = Vocabulary.encode(np.arange(len(lengths)).repeat(lengths))
    items, events = Vocabulary.encode(items)
    return Interactions.from_indices(
        users, items, user_indices, events, order, times=times, values=np.arange(size, dtype=np.float32)
    )


def index_events(interactions):
    """Maps each event's number to its user and item, in event order."""
    pairs = zip(
        interactions.users.ids[interactions.histories.compute_row_ids()],
        interactions.items.ids[interactions.events],
        strict=True,
    )
    return dict(zip(interactions.values.tolist(), pairs, strict=True))


def list_query_events(holdout):
    """Returns each query's user, and the event numbers of its history and of its targets."""
    if holdout is None:
        return []
    interactions, (queries, targets) = holdout.interactions, holdout.build_event_targets()
    results, events = [], index_events(interactions)
    for row, user in enumerate(interactions.users.ids[queries.users]):
        history = replace(queries.histories, values=queries.ratings).get_row(row).tolist()
        history_items = interactions.items.ids[queries.histories.get_row(row)]
        assert history_items.tolist() == [events[x][1] for x in history]
        results.append((user, history, interactions.values[targets.get_row(row)].tolist()))
    return results


@st.composite
def draw_split_arguments(draw, method, predict):
    needs_order = method in ("last", "time", "fraction") or predict in ("next", "last")
    interactions = draw(draw_interactions(["time", "file"] if needs_order else ["time", "file", "none"]))
    copies, _ = find_protocol_copies(interactions, method, predict)  # test_leakage.py covers them.
    interactions = interactions.select(~np.isin(np.arange(len(interactions)), copies))
    fractions = st.none() if method in ("last", "none") else st.none() | st.floats(0.01, 0.49)
    arguments = {"test_fraction": draw(fractions), "validation_fraction": draw(fractions)}
    return interactions, arguments | {"method": method, "predict": predict, "seed": draw(st.integers(0, 9))}


@pytest.mark.parametrize("predict", ["next", "last", "set", "rating"])
@pytest.mark.parametrize("method", SPLIT_METHODS)
@create_settings(25)
@given(data=st.data())
def test_split_partitions_events_without_leakage(method, predict, data):
    interactions, arguments = data.draw(draw_split_arguments(method, predict))
    split = jaxrec.split(interactions, **arguments)
    all_events, before_test, train = map(index_events, (interactions, split.before_test, split.train))
    in_test = set(split.interactions.values[split.in_test].tolist())
    assert index_events(split.interactions) == all_events
    assert list(before_test.items()) == [(x, pair) for x, pair in all_events.items() if x not in in_test]
    assert list(train.items()) == [(x, pair) for x, pair in before_test.items() if x in train]
    assert set(split.train.items.ids) == {item for _, item in train.values()} != set()
    if method in ("last", "fraction", "random"):
        assert set(split.train.users.ids) == set(interactions.users.ids)

    parts = (split.validation, before_test, before_test.keys() - train), (split.test, all_events, in_test)
    for holdout, events, held_out in parts:
        queries = list_query_events(holdout)
        events_by_user = {
            user: [x for x in events if events[x][0] == user] for user in interactions.users.ids
        }
        targets = [x for _, _, query_targets in queries for x in query_targets]
        assert len(set(targets)) == len(targets) and held_out >= set(targets)
        for user, history, query_targets in queries:
            assert set(events_by_user[user]) >= set(query_targets)
            if predict in ("next", "last"):
                assert [*history, *query_targets] == events_by_user[user][: len(history) + 1]
            else:
                assert history == [x for x in events_by_user[user] if x not in query_targets]
        for numbers in events_by_user.values():
            expected_targets = held_out.intersection(
                {"next": numbers[1:], "last": numbers[1:][-1:]}.get(predict, numbers)
            )
            # An entirely held-out user may need some events as a history.
            if predict in ("next", "last") or not held_out >= set(numbers):
                assert expected_targets == set(targets).intersection(numbers)

    # Replace the item of every test event with a unique new item.
    items = interactions.items.union(Vocabulary.from_ids(range(100, 100 + len(interactions))))
    new_items = len(interactions.items) + np.arange(len(interactions))
    changed = replace(
        interactions, items=items, events=np.where(split.in_test, new_items, interactions.events)
    )
    other = jaxrec.split(changed, **arguments)
    assert (other.train.fingerprint, other.protocol) == (split.train.fingerprint, split.protocol)
    assert list_query_events(other.validation) == list_query_events(split.validation)


@create_settings(200)
@given(
    lengths=st.lists(st.integers(0, 20), max_size=15).flatmap(lambda x: st.permutations([2, *x])),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 12), st.integers(1, 3)),
    seed=st.integers(0, 99),
)
def test_packing_makes_every_later_event_a_target_once(lengths, shape, seed):
    # An item index encodes its sequence and its position there.
    sequences = [[100 * row + position for position in range(length)] for row, length in enumerate(lengths)]
    values = np.array([item for sequence in sequences for item in sequence], np.int32)
    rows, length, horizon = shape
    events = EventSequences(Ragged.from_lengths(values, np.array(lengths)), np.arange(len(lengths)))
    source, inputs = PackedRows(events, *shape), []
    blocks = list(source.blocks(np.random.default_rng(seed), 1))
    assert [block.items.shape for block in blocks] == [(1, rows, length)] * source.step_count
    for block in blocks:
        assert (block.targets[block.items < 0] == -1).all()
        for step, row, column in np.argwhere(block.items >= 0):
            index = step, row, column
            user, position = divmod(block.items[index], 100)
            segment_position = min(position, column)
            assert (block.users[index], block.segment_position[index]) == (user, segment_position)
            preceding = block.items[step, row, column - segment_position : column]
            assert preceding.tolist() == sequences[user][position - segment_position : position]
            following = sequences[user][position + 1 :] + [-1] * horizon
            assert block.targets[index].tolist() == following[:horizon]
            inputs.append(block.items[index])
    assert sorted(inputs) == [item for sequence in sequences for item in sequence[:-1]]


ITEM_COUNT = 21  # Above the 16 that k is rounded up to, and not a multiple of the 8 bits of a mask.
ITEM_LISTS = st.lists(st.integers(0, ITEM_COUNT + 2), max_size=2 * ITEM_COUNT)


@cache
def fit_with_ties(name):
    """Fits on so few events that many scores tie."""
    rng = np.random.default_rng(0)
    histories = [[item, *rng.integers(ITEM_COUNT, size=2).tolist()] for item in range(ITEM_COUNT)]
    recommender = fit(jaxrec.MODELS[name](), Interactions.from_sequences(histories))
    return recommender, Counter(item for history in histories for item in history)


@pytest.mark.parametrize("name", ["popularity", "session-popularity", "item-knn", "ease"])
@create_settings(100)
@given(
    history=st.lists(st.integers(0, ITEM_COUNT + 2), max_size=8),
    allow=st.none() | ITEM_LISTS,
    deny=st.none() | ITEM_LISTS,
    seen=st.sampled_from(["keep", "remove"]),
    k=st.integers(1, ITEM_COUNT + 5),
)
def test_recommend_matches_filter_and_sort(name, history, allow, deny, seen, k):
    recommender, counts = fit_with_ties(name)
    full_ranking = recommender.recommend(history, k=ITEM_COUNT, seen="keep")
    scores = (
        counts
        if full_ranking.source == "popularity"
        else dict(zip(full_ranking.items, full_ranking.scores, strict=True))
    )
    candidates = set(range(ITEM_COUNT)).intersection(scores if allow is None else allow)
    candidates -= {*(deny or ()), *(history if seen == "remove" else ())}
    expected = sorted(candidates, key=lambda item: (-scores[item], item))[:k]

    top = recommender.recommend(history, k=k, allow=allow, deny=deny, seen=seen)
    assert (len(scores), top.items) == (ITEM_COUNT, expected)
    assert top.scores == pytest.approx([scores[item] for item in expected])


def compute_reference_metrics(scores, targets, k):
    """Items are indices into `scores`; a target beyond them is not a candidate. Ties count against targets."""
    ranking = sorted(range(len(scores)), key=lambda item: (-scores[item], item in targets))
    ranks = [rank for rank, item in enumerate(ranking[:k], 1) if item in targets]
    others = [score for item, score in enumerate(scores) if item not in targets]
    wins = sum(scores[item] > score for item in targets if item < len(scores) for score in others)
    ideal = range(1, min(len(targets), k) + 1)
    return {
        f"recall@{k}": len(ranks) / len(targets),
        f"precision@{k}": len(ranks) / k,
        f"hit@{k}": float(bool(ranks)),
        f"mrr@{k}": 1 / min(ranks, default=math.inf),
        f"ndcg@{k}": sum(1 / math.log2(1 + r) for r in ranks) / sum(1 / math.log2(1 + r) for r in ideal),
        f"map@{k}": sum(hit_count / rank for hit_count, rank in enumerate(ranks, 1)) / len(targets),
        "auc": wins / (len(targets) * len(others)),
    }


@create_settings(200)
@given(
    # The item 0 is never a target, so that AUC has a pair to count.
    queries=st.lists(
        st.tuples(
            st.lists(st.integers(0, 5), min_size=1, max_size=12), st.sets(st.integers(1, 12), min_size=1)
        ),
        min_size=1,
        max_size=4,
    ),
    k=st.integers(1, 14),
)
def test_metrics_match_reference(queries, k):
    ranks = [
        sum(score >= scores[item] for score in scores) if item < len(scores) else 0
        for scores, targets in queries
        for item in targets
    ]
    sizes = np.array([(len(targets), len(scores)) for scores, targets in queries])
    hits = Hits.from_ranks(np.array(ranks), *sizes.T)
    expected = [compute_reference_metrics(*query, k) for query in queries]
    for name, metric in parse_metrics(expected[0]).items():
        assert metric(hits).tolist() == pytest.approx([values[name] for values in expected]), name


TREC_NAMES = {"recall": "R", "precision": "P", "hit": "Success", "mrr": "RR", "ndcg": "nDCG", "map": "AP"}


@pytest.mark.parametrize("seen", ["keep", "remove"])
@pytest.mark.parametrize(("method", "predict"), [("last", "next"), ("fraction", "set")])
def test_evaluate_matches_trec_eval(method, predict, seen):
    rng = np.random.default_rng(0)
    histories = [((user + rng.geometric(0.15, 20)) % 40).tolist() for user in range(60)]
    histories[0][-1] = 1000  # A target that training never sees.
    split = jaxrec.split(Interactions.from_sequences(histories), method, predict=predict, seen=seen)
    recommender = fit(jaxrec.EASE(), split.train)

    split_index, relevant, ranked = -1 if method == "last" else -4, {}, {}
    lists = recommender.recommend_many([history[:split_index] for history in histories], k=40, seen=seen)
    for user, (history, top) in enumerate(zip(histories, lists, strict=True)):
        assert len(set(top.scores)) == len(top), "trec_eval has another rule for ties"
        relevant[str(user)] = {str(item): 1 for item in history[split_index:]}
        ranked[str(user)] = dict(zip(map(str, top.items), top.scores, strict=True))
    names = {f"{name}@{k}": f"{trec_name}@{k}" for name, trec_name in TREC_NAMES.items() for k in (1, 3, 10)}
    names |= {name: TREC_NAMES[name] for name in ("mrr", "ndcg", "map")}
    measures = {name: ir_measures.parse_measure(trec_name) for name, trec_name in names.items()}
    expected = ir_measures.calc_aggregate(measures.values(), relevant, ranked)

    report = jaxrec.evaluate(recommender, split.test, list(names))
    assert dict(report) == pytest.approx({name: expected[trec_name] for name, trec_name in measures.items()})
    assert report["recall@10"] > 0.1 and report.protocol["unknown_targets"] == 1


AMBIGUOUS_IDS = [
    "007",
    "7",
    "7.0",
    "0",
    "-0",
    "NA",
    "null",
    "nan",
    "1e5",
    "True",
    "=1+1",
    "a,b",
    'a"b',
    "#1",
    "x y",
]
# Spaces around a field are stripped in text, and a line break there is parsed as an unclosed quote.
TEXT_IDS = st.sampled_from(AMBIGUOUS_IDS) | st.text(
    st.characters(exclude_categories=["Cc", "Cs", "Zl", "Zp"]), min_size=1, max_size=6
).filter(lambda raw_id: raw_id == raw_id.strip())
INTEGER_IDS = st.sampled_from([0, -1, 2**31, 2**53, 2**53 + 1, 2**63 - 1]) | st.integers(-(2**63), 2**63 - 1)


@pytest.mark.parametrize("source", ["csv", "frame"])
@pytest.mark.parametrize("ids", [TEXT_IDS, INTEGER_IDS], ids=["text", "integers"])
@create_settings(15)
@given(data=st.data())
def test_ids_round_trip_through_saved_model(source, ids, data):
    users, items = (data.draw(st.lists(ids, min_size=4, max_size=4, unique=True)) for _ in range(2))
    # The first user has the first item, the second the first two, and so on.
    rows = [(user, item) for count, user in enumerate(users, 1) for item in items[:count]]
    with TemporaryDirectory() as directory:
        table = pd.DataFrame(rows, columns=["user_id", "item_id"])
        if source == "csv":
            with (table := Path(directory, "log.csv")).open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("user_id", "item_id"), *rows])
            users, items = list(map(str, users)), list(map(str, items))
        fit(jaxrec.Popularity(), jaxrec.read(table)).save(Path(directory, "model"))
        recommender = jaxrec.load(Path(directory, "model"))
        assert set(recommender.users.ids) == set(users)
        for count, user in enumerate(users, 1):
            assert recommender.recommend(user=user).items == items[count:]
            assert recommender.recommend(items[:count]).items == items[count:]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize(("minimum", "step"), [(0, 1), (3, 2), (0, 7), (-2, 1)])
def test_integer_ids_are_indexed_like_their_text(dtype, minimum, step):
    ids = (minimum + step * np.random.default_rng(0).integers(0, 15, 40)).astype(dtype)
    expected = sorted(set(ids.tolist()), key=lambda raw_id: (len(str(raw_id)), str(raw_id)))
    vocabulary, indices = Vocabulary.encode(ids)
    interactions = jaxrec.read(pd.DataFrame({"user": 1, "item": ids}), order="file")
    assert vocabulary.ids.tolist() == interactions.items.ids.tolist() == expected
    assert vocabulary.ids[indices].tolist() == ids.tolist()
    assert interactions.items.ids[interactions.events].tolist() == ids.tolist()
