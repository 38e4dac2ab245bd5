"""Id conversion in requests, and the independence of the queries of a batch."""

import enum
import uuid
from decimal import Decimal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import create_small_model, fit, make_context_data, make_cyclic_histories, make_rating_data

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.data.vocabulary import Vocabulary


class Item(str, enum.Enum):  # noqa: UP042
    BEST = "184"


def fit_popularity(convert=int):
    """Ranks 184, 20, 3, 4."""
    histories = [[184, 20, 3, 4], [184, 20, 3], [184, 20], [184]]
    return fit(jaxrec.Popularity(), Interactions.from_sequences([list(map(convert, x)) for x in histories]))


@pytest.fixture(scope="module", params=[int, str, "{}.0".format], ids=["int", "text", "float_text"])
def popularity(request):
    return fit_popularity(request.param)


def get_integer_ids(top):
    return [int(float(item)) for item in top.items]


ID_COLLECTIONS = {
    "float": lambda: [184.0],
    "float_text": lambda: ["184.0"],
    "decimal": lambda: [Decimal("184.00")],
    "bytes": lambda: [b"184"],
    "line": lambda: ["184\n"],
    "enum": lambda: [Item.BEST],
    "set": lambda: {np.int16(184)},
    "generator": lambda: (np.float32(x) for x in [184]),
    "float32_array": lambda: np.array([184], np.float32),
    "bytes_array": lambda: np.array([b"184"]),
    "jax_array": lambda: jnp.array([184]),
    "jax_scalars": lambda: list(jnp.array([184])),
    "pandas_with_gap": lambda: pd.Series([184, None]),
    "pandas_category": lambda: pd.Series(["184"], dtype="category"),
    "polars": lambda: pl.Series([184.0]),
    "arrow": lambda: pa.array([184]),
}


@pytest.mark.parametrize("create_ids", ID_COLLECTIONS.values(), ids=ID_COLLECTIONS)
def test_ids_of_any_scalar_type_match(popularity, create_ids):
    assert get_integer_ids(popularity.recommend(deny=create_ids())) == [20, 3, 4]
    assert get_integer_ids(popularity.recommend(allow=create_ids())) == [184]
    assert get_integer_ids(popularity.recommend(create_ids(), seen="remove")) == [20, 3, 4]


INVALID_IDS = {
    "pandas_frame": pd.DataFrame({"item": [184]}),
    "polars_frame": pl.DataFrame({"item": [184]}),
    "arrow_table": pa.table({"item": [184]}),
    "matrix": np.array([[184]]),
    "tuples": [(184,)],
    "lists": [[184], [20]],
    "records": [{"item": 184}],
    "mask": np.array([True, False]),
    "fraction": [184.5],
    "rounded_float64": [2.0**53],
    "rounded_float32": pd.Series([2**24 + 1], dtype="float32"),
    "bytes": b"184",
    "scalar": np.array(184),
}


@pytest.mark.parametrize("ids", INVALID_IDS.values(), ids=INVALID_IDS)
@pytest.mark.parametrize("argument", ["allow", "deny", "histories", "users"])
def test_values_that_are_not_ids_raise(argument, ids):
    request = {"histories": [ids]} if argument == "histories" else {"histories": [[3]], argument: ids}
    if argument == "users":
        del request["histories"]
    with pytest.raises(InputError, match=r"\bids?\b"):
        list(fit_popularity().recommend_many(**request))


def test_scientific_notation_raises_only_for_numeric_ids():
    with pytest.raises(InputError, match="scientific"):
        fit_popularity().recommend(deny=["1.84E+02"])
    assert fit_popularity("x{}".format).recommend(["1e5"]).unknown == ["1e5"]


def test_exact_id_text_has_priority():
    vocabulary = Vocabulary.from_ids(["7", "7.0", "007", "None"])
    indices, unknown = vocabulary.find_requested(["7.0", 7.0, "007", "07", None])
    assert (indices.tolist(), unknown) == ([1, 0, 2, -1, -1], ["07", None])


def test_interactions_use_the_same_id_conversion():
    key = uuid.UUID(int=5)
    data = Interactions.from_pairs([key, b"u"], np.array([1.0, 2.0]))
    assert (data.users.ids.tolist(), data.items.ids.tolist()) == (["u", str(key)], [1, 2])
    with pytest.raises(InputError, match="NaN"):
        Interactions.from_pairs([1], [np.nan])


