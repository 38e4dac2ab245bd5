"""File formats, list columns, partitions and data frames."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import zipfile
from datetime import datetime

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import get_histories

from jaxrec import InputError, read
from jaxrec.data.readers import read_histories
from jaxrec.data.readers.side_tables.request_files import read_item_list

CSV = "user,item,time\n1,b,1700000002\n1,a,1700000001\n\n2,007,1700000003\n2,a,1700000004\n"
EXPECTED = {"1": ["a", "b"], "2": ["007", "a"]}
FRAME = pd.read_csv(io.StringIO(CSV), dtype={"user": str, "item": str})


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def create_workbook(**sheets):
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(buffer)
    return buffer.getvalue()


def format_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": lambda content: create_zip({"export/log": content, "__MACOSX/._log": "x"}),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("text", [CSV, FRAME.to_json(orient="records", lines=True)], ids=["csv", "jsonl"])
def test_compressed_file_matches_uncompressed_file(write_file, suffix, text):
    assert get_histories(read(write_file(COMPRESSORS[suffix](text.encode()), f"log.{suffix}"))) == EXPECTED


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_truncated_archive_raises(write_file, suffix):
    content = COMPRESSORS[suffix]((CSV + "".join(f"3,{n},1700000005\n" for n in range(50_000))).encode())
    with pytest.raises(InputError, match=r"[Cc]annot (be )?read"):
        read(write_file(content[: len(content) * 3 // 4]))


def test_archive_of_several_files_raises(write_file):
    with pytest.raises(InputError, match=r"2 files \(a.csv, b.csv\)"):
        read(write_file(create_zip({"a.csv": CSV, "b.csv": CSV})))
    with tarfile.open(path := write_file("", "log.tar.gz"), "w:gz") as archive:
        archive.add(write_file(CSV))
    with pytest.raises(InputError, match="tar archive"):
        read(path)


def test_overlong_line_raises(write_file):
    with pytest.raises(InputError, match="characters in a line"):
        read(write_file(gzip.compress(b"x" * 40_000_000, compresslevel=1)))


@pytest.mark.parametrize("method", ["to_feather", "write_ipc", "write_ipc_stream"])
def test_arrow_files(tmp_path, method):
    getattr(FRAME if method == "to_feather" else pl.from_pandas(FRAME), method)(tmp_path / "log")
    assert get_histories(read(tmp_path / "log")) == EXPECTED


def test_workbook_with_title_notes_and_typed_cells(write_file):
    rows = [["Export"], [], [None, "User", "Item", "Date"]]
    rows += [[None, 1, "007", datetime(2024, 3, 5, 9, 30)], [None, 1, 12, datetime(2024, 3, 4)], []]
    rows += [[None, 2, 12, datetime(2024, 3, 6)]]
    data = read(write_file(create_workbook(notes=[["Read me", "first"]], events=rows), "log.xlsx"))
    assert get_histories(data) == {"1": ["12", "007"], "2": ["12"]}
    assert data.describe()["period"] == {"first": "2024-03-04T00:00:00", "last": "2024-03-06T00:00:00"}


def test_ambiguous_or_lossy_workbook_raises(write_file):
    rows = [["user", "item"], [1, 2]]
    with pytest.raises(InputError, match="sheets 'january' and 'february'"):
        read(write_file(create_workbook(january=rows, february=rows)))
    with pytest.raises(InputError, match=r"Line 3, column 'user'.*scientific notation"):
        read(write_file(create_workbook(events=[*rows, [1515915625519388267, 2]])))


def test_flat_json_lines(write_file):
    rows = [
        ("u1", "B2", 4.0, 1709640000000),
        ("u1", "B1", 5.0, 1709630000000),
        ("u2", "B1", 3, 1709650000000),
    ]
    records = [dict(zip(("user_id", "parent_asin", "rating", "timestamp"), x, strict=True)) for x in rows]
    for text in (format_json_lines(*records), json.dumps(records, indent=1)):
        data = read(write_file(text))
        assert (get_histories(data), data.values.tolist()) == ({"u1": ["B1", "B2"], "u2": ["B1"]}, [5, 4, 3])


def test_nested_json_lines(write_file):
    events = [
        {"aid": 2, "ts": 1659304900000, "type": "carts"},
        {"aid": 1, "ts": 1659304800000, "type": "clicks"},
    ]
    sessions = [{"session": index, "events": x} for index, x in enumerate([events, events[:1], []])]
    data = read(write_file(format_json_lines(*sessions)))
    assert (get_histories(data), data.source["skipped"]) == ({0: [1, 2], 1: [2]}, {"missing_item": 1})
    assert data.event_types.names.ids[data.event_types.codes].tolist() == ["clicks", "carts", "carts"]


def test_json_objects_are_flattened_and_unrelated_lists_ignored(write_file):
    record = {"user": {"id": "u"}, "properties": {"product_id": "p"}, "params": [{"value": 3}, {"value": 4}]}
    data = read(write_file(format_json_lines(record)))
    assert (get_histories(data), data.values) == ({"u": ["p"]}, None)


def test_json_strings_are_not_reinterpreted(write_file):
    uuid = "8695CBC9-DE0C-4799-B9C2-E1CBC4263C21"
    records = [{"user": uuid, "item": item, "date": "01-02-2024"} for item in (7, "007")]
    path = write_file(format_json_lines(*records))
    with pytest.raises(InputError, match="`time_format="):
        read(path)
    assert get_histories(read(path, order="file")) == {uuid: ["7", "007"]}


@pytest.mark.parametrize(
    "text",
    [
        'user_id,items\nu1,"[3, 1, 2]"\nu2,"[2, 3, 4]"\nu3,"[1, 4]"\n',
        "user_id,item\nu1,\"['3', '1', '2']\"\nu2,\"['2', '3', '4']\"\nu3,\"['1', '4']\"\n",
        "user_id,item_id\nu1,[3 1 2]\nu2,[ 2  3  4]\nu3,[1 4]\n",
        "user_id,item_id\nu1,3|1|2\nu2,2|3|4\nu3,1|4\n",
        'user_id,item_ids\nu1,"3, 1, 2"\nu2,"2,3,4"\nu3,"1,4"\n',
        "user_id:token\titem_id_list:token_seq\titem_id:token\nu1\t3 1\t2\nu2\t2 3\t4\nu3\t1\t4\n",
        "user_id,item_1,item_2,item_3\nu1,3,1,2\nu2,2,3,4\nu3,1,4,\n",
    ],
)
def test_list_cells_become_events(write_file, text):
    assert get_histories(read(write_file(text))) == {"u1": list("312"), "u2": list("234"), "u3": list("14")}


def test_composite_id_is_not_a_list(write_file):
    assert get_histories(read(write_file("user,item\nu,1|2\nu,1|3\n"))) == {"u": ["1|2", "1|3"]}


def test_parallel_list_columns(tmp_path):
    frame = pd.DataFrame({"user_id": [1, 2], "item_id": [[1, 2, 3], [2, 4]]})
    frame.to_parquet(tmp_path / "log.parquet")
    assert get_histories(read(tmp_path / "log.parquet")) == {1: [1, 2, 3], 2: [2, 4]}
    assert get_histories(read(frame.assign(timestamp=[[9, 8, 7], [1, 2]]))) == {1: [3, 2, 1], 2: [2, 4]}
    with pytest.raises(InputError, match=r"Row 2, column 'timestamp'.*differ in length"):
        read(frame.assign(timestamp=[[9, 8, 7], [1]]))


def test_lists_sorted_by_id_have_no_order():
    assert read(pd.DataFrame({"user": range(30), "items": [[1, 2, 3]] * 30})).order == "none"


@pytest.mark.parametrize("method", ["to_parquet", "to_csv"])
@pytest.mark.parametrize("pattern", ["date=2024-03-{:02}", "year=2024/month=3/day={}"])
def test_hive_partition_keys_are_columns(tmp_path, method, pattern):
    for day, item in ((9, "b"), (10, "a")):
        (directory := tmp_path / pattern.format(day)).mkdir(parents=True)
        getattr(pd.DataFrame({"user": ["u"], "item": [item]}), method)(directory / "part-0", index=False)
    data = read(tmp_path)
    assert (get_histories(data), data.source["unused_columns"]) == ({"u": ["b", "a"]}, [])
    assert data.describe()["period"]["first"] == "2024-03-09T00:00:00"


def test_delta_table_omits_removed_files(tmp_path):
    frame = pd.DataFrame({"user": [1, 1, 2, 2, 3, 3], "item": [1, 2, 1, 3, 1, 2]})
    frame.to_parquet(tmp_path / "old.parquet")
    frame[:4].to_parquet(tmp_path / "new.parquet")
    (tmp_path / "_delta_log").mkdir()
    first, second = (tmp_path / "_delta_log" / f"{version:020}.json" for version in range(2))
    first.write_text(format_json_lines({"add": {"path": "old.parquet"}}))
    second.write_text(
        format_json_lines({"add": {"path": "new.parquet"}}, {"remove": {"path": "old.parquet"}})
    )
    for source in (tmp_path, f"{tmp_path}/*.parquet"):
        assert get_histories(read(source)) == {1: [1, 2], 2: [1, 3]}
    first.unlink()
    with pytest.raises(InputError, match="Delta table"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected_items"),
    [
        ('"User-ID";"ISBN"\n"1";"a"\n"1";"\\"b\\""\n"2";"a"\n', ["a", '"b"']),
        ('user\titem\ttitle\n1\ta\tPlain\n1\tb\t"Blue" Remix\n2\ta\tPlain\n', ["a", "b"]),
        ('user\titem\ttitle\n1\ta\t"Weird Al\n1\tb\tSingle 12"\n2\ta\tPlain\n', ["a", "b"]),
        ('user,item\n1,a\n1,"Blue" Remix\n2,a\n', ["a", '"Blue" Remix']),
    ],
)
def test_escaped_and_literal_quotes(write_file, text, expected_items):
    assert get_histories(read(write_file(text))) == {"1": expected_items, "2": ["a"]}


def test_numbered_header_is_not_data(write_file):
    baskets = read(
        write_file("Item 1,Item 2,Item 3\nmilk,bread,\neggs,milk,tea\ntea,bread,\nbread,eggs,milk\n")
    )
    assert (len(baskets.users), len(baskets.items), len(baskets)) == (4, 4, 10)
    rows = "".join(f"{101 + n // 2},{501 + n % 3},4,{1709630000 + n}\n" for n in range(23))
    for header in ("0,1,2,3", "V1,V2,V3,V4", "_c0,_c1,_c2,_c3"):
        assert len(read(write_file(f"{header}\n{rows}"))) == 23


@pytest.mark.parametrize("text", ["0,1\n0,5\n1,2\n", "item1,item2\nitem2,item3\nitem1,item3\n"])
def test_row_that_resembles_a_numbered_header_is_data(write_file, text):
    assert len(read(write_file(text))) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user_id,101,102,103\n1,0,1,0\n2,1,0,0\n", "user-item matrix"),
        (",i1,i2\nann,5,\nbob,3,4\n", "user-item matrix"),
        ("1,0,1,0,0,1\n2,1,0,0,0,0\n", "user-item matrix"),
        ("1\tU1\t11/13/2019 9:05:58 AM\tN1 N2\tN4-1 N5-0\n", r"`user=`.*2: 'U1' \(unused\)"),
        ("user,item,rating\n1,10,4\n2,11,5\nTotal,21,9\n", "Line 4.*row of totals"),
        ("user,item\nU1,N4-1 N5-0\n", "impressions with click labels"),
        ("user,item\n0,9.78000E+12\n0,9.78001E+12\n", "Line 2, column 'item'.*scientific notation"),
        (
            "".join(f"{n},{101 + n // 3},{501 + n},170963000{n}\n" for n in range(9)),
            r"row index.*'0' \(user\)",
        ),
        ("1,2000001,300001,pv,1511544070\n", r"4: 'pv' \(event\), 5: '1511544070' \(time\)"),
        ("1:\n1001,3,2005-09-06\n1002,5,2005-05-13\n2:\n1001,4,2005-10-19\n", r"'1:'.*block.*'3' \(item\)"),
        ("1,2,2024-01-01\n1,3,2024-01-02\n1,4,soon\n", r"Line 3.*'soon'.*1: '1' \(user\)"),
        ('user,items\nu,"[1, 2, ..., 9]"\n', "not a complete list"),
        ('{"user": 1, "item": 2}\n{"user": 1,\n', "Malformed JSON"),
    ],
)
def test_unsupported_layout_raises_with_its_cause(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read(write_file(text))


def test_first_row_is_recorded_without_a_header(write_file):
    source = read(write_file("B01,A1,5.0,1409630000\nB01,A2,4.0,1409640000\n")).source
    assert source["first_row"] == {"user": "B01", "item": "A1", "value": "5.0", "time": "1409630000"}
    assert "first_row" not in json.loads(json.dumps(read(write_file(CSV)).source))


@pytest.mark.parametrize("name", ["timestamp", None])
def test_datetime_index_is_the_time(name):
    index = pd.DatetimeIndex(["2024-03-07", "2024-03-05", "2024-03-06"], name=name)
    frame = pd.DataFrame({"user_id": 1, "item_id": ["third", "first", "second"]}, index=index)
    assert get_histories(read(frame)) == {1: ["first", "second", "third"]}


def test_frames_need_no_pyarrow():
    script = """
