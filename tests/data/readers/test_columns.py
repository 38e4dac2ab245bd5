"""Inference of column roles, and rows with missing cells."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import get_histories

from jaxrec import InputError, read
from jaxrec.data import readers
from jaxrec.data.readers import read_histories

SESSIONS = "user_id,session_id,item_id,timestamp\n" + "".join(
    f"u{n // 2},{n % 2 + 1},i{n},{1709630000 + n}\n" for n in range(6)
)


@pytest.fixture(autouse=True)
def skip_cleaning(monkeypatch):
    """These tests compare values and event types, some of which cleaning would drop."""
    monkeypatch.setattr(readers, "clean_interactions", lambda rows, *options: rows)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("event_date,event_timestamp", [f"20240305,17096{n}0000000000" for n in (5, 3, 4)]),
        ("date,hourmin,time_ms", [f"20220411,{n}00,16496{n}000000" for n in (21, 10, 15)]),
        ("event_ts", ["1709650000", "1709630000", "1709640000"]),
        ("Zeit", ["1709650000", "1709630000", "1709640000"]),
        ("launch_date,event_ts", ["2019-06-01,1709650000", "2021-06-01,1709630000", "2020-06-01,1709640000"]),
        ("date,ingested_at", [f"2024-03-0{day},2024-04-01 10:00:0{9 - day}" for day in (7, 5, 6)]),
        ("date,hour", ["2024-03-05,21", "2024-03-05,9", "2024-03-05,15"]),
        ("day,month,year", ["1,2,2024", "31,12,2023", "9,1,2024"]),
        ("timestamp,viewed_at", [",2024-03-07", ",2024-03-05", ",2024-03-06"]),
    ],
)
def test_finest_event_time_is_chosen(write_file, header, rows):
    lines = map("u,{},{}\n".format, ["third", "first", "second"], rows)
    assert get_histories(read(write_file("".join([f"user,item,{header}\n", *lines])))) == {
        "u": ["first", "second", "third"]
    }


def test_date_of_the_user_is_not_the_time(write_file):
    text = "user,created_at,item,purchased_at\nu,2020-01-15 08:00,b,2024-03-06 10:00\n"
    text += "u,2020-01-15 08:00,a,2024-03-05 10:00\nv,2021-02-16 09:00,a,2024-03-07 10:00\n"
    assert get_histories(read(write_file(text))) == {"u": ["a", "b"], "v": ["a"]}


def test_date_of_the_item_is_not_the_time(write_file):
    rows = "".join(f"u{n // 3},i{n % 5},2020-01-0{n % 5 + 1}\n" for n in range(60))
    assert read(write_file(f"user,item,added_on\n{rows}")).order == "none"


def test_duplicate_rows_do_not_make_the_time_an_item_attribute(write_file):
    rows = "".join(f"u{n // 3},i{n},{1709630000 + n}\n" * 2 for n in range(60))
    assert read(write_file(f"user,item,event_ts\n{rows}")).order == "time"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-03-05 10:00:00.000 -0800", "2024-03-05T18:00:00"),
        ("2024-03-05 10:00:00 +05:30", "2024-03-05T04:30:00"),
        ("2024-03-05 10:00:00 UTC", "2024-03-05T10:00:00"),
        ("2024-03-05 10:00:00 PM", "2024-03-05T22:00:00"),
        ("2024-03-05 10:00:00 +0100 CET", "2024-03-05T09:00:00"),
        ("20240305T101500Z", "2024-03-05T10:15:00"),
        ("2014-12-06 02", "2014-12-06T02:00:00"),
        ("2014120602", "2014-12-06T02:00:00"),
        ("202401311230", "2024-01-31T12:30:00"),
        ("20240131123045678", "2024-01-31T12:30:45"),
        ("20240131.0", "2024-01-31T00:00:00"),
    ],
)
def test_time_formats(write_file, cell, expected):
    assert read(write_file(f"user,item,time\n1,a,{cell}\n")).describe()["period"]["first"] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("username,artist_name,spotify_track_uri\nu,A,t1\nu,A,t2\n", {"item": "spotify_track_uri"}),
        ("user,artist_id,song_title\nu,1,Up\n", {"item": "song_title"}),
        ("user,artist_id,weight\nu,1,3\n", {"item": "artist_id", "value": "weight"}),
        ("query_id,item_id,rating\n1,a,1\n", {"user": "query_id"}),
        ("User-ID;ISBN;Book-Rating\n1;a;7\n", {"user": "User-ID", "item": "ISBN", "value": "Book-Rating"}),
        ("user_id,user_pseudo_id,item_id\n,1.2,a\n7,1.2,b\n", {"user": "user_pseudo_id"}),
        ("session_id,client,item_id\n1,web,a\n2,app,b\n", {"user": "session_id", "session": None}),
        ("user,item,clicked,rating\nu,a,1,4\n", {"value": "rating"}),
        ("user,item,score,is_click\nu,a,0.3,1\n", {"value": "is_click"}),
        ("user,item,price,Quantity\nu,a,2.5,-1\n", {"value": "Quantity"}),
        ("user,item,price,dwell_time,label\nu,a,2.5,31,Sony\n", {"value": None, "time": None}),
        ("user,item,event,quantity\nu,a,view,0\nu,a,purchase,2\n", {"event": "event", "value": None}),
        ("user,item,type\nu,a,film\nv,a,film\nv,b,series\n", {"event": None}),
        ("user,item,type\nu,a,free\nu,b,free\nv,a,premium\n", {"event": None}),
        ("user,item,type\nu,a,1\nu,b,2\nv,a,2\n", {"event": "type"}),
        ("user,item,type\nu,a,view\nv,a,view\nv,b,dislike\n", {"event": "type"}),
        ("user,item,event\n" + "".join(f"u,a,e{n}\n" for n in range(300)), {"event": None}),
        ("1,7,pv,1511544070\n1,8,buy,1511544071\n", {"event": "3", "time": "4"}),
    ],
)
def test_columns_are_chosen_by_name_and_values(write_file, text, expected):
    columns = read(write_file(text)).source["columns"]
    assert {role: columns.get(role) for role in expected} == expected


@pytest.mark.parametrize("labels", [("1", "0"), ("True", "FALSE"), ("yes", "no")])
def test_labels_are_values(write_file, labels):
    assert read(write_file("user,item,clicked\nu,a,{}\nu,b,{}\n".format(*labels))).values.tolist() == [1, 0]
    assert read(pd.DataFrame({"user": 1, "item": [1, 2], "liked": [True, False]})).values.tolist() == [1, 0]


def test_event_types_are_text(write_file):
    path = write_file("user,item,time,Event Type,kind\nu,a,2,view,1\nu,b,1,,2\n")
    for options, expected in (({}, ["", "view"]), ({"event": 5}, ["2", "1"])):
        types = read(path, **options).event_types
        assert types.names.ids[types.codes].tolist() == expected
    assert read(path, event="none").event_types is None


def test_session_counter_does_not_merge_users(write_file):
    data = read(write_file(SESSIONS))
    assert (data.users.ids.tolist(), data.sessions.tolist()) == (["u0", "u1", "u2"], [1, 2] * 3)


@pytest.mark.parametrize(
    "options",
    [
        {"user": "session_id"},
        {"like": {"columns": {"user": "session_id", "item": "item_id"}, "unused_columns": ["user_id"]}},
    ],
)
def test_session_column_can_be_the_user(write_file, options):
    data = read(write_file(SESSIONS), **options)
    assert (data.users.ids.tolist(), data.sessions) == (["1", "2"], None)


def test_session_without_a_user_is_anonymous(write_file):
    text = "user,session,item\n7,s1,a\n,s2,b\n8,,c\n,,d\n9,s3,a\n"
    for source in (write_file(text), pd.read_csv(write_file(text))):
        data = read(source)
        assert get_histories(data) == {"7": ["a"], "9": ["a"], "session:s2": ["b"]}
        assert data.source["skipped"] == {"missing_session": 1, "missing_user": 1}
    assert read(write_file("session,item\n7,a\n"), like=data.source).users.ids.tolist() == ["session:7"]


def test_empty_user_or_sparse_session_column_is_not_chosen(write_file):
    data = read(write_file("user,session,item\n,s1,a\nNA,s2,b\n"))
    assert (data.users.ids.tolist(), data.sessions) == (["s1", "s2"], None)
    data = read(write_file("user,session,item\n1,s1,a\n1,,b\n2,,a\n"))
    assert (len(data), data.sessions, data.source["unused_columns"]) == (3, None, ["session"])


def test_user_column_is_inferred_from_the_whole_table(write_file):
    rows = "".join(f",s{n},a\n" for n in range(1500))
    assert "7" in read(write_file(f"user,session,item\n{rows}7,s,b\n")).users


@pytest.mark.parametrize(
    ("text", "event_count", "skipped"),
    [
        ("InvoiceNo,StockCode,CustomerID\n1,A,501\n2,B,\n3,A,502\n", 2, {"missing_user": 1}),
        ("user,item,timestamp\n1,10,1593878903.438\n1,11,\n2,10,NaN\n2,11\n", 1, {"missing_time": 3}),
        ("Title\nuser,item\nu,a\n\n,\nu,\n  ,b\n", 1, {"missing_item": 1, "missing_user": 1}),
        ("user,item,time\nu,a,1\n,,Total\n", 1, {"missing_user": 1}),
        ("user,item,time\nu,a,\nu,b,\n", 2, {}),
        ("user,item\nNA,a\n17,b\nNA,c\n23,a\n", 2, {"missing_user": 2}),
        ("user,item\nann,a\nbob,b\n" + "".join(f"null,{n}\n" for n in range(9)), 2, {"missing_user": 9}),
        ("user,item\nNA,a\nann,b\nNA,c\nbob,a\n", 4, {}),
        ("1,2,3\n4,,5,6\n", 6, {"missing_item": 1}),
    ],
)
def test_incomplete_rows_are_skipped_and_counted(write_file, text, event_count, skipped):
    data = read(write_file(text))
    assert (len(data), data.source["skipped"]) == (event_count, skipped)


def test_missing_cells_of_typed_tables():
    data = read(pl.DataFrame({"user": [1.0, np.nan, None, 2.0], "item": ["a", "b", "c", ""], "time": None}))
    assert (get_histories(data), data.source["skipped"]) == (
        {1: ["a"]},
        {"missing_item": 1, "missing_user": 2},
    )


def test_error_after_skipped_rows_names_its_line(write_file):
    with pytest.raises(InputError, match="Line 5, column 'time': 'soon'"):
        read(write_file("user,item,time\n,a,1\nu,a,2\nu,b,3\nu,c,soon\n"))
    with pytest.raises(InputError, match=r"Line 2, column 'user'.*no other row is complete"):
        read(write_file("user,item\n,a\n,b\n"))


@pytest.mark.parametrize("text", ["query,item\nq,a\nq,\n", "a,b\nb,a\na,,b\n"])
def test_incomplete_query_raises(write_file, text):
    with pytest.raises(InputError, match=r"Line 3.*the id is empty"):
        read_histories(write_file(text))


def test_query_without_items_is_kept(write_file):
    assert get_histories(read_histories(write_file("q1 a b\nq2\nq3 b\n"))) == {
        "q1": ["a", "b"],
        "q2": [],
        "q3": ["b"],
    }
