"""The logic of the benchmarks, at small sizes. No test asserts a speed."""

import gzip
import json
import shutil

import accuracy
import gpu
import numpy as np
import pytest
import throughput
import workloads
from helpers import fit, make_cyclic_histories

import jaxrec


def test_step_benchmark_counts_every_position_as_a_target():
    result = gpu.time_steps(gpu.Shape(items=50, length=6, batch_size=4, dim=8, blocks=1), steps=3, epochs=1)
    assert result["targets_per_second"] * result["step_ms"] / 1000 == pytest.approx(4 * 6)
    assert result["loss"] == pytest.approx(np.log(50), abs=0.1)
    assert result["scratch_mib"] > 0


def test_softmax_benchmark_times_the_complete_loss():
    result = gpu.time_softmax(row_count=8, item_count=1000, width=4, calls=2)
    assert result["loss"] == pytest.approx(np.log(1000), abs=0.1)
    assert result["floor_ms"] == pytest.approx(1e3 * 8 * 8 * 1000 * 4 / 800e12)


def test_failed_peer_gives_no_speedup():
    jaxrec_result = {"targets_per_second": 6}
    assert [
        gpu.compute_speedup("", jaxrec_result, x, 2).value
        for x in ({"targets_per_second": 2}, {"error": "no"})
    ] == [3, None]


def test_throughput_benchmark_prints_and_saves_one_table(tmp_path, capsys):
    """The peer's interpreter fails, so its row must report an error and the benchmark must continue."""
    command = "--items 30 --lengths 5 --models gru4rec grurec --peers recbole --seconds 0.1"
    throughput.main(
        [*command.split(), "--out", str(tmp_path / "t.json"), "--peer-python", shutil.which("false")]
    )
    rows = json.loads((tmp_path / "t.json").read_text())["results"]["rows"]
    assert [(row["model"], row["system"], "error" in row) for row in rows] == [
        ("grurec", "jaxrec", False),
        ("grurec", "recbole", True),
        ("gru4rec", "jaxrec", False),
    ]
    assert all(
        row["recall"] >= row["goal"] and row["seconds_to_goal"] <= row["train_seconds"] for row in rows[::2]
    )
    assert capsys.readouterr().out == (tmp_path / "t.md").read_text()


def test_harness_recall_matches_evaluate():
    split = jaxrec.split(jaxrec.Interactions.from_sequences(make_cyclic_histories()), "last")
    counts = split.train.item_counts.astype(float)
    recall = workloads.create_validation_data(split).compute_recall(
        lambda users, histories: np.tile(counts, (len(users), 1))
    )
    assert recall == jaxrec.evaluate(fit(jaxrec.Popularity(), split.train), split.validation)["recall@20"]


def test_accuracy_benchmark_reports_a_missed_goal(tmp_path, monkeypatch):
    lines = "".join(f"{user} {' '.join(history)}\n" for user, history in make_cyclic_histories().items())
    (tmp_path / "log.gz").write_bytes(gzip.compress(lines.encode()))
    monkeypatch.setitem(
        accuracy.RUNS, "toy", accuracy.Run("log.gz", ["--model", "popularity"], {"recall@10": 0.9})
    )
    result = accuracy.measure_accuracy("toy", tmp_path)
    assert (result["goals_met"], result["protocol"]["queries"]) == (False, 150)
