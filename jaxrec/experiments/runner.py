"""One complete run: fits a model on a split, tests it and saves it."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jaxrec import models
from jaxrec.data.interactions import Interactions
from jaxrec.data.provenance import EventSubset, add_earlier_training
from jaxrec.data.splits import Split
from jaxrec.distributed import multihost
from jaxrec.distributed.devices import Devices
from jaxrec.engine.callbacks import Callback
from jaxrec.engine.checkpoint_format import back_up_checkpoints
from jaxrec.engine.ensembling import build_ensemble
from jaxrec.engine.fit import fit, refit as refit_model
from jaxrec.errors import InputError
from jaxrec.evaluation import Report, evaluate, resolve_metrics
from jaxrec.experiments.config import Config
from jaxrec.experiments.datasets import RELATION_ARGUMENTS, RunDataset
from jaxrec.models.ensemble import Ensemble
from jaxrec.models.popularity import Popularity
from jaxrec.models.selection import get_default_model_name
from jaxrec.serving.recommender import Recommender
from jaxrec.serving.serialization import CHECKPOINT_DIRECTORY, reserve_directory

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class RunResult:
    """The saved recommender, with its test report and the popularity baseline's. Both need a test set."""

    recommender: Recommender
    test: Report | None
    popularity: Report | None


def train(
    dataset: RunDataset,
    config: Config,
    output_directory: Path,
    *,
    metrics: str | None = None,
    validation_metric: str | None = None,
    resume: bool = False,
    refit: bool = False,
    grow: Recommender | None = None,
    start: Recommender | None = None,
    members: Sequence[Recommender] = (),
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    in_comparison: bool = False,
    devices: Devices | None = None,
) -> RunResult:
    """Fits, tests and saves a model. The arguments that are not listed are those of `fit`.

    Args:
        dataset: The split, and how its data was read.
        config: The model, its options and its schedule.
        output_directory: Where the model is saved. A model that is already there is replaced only at the end.
        metrics: The test metrics, separated by commas.
        validation_metric: The metric that selects the epoch.
        refit: Whether to train again on the training and validation events, for the selected number of epochs.
        members: Fitted models. If there are any, only the weights of their ensemble are fitted.
        in_comparison: Whether to ignore unsupported side information, and to skip logging the options and
            testing the popularity baseline.

    Returns:
        The saved recommender and the test reports.
    """
    split = dataset.split
    model = _create_model(split.train, config, members).resolve(split.train, split.protocol.seen)
    metric_names = list(resolve_metrics(metrics, model, split.protocol.predict))
    if grow is not None and refit:
        raise InputError("`refit` trains from scratch, and `grow` does not. Pass only one of them.")
    if not in_comparison:
        _check_side_information_supported(model, split.train, start)
        _log_model(model, split)

    checkpoints = [output_directory / CHECKPOINT_DIRECTORY / stage for stage in ("fit", "refit")]
    training_set = split.train
    fit_arguments: dict[str, Any] = {"seed": config.seed or 0, "resume": resume, "start": start}
    fit_arguments |= {"progress": progress, "devices": devices}
    with ExitStack() as stack:
        multihost.run_on_primary(lambda: stack.enter_context(reserve_directory(output_directory)))
        with back_up_checkpoints(checkpoints if multihost.is_primary_process() else [], resume=resume):
            if members and isinstance(model, Ensemble):
                # An old save does not list its training events, but `_create_model` has checked them.
                subset = EventSubset(training_set)
                members = [x.with_contents(training=(subset, *x.contents.training[1:])) for x in members]
                fitted = build_ensemble(model, members, split.validation, validation_metric)
            else:
                fitted = fit(
                    model,
                    training_set,
                    validation=split.validation,
                    epochs=config.epochs,
                    patience=config.patience,
                    metric=validation_metric,
                    grow=grow,
                    checkpoint=checkpoints[0],
                    callbacks=callbacks,
                    **fit_arguments,
                )
        record = fitted.record
        if refit and split.validation is not None:
            logger.info("Training again for %d epochs, with the validation events.", record["best_epoch"])
            training_set = split.before_test
            fitted = refit_model(
                fitted.model, record, training_set, checkpoint=checkpoints[1], **fit_arguments
            )
            record = record | {"refit": fitted.record}
        recommender, report = _test_recommender(fitted, record, dataset, metric_names, training_set)
        baseline_report = None
        if report is not None and not in_comparison:
            baseline = fit(Popularity(), training_set, progress=False)
            baseline_report = evaluate(baseline, split.test, metric_names)
        multihost.run_on_primary(lambda: recommender.save(output_directory))
    return RunResult(recommender, report, baseline_report)


def _test_recommender(
    fitted: Recommender,
    record: dict[str, Any],
    dataset: RunDataset,
    metrics: list[str],
    training_set: Interactions,
) -> tuple[Recommender, Report | None]:
    """Returns the recommender to save, which holds all events and can repeat the test, and its test report."""
    split = dataset.split
    # Stored as a mask over the saved events, the training set needs no copy.
    earlier_subsets = add_earlier_training(training_set, fitted.contents.training)[1:]
    training = EventSubset(split.interactions, split.get_event_mask(training_set)), *earlier_subsets
    recommender = fitted.with_contents(
        histories=split.interactions, training=training, in_test=split.in_test, seen=split.protocol.seen
    )
    report = None if split.test is None else evaluate(recommender, split.test, metrics)
    record = record | {"reading": dict(dataset.read_arguments), "fingerprints": dataset.fingerprints}
    if report is None:
        record |= {"protocol": asdict(split.protocol)}
    else:
        record |= {"protocol": report.protocol, "test": dict(report) | report.breakdown}
    return recommender.with_contents(record=record), report


def _create_model(train: Interactions, config: Config, members: Sequence[Recommender]) -> models.Model:
    if not members:
        name = config.model or get_default_model_name(train, config.to_dict() | config.options)
        return models.create_model(name, config.options)
    if config.model not in (None, Ensemble.name) or config.options.keys() - {"mode", "weights"}:
        raise InputError("With `members`, the model is an ensemble, whose only options are mode and weights.")
    # Other training events may include the ones that are held out here.
    if any(member.contents.fingerprint != train.fingerprint for member in members):
        raise InputError(
            "A member was trained on other events. Train all with the same data, split and seed, without `refit`."
        )
    return Ensemble.from_options(config.options | {"members": [member.model for member in members]})


def _log_model(model: models.Model, split: Split) -> None:
    for submodel in model.submodels:
        options = " ".join(f"{name}={value}".replace(" ", "") for name, value in submodel.options.items())
        logger.info("Model: %s %s", submodel.name, options)
    if split.validation is None and model.schedule.max_epochs > 1:
        logger.info("There is no validation set, so the last epoch is kept.")
    if model.needs_seen_items and split.protocol.seen == "remove":
        logger.info("%s promotes seen items, which are excluded here. Pass `seen='keep'`.", model.name)


def _check_side_information_supported(
    model: models.Model, train: Interactions, start: Recommender | None
) -> None:
    inherited = {} if start is None else start.contents.histories.side_information
    relations = [relation for relation in RELATION_ARGUMENTS if getattr(train, relation)]
    for kind in (*train.side_information, *relations):
        if not (model.can_use(kind) or kind in inherited):
            alternatives = ", ".join(name for name, other in models.MODELS.items() if other().can_use(kind))
            inputs = "`item_features` or `item_embeddings`" if kind == "item_features" else f"`{kind}`"
            raise InputError(f"{model.name} cannot use {inputs}. Omit it, or choose one of {alternatives}.")
