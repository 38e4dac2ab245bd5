"""The cleaning rules that decide which rows of a file become events."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, get_histories

import jaxrec
from jaxrec import InputError

START = 1_700_000_000


def create_noise(user_count=200, length=8, item_count=300):
    rng = np.random.default_rng(0)
    items = np.concatenate([rng.choice(item_count, length, replace=False) for _ in range(user_count)])
    users, steps = np.divmod(np.arange(len(items)), length)
    return pd.DataFrame({"user": users, "item": items, "time": START + 3600 * steps + users})


def create_funnel(*event_types):
    """Returns 20 users, each with one unique item per event type."""
    rows = [(user, f"{name}-{user}", name) for user in range(20) for name in event_types]
    return pd.DataFrame(rows, columns=["user", "item", "event"]).assign(time=START + np.arange(len(rows)))


@pytest.mark.parametrize("send_count", [2, 3])
@pytest.mark.parametrize("options", [{}, {"order": "none"}, {"order": "file"}])
def test_resent_data_equals_original(options, send_count, caplog):
    frame = create_noise()
    data = jaxrec.read(pd.concat([frame] * send_count), **options)
    skipped_count = (send_count - 1) * len(frame)
    assert data.fingerprint == jaxrec.read(frame, **options).fingerprint
    assert data.describe()["skipped"] == {"duplicate": skipped_count}
    assert caplog.messages == [
        f"Skipped {skipped_count:,} of the rows: {skipped_count:,} identical to another row."
    ]


def test_resent_item_lines_equal_original(write_file):
    text = "".join(",".join(map(str, rows.item)) + "\n" for _, rows in create_noise().groupby("user"))
    once, twice = (jaxrec.read(write_file(text * count), format="item-lines") for count in (1, 2))
    assert twice.fingerprint == once.fingerprint


def test_real_repeats_without_times_are_kept():
    frame = create_noise()[["user", "item"]]
    assert len(jaxrec.read(pd.concat([frame, frame[::3]]))) == len(frame) + len(frame[::3])


def test_identical_untimed_ratings_are_deduplicated():
    frame = create_noise()[["user", "item"]].assign(rating=lambda x: np.array([1, 3, 4, 4, 5])[x.item % 5])
    assert jaxrec.read(pd.concat([frame, frame[::3]])).fingerprint == jaxrec.read(frame).fingerprint


def test_simultaneous_rows_keep_the_highest_value_and_then_the_rarest_type():
    rows = [
        *[("a", "view", 1, 0), ("a", "purchase", 1, 0), ("a", "view", 1, 0)],
        *[("b", "view", 0, 1), ("b", "view", 2, 1)],
        ("a", "view", 1, 2),
    ]
    frame = pd.DataFrame(rows, columns=["item", "event", "count", "time"]).assign(user="u")
    data = jaxrec.read(frame, event="event", value="count", time="time")
    assert get_histories(data) == {"u": ["a", "b", "a"]}
    assert data.event_types.names.ids[data.event_types.codes].tolist() == ["purchase", "view", "view"]
    assert data.values.tolist() == [1, 2, 1]
    assert data.source["skipped"] == {"duplicate": 1, "simultaneous": 2}


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize("id_type", [int, str])
def test_ties_sorted_by_item_get_a_seeded_random_order(id_type, ascending, caplog):
    frame = create_noise().assign(time=START).astype({"item": id_type})
    frame = frame.sort_values(["user", "item"], ascending=ascending)
    data = jaxrec.read(frame)
    rows = data.events.reshape(200, 8)
    assert np.mean(rows[:, 1:] > rows[:, :-1]) == pytest.approx(0.5, abs=0.05)
    assert {user: set(row) for user, row in get_histories(data).items()} == dict(
        frame.groupby("user").item.agg(set)
    )
    assert data.fingerprint == jaxrec.read(frame).fingerprint
    assert data.describe().items() >= {"tie_share": 7 / 8, "tie_order": "random"}.items()
    assert "87.5% of the events tie" in caplog.messages[0]


def test_unsorted_ties_keep_file_order_despite_outlier_user():
    frame = create_noise().assign(time=START)
    bot = pd.DataFrame({"user": 999, "item": np.arange(30_000), "time": START})
    data = jaxrec.read(pd.concat([frame, bot]))
    assert get_histories(data)[0] == frame.item[:8].tolist()
    assert data.source["tie_order"] == "file"


@pytest.mark.parametrize(
    "name",
    [
        "refund",
        "Return",
        "remove_from_cart",
        "RemoveFromCart",
        "DISLIKE",
        "\uff52efund",
        "order-cancelled",
        "thumbs down",
        "impression",
    ],
)
def test_negative_event_types_are_not_positives(name):
    data = jaxrec.read(create_funnel("view", "returning_visit", name), event="event")
    assert data.describe()["event_types"] == {"view": 20, "returning_visit": 20}
    assert (data.source["skipped"], data.source["ignored_events"]) == ({"ignored_event": 20}, [name])


@pytest.mark.parametrize(
    ("ignore_events", "expected"),
    [
        ("View", {"cart"}),
        (["view"], {"cart"}),
        ("none", {"view", "cart", "refund"}),
        ("none,view", {"cart", "refund"}),
    ],
)
def test_ignore_events_adds_to_the_defaults_unless_it_has_none(ignore_events, expected):
    data = jaxrec.read(create_funnel("view", "cart", "refund"), event="event", ignore_events=ignore_events)
    assert data.describe()["event_types"].keys() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore_events": "veiw"}, "Did you mean 'view'"),
        ({"ignore_events": "view,cart"}, "Every row is of an ignored event type"),
        ({"ignore_events": "view", "event": "none"}, "needs a column of event types"),
        ({"min_value": 4}, "needs a column of values"),
        ({"min_value": "high"}, "must be a number"),
    ],
)
def test_inapplicable_cleaning_option_raises(options, message):
    with pytest.raises(InputError, match=message):
        jaxrec.read(create_funnel("view", "cart"), **{"event": "event"} | options)


@pytest.mark.parametrize(("column", "value"), [("rating", -1), ("clicked", 0)])
def test_non_positive_rows_are_not_trained_on(column, value, run_cli):
    frame = create_noise(item_count=30).assign(**{column: 1})
    pd.concat([frame, frame[::8].assign(item="BAD", **{column: value})]).to_csv("labels.csv", index=False)
    result = run_cli("train labels.csv --model item-knn --out model --json")
    assert result["data"]["skipped"] == {"non_positive": 200}
    assert "200 with a value of 0 or less" in run_cli.err
    assert "BAD" not in run_cli("recommend model --history 1 -k 100")


def test_min_value_is_inclusive_and_missing_value_is_positive():
    frame = pd.DataFrame({"user": "u", "item": list("abcde"), "rating": [0, 3.5, 4, np.nan, 5]})
    items = [jaxrec.read(frame, min_value=value).items.ids.tolist() for value in (None, 0, 4)]
    assert items == [list("bcde"), list("abcde"), list("cde")]


def test_rating_prediction_keeps_non_positive_rows():
    frame = create_noise(item_count=20).assign(rating=lambda x: x.item % 5 - 2)
    data = jaxrec.drop_rare(jaxrec.read(frame), min_item_events=2)
    assert data.values.min() == 1
    split = jaxrec.split(data, predict="rating")
    assert (len(split.interactions), split.interactions.describe()["skipped"]) == (len(frame), {})
    assert fit(jaxrec.MODELS["popularity"](feedback="ratings"), data).predict(0, 5) < 0


def test_rating_prediction_needs_no_positive():
    data = jaxrec.read(create_noise(item_count=20).assign(rating=lambda x: -(x.item % 3)), min_user_events=5)
    assert len(jaxrec.split(data, predict="rating").interactions) == 1600
    for operation in (jaxrec.split, lambda frame: fit(jaxrec.EASE(), frame)):
        with pytest.raises(InputError, match="No row is a positive"):
            operation(data)


def test_filters_that_leave_no_positive_still_leave_ratings():
    frame = create_noise(item_count=20).assign(rating=lambda x: x.index % 2)
    assert len(jaxrec.split(jaxrec.read(frame, min_user_events=5), predict="rating").interactions) == 1600


def test_simultaneous_rows_with_distinct_contexts_are_kept():
    frame = create_noise(user_count=20)
    tags = pd.concat([frame.assign(artist=name) for name in "abca"])
    assert jaxrec.read(tags, context="artist").source["skipped"] == {"duplicate": len(frame)}
    clicks = pd.concat([frame.assign(event=name) for name in ("click", "watch")])
    assert jaxrec.read(clicks, context="event").source["skipped"] == {"simultaneous": len(frame)}


def test_ties_sorted_by_event_type_and_item_are_shuffled():
    frame = create_noise().assign(time=START, event=lambda x: np.where(x.index % 3, "view", "cart"))
    assert jaxrec.read(frame.sort_values(["user", "event", "item"])).source["tie_order"] == "random"


def test_long_identical_lines_are_deduplicated(write_file):
    lines = [",".join(map(str, rows.item)) + "\n" for _, rows in create_noise().groupby("user")]
    data = jaxrec.read(write_file("".join([*lines, *lines[:50], "1,2\n", "1,2\n"])), format="item-lines")
    assert (len(data.users), data.source["skipped"]) == (202, {"duplicate": 400})


@pytest.mark.parametrize(
    ("column", "positive", "negative"),
    [
        ("feedback", "like", "dislike"),
        ("order_status", "delivered", "cancelled"),
        ("transaction_type", "sale", "refund"),
        ("feedback", 1, 0),
        ("vote", 1, -1),
        ("interaction", 1, 0),
    ],
)
def test_feedback_columns_identify_negatives(column, positive, negative):
    assert len(jaxrec.read(create_noise().assign(**{column: [positive, negative] * 800}))) == 800


def test_views_with_zero_amount_are_kept():
    frame = create_noise().assign(event=["view", "purchase"] * 800, value=[0, 9.5] * 800)
    assert len(jaxrec.read(frame)) == 1600


def test_later_file_may_lack_columns_of_inherited_options():
    frame = create_funnel("view", "review").assign(rating=5)
    options = {"ignore_events": "view", "min_value": 4}
    like = jaxrec.read(frame, **options).source
    for later in (frame[1::2], frame[:20].drop(columns=["event", "rating"])):
        assert len(jaxrec.read(later, like=like, **options)) == 20
    with pytest.raises(InputError, match="Every row is of an ignored event type"):
        jaxrec.read(create_funnel("impression"), like=like)


def test_rows_without_session_are_kept():
    frame = create_noise().assign(session=["a", "b", "b", None] * 400)
    assert jaxrec.read(frame).describe().items() >= {"events": 1600, "sessions": 600}.items()


def test_export_and_login_times_are_not_event_times():
    frame = create_noise()[["user", "item"]].assign(date=lambda x: "2024-03-1" + (x.index % 8).astype(str))
    assert jaxrec.read(frame.assign(query_time="2024-05-01 10:30:07")).source["columns"]["time"] == "date"
    logins = frame[["user", "item"]].assign(last_login=pd.to_datetime(START + 61 * frame.user, unit="s"))
    assert not jaxrec.read(logins).ordered
