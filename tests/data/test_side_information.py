"""Reading context and feature tables, and their handling in splits, filters and saved models."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import fit

import jaxrec
from jaxrec import InputError
from jaxrec.data.readers.side_tables.features import read_side_table

EVENTS_CSV = (
    "user,item,time,City,price\nann,1,3,Rome,1.5\nann,2,1,Oslo,2\nbob,2,2,rome ,\nbob,3,4,Oslo|Bern,0.25\n"
)
ITEMS_CSV = "item,title,genres,price\n1,Up,Comedy|Drama,1.5\n2,Heat,Drama,2\n3,Jaws,,\n4,Big,Comedy,3\n"
EXPECTED_ITEM_ROWS = {
    "1": {"genres=comedy": 1, "genres=drama": 1, "price": 1.5},
    "2": {"genres=drama": 1, "price": 2},
    "3": {},
    "4": {"genres=comedy": 1, "price": 3},
}


def list_feature_rows(features):
    return [
        {name: x for name, x in zip(features.names.ids, row, strict=True) if x}
        for row in features.matrix.toarray()
    ]


def get_item_rows(data):
    rows = list_feature_rows(data.item_features.lookup_features(data.items))
    return dict(zip(map(str, data.items.ids), rows, strict=True))


def test_context_is_sorted_with_its_events(write_file):
    expected = [
        {"city=oslo": 1, "price": 2},
        {"city=rome": 1, "price": 1.5},
        {"city=rome": 1},
        {"city=bern": 1, "city=oslo": 1, "price": 0.25},
    ]
    semicolons = EVENTS_CSV.replace(",", ";").replace(".", ",")
    for source in (
        write_file(EVENTS_CSV),
        write_file(semicolons, "other.csv"),
        pd.read_csv(write_file(EVENTS_CSV)),
    ):
        assert list_feature_rows(jaxrec.read(source, context="city, price").context) == expected


@pytest.mark.parametrize(
    ("cells", "column", "expected"),
    [
        ("7 12 7.0 3", "x", ["x=12", "x=3", "x=7"]),
        ("7 12 7 3", "x:number", ["x"]),
        ("0 1 1 0", "x", ["x"]),
        ("1.5 2.5 1.5 NA", "x", ["x"]),
        ("1.5 2.5 1.5 2.5", "x:category", ["x=1.5", "x=2.5"]),
    ],
)
def test_integers_are_categories_unless_declared(write_file, cells, column, expected):
    text = "user,item,x\n" + "".join(f"1,{item},{cell}\n" for item, cell in enumerate(cells.split()))
    assert list(jaxrec.read(write_file(text), context=[column]).context.names.ids) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,200.5", "3", "$4.25"], [1200.5, 3, 4.25]),
        (["1.200,5", "1.000", "4,25 €"], [1200.5, 1000, 4.25]),
        (["1\xa0200,5", "-0,125", "7%"], [1200.5, -0.125, 7]),
        (["1,200", "2,000,000", "1e3"], [1200, 2e6, 1000]),
        (["\N{MINUS SIGN}3.25", "1.5"], [-3.25, 1.5]),
        (["1.250", ".5", "n/a"], [1.25, 0.5, 0]),
        (["1,200", "999"], "Line 2.*thousands or decimals"),
        (["1,5", "2.5"], "Line 3.*not written as the other"),
        (["1.200 €", "950 €"], "Line 2.*thousands or decimals"),
        (["101,205,307", "5,7"], "Line 2.*For a list"),
        (["1e99", "2.5"], "Line 2.*too large"),
        (["3.5|4", *["1.5", "2.5"] * 6], "Line 2.*not a number"),
    ],
)
def test_number_formats(write_file, cells, expected):
    path = write_file("user\titem\tx\n" + "".join(f"1\t{item}\t{cell}\n" for item, cell in enumerate(cells)))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            jaxrec.read(path, context="x")
    else:
        assert jaxrec.read(path, context="x").context.matrix.toarray().ravel().tolist() == expected


@pytest.mark.parametrize(
    ("text", "context", "message"),
    [
        (EVENTS_CSV, "citty", "no column 'citty' for `context=`. Did you mean 'city'"),
        (EVENTS_CSV, "item", "item column"),
        (
            EVENTS_CSV.replace("0.25", "cheap"),
            "price:number",
            "Line 5, column 'price': 'cheap' is not a number",
        ),
        (EVENTS_CSV.replace(",2\n", ",2.5\n").replace("0.25", "cheap"), "price", "Line 5, column 'price'"),
        ("1 5 3 4\n2 4 6\n3 9 1 2 5 7\n", "city", "one history per line"),
    ],
)
def test_invalid_context_raises(write_file, text, context, message):
    with pytest.raises(InputError, match=message):
        jaxrec.read(write_file(text), context=context)


def test_training_set_has_only_its_context_features(write_file):
    split = jaxrec.split(jaxrec.read(write_file(EVENTS_CSV), context="city"), "last")
    assert list_feature_rows(split.train.context) == [{"city=oslo": 1}, {"city=rome": 1}]
    assert list(split.train.context.names.ids) == ["city=oslo", "city=rome"]
    later = jaxrec.read(write_file("user,item,time,city\nann,3,2,Bonn\n", "later.csv"), context="city")
    merged = jaxrec.split(split.interactions, "none", test=later).interactions
    assert list_feature_rows(merged.context)[:3] == [{"city=oslo": 1}, {"city=bonn": 1}, {"city=rome": 1}]


@pytest.mark.parametrize(
    "text",
    [
        ITEMS_CSV,
        ITEMS_CSV.replace(",", "\t"),
        ITEMS_CSV.replace(",", ";").replace(".", ","),
        ITEMS_CSV.replace(",", " , ").replace("Drama,", "DRAMA,"),
        "\ufeffOur films, 2024\n\n" + ITEMS_CSV.replace("\n", "\r\n\r\n"),
        ITEMS_CSV.replace("item,", "film number,"),
        "[Export] January\n" + ITEMS_CSV,
        "Exported,2026-01-01,by,me\n" + ITEMS_CSV.replace("item", "id"),
        ITEMS_CSV.replace("3,Jaws", "\ufeffitem,title,genres,price\n3,Jaws"),
        "Films, genres, prices, January\n" + ITEMS_CSV,
        ITEMS_CSV.replace("price\n", "price\n----,-----,------,-----\n"),
        ITEMS_CSV.replace("3,Jaws", "item,title,genres,price\n3,Jaws"),
        "".join(f"{n - 1 if n else ''},{line}" for n, line in enumerate(ITEMS_CSV.splitlines(keepends=True))),
        "".join(
            f"{n + 1 if n else 'id'},{line}" for n, line in enumerate(ITEMS_CSV.splitlines(keepends=True))
        ),
        ITEMS_CSV.replace("Comedy|Drama", "\"['Comedy', 'Drama']\""),
        "title,genres,MovieID,price\nUp,Comedy|Drama,1,1.5\nHeat,Drama,2,2\nJaws,,3,\nBig,Comedy,4,3\n",
        "item,genres,price\n1,Comedy,1.5\n1,Drama,1.5\n2,Drama,2\n4,Comedy,3\n",
        "item_id:token\tgenres:token_seq\tprice:float\n1\tComedy Drama\t1.5\n2\tDrama\t2\n4\tComedy\t3\n",
        json.dumps(
            {
                1: {"genres": ["Comedy", "Drama"], "price": 1.5},
                2: {"genres": "Drama", "price": 2},
                4: {"genres": ["Comedy"], "price": 3},
            }
        ),
    ],
)
def test_feature_table_formats(write_file, text):
    data = jaxrec.read(write_file(EVENTS_CSV), item_features=write_file(text, "items"))
    assert get_item_rows(data) == EXPECTED_ITEM_ROWS


def test_summary_describes_each_field(write_file):
    data = jaxrec.read(write_file(EVENTS_CSV), item_features=write_file(ITEMS_CSV, "items"))
    expected = "title (nothing shared), genres (2 categories), price (number)"
    assert data.item_features.features.describe_fields() == expected


def test_typed_feature_tables(write_file, tmp_path):
    frame = pd.read_csv(write_file(ITEMS_CSV, "items.csv")).assign(
        genres=[["Comedy", "Drama"], ["Drama"], [], ["Comedy"]]
    )
    frame.to_parquet(tmp_path / "items.parquet")
    for source in (frame, tmp_path / "items.parquet"):
        data = jaxrec.read(pd.read_csv(write_file(EVENTS_CSV)), item_features=source)
        assert (get_item_rows(data), list(data.items.ids)) == (EXPECTED_ITEM_ROWS, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("1::Up, Up (1995)::A|B\n2::Heat (1995)::B\n4::Big (1988)::A\n", "3"),
        ('{"1": ["a", "b", "b"], "2": ["b"], "4": ["a"]}', "feature"),
        ("1 a b\n2 b\n4 a\n", "feature"),
        ("1\ta\tb\n2\tb\n4\ta\n", "feature"),
    ],
)
def test_features_without_a_header(write_file, text, field):
    a, b = {f"{field}=a": 1}, {f"{field}=b": 1}
    data = jaxrec.read(write_file(EVENTS_CSV), item_features=write_file(text, "items"))
    assert get_item_rows(data) == {"1": a | b, "2": b, "3": {}, "4": a}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,genre\n8,a\n9,a\n", "No id in column 'item' is a known item"),
        ("item,title\n1,Up\n2,Heat\n", "No two items share a feature"),
        ("item,genre\n1,a\n,a\n", "Line 3, column 'item': the id is empty"),
        ("item,genre\n1,a\n2,a,b\n", "Line 3 has 3 fields"),
        ("item,price\n1,1.5\n2,1.5\n1,2.5\n", "Line 4, column 'price': an earlier row"),
        ("album_id,artist_id,genre\n1,2,a\n2,1,a\n", "Several columns may hold"),
        ("item,genre\n1,a\n2,a\nTotal,2\n", "Line 4 is a total row"),
        ("item,genre,Genre\n1,a,b\n2,a,b\n", "Columns 2 and 3 are both 'genre'"),
        ("item,genre\n1,a\n2.0,a\n", "'2.0' is not written as the known ids are"),
        ('{"1": ["a"], "2": ["a"], "1": ["b"]}', "'1' is given twice"),
        ("[1, 2]", "one object from ids"),
        ("", "no rows"),
    ],
)
def test_invalid_feature_table_raises(write_file, text, message):
    with pytest.raises(InputError, match=f"items: .*{message}"):
        jaxrec.read(write_file(EVENTS_CSV), item_features=write_file(text, "items"))


@pytest.mark.parametrize(
    ("column", "cells", "warning"),
    [
        ("x", ["3", "3,8", "8,12"], "Line 3, column 'x': '3,8' is read as one number"),
        ("x", ["a", "a, b", "a, b"], "Line 3, column 'x': 'a, b' is read as one category"),
        ("x:number", ["3", "3,8", "8,12"], None),
        ("x", ["3", "3,8", "8,05"], None),
        ("x", ["3 €", "3,8 €", "8 €"], None),
        ("x", ["Paris, TX", "Paris, TX", "Rome"], None),
    ],
)
def test_cells_that_may_be_lists_warn(write_file, column, cells, warning, caplog):
    text = f"item\t{column}\n" + "".join(f"{item}\t{cell}\n" for item, cell in enumerate(cells, 1))
    jaxrec.read(write_file(EVENTS_CSV), item_features=write_file(text, "items"))
    assert [line.partition(". If")[0] for line in caplog.messages] == ([warning] if warning else [])


def test_new_item_columns_are_matched_to_trained_fields(write_file, caplog):
    data = jaxrec.read(
        write_file(EVENTS_CSV), item_features=write_file(ITEMS_CSV.replace("price", "net_price"), "items")
    )

    def read_new_items(text):
        table = read_side_table(
            write_file(text, "new"), "item", data.items, None, like=data.item_features.features
        )
        return list_feature_rows(table.features)

    caplog.clear()
    for name in ("net_price", "Net Price", "netPrice", "net-price"):
        assert read_new_items(f"item,GENRES,{name},note\n9,Drama,2.5,x\n") == [
            {"genres=drama": 1, "net_price": 2.5}
        ]
    assert not caplog.messages
    assert read_new_items("item,genres,cost\n9,Drama,2.5\n") == [{"genres=drama": 1}]
    assert caplog.messages == ["The model reads net_price, which the table of items lacks. It ignores cost."]
    with pytest.raises(InputError, match=r"no item feature 'genre'\. Did you mean 'genres'"):
        read_new_items("item,genre,net_price\n9,Drama,2.5\n")
    with pytest.raises(InputError, match=r"'9\.0' is not written as the known ids are"):
        read_new_items("item,genres,net_price\n9.0,Drama,2.5\n")


def test_items_with_features_stay_candidates_until_a_filter_drops_them(write_file):
    arguments = {"source": write_file(EVENTS_CSV), "item_features": write_file(ITEMS_CSV, "items")}
    assert list(jaxrec.split(jaxrec.read(**arguments), "last").train.items.ids) == ["1", "2", "4"]
    assert list(jaxrec.read(**arguments, min_item_events=2).items.ids) == ["2"]


def test_side_information_is_saved_with_the_model(write_file, tmp_path):
    users = {"ann": ["x"], "bob": ["x"], "cy": ["x"]}
    data = jaxrec.read(
        write_file(EVENTS_CSV),
        context="city,price",
        item_features=write_file(ITEMS_CSV, "items"),
        user_features=users,
    )
    fit(jaxrec.Popularity(), data).save(tmp_path / "model")
    saved = jaxrec.load(tmp_path / "model").contents.histories
    assert (saved.fingerprint, get_item_rows(saved)) == (data.fingerprint, EXPECTED_ITEM_ROWS)
    other = jaxrec.read(write_file(EVENTS_CSV), context="city", item_features=write_file(ITEMS_CSV, "items"))
    assert data.fingerprint != other.fingerprint
    np.testing.assert_array_equal(saved.user_features.ids.ids, ["cy", "ann", "bob"])
