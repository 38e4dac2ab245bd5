"""The data sets of the speed benchmarks, and the options with which each model is compared with its peers."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from runners.harness import BenchmarkData

import jaxrec
from jaxrec.data.array_utils import compute_offsets
from jaxrec.data.holdout import Holdout
from jaxrec.data.vocabulary import Vocabulary
from jaxrec.serving.requests import QueryBuilder

MAX_QUERIES = 1000
POSITIONS_PER_STEP = {"cpu": 1600, "gpu": 12_800, "tpu": 12_800}


class Case(NamedTuple):
    """One model and its peers, which take their sizes from jaxrec's `options`.

    `label` distinguishes the variants of a model. A `goal` overrides that of the workload.
    """

    label: str
    model: str
    options: dict[str, Any]
    peers: tuple[str, ...] = ()
    goal: float | None = None


class Workload(NamedTuple):
    """A data set and its cases. Each system is timed until its validation Recall@20 reaches `goal`."""

    name: str
    data: BenchmarkData
    goal: float | None
    cases: list[Case]
    seconds_between_checks: float = 0.5


def create_sequences(
    item_count: int, length: int, user_count: int, uses_every_item: bool = False
) -> jaxrec.Interactions:
    """Returns sequences of `length` + 1 events. Half are determined by their predecessor, half are long-tailed."""
    rng, popularity = np.random.default_rng(0), 1 / (np.arange(item_count) + 10)
    events = rng.choice(item_count, (user_count, length + 1), p=popularity / popularity.sum()).astype(
        np.int32
    )
    for position in range(1, length + 1):
        is_determined = rng.random(user_count) < 0.5
        events[is_determined, position] = (events[is_determined, position - 1] ^ 5) % item_count
    if uses_every_item:
        events[:, :-2].flat[rng.choice(user_count * (length - 1), item_count, replace=False)] = np.arange(
            item_count
        )
    ids = Vocabulary.from_ids(range(user_count)), Vocabulary.from_ids(range(item_count))
    return jaxrec.Interactions(*ids, np.arange(user_count + 1) * (length + 1), events.ravel(), "file")


def create_benchmark_data(
    train: jaxrec.Interactions, holdout: Holdout, max_queries: int = MAX_QUERIES
) -> BenchmarkData:
    """Returns the training set, with sessions ordered by start time, and a sample of the scorable queries."""
    order = (
        np.arange(len(train.users)) if train.times is None else np.argsort(train.times[train.offsets[:-1]])
    )
    query_builder = QueryBuilder(train.users[order], train.items, {}, train, False)
    queries, targets = query_builder.map_holdout(holdout.interactions, *holdout.build_item_targets())
    is_scorable = (targets.where(targets.values >= 0).lengths > 0) & (queries.histories.lengths > 0)
    query_indices = np.random.default_rng(0).permutation(np.flatnonzero(is_scorable))[:max_queries]
    sequences, histories, targets = (
        (x.flatten(), compute_offsets(x.lengths))
        for x in (train.histories[order], queries.histories[query_indices], targets[query_indices])
    )
    return BenchmarkData(
        len(train.items),
        *sequences,
        queries.users[query_indices],
        *histories,
        *targets,
        holdout.protocol.seen == "remove",
    )


def create_validation_data(split: jaxrec.Split) -> BenchmarkData:
    return create_benchmark_data(split.train, split.validation)


def create_sequence_case(
    model: str, length: int, platform: str, peers: tuple[str, ...], **options: Any
) -> Case:
    """Returns a case with Adam, only item inputs and an unregularised next-item loss, as the peers have."""
    sizes = {"dim": 64, "length": length, "batch_size": max(1, POSITIONS_PER_STEP[platform] // length)}
    unregularized = {
        "look_ahead": 0,
        "label_smoothing": 0,
        "hide_seen": False,
        "averaging": 0,
        "weight_decay": 0,
    }
    adam = {"optimizer": "adamw", "learning_rate": 0.003, "schedule_type": "constant", "warmup_steps": 0}
    network = {"dropout": 0.2, "use_time": False, "repeat_head": False}
    return Case(model, model, sizes | unregularized | adam | network | options, peers)


def create_nextitnet_case(length: int, platform: str, blocks: int) -> Case:
    paper_options = {"outer_norm": False, "rezero": False, "tied": False, "item_bias": True, "dropout": 0}
    return create_sequence_case(
        "nextitnet",
        length,
        platform,
        ("recbole", "torch"),
        blocks=blocks,
        recurrent_block=False,
        **paper_options,
    )


def create_sasrec_case(length: int, platform: str) -> Case:
    return create_sequence_case(
        "sasrec", length, platform, ("rectools",), blocks=2, heads=2, expansion=1, positions="learned"
    )


def create_caser_case(length: int, loss: str = "softmax") -> Case:
    """Returns a case of RecBole's default size. Its counterpart of the logistic loss is BPR, with one negative."""
    sizes = {"dim": 64, "length": length, "horizontal_filters": 8, "vertical_filters": 4, "horizon": 1}
    options = {"loss": loss, "dropout": 0.4, "learning_rate": 0.003, "batch_size": 512}
    if loss == "logistic":
        options["negatives"] = 1
    return Case(f"caser {loss}, L {length}", "caser", sizes | options, ("recbole",))


