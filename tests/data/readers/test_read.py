"""Dialects, ids, times and error messages of `read`."""

import gzip
import re
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import get_histories

from jaxrec import InputError, read
from jaxrec.data import readers


@pytest.fixture(autouse=True)
def skip_cleaning(monkeypatch):
    """These tests count rows, which cleaning would merge."""
    monkeypatch.setattr(readers, "clean_interactions", lambda rows, *options: rows)


EVENTS = [
    ("1", "30", 4, 1707858000),
    ("2", "20", 5, 1706745600),
    ("1", "10", 3, 1706778000),
    ("1", "20", 1, 1709251200),
]
EXPECTED = {"1": ["10", "30", "20"], "2": ["20"]}


def format_table(header="user,item,rating,timestamp", separator=",", time=str, line="{}\n"):
    rows = [header.split(",")] if header else []
    rows += [(user, item, str(rating), time(seconds)) for user, item, rating, seconds in EVENTS]
    return "".join(line.format(separator.join(row)) for row in rows)


def make_time_formatter(pattern):
    return lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime(pattern)


EQUIVALENT_FILES = {
    "default": format_table(),
    "movielens": format_table("userId,movieId,rating,timestamp"),
    "gru4rec": format_table("SessionId,ItemId,rating,Time", "\t"),
    "retailrocket": format_table("visitorid,itemid,rating,timestamp", time=lambda s: str(1000 * s)),
    "recbole": format_table("user_id:token,item_id:token,rating:float,timestamp:float", "\t"),
    "descriptive names": format_table("User ID,Product ID,Stars,Viewed at"),
    "double colons": format_table("", "::"),
    "u.data": format_table("", "\t"),
    "headerless commas": format_table(""),
    "aligned with spaces": format_table("", "   "),
    "pipes": format_table(separator="|"),
    "decimal comma": format_table(separator=";", time="{},0".format),
    "spaces after commas": format_table(separator=", "),
    "quoted": format_table(separator='","', line='"{}"\n'),
    "crlf and bom": "\ufeff" + format_table(line="{}\r\n"),
    "carriage returns": format_table(line="{}\r"),
    "empty rows": format_table(line="\n{}\n,,,\n   \n"),
    "trailing separator": format_table(line="{},\n"),
    "title": "User item export, 2024\n\n" + format_table(),
    "title with other line endings": "Export\n\n" + format_table(line="{}\r\n"),
    "padded title": "Export,,,\n,,,\n" + format_table(),
    "title without header": "Ratings export\n" + format_table("", "\t"),
    "excel hint": "sep=;\n" + format_table(separator=";"),
    "gzip": gzip.compress(format_table().encode()),
    "iso": format_table(time=make_time_formatter("%Y-%m-%dT%H:%M:%SZ")),
    "day first": format_table(time=make_time_formatter("%d/%m/%Y %H:%M")),
    "month first": format_table(time=make_time_formatter("%m/%d/%y %I:%M %p")),
    "dots": format_table(time=make_time_formatter("%d.%m.%Y %H:%M:%S")),
    "month names": format_table(separator=";", time=make_time_formatter("%b %d, %Y %H:%M")),
    "compact": format_table(time=make_time_formatter("%Y%m%d%H%M%S")),
    "date and time columns": format_table(
        "user,item,rating,date,time", time=make_time_formatter("%Y-%m-%d,%H:%M")
    ),
    "time of day without a space": format_table(
        "user,item,rating,date,time", time=make_time_formatter("%Y-%m-%d,%I:%M%p")
    ),
    "time of day as digits": format_table(
        "user,item,rating,date,time", time=make_time_formatter("%Y-%m-%d,%H%M%S")
    ),
    "time of day as fewer digits": format_table(
        "user,item,rating,date,time", time=make_time_formatter("%Y-%m-%d,%H%M")
    ),
    "serial times": format_table(time=lambda s: f"{s / 86400 + 25569:.9f}"),
    "serial dates": format_table(
        "user,item,rating,date,time", time=lambda s: f"{s // 86400 + 25569},{s % 86400 / 86400:.9f}"
    ),
    **{
        f"{pattern} under any name": format_table(
            "user,item,rating,bought", time=make_time_formatter(pattern)
        )
        for pattern in ("%d %b %Y %H:%M", "%b %d %Y %H:%M", "%d-%B-%Y %H:%M", "%Y%m%d%H%M%S")
    },
    "spaces before quotes": format_table(separator='",  "', line='"{}"\n'),
    "bom on each line": format_table("", line="\ufeff{}\n"),
    "grouped digits": format_table("", "\t", time="{:,}".format),
    "nanoseconds": format_table(time=lambda s: str(10**9 * s)),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_the_same_interactions(write_file, name):
    data = read(write_file(EQUIVALENT_FILES[name]))
    assert get_histories(data) == EXPECTED
    assert data.times.tolist() == [10**9 * x for x in (1706778000, 1707858000, 1709251200, 1706745600)]
    assert data.values.tolist() == [3, 4, 1, 5]


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "parquet"])
def test_typed_tables_keep_integer_ids(write_file, tmp_path, kind):
    frame = pd.DataFrame(EVENTS, columns=["user", "item", "rating", "time"]).astype(
        {"user": int, "item": int}
    )
    frame["time"] = pd.to_datetime(frame["time"], unit="s", utc=True)
    frame.to_parquet(path := tmp_path / "log[1]'.parquet")
    data = read(
        {"pandas": frame, "polars": pl.from_pandas(frame), "arrow": pa.table(frame), "parquet": path}[kind]
    )
    assert get_histories(data) == {1: [10, 30, 20], 2: [20]}
    assert data.fingerprint == read(write_file(format_table())).fingerprint
    assert data.items.find([10, "10", "010"]).tolist() == [0, 0, -1]


