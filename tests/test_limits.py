"""Input size limits, out-of-memory errors and thread safety."""

import functools
import gzip
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import jax
import pytest
from helpers import create_small_model, fit, format_csv, make_cyclic_histories
from threadpoolctl import threadpool_info, threadpool_limits

import jaxrec
from jaxrec import InputError, Interactions, limits
from jaxrec.data import interactions
from jaxrec.distributed.hardware import limit_blas_threads
from jaxrec.engine.timing import Stopwatch
from jaxrec.serving.ranker import Ranker

MEMORY_LIMITED_SCRIPT = """
import itertools, resource
import psutil, jaxrec

data = jaxrec.read("log.csv")
recommender = jaxrec.fit(jaxrec.Popularity(), data, progress=False)
recommender.recommend()
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (2 << 30)] * 2)
for call in (
    lambda: recommender.recommend(itertools.count()),
    lambda: recommender.recommend(k=10**12),
    lambda: jaxrec.read("overlong.gz"),
    lambda: jaxrec.read("parts"),
    lambda: jaxrec.NextItNet(length=10**9),
    lambda: jaxrec.fit(jaxrec.NextItNet(dim=1024, blocks=1, length=2048, batch_size=512), data, progress=False),
):
    try:
        call()
    except jaxrec.InputError as error:
        print(error)
"""


@functools.cache
def fit_small_model(name):
    """Returns a shared recommender. Tests that must not warm its compilation cache load a saved copy."""
    return fit(create_small_model(name), Interactions.from_sequences(make_cyclic_histories()), epochs=1)


def test_oversized_input_raises_within_memory_and_time_limits(tmp_path):
    (tmp_path / "log.csv").write_text(format_csv(make_cyclic_histories()))
    (tmp_path / "overlong.gz").write_bytes(gzip.compress(b"7" * (1 << 24)) * 512)  # One line of 8 GB.
    (tmp_path / "parts").mkdir()
    duckdb.sql('SELECT 1 AS "user", 1 AS item FROM range(20000001)').write_parquet(
        str(tmp_path / "parts/0.parquet")
    )
    for part in range(1, 100):
        os.link(tmp_path / "parts/0.parquet", tmp_path / f"parts/{part}.parquet")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "MALLOC_ARENA_MAX": "2"}
    result = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    expected = [
        "over 1,000,000 items in a history",
        "k must be an integer, from 1 to 1,000,000,000",
        "over 33,554,432 characters in a line",
        "over 2,000,000,000 events",
        "'length' must be an integer, at least 1, at most 16,384",
        "out of device memory. Lower `length` (now 2,048) or `dim` (now 1,024) or `batch_size` (now 512).",
    ]
    assert len(result.stdout.splitlines()) == len(expected), result.stdout + result.stderr
    for line, message in zip(result.stdout.splitlines(), expected, strict=True):
        assert message in line


def test_item_count_above_the_limit_raises(monkeypatch):
    monkeypatch.setattr(interactions, "MAX_ITEMS", 2)
    assert len(Interactions.from_pairs([1, 1], [1, 2]).items) == 2
    with pytest.raises(InputError, match="over 2 items"):
        Interactions.from_pairs([1, 1, 1], [1, 2, 3])


def test_history_of_maximum_length_is_accepted():
    recommender = fit(
        create_small_model("nextitnet", blocks=1),
        Interactions.from_sequences(make_cyclic_histories()),
        epochs=1,
    )
    history = list(itertools.islice(itertools.cycle("123"), limits.MAX_HISTORY_LENGTH))
    assert recommender.recommend(history) == recommender.recommend(history[-100:])


def test_out_of_memory_while_ranking_names_the_options_to_lower(monkeypatch):
    def raise_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."
        )

    recommender = fit(
        create_small_model("ials"), Interactions.from_sequences(make_cyclic_histories()), epochs=1
    )
    monkeypatch.setattr(Ranker, "_find_dense_top_k", raise_out_of_memory)
    with pytest.raises(InputError, match=r"ials ran out of device memory. Lower `dim` \(now 16\)"):
        recommender.recommend(["1"])
    with pytest.raises(InputError, match="ensemble ran out of device memory"):
        jaxrec.blend([recommender, recommender]).recommend(["1"])


@pytest.mark.parametrize(
    ("name", "shard_tables"),
    [("nextitnet", False), ("ials", False), ("item-knn", False), ("ensemble", False), ("nextitnet", True)],
)
def test_concurrent_requests_match_sequential_requests(name, shard_tables, tmp_path):
    histories = make_cyclic_histories()
    fit_small_model(name).save(tmp_path / "model")
    sequential, concurrent = (
        jaxrec.load(tmp_path / "model", devices=jaxrec.Devices(shard_tables=shard_tables)) for _ in range(2)
    )
    requests = [
        {"user": user, "k": 1 + index % 40} if index % 2 else {"history": history, "deny": [str(index % 60)]}
        for index, (user, history) in enumerate(histories.items())
    ]
    # There is no warm-up request, so the threads also race during compilation.
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda request: concurrent.recommend(**request), requests))
    assert results == [sequential.recommend(**request) for request in requests]


def test_overlapping_blas_limits_restore_the_thread_count():
    first, second = limit_blas_threads(), limit_blas_threads()
    with threadpool_limits(2, "blas"):
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {2}


@pytest.mark.parametrize("name", ["nextitnet", "gru4rec", "ials", "bpr"])
def test_single_request_does_not_recompile_for_another_k_or_length(name):
    recommender = fit_small_model(name)
    recommender.recommend(["1"], k=1)
    with Stopwatch() as timer:
        results = [recommender.recommend(["1", "2", "3"] * n, k=n, deny=["4"]) for n in (2, 17, 33, 500)]
    assert (list(map(len, results)), timer.compilation_count) == ([2, 17, 33, 56], 0)
