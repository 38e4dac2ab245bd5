"""`jaxrec train`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import jaxrec
from jaxrec.cli import training_options
from jaxrec.cli.options import DataPaths, JsonFlag, Metrics, ReadFlags, SplitFlags, get_explicit_flags
from jaxrec.cli.printing import print_json, print_metrics, print_table
from jaxrec.errors import InputError

if TYPE_CHECKING:
    from jaxrec.experiments.runner import RunResult

_TIMING_TEMPLATE = (
    "Training took {train_seconds:.1f} s, at {targets_per_second:,.0f} targets/s; "
    "compiling {compile_seconds:.1f} s, validating {validation_seconds:.1f} s."
)

logger = logging.getLogger(__name__)


def train(
    paths: DataPaths,
    read_flags: ReadFlags,
    split_flags: SplitFlags,
    config_flags: training_options.ConfigFlags,
    host_flags: training_options.HostFlags,
    model: training_options.ModelName = None,
    config: training_options.ConfigFile = None,
    out: Annotated[Path | None, Option(help="Directory for the model. Default: a new one in runs/.")] = None,
    resume: Annotated[bool, Option("--resume", help="Resume from the checkpoint in --out, if any.")] = False,
    refit: Annotated[bool, Option("--refit", help="Retrain on the training and validation sets.")] = False,
    start: Annotated[
        Path | None,
        Option("--from", metavar="DIR", help="Warm-start this model on the newer events of DATA."),
    ] = None,
    grow: Annotated[
        Path | None, Option(metavar="DIR", help="Deepen this trained stack, by default to twice its blocks.")
    ] = None,
    members: Annotated[
        list[Path] | None, Option("--member", metavar="DIR", help="A trained ensemble member. Repeatable.")
    ] = None,
    metrics: Metrics = None,
    validation_metric: training_options.ValidationMetric = None,
    tensorboard: Annotated[Path | None, Option(metavar="DIR", help="Directory for TensorBoard logs.")] = None,
    shard_tables: Annotated[
        bool | None, Option(help="Shard embedding tables across devices. Default: if too large for one.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a model, evaluate it against a baseline, and save it."""
    from jaxrec import models
    from jaxrec.experiments import runner
    from jaxrec.experiments.datasets import get_warm_start_arguments

    if resume and out is None:
        raise InputError("--resume needs --out, the directory that contains the checkpoint.")
    if host_flags.is_distributed and out is None:
        raise InputError("Multi-host training needs --out, a directory that all hosts share.")
    is_primary = host_flags.join_job()
    if sum(map(bool, (grow, start, members))) > 1:
        raise InputError("Pass only one of --from, --grow and --member.")
    shallow_recommender, start_recommender = (jaxrec.load(path) if path else None for path in (grow, start))
    member_recommenders = [jaxrec.load(path) for path in members or ()]
    run_config, read_options = config_flags.build_config(model, config), get_explicit_flags(read_flags)
    split_options: dict[str, Any] = {}
    if shallow_recommender is not None:
        run_config = run_config.inherit_for_deepening(shallow_recommender.model)
    if start_recommender is not None:
        run_config = run_config.inherit_for_warm_start(start_recommender.model)
        read_options, split_options = get_warm_start_arguments(start_recommender, read_options)
    if run_config.model and not members:
        models.create_model(run_config.model, run_config.options)  # Fail before reading a large data set.
    if tensorboard and out and tensorboard.resolve().is_relative_to(out.resolve()):
        raise InputError("--tensorboard must be outside --out, which is replaced when the model is saved.")
    epoch_callbacks = [jaxrec.tensorboard(tensorboard)] if tensorboard and is_primary else []

    out = training_options.resolve_output_directory(out, paths)
    dataset = training_options.read_dataset(paths, read_options, split_flags, [run_config], **split_options)
    with training_options.log_resume_hint(f"--out {out} --resume"):
        outcome = runner.train(
            dataset,
            run_config,
            out,
            metrics=metrics,
            validation_metric=validation_metric,
            resume=resume,
            refit=refit,
            grow=shallow_recommender,
            start=start_recommender,
            members=member_recommenders,
            callbacks=epoch_callbacks,
            devices=jaxrec.Devices(shard_tables=shard_tables),
        )
    if not is_primary:
        return
    if as_json:
        statistics = dataset.split.interactions.describe()
        print_json(_summarize_outcome(outcome) | {"data": statistics, "out": str(out)})
    else:
        _print_outcome(outcome)
    logger.info("Saved the model to %s.", out)


def _summarize_outcome(outcome: "RunResult") -> dict[str, Any]:
    recommender = outcome.recommender
    record = {name: x for name, x in recommender.record.items() if name not in ("reading", "fingerprints")}
    return {
        "model": recommender.model.name,
        "test": None,
        "popularity": outcome.popularity and dict(outcome.popularity),
        "replay": (outcome.test and outcome.test.replay) or None,
        "options": recommender.model.options,
        **record,
    }


def _print_outcome(outcome: "RunResult") -> None:
    model, record = outcome.recommender.model, outcome.recommender.record
    if len(model.submodels) > 1:
        names = [member.name for member in model.submodels]
        epochs = ["{best_epoch} of {epochs}".format(**x) if "epochs" in x else "" for x in record["members"]]
        print_table([("member", "weight", "epoch"), *zip(names, model.submodel_weights, epochs, strict=True)])
    else:
        print("Kept epoch {best_epoch} of {epochs}.".format(**record), end=" ")
    print(_TIMING_TEMPLATE.format(**record))
    if outcome.test is None or outcome.popularity is None:
        print("There is no test set, so there are no metrics.")
        return
    baseline = {"biases alone" if model.predicts_ratings else "popularity": dict(outcome.popularity)}
    print_metrics(outcome.test.list_rows(model.name) | baseline)
    print(outcome.test.describe_protocol())