def test_typed_ids_are_exact_or_raise():
    assert read(pd.DataFrame({"user": [1, 1], "item": [2**53, 2**53 + 1]})).items.ids.tolist() == [
        2**53,
        2**53 + 1,
    ]
    assert read(pd.DataFrame({"user": [1.0], "item": pd.Categorical(["007"])})).users.ids.tolist() == [1]
    with pytest.raises(InputError, match=r"Row 2.*not an exact integer id"):
        read(pd.DataFrame({"user": [1, 1], "item": [1, 2.0**53]}))
    with pytest.raises(InputError, match="Cannot read a list"):
        read([(1, 2)])


NUMBER_LIKE_IDS = ["007", "7", "NA", "null", "1e5", str(2**53 + 1), "0"]


@pytest.mark.parametrize(
    "text",
    [
        "user,item,time\n" + "".join(f"1,{item},{time}\n" for time, item in enumerate(NUMBER_LIKE_IDS)),
        "1 " + " ".join(NUMBER_LIKE_IDS) + "\n2 7 0\n3 7 0\n",
        ",".join(NUMBER_LIKE_IDS) + "\n7,0\n7,0\n",
    ],
    ids=["table", "sequences", "item-lines"],
)
def test_text_ids_are_not_converted(write_file, text):
    assert get_histories(read(write_file(text)))["1"] == NUMBER_LIKE_IDS


@pytest.mark.parametrize(
    "times",
    [
        ("1700000001", "1700000000"),
        ("1700000000.02", "1700000000.01"),
        ("1700000000000000001", "1700000000000000000"),
        ("10", "9"),
        ("2024-01-01T10:00:00+00:00", "2024-01-01T11:00:00+02:00"),
        ("13/02/2024", "01/02/2024"),
        ("01022024", "31012024"),
        ("2012024", "1312024"),
    ],
)
def test_times_sort_correctly_at_any_precision_and_format(write_file, times):
    data = read(write_file("user,item,time\nu,late,{}\nu,early,{}\n".format(*times)))
    assert get_histories(data) == {"u": ["early", "late"]}


def test_file_order_breaks_ties_in_a_large_unsorted_file(write_file):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "user": rng.integers(0, 9, 300_000),
            "item": rng.permutation(300_000),
            "time": rng.integers(0, 5, 300_000),
        }
    )
    data = read(write_file(frame.to_csv(index=False)))
    assert (
        data.items.ids[data.events].astype(int).tolist()
        == frame.sort_values(["user", "time"], kind="stable")["item"].tolist()
    )


