"""Multi-file input, chunked processing, and the cost of large inputs."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import create_small_model, fit, format_csv, get_histories, list_queries, make_cyclic_histories

import jaxrec
from jaxrec import InputError, Interactions
from jaxrec.data import array_utils, ragged
from jaxrec.data.readers.tables import database
from jaxrec.models.sequential import inference

HEADER, *ROWS = format_csv(make_cyclic_histories()).splitlines(keepends=True)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "parts").mkdir()
    return tmp_path / "parts"


def test_multiple_text_files_are_concatenated(directory, write_file):
    reordered_rows = [
        "Time;Item;User\n",
        *(";".join(row.strip().split(",")[::-1]) + "\n" for row in ROWS[300:600]),
    ]
    (directory / "part-1.csv").write_text(HEADER)
    (directory / "part-2.csv").write_text("An export\n" + HEADER + "".join(ROWS[:300]))
    (directory / "part-3.csv").write_text("")
    (directory / "part-10.csv").write_text("".join(reordered_rows))
    (directory / "part-11.csv.gz").write_bytes(gzip.compress("".join([HEADER, *ROWS[600:]]).encode()))
    (directory / "_SUCCESS").write_text("done")
    expected = jaxrec.read(write_file(HEADER + "".join(ROWS)), order="file")
    for source in (
        directory,
        f"{directory}/part-*",
        sorted(
            directory.glob("p*"), key=lambda path: len(path.name) * 1000 + int(path.name.split(".")[0][5:])
        ),
    ):
        data = jaxrec.read(source, order="file")
        assert (data.fingerprint, data.source["files"]) == (expected.fingerprint, 5)


def test_parquet_files_with_different_types_are_concatenated(directory):
    pd.DataFrame({"user": np.int8([1, 2]), "item": [7, 8]}).to_parquet(directory / "a.parquet")
    pd.DataFrame({"item": ["007", "7"], "user": [1, 2**40], "extra": 0}).to_parquet(directory / "b.parquet")
    assert get_histories(jaxrec.read(directory)) == {1: ["7", "007"], 2: ["8"], 2**40: ["7"]}


def test_train_command_accepts_multiple_files(run_cli):
    Path("a.csv").write_text(HEADER + "".join(ROWS[:300]))
    Path("b.csv").write_text(HEADER + "".join(ROWS[300:]))
    trained = run_cli("train a.csv b.csv --model popularity --out model --json")
    assert run_cli("evaluate model log.csv --json")["test"] == trained["test"]


@pytest.mark.parametrize(
    ("second_file", "message"),
    [
        ("user,item,time\n1,2,1700000000\n\n3,4,soon\n", r"b.csv: Line 4, column 'time': 'soon'"),
        ("user,item,time\n1,2,1700000000,9\n", r"b.csv: Line 2 has 4 fields"),
        ("item,title\n1,Heat\n", r"b.csv: There is no column 'user', as in the first file"),
        ("user,item\n1,2\n", r"b.csv: There is no column 'time'"),
        ("10,Alien,1700000000\n11,Brazil,1700000000\n", r"b.csv: It has no header"),
        ("user,item,rating,time\n1,2,5,1700000000\n", r"b.csv: It has values, and the first file has none"),
        ("User,Item,Time\n1,2,1700000000\nUser,Item,Time\n", r"b.csv: Line 3.*the header is repeated"),
        ("PAR1", r"b.csv is parquet and .*a.csv is not"),
    ],
)
def test_error_names_the_invalid_file(directory, second_file, message):
    (directory / "a.csv").write_text("user,item,time\n" + "1,2,1700000000\n" * 3)
    (directory / "b.csv").write_text(second_file)
    with pytest.raises(InputError, match=message):
        jaxrec.read(directory)


def test_invalid_file_set_raises(directory, write_file):
    lines = write_file("1 2 3\n4 5 6 7\n")
    for source, message in (
        (directory, "has no files"),
        ([lines, lines], "are one file"),
        ([lines, write_file("1 2", "b")], "Only tables"),
    ):
        with pytest.raises(InputError, match=message):
            jaxrec.read(source)


def test_directory_symlinks_are_followed_and_copies_raise(directory, write_file):
    (directory / "_temporary").mkdir()
    for path in (directory / "a.csv", directory / "_temporary/a.csv", directory.parent / "b.csv"):
        path.write_text(f"user,item\n1,{path.stem}\n")
    assert get_histories(jaxrec.read(f"{directory}/**/*.csv")) == {"1": ["a"]}
    (directory / "up").symlink_to(directory.parent)
    assert get_histories(jaxrec.read(directory)) == {"1": ["a", "b"]}
    (directory / "a.csv.gz").write_bytes(gzip.compress(b"user,item\n1,a\n"))
    with pytest.raises(InputError, match="look like copies"):
        jaxrec.read(directory)
    (directory / "a.csv.gz").unlink()
    (directory / "c.csv").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"Cannot read .*c\.csv"):
        jaxrec.read(directory)


def test_mixed_float_and_text_ids_raise(directory):
    for name, users in (("a", [1.0]), ("b", ["1"])):
        pd.DataFrame({"user": users, "item": 7}).to_parquet(directory / f"{name}.parquet")
    with pytest.raises(InputError, match="floats in one file and text in another"):
        jaxrec.read(directory)


def test_output_inside_the_input_directory_raises(run_cli):
    assert "would be read as data" in run_cli("train . --model popularity", status=2)


@pytest.mark.parametrize(
    "header",
    [
        'user\titem\t"note',
        'user\titem\t"size 5" disk',
        '"user"\t"item"\t"a note"',
        '\ufeffuser\titem\t"a\tb"',
    ],
)
@pytest.mark.parametrize("name", ["log.tsv", "back\\sl[a]sh.tsv"])
def test_quotes_in_the_header_drop_no_row(write_file, header, name):
    rows = [f"1\t{item}\tx\n" for item in range(1506)]
    rows[1500] = '1\t1500\t5"\n'
    assert len(jaxrec.read(write_file("".join([header, "\n", *rows]), name))) == 1506


def test_unbalanced_quote_with_carriage_returns_raises(write_file):
    with pytest.raises(InputError, match=r"Line 1202 .* spans lines"):
        jaxrec.read(write_file("user,item\r" + "a,x\rb,y\r" * 600 + 'a,"p\rb,q\rc,r"\r'))


@pytest.mark.parametrize("raw_id", ["007", "+7", "7.0", "1e2", " 7", "seven", str(2**70), "-0"])
def test_non_canonical_id_beyond_the_sample_is_preserved(write_file, raw_id):
    rows = "".join(f"{n % 9},{n % 8},{n % 5 + 1},{1_700_000_000 + n}\n" for n in range(1500))
    data = jaxrec.read(write_file(f"user,item,rating,time\n{rows},,,\n1,{raw_id},NA,1800000000\n"))
    assert set(data.items.ids) == {*map(str, range(8)), raw_id.strip()}
    assert (len(data), np.isnan(data.values).sum()) == (1501, 1)
    assert get_histories(data)["1"][-1] == raw_id.strip()


def test_serial_dates_and_header_rule(write_file):
    expected = jaxrec.read(write_file("user,item,date\na,x,2024-01-16 06:00\na,y,2024-01-17 00:00\n")).times
    for text in (
        "user,item,date\na,x,45307.25\na,y,45308\n",
        "user;item;time\n----;----;----\na;x;45307,25\na;y;45308\n",
    ):
        np.testing.assert_array_equal(jaxrec.read(write_file(text)).times, expected)
    assert get_histories(jaxrec.read(write_file("user,item\n----,----\n1,2\n"))) == {"1": ["2"]}


@pytest.mark.parametrize("order", ["time", "file", "none"])
def test_results_are_independent_of_chunk_size(write_file, monkeypatch, order):
    rng = np.random.default_rng(0)
    rows = zip(*rng.integers(0, [[40], [30], [5], [50]], (4, 2000)), strict=True)
    path = write_file("user,item,rating,time\n" + "".join(f"u{u},{i},{r},{t}\n" for u, i, r, t in rows))

    def run_pipeline():
        split = jaxrec.split(jaxrec.read(path, order=order))
        report = jaxrec.evaluate(fit(jaxrec.Popularity(), split.train), split.test)
        return (
            get_histories(split.interactions),
            split.interactions.values.tolist(),
            split.interactions.repeat_fraction,
            list_queries(split.test),
            dict(report),
        )

    expected = run_pipeline()
    for module in (array_utils, ragged):
        monkeypatch.setattr(module, "CHUNK_SIZE", 64)
    monkeypatch.setattr(ragged.Ragged.iter_chunks, "__defaults__", (64,))
    monkeypatch.setattr(database, "FETCH_CHUNK_SIZE", 300)
    assert run_pipeline() == expected


def test_validation_is_limited_to_max_validation_users(monkeypatch):
    split = jaxrec.split(Interactions.from_sequences(make_cyclic_histories()), "last")
    subset = split.validation.sample_users(20)
    assert len(list_queries(subset)) == 20
    assert all(query in list_queries(split.validation) for query in list_queries(subset))
    monkeypatch.setattr("jaxrec.engine.fit.MAX_VALIDATION_USERS", 20)
    recommender = fit(jaxrec.Popularity(), split.train, validation=split.validation, metric="mrr")
    assert recommender.record["best_score"] == jaxrec.evaluate(recommender, subset, "mrr")["mrr"]


def test_output_selection_needs_no_cross_device_communication():
    hidden = jaxrec.Devices().distribute(np.zeros((8, 3, 2), np.float32), lambda _: True)
    code = inference._gather_outputs.lower(hidden, np.zeros((4, 8), int)).compile().as_text()
    assert "gather(" in code
    assert not any(name in code for name in ("all-reduce", "all-gather", "all-to-all", "collective"))


@pytest.mark.parametrize("name", ["nextitnet", "gru4rec", "grurec", "gated-scan", "ensemble"])
def test_every_event_of_a_long_history_is_encoded_once(name, monkeypatch):
    length, position_counts, build_encoder = 20_000, [], inference._build_chunk_encoder
    history = np.random.default_rng(0).integers(0, 50, length)
    split = jaxrec.split(Interactions.from_sequences([history]), "fraction", test_fraction=0.8)
    members = {"members": (create_small_model("grurec"), jaxrec.Popularity())} if name == "ensemble" else {}
    recommender = fit(create_small_model(name, **members), split.train, epochs=1)

    def build_counting_encoder(*arguments):
        encode = build_encoder(*arguments)

        def count_and_encode(shard, params):
            position_counts.append((shard[0].items >= 0).sum())
            return encode(shard, params)

        return count_and_encode

    monkeypatch.setattr(inference, "_build_chunk_encoder", build_counting_encoder)
    assert jaxrec.evaluate(recommender, split.test).protocol["queries"] == 0.8 * length
    assert 0.8 * length <= sum(position_counts) <= length
