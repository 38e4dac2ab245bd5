"""`jaxrec tune`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from jaxrec.cli import training_options
from jaxrec.cli.options import DataPaths, JsonFlag, ReadFlags, SplitFlags, get_explicit_flags
from jaxrec.cli.printing import print_json
from jaxrec.errors import require_extra

logger = logging.getLogger(__name__)


def tune(
    paths: DataPaths,
    read_flags: ReadFlags,
    split_flags: SplitFlags,
    config_flags: training_options.ConfigFlags,
    model: training_options.ModelName = None,
    config: training_options.ConfigFile = None,
    search: Annotated[
        list[str] | None,
        Option(metavar="NAME=LOW..HIGH | NAME=A,B,...", help="An option's range or choices. Repeatable."),
    ] = None,
    minutes: Annotated[float, Option(min=0, help="Time limit of the search, in minutes.")] = 10,
    trials: Annotated[int | None, Option(min=1, help="Maximum trial count, including earlier runs.")] = None,
    out: Annotated[
        Path | None, Option(help="Directory for the study and the best config. Default: a new one in runs/.")
    ] = None,
    validation_metric: training_options.ValidationMetric = None,
    as_json: JsonFlag = False,
) -> None:
    """Tune a model's options on the validation set and write the best config."""
    with require_extra("tune", "Tuning"):
        from jaxrec.experiments import tuning
    from jaxrec import models
    from jaxrec.experiments.assignments import parse_settings
    from jaxrec.experiments.config import CONFIG_FILE_NAME

    run_config, search_ranges = config_flags.build_config(model, config), parse_settings(search or ())
    if run_config.model:
        models.create_model(run_config.model, run_config.options)  # Fail before reading a large data set.
    out = training_options.resolve_output_directory(out, paths)
    dataset = training_options.read_dataset(paths, get_explicit_flags(read_flags), split_flags, [run_config])
    split, config_path = dataset.split, out / CONFIG_FILE_NAME
    with training_options.log_resume_hint(f"--out {out}"):
        result = tuning.tune(
            run_config,
            split.train,
            split.validation,
            out,
            search=search_ranges,
            metric=validation_metric,
            minutes=minutes,
            trials=trials,
        )
    if as_json:
        best = {"model": result.config.model, "options": result.config.options, "config": str(config_path)}
        print_json(vars(result) | best | {"data": split.interactions.describe(), "out": str(out)})
    else:
        print(f"Validation {result.metric}: {result.best:.4f}, and {result.default:.4f} with the defaults.")
        print("Trials: " + ", ".join(f"{count} {state}" for state, count in result.trials.items()) + ".")
        print(result.config.to_yaml(), end="")
    logger.info("To test it, run jaxrec train on the same data and split with --config %s.", config_path)