@pytest.mark.parametrize(
    "items",
    [
        [b"it's", "é".encode(), b"\xff\x00"],
        [uuid.UUID(int=number) for number in range(3)],
        [Decimal("1"), Decimal("2.5"), Decimal("3")],
    ],
    ids=["bytes", "uuid", "decimal"],
)
def test_denying_the_training_item_column_excludes_all_items(items):
    frame = pd.DataFrame({"user": [1, 1, 2], "item": items})
    assert fit(jaxrec.Popularity(), jaxrec.read(frame)).recommend(deny=frame["item"]).items == []


def test_every_method_converts_ids_and_lists_unknown_allowed_ids():
    recommender = fit(jaxrec.LastItemKNN(), Interactions.from_sequences(make_cyclic_histories(40)))
    first, second, third = recommender.items.ids[:3]
    allow = [float(second), float(third), 999.0, 999]
    results = [
        recommender.recommend([float(first)], allow=allow, deny=[float(third)]),
        recommender.similar(float(first), allow=allow, deny=[float(third)]),
        recommender.generate([float(first)], length=1, allow=allow, deny=[float(third)]),
    ]
    assert [(top.items, top.unknown) for top in results] == [([second], [999])] * 3
    assert recommender.recommend([first, "new"], allow=allow).unknown == ["new", 999]
    assert recommender.recommend(user=2.0) == recommender.recommend(user=2)


def assert_batch_equals_single_requests(recommender, requests):
    names = {"history": "histories", "user": "users", "context": "contexts", "user_features": "user_features"}
    for ordered_requests in (requests, requests[::-1]):
        columns = {
            plural: [request.get(name) for request in ordered_requests] for name, plural in names.items()
        }
        for request, actual in zip(ordered_requests, recommender.recommend_many(**columns, k=3), strict=True):
            expected = recommender.recommend(**request, k=3)
            assert (actual.source, actual.unknown) == (expected.source, expected.unknown)
            assert actual.scores == pytest.approx(expected.scores, abs=1e-4)


def test_queries_with_different_arguments_are_independent():
    recommender = fit(create_small_model("fbgd"), make_context_data(40), epochs=2)
    users, items = recommender.users.ids, recommender.items.ids
    requests = [
        {"user": users[0]},
        {"user": users[1], "history": [items[0], "new"]},
        {"history": items[2:4]},
        {"user": users[2], "context": {"when": "night"}},
        {},
        {"user": "new"},
    ]
    assert_batch_equals_single_requests(recommender, requests)


def test_rating_requests_convert_ids_and_are_independent():
    recommender = fit(
        create_small_model("mf"), jaxrec.split(make_rating_data(40), "none", predict="rating").train, epochs=2
    )
    user, (first, second) = recommender.users.ids[0], recommender.items.ids[:2]
    assert_batch_equals_single_requests(
        recommender, [{"history": {first: 1}}, {"history": [first]}, {"user": user}]
    )
    expected = [recommender.predict(None, first), recommender.predict(user, second)]
    encoded_user, encoded_item = str(user).encode(), str(second).encode()
    assert recommender.predict([None, encoded_user], [first, encoded_item]) == pytest.approx(expected)
    assert recommender.predict(encoded_user, encoded_item) == pytest.approx(expected[1])


def test_allow_and_deny_flags_convert_and_accumulate_ids(run_cli):
    fit_popularity().save("model")
    Path("deny.txt").write_text("3\n")

    def recommend(*arguments):
        return [entry["item"] for entry in run_cli("recommend model --json --history 4", *arguments)]

    assert recommend("--deny", "184.0") == [20, 3]
    assert recommend("--deny", "184", "--deny", "20") == [3]
    assert recommend("--deny", "184.0", "--deny-file", "deny.txt") == [20]
    assert recommend("--allow", "20,98,99") == [20]
    assert "Unknown ids of --allow: 2, such as 98, 99." in run_cli.err
    for text in ("184 20", "184;20", "[184, 20]"):
        assert "commas only" in run_cli("recommend model --history 4 --deny", text, status=2)
