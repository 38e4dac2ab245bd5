"""`jaxrec compare`."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jaxrec.cli.messages import translate_parameters
from jaxrec.cli.options import DataPaths, JsonFlag, Metrics, ReadFlags, SplitFlags, get_explicit_flags
from jaxrec.cli.printing import format_cell, print_json, print_table
from jaxrec.cli.training_options import ConfigFlags, log_resume_hint, read_dataset, resolve_output_directory
from jaxrec.errors import InputError

if TYPE_CHECKING:
    from jaxrec.experiments.config import Config
    from jaxrec.experiments.report.results import Comparison

logger = logging.getLogger(__name__)


def compare(
    paths: DataPaths,
    read_flags: ReadFlags,
    split_flags: SplitFlags,
    config_flags: ConfigFlags,
    models: Annotated[
        str | None,
        Option(metavar="A,B,...", help="Model names or config files. Default: all applicable models."),
    ] = None,
    minutes: Annotated[
        float | None,
        Option(min=0, help="Total time limit; 0 for none. Default: 8 at 100,000 events; 0 with --models."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="Directory for reports and models. Default: a new one in runs/.")
    ] = None,
    metrics: Metrics = None,
    validation_metric: Annotated[
        str | None, Option(help="Metric that selects epochs and the best model. Default: the first metric.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train several models on one split and rank them."""
    from jaxrec.experiments import comparison as runner
    from jaxrec.experiments.report import html

    names = [name.strip() for name in (models or "").split(",") if name.strip()]
    configs = _build_configs(names, config_flags) if names else {}  # Fail before reading a large data set.
    out = resolve_output_directory(out, paths)
    split_configs = configs.values() or [config_flags.build_config()]
    dataset = read_dataset(paths, get_explicit_flags(read_flags), split_flags, split_configs)
    train = dataset.split.train
    if minutes is None and not names:
        minutes = runner.compute_default_minutes(train)
    configs = configs or _build_configs(runner.list_applicable_models(train), config_flags)
    logger.info("Comparing %d models%s.", len(configs), f" in about {minutes:g} minutes" if minutes else "")
    with log_resume_hint(f"--out {out}"):
        comparison = runner.compare(
            dataset, configs, out, metrics=metrics, metric=validation_metric, minutes=minutes or math.inf
        )
    if not comparison.ranked:
        raise InputError(f"Every model failed. {format_cell(comparison.failed[0].error)}")
    if as_json:
        print_json(comparison.to_json() | {"out": str(out)})
    else:
        print_comparison(comparison)
    if any(result.cut_short for result in comparison.ranked):
        logger.info("To resume the models that timed out, repeat with --out %s and more --minutes.", out)
    best_directory = out / comparison.ranked[0].model_directory
    logger.info("Report: %s. Best model: %s.", out / html.FILE_NAME, best_directory)


def print_comparison(comparison: "Comparison", command: str = "compare") -> None:
    print_table(comparison.format_table(metric_count=3))
    failures = [f"{result.label} failed: {result.error}" for result in comparison.failed]
    for line in (*comparison.format_notes(), *failures):
        print(format_cell(translate_parameters(line, [command])))


def _build_configs(names: list[str], flags: ConfigFlags) -> dict[str, "Config"]:
    """Returns a config per name. --set dim=32 applies to every model that has `dim`; ials.dim=32 to one."""
    from jaxrec import models
    from jaxrec.experiments.assignments import parse_settings
    from jaxrec.experiments.config import Config

    settings, configs = parse_settings(flags.assignments or ()), {}
    used_keys = {"epochs", "patience", "seed"}
    for name in names:
        is_file = name.lower() not in models.MODELS and ("." in name or Path(name).exists())
        label, config = (name, Config.load(name)) if is_file else (name.lower(), Config(name.lower()))
        prefix = _get_prefix(str(config.model))
        scoped = {key.removeprefix(prefix): x for key, x in settings.items() if key.startswith(prefix)}
        config = config.apply_shared_settings(settings).apply_settings(scoped).apply_settings(flags.overrides)
        if config.model:
            model = models.create_model(config.model, config.options)
            member_prefixes = tuple(_get_prefix(x.name) for x in model.submodels if x is not model)
            member_settings = {key: x for key, x in settings.items() if key.startswith(member_prefixes)}
            config = config.apply_settings(member_settings)
        configs[label] = config
        used_keys |= {*config.options, *(prefix + key for key in scoped)}
    if unused_keys := settings.keys() - used_keys:
        raise InputError(f"None of the models has the option {min(unused_keys)!r}.")
    return configs


def _get_prefix(model_name: str) -> str:
    """Returns the prefix of a model's settings, normalised as by `parse_settings`."""
    return f"{model_name.replace('-', '_')}."
