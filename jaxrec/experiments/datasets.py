"""Reading and splitting the files of a run, and evaluating a saved model on a file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxrec.data.filters import drop_rare
from jaxrec.data.holdout import Predict, Protocol
from jaxrec.data.interactions import Interactions
from jaxrec.data.merge import merge
from jaxrec.data.overlap import find_matching_events, find_overlap
from jaxrec.data.queries import Seen
from jaxrec.data.readers import read
from jaxrec.data.splits import Split, split
from jaxrec.data.targets import build_holdout, count_skipped
from jaxrec.errors import InputError
from jaxrec.evaluation import Report, evaluate, resolve_metrics
from jaxrec.serving.recommender import Recommender

Files = Path | list[Path]

RELATION_ARGUMENTS = ("friends", "coordinates")
_FEATURE_ARGUMENTS = ("item_features", "item_embeddings", "user_features")
SIDE_TABLE_ARGUMENTS = (*_FEATURE_ARGUMENTS, *RELATION_ARGUMENTS)
_TEXT_ARGUMENTS = ("item_text", "text_model")
_FILTER_ARGUMENTS = ("min_user_events", "min_item_events")


@dataclass(frozen=True, eq=False)
class RunDataset:
    """A split, with the arguments of `read` and the fingerprints that identify its files later."""

    split: Split
    read_arguments: Mapping[str, Any]
    fingerprints: list[str]


def read_and_split(
    path: Files,
    reading: Mapping[str, Any],
    method: str | None = None,
    test: Path | None = None,
    validation: Path | None = None,
    known: Interactions | None = None,
    **split_arguments: Any,
) -> RunDataset:
    """Reads the files with the `read` arguments in `reading`, and passes the other arguments to `split`."""
    if known is None:
        data = read(path, **_omit_keys(reading, _FILTER_ARGUMENTS))
    else:
        data = read_later_file(known, path, reading, _FILTER_ARGUMENTS)
    reading = {**reading, "like": data.source}
    test_data, validation_data = (
        None if file is None else read_later_file(data, file, reading) for file in (test, validation)
    )
    filtered = _apply_filters(data, reading, known)
    result = split(
        filtered, method, test=test_data, validation=validation_data, known=known, **split_arguments
    )
    fingerprints = [_compute_events_fingerprint(x) for x in (data, test_data) if x is not None]
    return RunDataset(result, reading, fingerprints)


def get_warm_start_arguments(
    start: Recommender, reading: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arguments of `read` and of `split` for data on which `start` is warm-started.

    Feature files are not read again, since the model holds their tables. A new table of item features has the
    text columns and the encoder of the saved one.
    """
    inherited = _omit_keys(start.record.get("reading", {}), _FEATURE_ARGUMENTS + _TEXT_ARGUMENTS)
    table = start.contents.side_information.get("item_features")
    if "item_features" in reading and table is not None and table.features.text_model is not None:
        text_fields = [field for field, kind in table.features.fields.items() if kind == "text"]
        inherited |= {"item_text": text_fields, "text_model": table.features.text_model}
    split_arguments: dict[str, Any] = {"known": start.contents.histories, "seen": start.contents.seen}
    if start.model.predicts_ratings:
        split_arguments["predict"] = "rating"
    return inherited | dict(reading), split_arguments


def read_later_file(
    train: Interactions,
    path: Files,
    reading: Mapping[str, Any],
    ignored: tuple[str, ...] = _FILTER_ARGUMENTS + SIDE_TABLE_ARGUMENTS + _TEXT_ARGUMENTS,
) -> Interactions:
    """Reads a file with the order and context of `train`, and without the `ignored` arguments of `read`."""
    order: dict[str, Any] = {} if train.order == "time" else {"order": train.order}
    context: dict[str, Any] = {} if train.context is None else {"context": train.context.columns}
    return read(path, **_omit_keys(reading, ignored) | order | context)


def _compute_events_fingerprint(interactions: Interactions) -> str:
    """Omits the side tables: a saved model holds them, so the events alone identify a file."""
    interactions = interactions.with_all_ratings().without_item_features
    return replace(interactions, user_features=None, friends=None, coordinates=None).fingerprint


def _apply_filters(
    data: Interactions, reading: Mapping[str, Any], known: Interactions | None
) -> Interactions:
    """Applies `drop_rare`. With `known`, only if `data` contains most of it, so that dropped rows are not new."""
    filters = {name: reading[name] for name in _FILTER_ARGUMENTS if name in reading}
    if not filters or (
        known is not None and find_overlap(known, data.with_all_ratings())[0].sum() <= len(known) / 2
    ):
        return data
    return drop_rare(data, **filters)


def _omit_keys(reading: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in reading.items() if name not in names}


def evaluate_file(
    recommender: Recommender,
    path: Files,
    reading: Mapping[str, Any],
    *,
    metrics: str | None = None,
    method: str | None = None,
    predict: Predict | None = None,
    seen: Seen | None = None,
    popularity_penalty: float = 0.0,
) -> Report:
    """Evaluates `recommender` on the events of `path` that it was not trained on.

    The training file is evaluated on the saved split. A file without new events is evaluated on those of the saved
    test events that it contains.

    Args:
        recommender: A fitted model.
        path: The file or files to read.
        reading: Arguments of `read` that override those of training.
        metrics: Comma-separated metric names.
        method: A split method that selects the targets among the new events; the others are history.
        predict: The prediction task; by default that of training.
        seen: The rule for seen items; by default that of training.
        popularity_penalty: As for `evaluate`.
    """
    saved_protocol = recommender.record.get("protocol", {})
    ranking_task = "next" if recommender.contents.histories.ordered else "set"
    default_task = "rating" if recommender.model.predicts_ratings else ranking_task
    predict = predict or saved_protocol.get("predict", default_task)
    metric_names = list(resolve_metrics(metrics, recommender.model, predict))
    tables = {"items": reading.get("item_features"), "users": reading.get("user_features")}
    tables |= {name: reading.get(name) for name in ("item_embeddings", "text_model")}
    reading = {**recommender.record.get("reading", {}), **reading}
    recommender = recommender.with_features(**tables, encoding=reading.get("encoding"))
    contents, record = recommender.contents, recommender.record
    histories, is_target = contents.histories, contents.in_test
    data = read_later_file(histories, path, reading)
    is_original = is_target is not None and _compute_events_fingerprint(data) in record["fingerprints"]
    data = data.get_events(for_ratings=predict == "rating")
    data = data if is_original else _apply_filters(data, reading, histories)
    if is_target is not None and (is_original or find_overlap(histories, data)[0].all()):
        if method not in (None, saved_protocol["split"]):
            raise InputError(
                f"The model was trained on this data with `method={saved_protocol['split']!r}`, so "
                f"`method={method!r}` would test it on training events. Retrain it with that split."
            )
        method = saved_protocol["split"]
        is_target = is_target if is_original else is_target & find_matching_events(data, histories)
        skipped = data.source["skipped"] if is_original else count_skipped(data, is_target)
    else:
        histories, is_target = merge(histories, data)
        skipped = count_skipped(data, is_target)
        if method is not None:
            is_target &= split(histories, method, predict=predict).in_test
    protocol = Protocol(method or "given", predict, seen or contents.seen)
    holdout = build_holdout(histories, is_target, protocol, skipped)
    if holdout is None:
        raise InputError(
            "The data holds nothing to test this model on: its events or copies of them were in training, or "
            "each new user has one event. Pass a file of later events."
        )
    return evaluate(recommender, holdout, metric_names, popularity_penalty=popularity_penalty)
