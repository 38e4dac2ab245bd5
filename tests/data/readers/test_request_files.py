"""Reading item lists, titles, queries and pairs."""

import csv
from pathlib import Path

import pandas as pd
import pytest
from helpers import fit

import jaxrec
from jaxrec import InputError
from jaxrec.data.readers import read_histories
from jaxrec.data.readers.side_tables.request_files import read_item_list, read_pairs, read_titles
from jaxrec.data.vocabulary import Vocabulary

ITEMS = Vocabulary.from_ids(["11", "12", "13"])
PAIRS = "user,item,Day time\n7,12,am\n3,11,pm\n7,11,\n3,11,am\n"


@pytest.mark.parametrize(
    "text",
    [
        "11 12 13",
        "[11, 12, 13]",
        '[\n "11",\n "12",\n "13"\n]',
        "'11'\n'12'\n'13'\n",
        "11,12\n13\n",
        "- 11\n- 12\n- 13\n",
        "sold,11\nsold,12\nsold,13\n",
        "item,why\n11,a\n,b\n12,c\n13,d\n",
    ],
)
def test_item_list_formats(write_file, text):
    assert read_item_list(write_file(text), ITEMS) == ["11", "12", "13"]


def test_rows_without_an_id_are_skipped_with_a_warning(write_file, tmp_path, caplog):
    path = write_file("item,title\n11,Up\n,Heat\n12,Big\n")
    pd.read_csv(path).to_parquet(parquet_path := tmp_path / "list.parquet")
    assert read_titles(path, ITEMS) == {"11": "Up", "12": "Big"}
    assert read_item_list(parquet_path, ITEMS) == ["11", "12"]
    assert caplog.messages[0] == f"{path}: Line 3 has no id. Skipped rows without an id: 1."
    assert "Row 2 has no id" in caplog.messages[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("11\n12\n(2 rows)\n", "Line 3.*count of rows"),
        ("11,12,99\n13\n98\n", "one id on each line"),
        ("item;why\n11;a\n1.029;b\n", "'1.029' is not written as"),
        ("11\n12.0\n", "'12.0' is not written as"),
        ("item,why\n,a\n,b\n", "Line 2.*the id is empty"),
    ],
)
def test_invalid_item_list_raises(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_item_list(write_file(text), ITEMS)


@pytest.mark.parametrize(
    "text",
    [
        "item,year,Film Title\n11,1988,Big Fish\n",
        "item,year,track_name\n11,1988,Big Fish\n",
        "item_id:token\tmovie_title:token_seq\n11\tBig Fish\n",
        '{"11": "Big Fish"}',
    ],
)
def test_title_column_is_inferred(write_file, text):
    assert read_titles(write_file(text), ITEMS) == {"11": "Big Fish"}


@pytest.mark.parametrize("header", ["item,year,genre", "item,brand_name,size", "item,title_en,title_fr"])
def test_missing_or_ambiguous_title_column_raises(write_file, header):
    with pytest.raises(InputError, match="which column has the titles"):
        read_titles(write_file(f"{header}\n11,a,b\n"), ITEMS)


def list_histories(data):
    return [data.items.ids[data.histories.get_row(user)].tolist() for user in range(len(data.users))]


@pytest.mark.parametrize("title", ["Shop export, January\n\n", "# made by a script\n", "sep=,\n"])
@pytest.mark.parametrize("body", ["13,11\n12,11,13\n11,12\n", "1 13 11\n2 12 11 13\n3 11 12\n"])
def test_title_line_is_not_a_query(write_file, title, body):
    assert list_histories(read_histories(write_file(title + body))) == [
        ["13", "11"],
        ["12", "11", "13"],
        ["11", "12"],
    ]


@pytest.mark.parametrize("header", ["query,item", "ID,Item", "Kunde,Artikel"])
def test_header_is_not_a_query(write_file, header):
    path = write_file(f"{header}\n1,13\n1,11\n2,12\n")
    like = {"columns": {"user": "Kunde", "item": "Artikel"}}
    assert list_histories(read_histories(path, like=like)) == [["13", "11"], ["12"]]


@pytest.mark.parametrize("header", ["Kunde,Artikel", "who,item"])
def test_unknown_query_header_raises(write_file, header):
    with pytest.raises(InputError, match="Name two columns query and item"):
        read_histories(write_file(f"{header}\n1,13\n1,11\n2,12\n"))


def test_prose_line_among_text_ids_is_a_query(write_file):
    assert list_histories(read_histories(write_file("Big Fish\n1917,300\nUp,Heat\n")))[0] == ["Big Fish"]


@pytest.mark.parametrize(
    ("text", "other_format"),
    [
        ("1,13,11\n2,12,11,13\n3,11,12\n4,13,12,11,14\n", "sequences"),
        ("13\t12\t11\n11\t14\t13\t12\n14\t11\n12\t13\t11\n", "item-lines"),
    ],
)
def test_ambiguous_line_format_warns(write_file, caplog, text, other_format):
    jaxrec.read(write_file(text))
    read_histories(write_file(text))
    jaxrec.read(write_file(text), format=other_format)
    assert [line.endswith(f"pass `format={other_format!r}`.") for line in caplog.messages] == [True, True]


def test_pairs_keep_their_order_and_their_context(write_file, tmp_path):
    pd.read_csv(write_file(PAIRS)).to_parquet(parquet_path := tmp_path / "pairs.parquet")
    for path, id_type in ((write_file("Requests\n\n" + PAIRS.replace(",", "; ")), str), (parquet_path, int)):
        users, items, context = read_pairs(path, {"day_time": "category", "city": "category"})
        assert (users, items) == (list(map(id_type, [7, 3, 7, 3])), list(map(id_type, [12, 11, 11, 11])))
        assert context.decode_rows(slice(None)) == {"day_time": [["am"], ["pm"], [], ["am"]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item\n", "no rows"),
        ("user,item\n1,2\n3,\n", "Line 3, column 'item'"),
        ("user,item\n1,2\n1,2,3\n", "Line 3 has 3"),
    ],
)
def test_invalid_pairs_raise(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_pairs(write_file(text), {})


def test_predictions_are_in_the_order_of_the_file(run_cli):
    data = jaxrec.Interactions.from_pairs([7, 7, 3, 3], [11, 12, 11, 12], values=[5, 3, 2, 1])
    recommender = fit(jaxrec.Popularity(), jaxrec.split(data, "none", predict="rating").train)
    recommender.save("model")
    Path("pairs.csv").write_text(PAIRS)
    _, *rows = csv.reader(run_cli("predict model --pairs pairs.csv").splitlines())
    users, items, ratings = zip(*rows, strict=True)
    assert (users, items) == (("7", "3", "7", "3"), ("12", "11", "11", "11"))
    assert list(map(float, ratings)) == pytest.approx(recommender.predict(users, items), abs=1e-5)
    Path("pairs.csv").write_text("user,item\n7.0,11.0\n")
    assert "'7.0' is not written as the known ids are" in run_cli("predict model --pairs pairs.csv", status=2)
