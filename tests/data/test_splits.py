from collections import Counter

import numpy as np
import pytest
from helpers import format_csv, get_histories, list_queries, make_cyclic_histories

import jaxrec
from jaxrec import InputError, Interactions

from_sequences = Interactions.from_sequences


def read_timed(write_file, rows):
    return jaxrec.read(write_file("user,item,time\n" + "".join(f"{u},{i},{t}\n" for u, i, t in rows)))


def create_random_data(write_file, seed, mean_length):
    """Returns data in which each event has a unique item, whose id is the event's time."""
    rng = np.random.default_rng(seed)
    return read_timed(write_file, [(rng.integers(600 // mean_length), time, time) for time in range(600)])


def test_last_split_holds_out_last_two_events():
    split = jaxrec.split(from_sequences({"a": "pqrs", "b": "xy", "c": "z"}), "last")
    assert get_histories(split.train) == {"a": ["p", "q"], "b": ["x"], "c": ["z"]}
    assert list_queries(split.validation) == [("a", ["p", "q"], ["r"])]
    assert list_queries(split.test) == [("a", ["p", "q", "r"], ["s"]), ("b", ["x"], ["y"])]
    assert split.train.items.ids.tolist() == ["p", "q", "x", "z"]


def test_fraction_is_70_10_20_for_each_user():
    split = jaxrec.split(from_sequences({"a": range(10)}), "fraction", predict="set")
    assert list_queries(split.validation) == [("a", list(range(7)), [7])]
    assert list_queries(split.test) == [("a", list(range(8)), [8, 9])]


@pytest.mark.parametrize("mean_length", [3, 20])
@pytest.mark.parametrize("predict", ["next", "set"])
@pytest.mark.parametrize("method", ["last", "time", "fraction", "random", "users"])
def test_no_target_leaks_and_no_event_is_lost(write_file, method, predict, mean_length):
    data = create_random_data(write_file, 0, mean_length)
    split = jaxrec.split(data, method, predict=predict)
    train = set(split.train.items.ids)
    validation, test = (
        {item for *_, targets in list_queries(holdout) for item in targets}
        for holdout in (split.validation, split.test)
    )
    assert validation and test and not (train & validation or train & test or validation & test)
    for holdout in (split.validation, split.test):
        for _, history, targets in list_queries(holdout):
            assert history or method == "random"
            assert not set(history) & set(targets)
            assert method == "random" or max(map(int, history)) < min(map(int, targets))
    assert not any(test & set(history) for _, history, _ in list_queries(split.validation))
    assert len(split.before_test) + split.in_test.sum() == len(data)
    assert len(split.train) > 0.4 * len(data)


def test_time_split_uses_one_global_cutoff(write_file):
    split = jaxrec.split(create_random_data(write_file, 0, 20), "time")
    assert sorted(map(int, split.train.items.ids)) == list(range(480))
    assert sorted(int(targets[0]) for *_, targets in list_queries(split.test)) == list(range(540, 600))


def test_time_split_holds_out_entire_latest_sessions(write_file):
    data = read_timed(
        write_file,
        [(f"s{99 - session}", item, 10 * session + item) for session in range(20) for item in range(3)],
    )
    split = jaxrec.split(data)
    assert split.protocol.split == "time"
    assert list_queries(split.test) == [
        (s, history, [t]) for s in ("s80", "s81") for history, t in ((["0"], "1"), (["0", "1"], "2"))
    ]
    assert {user for user, *_ in list_queries(split.validation)} == {"s82", "s83"}


def test_without_times_the_last_lines_are_the_latest_sessions():
    split = jaxrec.split(from_sequences(dict.fromkeys("zyxwvutsrq", "ab")))
    assert list_queries(split.test) == [("q", ["a"], ["b"])]


def test_default_protocol_is_inferred_from_data():
    def get_default_protocol(data):
        return tuple(vars(jaxrec.split(data).protocol).values())

    assert get_default_protocol(from_sequences(make_cyclic_histories())) == ("last", "next", "remove")
    assert get_default_protocol(from_sequences(["ababab"] * 5)) == ("last", "next", "keep")
    pairs = Interactions.from_pairs([1, 1, 2, 2], [1, 2, 1, 2])
    assert get_default_protocol(pairs) == ("random", "set", "remove")


def test_random_split_keeps_every_user_and_is_seeded():
    pairs = Interactions.from_pairs(np.arange(300) // 3, np.arange(300))
    first, repeated, other = (jaxrec.split(pairs, seed=seed, test_fraction=0.5) for seed in (0, 0, 1))
    assert (len(first.train.users), first.in_test.sum()) == (100, 150)
    assert list_queries(first.test) == list_queries(repeated.test) != list_queries(other.test)


def test_new_user_targets_are_sampled_uniformly_without_order():
    pairs = Interactions.from_pairs(np.arange(5000) // 5, np.arange(5000) % 5)
    target_counts = Counter(
        targets[0] for *_, targets in list_queries(jaxrec.split(pairs, "users", test_fraction=0.5).test)
    )
    assert all(70 < target_counts[item] < 130 for item in range(5))


def test_none_split_trains_on_all_events():
    split = jaxrec.split(from_sequences(make_cyclic_histories()), "none")
    assert (get_histories(split.train), split.validation, split.test) == (make_cyclic_histories(), None, None)


def test_test_file_continues_known_users_and_adds_new_users():
    split = jaxrec.split(
        from_sequences({"a": "pqr", "b": "qrp"}), test=from_sequences({"a": "s", "b": "t", "new": "pq"})
    )
    assert list_queries(split.test) == [
        ("a", list("pqr"), ["s"]),
        ("b", list("qrp"), ["t"]),
        ("new", ["p"], ["q"]),
    ]
    assert list_queries(split.validation) == [("a", ["p", "q"], ["r"]), ("b", ["q", "r"], ["p"])]
    assert (split.test.protocol.split, split.validation.protocol.split) == ("given", "last")


def test_validation_file_is_test_history_but_not_training_data():
    split = jaxrec.split(
        from_sequences({1: "pq"}), validation=from_sequences({"1": "r"}), test=from_sequences({1: "s"})
    )
    assert (get_histories(split.train), list_queries(split.test)) == (
        {1: ["p", "q"]},
        [(1, list("pqr"), ["s"])],
    )


def test_line_numbers_do_not_match_training_users():
    split = jaxrec.split(from_sequences(["pqr", "qrp"]), test=from_sequences(["rq"]))
    assert [query[1:] for query in list_queries(split.test)] == [(["r"], ["q"])]


def test_training_events_repeated_in_a_test_file_are_not_targets(write_file):
    untimed = jaxrec.split(from_sequences({"a": "pqr"}), test=from_sequences({"a": "pqrp"}))
    rows = [("a", "p", 1), ("a", "q", 2), ("a", "r", 3)]
    timed = jaxrec.split(
        read_timed(write_file, rows), test=read_timed(write_file, [*rows[1:], ("a", "p", 4)])
    )
    assert list_queries(untimed.test) == list_queries(timed.test) == [("a", list("pqr"), ["p"])]
    with pytest.raises(InputError, match="nothing to test"):
        jaxrec.split(from_sequences(make_cyclic_histories()), test=from_sequences(make_cyclic_histories()))


def test_extended_untimed_file_is_tested_on_new_events():
    lines = list(make_cyclic_histories().values())
    for extended_lines in ([*lines, ["0", "new"]], [["0", "new"], *lines[::-1]]):
        split = jaxrec.split(from_sequences(lines), test=from_sequences(extended_lines))
        assert [query[1:] for query in list_queries(split.test)] == [(["0"], ["new"])]
    users, items = [1, 1, 1, 2], ["p", "p", "q", "q"]
    split = jaxrec.split(
        Interactions.from_pairs(users, items),
        test=Interactions.from_pairs([*users, 1, 2], [*items, "q", "p"]),
    )
    assert list_queries(split.test) == [(2, ["q"], ["p"])]
    assert split.test.skipped == {"known": 4, "copy": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "last"}, "needs ordered events"),
        ({"predict": "next"}, "needs ordered events"),
        ({"method": "randon"}, "Did you mean 'random'"),
        ({"seen": "drop"}, "keep, remove"),
        ({"test_fraction": 1.0}, "fractions"),
        ({"method": "none", "test_fraction": 0.5}, "takes no fractions"),
        ({"test": "test.csv"}, "test must be Interactions"),
        ({"seed": -1}, "seed"),
    ],
)
def test_invalid_split_arguments_raise(arguments, message):
    with pytest.raises(InputError, match=message):
        jaxrec.split(Interactions.from_pairs([1, 1, 2], [1, 2, 1]), **arguments)


def test_dropping_rare_users_and_items_reaches_a_fixed_point():
    data = from_sequences({"a": "pq", "b": "pq", "c": "qr", "d": "rs"})
    assert get_histories(jaxrec.drop_rare(data, min_user_events=2, min_item_events=2)) == {
        u: ["p", "q"] for u in "ab"
    }
    with pytest.raises(InputError, match="No events are left"):
        jaxrec.drop_rare(data, min_user_events=3)


@pytest.mark.parametrize("gap", [1800, "30m", "0.5h"])
@pytest.mark.parametrize("unit", [1, 1000])
def test_sessions_end_at_longer_pauses(write_file, gap, unit):
    rows = [("a", "p", 0), ("a", "q", 1800), ("a", "r", 3601), ("b", "s", 3602)]
    data = read_timed(write_file, [(user, item, (1_700_000_000 + time) * unit) for user, item, time in rows])
    assert get_histories(jaxrec.cut_sessions(data, gap)) == {
        "a@2023-11-14T22:13:20": ["p", "q"],
        "a@2023-11-14T23:13:21": ["r"],
        "b@2023-11-14T23:13:22": ["s"],
    }


def test_test_file_sessions_do_not_continue_training_sessions(write_file):
    train, test = (
        jaxrec.cut_sessions(read_timed(write_file, [("a", "p", t), ("a", "q", t + 1)]), 60) for t in (0, 999)
    )
    assert [query[1:] for query in list_queries(jaxrec.split(train, test=test).test)] == [(["p"], ["q"])]


def test_windows_do_not_inherit_user_features_or_friends(write_file):
    path = write_file("1 p q r s\n2 s p\n")
    data = jaxrec.read(path, order="file", user_features={1: ["a"], 2: ["a"]}, friends={1: [2]})
    windows = jaxrec.cut_windows(data, 2)
    assert get_histories(windows) == {1: ["p", "q"], 2: ["r", "s"], 3: ["s", "p"]}
    assert (windows.user_features, windows.friends) == (None, None)


def test_sessions_need_times_and_a_duration(write_file):
    with pytest.raises(InputError, match="needs times"):
        jaxrec.cut_sessions(from_sequences(make_cyclic_histories()), 60)
    with pytest.raises(InputError, match="not a duration"):
        jaxrec.read(write_file(format_csv(make_cyclic_histories())), session_gap="soon")
