"""Float vectors are read by `item_embeddings`, and never as categories."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxrec

EVENTS = pd.DataFrame({"user": [1, 1, 2], "item": [1, 2, 3]})
VECTORS = {1: [0.1, 0.25], 2: [0.3, 0.25], 3: [0.5, -0.75]}


def create_table(cells, column="embedding"):
    return pd.DataFrame({"item": [1, 2, 3], column: list(cells)})


TABLES = {
    "mapping": VECTORS,
    "arrays": {item: np.float32(vector) for item, vector in VECTORS.items()},
    "fields": {item: {"embedding": vector, "genre": "a"} for item, vector in VECTORS.items()},
    "one_hot": dict(zip(VECTORS, np.eye(3), strict=True)),
    "list_column": create_table(VECTORS.values()),
    "printed_lists": create_table(map(str, VECTORS.values())),
    "spaced_text": create_table(["0.1 0.2", None, "0.1 0.2"]),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_float_vectors_raise(table):
    with pytest.raises(jaxrec.InputError, match=r"vectors of \d floats.*its own column"):
        jaxrec.read(EVENTS, item_features=table)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (pd.DataFrame(VECTORS.values()).add_prefix("dim").assign(item=list(VECTORS)), ["number", "number"]),
        (create_table(["1,200.50", "2,300.25", "1,100.75"], "price"), ["number"]),
        (create_table([[8.5, 9.0]] * 3, "size:category"), ["category"]),
        ({1: [3.0, 8.0], 2: [3.0, 5.0], 3: [5.0, 8.0]}, ["category"]),
    ],
)
def test_other_numeric_cells_are_read(table, expected):
    assert list(jaxrec.read(EVENTS, item_features=table).item_features.features.fields.values()) == expected


def read_vectors(source, **arguments):
    data = jaxrec.read(EVENTS, item_embeddings=source, **arguments)
    return data.item_features.lookup_features(data.items).vectors["vector"]


@pytest.mark.parametrize(
    "source",
    [
        *(TABLES[name] for name in ("mapping", "arrays", "fields", "list_column", "printed_lists")),
        create_table(VECTORS.values()).assign(title=list("abc"), tags=[[1, 2], [3, 4], [5, 6]])[::-1],
        pd.DataFrame(VECTORS.values()).add_prefix("dim").assign(item=list(VECTORS)),
        pl.DataFrame({"v": np.float32(list(VECTORS.values())), "item": list(VECTORS)}),
        create_table(VECTORS.values()).to_csv(),
        create_table(map(np.array, VECTORS.values())).to_csv(index=False),
        create_table(VECTORS.values()).to_json(orient="records", lines=True),
        create_table(VECTORS.values()).to_parquet(),
        json.dumps(VECTORS),
        "1 0.1 0.25\n2 0.3 0.25\n3 0.5 -0.75\n",
        "item_id:token\tvector:float_seq\n1\t0.1 0.25\n2\t0.3 0.25\n3\t0.5 -0.75\n",
    ],
    ids=lambda source: type(source).__name__,
)
def test_item_embeddings_are_read_from_every_form(source, write_file):
    source = write_file(source, "vectors") if isinstance(source, str | bytes) else source
    np.testing.assert_array_equal(read_vectors(source), np.float32(list(VECTORS.values())))


@pytest.mark.parametrize("missing", [None, []])
def test_item_without_a_vector_is_reported(missing, caplog):
    for source in (
        {1: [1, 2], 2: missing, 4: [3, 4]},
        create_table([[1, 2], missing, [3, 4]]).assign(item=[1, 2, 4]),
    ):
        np.testing.assert_array_equal(read_vectors(source), [[1, 2], [0, 0], [0, 0], [3, 4]])
    assert "2 of the 3 items have no vector" in caplog.text


def test_one_table_gives_features_and_vectors():
    data = jaxrec.read(EVENTS, item_features=TABLES["fields"], item_embeddings=TABLES["fields"])
    assert (
        data.item_features.features.describe_fields()
        == "genre (1 categories), item_embeddings (vector, 2 dimensions)"
    )
    assert (
        data.fingerprint
        != jaxrec.read(EVENTS, item_features=TABLES["fields"], item_embeddings=TABLES["one_hot"]).fingerprint
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (VECTORS | {3: [1.0]}, "The id 3 has a vector of length 1.* The id 1 has 2"),
        (VECTORS | {2: [0.5, np.nan]}, "The id 2: .*NaN"),
        (VECTORS | {2: [0.5, 1e300]}, "The id 2: .*infinite"),
        (create_table([[0.5, 1], [0.5, None], [0.5, 1]]), "Row 2: .*missing"),
        (VECTORS | {2: ["a", "b"]}, "The id 2: .* is not a list of numbers"),
        (VECTORS | {2: [[1, 2]]}, "The id 2: .* is not a list of numbers"),
        (create_table(["[0.1 ... 0.2]"] * 3), "abbreviated"),
        (create_table(["0,1; -0,2"] * 3), "decimal commas"),
        (create_table(VECTORS.values()).assign(item=[1, 2, 1]), "Row 3: an earlier row"),
        (create_table(VECTORS.values()).assign(image=list(VECTORS.values())), "Several columns"),
        (create_table("abc").assign(price=1.5), "needs a column of ids, and a column of lists"),
        ({1: [0, 0], 2: None}, "empty or zero"),
        ({7: [1, 2]}, "No id in column"),
    ],
)
def test_invalid_item_embeddings_raise(source, message):
    with pytest.raises(jaxrec.InputError, match=message):
        read_vectors(source)