import sys
sys.modules["pyarrow"] = None
import jaxrec, pandas, polars
rows = {"user": ["a", "a", "b"], "item": ["x", "y", "x"]}
print([len(jaxrec.read(frame(rows))) for frame in (pandas.DataFrame, polars.DataFrame, polars.LazyFrame)])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[3, 3, 3]"


@pytest.mark.parametrize(
    "column",
    [
        pl.Series([{"a": 1, "b": None}] * 2),
        pl.Series([[{"a": None}]] * 2),
        pl.Series([[None], []]),
        pl.Series([[None]] * 2, dtype=pl.Array(pl.Null, 1)),
    ],
    ids=["struct", "list of structs", "list", "array"],
)
def test_polars_column_with_a_nested_null_type(column):
    frame = pl.DataFrame({"user": [1, 2], "item": [3, 4], "metadata": column})
    assert get_histories(read(frame)) == {1: [3], 2: [4]}


def test_line_format_for_a_typed_table_raises():
    assert len(read(FRAME, format="table")) == 4
    with pytest.raises(InputError, match="format='sequences'"):
        read(FRAME, format="sequences")


@pytest.mark.parametrize("kind", ["xlsx", "jsonl", "zip"])
def test_side_tables_and_request_files_take_the_same_formats(write_file, kind):
    rows = [["query", "item", "genre"], ["q", "a", "x"], ["q", "b", "x"]]
    content = {
        "xlsx": create_workbook(items=rows),
        "jsonl": format_json_lines(*(dict(zip(rows[0], row, strict=True)) for row in rows[1:])),
        "zip": create_zip({"items.csv": "\n".join(map(",".join, rows))}),
    }
    path = write_file(content[kind], "items")
    data = read(write_file(CSV), item_features=path)
    assert data.item_features.ids.ids.tolist() == read_item_list(path, data.items) == ["a", "b"]
    assert get_histories(read_histories(path)) == {"q": ["a", "b"]}