@pytest.mark.parametrize("dates", ["01/02/2024 02/01/2024", "01.02.2024 02.01.2024", "01022024 02012024"])
def test_ambiguous_dates_raise_and_the_suggested_formats_resolve_them(write_file, dates):
    path = write_file("user,item,date\nu,a,{}\nu,b,{}\n".format(*dates.split()))
    with pytest.raises(InputError, match=r"Line 2, column 'date'.*`time_format=") as error:
        read(path)
    day_first, month_first = re.search(r"may be (\S+) or (\S+)\. ", str(error.value)).groups()
    assert get_histories(read(path, time_format=day_first)) == {"u": ["b", "a"]}
    assert get_histories(read(path, time_format=month_first)) == {"u": ["a", "b"]}


def test_like_resolves_columns_and_date_format(write_file):
    reference = read(write_file("user,item,date\nu,a,02/27/2026\n"))
    path = write_file("session,user,item,date\ns,u,b,03/01/2026\ns,u,c,03/02/2026\n")
    with pytest.raises(InputError, match="`time_format="):
        read(path)
    later = read(path, like=reference.source)
    assert get_histories(later) == {"u": ["b", "c"]}
    assert ((later.times - reference.times) // (86400 * 10**9)).tolist() == [2, 3]


def test_time_of_day_format_preserves_the_date_column(write_file):
    path = write_file("user,item,date,time\nu,a,2024-01-30,14h15\nu,b,2024-01-31,09h30\n")
    period = read(path, time_format="%Hh%M").describe()["period"]
    assert period == {"first": "2024-01-30T14:15:00", "last": "2024-01-31T09:30:00"}
    with pytest.raises(InputError, match="has no date"):
        read(write_file("user,item,time\nu,a,14h15\n"), time_format="%Hh%M")


@pytest.mark.parametrize("missing", ["", "NA", "null"])
@pytest.mark.parametrize("count", [2, 2000])
def test_value_column_is_used_however_many_cells_are_missing(write_file, missing, count):
    text = "user,item,rating\n" + f"u,a,{missing}\n" * count
    assert read(write_file(text)).values is None
    assert np.nansum(read(write_file(text + "u,b,3\n")).values) == 3
    assert (
        np.nansum(read([write_file(text, "1.csv"), write_file("user,item,rating\nu,b,3\n", "2.csv")]).values)
        == 3
    )


@pytest.mark.parametrize("cells", ["1.250 0.5 3", "1.250 4.000", "15 1.200.000", "3 3.5"])
def test_other_cells_disambiguate_the_decimal_point(write_file, cells):
    data = read(
        write_file("user;item;count\n" + "".join(f"u;{index};{x}\n" for index, x in enumerate(cells.split())))
    )
    assert data.values.tolist() == [float(x.replace(".200.", "200")) for x in cells.split()]


def test_date_beyond_the_sample_disambiguates_day_and_month(write_file):
    data = read(
        write_file("user,item,date\n" + "u,a,01/02/2024\nu,b,02/01/2024\n" * 1000 + "v,c,01/13/2024\n")
    )
    assert get_histories(data)["u"][0] == "a"


def test_diginetica_orders_a_session_by_its_timeframe(write_file):
    text = (
        "session_id;user_id;item_id;timeframe;eventdate\n1;NA;b;526309;2016-05-09\n1;NA;a;1031;2016-05-09\n"
    )
    data = read(write_file(text))
    assert (get_histories(data), data.describe()["period"]["first"]) == (
        {"1": ["a", "b"]},
        "2016-05-09T00:00:01",
    )


@pytest.mark.parametrize(
    "text",
    [
        "user,item,date,time\nu,late,2024-01-02,0900\nu,early,2024-01-01,2300\n",
        "user,item,order_date,order_time\nu,late,2024-01-01,15:00:00\nu,early,2024-01-01,09:00:00\n",
        "user,item,registered_at,clicked_at\nu,late,2020-01-01,2024-01-02\nu,early,2020-01-01,2024-01-01\n",
        "u,late,20240201\nu,early,20240131\n",
        "u,late,1700000001,Drama|War\nu,early,1700000000,Comedy|Crime\n",
    ],
)
def test_time_column_is_inferred_among_other_columns(write_file, text):
    assert get_histories(read(write_file(text))) == {"u": ["early", "late"]}


def test_id_equal_to_a_column_name_is_not_a_header(write_file):
    assert len(read(write_file("bob,pen\nann,book\nann,cup\n"))) == 3


def test_one_text_id_among_integers_is_not_merged_with_them():
    items = pd.Series([7] * 1234 + ["007"] + [7] * 4000, dtype=object)
    assert read(pd.DataFrame({"user": 1, "item": items})).items.ids.tolist() == ["7", "007"]


def test_yoochoose_has_its_time_in_the_second_column(write_file):
    text = "1,2014-04-07T10:54:09.868Z,214536500,0\n1,2014-04-07T10:51:09.277Z,214536502,0\n"
    assert get_histories(read(write_file(text))) == {"1": ["214536502", "214536500"]}


def test_columns_by_name_or_number(write_file):
    path = write_file("who,what,moment,x\nu,b,2,9\nu,a,1,9\n")
    assert get_histories(read(path, user="WHO", item="what", time=3)) == {"u": ["a", "b"]}
    assert get_histories(read(path, user="who", item="what", order="file")) == {"u": ["b", "a"]}
    assert read(write_file(format_table()), time="none").order == "none"


def test_unrelated_time_columns_are_unused(write_file):
    data = read(write_file("user,item,daytime,playtime,day,release_date\nu,a,morning,120,3,1999-01-01\n"))
    assert (data.order, len(data.source["unused_columns"])) == ("none", 4)


def test_quoted_fields_may_contain_separators_and_newlines(write_file):
    text = 'user,item,note\n"a,b","say ""hi""","two\nlines"\nc,d\n'
    assert get_histories(read(write_file(text))) == {"c": ["d"], "a,b": ['say "hi"']}
    assert len(read(write_file('user,item,note\n1,2,"Fun\nYes, well, no"\n1,3,"Fun\nyes,well,no"\n'))) == 2


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_non_utf8_file_requires_encoding(write_file, encoding):
    path = write_file("user,item\nu,café\n".encode(encoding))
    with pytest.raises(InputError, match="`encoding="):
        read(path)
    assert get_histories(read(path, encoding=encoding)) == {"u": ["café"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7 3 1 2\n5 2 9\n8\n", {"7": ["3", "1", "2"], "5": ["2", "9"]}),
        ("7\t3\t1\t2\r\n\r\n5\t2\t9", {"7": ["3", "1", "2"], "5": ["2", "9"]}),
        ("user items\n7 3 1 2\n5 2 9\n6 1 1\n", {"7": ["3", "1", "2"], "5": ["2", "9"], "6": ["1", "1"]}),
        ("My lists\n3,1,2\n2,9\n", {"2": ["3", "1", "2"], "3": ["2", "9"]}),
        ("a b,1,2\n2,9\n", {"1": ["a b", "1", "2"], "2": ["2", "9"]}),
        ("user\titems\nu7\t3 1 2\nu5\t2 9\n", {"u7": ["3", "1", "2"], "u5": ["2", "9"]}),
        ("u7 3,1,2\nu5 2,9\n", {"u7": ["3", "1", "2"], "u5": ["2", "9"]}),
        ("b,a,c\nuser,book,a\nbook,c\n", {"1": list("bac"), "2": ["user", "book", "a"], "3": ["book", "c"]}),
        ("3,1,2\n\n2,9\n", {"1": ["3", "1", "2"], "3": ["2", "9"]}),
        ("3; 1; 2\n2; 9;\n", {"1": ["3", "1", "2"], "2": ["2", "9"]}),
        ("c,a,b\nb,c,a\n", {"1": ["c", "a", "b"], "2": ["b", "c", "a"]}),
        ("5,4,3,2,1\n1,3,2,5,4\n", {"1": list("54321"), "2": list("13254")}),
    ],
)
def test_line_formats(write_file, text, expected):
    data = read(write_file(text))
    assert (get_histories(data), data.order) == (expected, "file")


@pytest.mark.parametrize(
    "text", ["a 2 9 10\nb 1 2 30 100\nc 5 1\n", "a 10 2 9\nb 1 100 2 30\n"], ids=["numbers", "text"]
)
def test_lines_sorted_by_id_have_no_order(write_file, text):
    assert read(write_file(text)).order == "none"
    assert read(write_file(text), order="file").order == "file"


def test_table_without_times_is_independent_of_row_order(write_file):
    first, second = read(write_file("1 b\n2 a\n1 a\n")), read(write_file("2 a\n1 a\n1 b\n"))
    assert (first.order, first.fingerprint) == ("none", second.fingerprint)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("user,item,time\n", "no rows"),
        ("user,item,time\nu,a,1\nu,b,soon\nu,c,3\n", "Line 3, column 'time': 'soon' is not a number"),
        ("user,item,time\nu,a,soon\n", "Line 2, column 'time': 'soon' is not a time"),
        ("user,item,time\nu,a,10:30\n", "has no date"),
        ("user,item,time\nu,a,2024-01-01\nu,b,2024-02-31\nu,c,2024-03-01\n", "Line 3, column 'time'"),
        ("user,item,time\nu,a,13/02/2024\nu,b,14/02/2024\nu,c,02/15/2024\n", "Line 4, column 'time'"),
        ("user,item,time\nu,a,1700000000\nu,b,1700000001000\nu,c,1700000002\n", "Line 3.*unit"),
        ("user,item,rating\nu,a,4\nu,b,good\nu,c,3\n", "Line 3, column 'rating'"),
        ("user,item\nu,a\nu,b,c\n", "Line 3 has 3 fields"),
        ('user,item\nu,"a\nu,b\nu,c\n', "quote"),
        ('user,item,note\nu,a,x\nu,b,"5 inch\nu,c,x\n', "Line 3 opens a quote"),
        ('user,item\nu,"a\nu,b"\nu,c\n', "spans lines"),
        ('user,item,title\n1,2,"Weird Al\n1,3,x\n\n2,3,Single 12"\n3,3,y\n', "Line 2 .* look like rows"),
        ("user,item\nu,a\n\ufeffuser,item\nu,b\n", "Line 3.*header is repeated"),
        ("user;item;count\nu;a;15\nu;b;1.200\n", "Line 3.*thousands or decimals"),
        ("user;item;count\nu;a;1,5\nu;b;1.200\n", "Line 3.*thousands or decimals"),
        pytest.param(
            "user,item,count\n" + "u,a,1\n" * 2000 + "u,b,1.200\n", "Line 2002.*thousands", id="late"
        ),
        ("user,item,date\nu,a,03/01/2026\nu,b,03/02/2026\n", "`time_format="),
        ('1,2,3\n4,"5\n6,7\n', "Line 2 opens a quote"),
        ("user,item\nu,a\nuser,item\nu,b\n", "Line 3.*header is repeated"),
        ("who,what\n1,2\n1,3\n", "`user=`; the columns are who, what"),
        ("user,thing\n1,2\n", "`item=`"),
        ("11,12,13\n14,15,16\n", "`format='table'`, `format='item-lines'` or `format='sequences'`"),
        ("1 2 3\n1 4 5 6\n2 1\n", "Line 2 begins with the id '1'"),
        ("a\nb\n", "one field"),
        (",,\n,,\n", "empty"),
        ("1,1700000000,5\n1,1700000001,6\n", "`user=`"),
        ("2,27,click,3,mobile\n2,28,buy,1,web\n3,27,click,1,web\n", "`user=`"),
        ("2,214536527,1700000000,1,0\n2,214536528,1700000001,1,0\n", "`user=`"),
        ("person,thing\nu1,i1\nu1,i2\n", "the columns are person, thing"),
        ("user,item,date\nu,a,24/01/30\nu,b,24/02/05\n", "`time_format="),
        (gzip.compress(format_table().encode(), mtime=0)[:-12], "Cannot read"),
        (b"PAR1 and no more", "cannot be read"),
    ],
)
def test_invalid_file_raises_with_its_cause(write_file, text, message):
    with pytest.raises(InputError, match=message) as error:
        read(write_file(text))
    assert "log.csv" in str(error.value)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("```\n{}```\n", "Line 1, '```', is a Markdown code fence"),
        ("Here it is:\n\n```csv\n{}```\nAnything else?\n", "Line 3, '```csv', is a Markdown code fence"),
        ("{}(3 rows)\n\n", r"Line 4, '\(3 rows\)', is a database's count of rows"),
    ],
)
@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("source", "1 30 10\n2 20\n3 20 10 30\n"),
        ("source", "30,10\n20\n20,10,30\n"),
        ("source", "user item\n1 30\n1 10\n"),
        ("item_features", 'item,size\n10,12" disc\n20,12" disc\n'),
        ("user_features", "1 a b\n2 a\n3 b\n"),
        ("friends", "1 2\n2 1\n1 3\n"),
        ("coordinates", "item,lat,lon\n10,1,2\n20,3,4\n"),
    ],
)
def test_code_fence_or_footer_raises(write_file, option, text, template, message):
    with pytest.raises(InputError, match=f"pasted: {message}"):
        read(**{"source": write_file(format_table()), option: write_file(template.format(text), "pasted")})