def create_gru4rec_case(label: str = "gru4rec", **options: Any) -> Case:
    sizes = {"dim": 100, "batch_size": 32, "negatives": 2048, "input_dropout": 0.1, "dropout": 0}
    defaults = {
        "loss": "cross-entropy",
        "learning_rate": 0.1,
        "momentum": 0,
        "popularity_exponent": 0.75,
    }
    return Case(label, "gru4rec", sizes | defaults | options, ("official",))


def create_synthetic_workload(item_count: int, length: int, platform: str) -> Workload:
    event_count = max(3 * item_count, 200_000 if platform == "cpu" else 4_000_000)
    interactions = create_sequences(item_count, length + 2, event_count // length, uses_every_item=True)
    cases = [
        create_nextitnet_case(length, platform, blocks=4),
        create_sequence_case("grurec", length, platform, ("recbole",), blocks=1),
        create_caser_case(length)._replace(label="caser"),
        create_gru4rec_case(),
    ]
    # On a CPU, an epoch over a large catalogue takes hours.
    goal = 0.4 if platform != "cpu" or item_count <= 10_000 else None
    return Workload(
        f"{item_count:,} items, length {length}",
        create_validation_data(jaxrec.split(interactions, "last", seen="keep")),
        goal,
        cases,
    )


def load_real_workload(name: str, data_directory: Path, platform: str) -> Workload:
    if name == "gowalla":
        train, test = (
            jaxrec.read(data_directory / f"gowalla-lightgcn/{part}.txt.gz", order="none")
            for part in ("train", "test")
        )
        split = jaxrec.split(train, "none", test=test)
        cases = [
            Case(model, model, {"dim": 64}, ("implicit",) if model == "ials" else ())
            for model in ("ials", "fbgd", "eals", "icd")
        ]
        cases.append(Case("bpr", "bpr", {"dim": 64}, ("implicit",), goal=0.094))
        cases.append(Case("lambdafm", "lambdafm", {"dim": 64}, goal=0.172))
        # Against implicit, the goal is its best score when tuned on the test set. jaxrec is not tuned there.
        return Workload(
            name, create_benchmark_data(split.train, split.test, len(train.users)), 0.152, cases, 0
        )
    if name == "yoochoose":
        train, validation, test = (
            jaxrec.read(data_directory / f"yoochoose-100k/yoochoose-clicks-100k_{part}.txt.gz")
            for part in ("train_tr", "train_valid", "test")
        )
        cases = [
            create_gru4rec_case("gru4rec cross-entropy"),
            create_gru4rec_case(
                "gru4rec bpr-max",
                loss="bpr-max",
                learning_rate=0.05,
                momentum=0.2,
                popularity_exponent=0.5,
            ),
            create_gru4rec_case(
                "gru4rec width 480",
                dim=480,
                batch_size=48,
                input_dropout=0,
                dropout=0.2,
                learning_rate=0.07,
                popularity_exponent=0.2,
            ),
        ]
        return Workload(
            name,
            create_validation_data(jaxrec.split(train, validation=validation, test=test, seen="keep")),
            0.62,
            cases,
        )
    path, goal, cases = {
        "beauty": ("amazon-beauty/Beauty.txt.gz", 0.1, [create_sasrec_case(50, platform)]),
        "ml-1m": (
            "ml-1m/ML-1M.txt.gz",
            0.3,
            [
                create_nextitnet_case(50, platform, blocks=10),
                create_sasrec_case(200, platform),
                create_sequence_case("gated-scan", 200, platform, (), blocks=2),
                create_sequence_case("grurec", 50, platform, ("recbole",), blocks=1),
                *(create_caser_case(5), create_caser_case(5, "logistic"), create_caser_case(50)),
            ],
        ),
    }[name]
    return Workload(
        name,
        create_validation_data(jaxrec.split(jaxrec.read(data_directory / path), "last", seen="remove")),
        goal,
        cases,
    )
