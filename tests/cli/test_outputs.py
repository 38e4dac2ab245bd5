"""Output files of `recommend` and `export`, and input files of item lists and titles."""

import csv
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import fit

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.data.readers.side_tables.request_files import read_item_list, read_titles
from jaxrec.data.vocabulary import Vocabulary

SPECIAL_IDS = ["=1+1", "007", "7", "NA", '<script>"a,b"', "New York", str(2**63 + 1), "é\x1b[2J"]
ITEMS = Vocabulary.from_ids(["1", "2", "3", "New York"])


def test_every_format_preserves_ids_and_titles(run_cli):
    pd.DataFrame({"user": ["@a"] * 8 + ["b"], "item": [*SPECIAL_IDS, "7"]}).to_csv("log.csv", index=False)
    pd.DataFrame({"item": SPECIAL_IDS[:2], "title": ["-2+3", "Bond, James"]}).to_csv(
        "titles.csv", index=False
    )
    run_cli("train log.csv --model popularity --split none --out model")
    for suffix in ("csv", "json", "parquet", "xlsx"):
        run_cli(f"recommend model --all-users --seen keep --titles titles.csv --out top.{suffix}")
    expected = [
        (result["query"], entry["item"], entry["title"] or "")
        for result in json.loads(Path("top.json").read_text())
        for entry in result["items"]
    ]
    assert {("@a", "=1+1", "-2+3"), ("b", "007", "Bond, James")} < set(expected)
    assert {item for _, item, _ in expected} == set(SPECIAL_IDS)
    with Path("top.csv").open(encoding="utf-8", newline="") as file:
        assert [(row["query"], row["item"], row["title"]) for row in csv.DictReader(file)] == expected
    table = pd.read_parquet("top.parquet")
    assert list(table[["query", "item", "title"]].fillna("").itertuples(index=False)) == expected
    assert (table["rank"][1], table["score"][0]) == (2, 2)
    cells = list(openpyxl.load_workbook("top.xlsx").active.iter_rows(min_row=2))
    assert {row[2].data_type for row in cells} == {"s"}
    assert [row[2].value.replace("_x001B_", "\x1b") for row in cells] == [item for _, item, _ in expected]
    assert "\x1b" not in run_cli("recommend model --user b --titles titles.csv")


def test_parquet_preserves_integer_ids_and_allows_empty_result(run_cli):
    fit(jaxrec.Popularity(), Interactions.from_pairs([1, 2], [2**53 + 1, 5])).save("model")
    run_cli("recommend model --all-users --out top.parquet")
    assert pd.read_parquet("top.parquet")["item"].tolist() == [5, 2**53 + 1]
    Path("none.txt").write_text("")
    run_cli("recommend model --all-users --allow-file none.txt --out top.parquet")
    assert pd.read_parquet("top.parquet").shape == (0, 5)


def test_allow_and_deny_files_combine_with_flags(run_cli, monkeypatch):
    run_cli("train log.csv --model popularity --out model")
    Path("allow.txt").write_text("1\n2\n3\nnovel\n")
    Path("deny.csv").write_text("why,item\ngone,2\n")
    top = run_cli(
        "recommend model --history 50 --allow-file allow.txt --allow 4 --deny-file deny.csv --deny 1 --json"
    )
    assert sorted(entry["item"] for entry in top) == ["3", "4"]
    assert "must not be an input file" in run_cli(
        "recommend model --all-users --deny-file deny.csv --out deny.csv", status=2
    )
    monkeypatch.setattr("jaxrec.cli.outputs.MAX_SHEET_ROWS", 9)
    assert "A spreadsheet holds" in run_cli("recommend model --all-users --out top.xlsx", status=2)
    assert not Path("top.xlsx").exists()


@pytest.mark.parametrize(
    "text",
    [
        "1\nNew York\n",
        '\ufeffItem\r\n\r\n"1"\r\nNew York;\r\n',
        "1,New York",
        "item;why\n1;a\nNew York;b\n",
        "why,item\n2,1\n3,New York\n",
        "item,why\n1,\nNew York,b\n",
    ],
)
def test_item_list_is_read_in_any_layout(text, write_file):
    assert [raw_id for raw_id in read_item_list(write_file(text), ITEMS) if raw_id in ITEMS] == [
        "1",
        "New York",
    ]


@pytest.mark.parametrize(
    "text", ["genre,movieId,Title\nsad,1,A b\nsad,2,C\n", "1::A b::sad\n2::C::sad\n", "1|A b|x\n2|C|y\n"]
)
def test_titles_are_read_in_any_layout(text, write_file):
    assert read_titles(write_file(text), ITEMS) == {"1": "A b", "2": "C"}


def test_item_list_without_known_items_raises(write_file):
    with pytest.raises(InputError, match=r"No id in column .* is a known item"):
        read_item_list(write_file("1.0\n2.0\n"), ITEMS)


def test_item_list_is_read_completely_or_raises(write_file):
    assert read_item_list(write_file("1\n2, 3\nNew York\n9\n"), ITEMS) == ["1", "2", "3", "New York", "9"]
    assert read_item_list(write_file("store,item_id\n1,2\n1,3\n"), ITEMS) == ["2", "3"]
    assert read_item_list(write_file("why,code\nsold,2\nsold,3\n"), ITEMS) == ["2", "3"]
    assert not any(raw_id in ITEMS for raw_id in read_item_list(write_file("item,stock\n"), ITEMS))
    for text in ("1,2\n3,1\n", "id,article_no\n1,2\n2,3\n", "store_id,sku\n1,2\n"):
        with pytest.raises(InputError, match="may both hold the items"):
            read_item_list(write_file(text), ITEMS)
    with pytest.raises(InputError, match="needs rows of items and their titles"):
        read_titles(write_file("item,title\n"), ITEMS)


def test_export_does_not_replace_output_directory(run_cli):
    run_cli("train log.csv --model mf --epochs 1 --out model")
    expected_inode = Path.cwd().stat().st_ino
    run_cli("export model --out .")
    assert (Path.cwd().stat().st_ino, np.load("items.npy").shape) == (expected_inode, (60, 34))