@pytest.mark.parametrize(
    "footer", ["(1 row)", "(9 rows affected)", "9 rows in set (0.01 sec)", "9 rows selected."]
)
@pytest.mark.parametrize("start", ["user,item\n1,2\n", "My\nlog\nuser item\n1 2\n", "3,1,2\n2,1\n"])
def test_footer_beyond_the_sample_raises(write_file, start, footer):
    text = start + start.splitlines(keepends=True)[-1] * 2000
    with pytest.raises(InputError, match=f"Line {len(text.splitlines()) + 1}, .* count of rows"):
        read(write_file(text + footer))


def test_quoted_field_may_contain_a_fence_or_footer(write_file):
    data = read(write_file('user,item,post\nu,a,"Try ""this"":\n```\n(2 rows)\n```\n"\nv,2 rows\n'))
    assert get_histories(data) == {"u": ["a"], "v": ["2 rows"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"user": "usr"}, "Did you mean 'user'"),
        ({"user": "item", "item": "item"}, "different"),
        ({"user": "none"}, "no column 'none' for `user=`"),
        ({"format": "csv"}, "Unknown format"),
        ({"encoding": "utf-9"}, "Unknown encoding"),
        ({"time_format": "unix"}, "`time_format` must be"),
        ({"time_format": "%Y-%m-%d"}, "Line 2.*of the form"),
        ({"time": "none", "order": "time"}, "needs times"),
    ],
)
def test_invalid_argument_raises(write_file, arguments, message):
    with pytest.raises(InputError, match=message):
        read(write_file(format_table()), **arguments)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("frame", {"encoding": "latin-1"}, "`encoding='latin-1'` applies only to text"),
        ("frame", {"time_format": "%d/%m/%Y"}, "`time_format='%d/%m/%Y'` does not apply .* timestamps"),
        ("table", {"time_format": "s", "time": "none"}, "`time_format='s'` needs a column of times"),
        ("table", {"time_format": "s", "order": "file"}, "`time_format='s'` needs a column of times"),
        ("lines", {"time_format": "s"}, "`time_format='s'` needs a column of times"),
    ],
)
def test_inapplicable_argument_raises_unless_like_is_given(write_file, source, arguments, message):
    source = {
        "frame": pd.DataFrame({"user": [1], "item": [2], "time": pd.to_datetime(["2024-03-05"])}),
        "table": write_file(format_table()),
        "lines": write_file("7 3 1 2\n5 2 9\n", "lines.txt"),
    }[source]
    with pytest.raises(InputError, match=message):
        read(source, **arguments)
    assert len(read(source, like=read(source).source, **arguments))


def test_encoding_for_a_binary_file_warns_unless_a_side_table_uses_it(write_file, tmp_path, caplog):
    frame = pd.DataFrame({"user": [1, 2], "item": [1, 2]})
    frame.to_parquet(path := tmp_path / "events.parquet")
    features = write_file("item,genre\n1,café\n2,café\n".encode("latin-1"))
    for source in (frame, path):
        assert read(source, item_features=features, encoding="latin-1").item_features is not None
    assert not caplog.messages
    assert len(read(path, encoding="latin-1")) == 2
    assert "applies only to text, not to the format 'parquet'" in caplog.text


def test_time_format_for_a_file_of_typed_timestamps_warns(tmp_path, caplog):
    frame = pd.DataFrame({"user": [1], "item": [2], "time": pd.to_datetime(["2024-03-05"])})
    frame.to_parquet(path := tmp_path / "events.parquet")
    assert read(path, time_format="%d/%m/%Y").order == "time"
    assert "does not apply to a column of typed timestamps" in caplog.text


def test_missing_file_raises(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read(tmp_path / "absent.csv")
