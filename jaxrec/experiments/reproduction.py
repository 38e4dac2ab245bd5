"""Experiment files, each part of which is a comparison. `docs/reproduction.md` describes the format."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, get_args

from jaxrec import filesystem, models
from jaxrec.data.filters import cut_windows, sample_items
from jaxrec.data.readers import read
from jaxrec.data.split_methods import SPLIT_METHODS
from jaxrec.data.splits import split
from jaxrec.errors import InputError, check_choice
from jaxrec.experiments.assignments import check_no_decimal_comma, normalize_flat_settings, normalize_names
from jaxrec.experiments.comparison import compare
from jaxrec.experiments.config import Config
from jaxrec.experiments.datasets import SIDE_TABLE_ARGUMENTS, RunDataset, read_later_file
from jaxrec.experiments.report import plots
from jaxrec.experiments.report.results import Comparison
from jaxrec.experiments.yaml_loader import parse_yaml, read_config_text

PLOT_FILE_NAME = "plot.svg"
_SECTION_FUNCTIONS: dict[str, Callable] = {"reading": read, "windows": cut_windows, "splitting": split}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExperimentPart:
    """One comparison. The fields are the keys of an experiment file.

    `reading`, `windows` and `splitting` hold the arguments of `read`, `cut_windows` and `split`.
    """

    data: str = ""
    reading: Mapping[str, Any] = field(default_factory=dict)
    items: int | None = None
    windows: Mapping[str, Any] = field(default_factory=dict)
    splitting: Mapping[str, Any] = field(default_factory=dict)
    metrics: str | None = None
    train_seconds: float = math.inf
    settings: Mapping[str, Any] = field(default_factory=dict)
    entrants: Mapping[str, Any] = field(default_factory=dict)

    def apply_changes(self, changes: Any, path: Path) -> Self:
        """Returns a copy in which `changes` extend the mapping fields and replace the others."""
        types = {key.name: key.type for key in fields(self)}
        values: dict[str, Any] = {}
        changes = _require_mapping(changes, "an experiment or a part", path)
        for name, value in normalize_names(changes.items(), path).items():
            check_choice(f"key in {path}", name, types)
            if isinstance(current := getattr(self, name), Mapping):
                values[name] = {**current, **_parse_section(name, value, path)}
            else:
                values[name] = _convert_number(name, value, types[name], path)
        return replace(self, **values)

    def build_configs(self, path: Path) -> dict[str, Config]:
        """Returns the `Config` of each label: its `config` file, then the shared `settings`, then its entries."""
        configs = {}
        for label, entries in self.entrants.items():
            entry_settings = normalize_flat_settings(entries, path)
            base = Config()
            if "config" in entry_settings:
                base = Config.load(path.parent / str(entry_settings.pop("config")))
            # The entry's settings are applied first to select the model, and again to override shared ones.
            config = base.apply_settings(entry_settings).apply_shared_settings(dict(self.settings))
            config = config.apply_settings(entry_settings)
            models.create_model(config.model or "", config.options)
            configs[str(label)] = config
        return configs

    def load_dataset(self, data_directory: Path) -> RunDataset:
        """Reads and splits the data, whose paths are relative to `data_directory`."""
        read_arguments, split_arguments = dict(self.reading), dict(self.splitting)
        for name in read_arguments.keys() & SIDE_TABLE_ARGUMENTS:
            read_arguments[name] = str(data_directory / read_arguments[name])
        interactions = read(data_directory / self.data, **read_arguments)
        for name, file in self.splitting.items():
            if name in ("test", "validation"):
                split_arguments[name] = read_later_file(interactions, data_directory / file, read_arguments)
        if self.items:
            interactions = sample_items(interactions, self.items)
        if self.windows:
            interactions = cut_windows(interactions, **self.windows)
        return RunDataset(split(interactions, **split_arguments), read_arguments, [])


def load_experiment(path: Path) -> dict[str, ExperimentPart]:
    """Reads and validates the experiment file `path`, and returns its parts by name."""
    document = _require_mapping(parse_yaml(read_config_text(path), path), "an experiment", path)
    settings = normalize_names(document.items(), path)
    changes = _require_mapping(settings.pop("parts", {path.stem: {}}), "parts", path)
    shared = ExperimentPart().apply_changes(settings, path)
    parts = {str(name): shared.apply_changes(x, path) for name, x in changes.items()}
    for part in parts.values():
        if not (part.data and isinstance(part.data, str) and part.build_configs(path)):
            raise InputError(f"{path} must name its data and its entrants.")
        check_choice(f"split in {path}", part.splitting.get("method") or "none", SPLIT_METHODS)
    return parts


def reproduce(
    paths: Sequence[Path], data_directory: Path, output_directory: Path
) -> Iterator[tuple[str, Comparison]]:
    """Runs the experiment files in `paths`, and yields each part's title and comparison.

    A path may be a directory of files. A part whose data is not in `data_directory` is logged and skipped.
    """
    files = [file for path in paths for file in (sorted(path.glob("*.yaml")) if path.is_dir() else [path])]
    for path, parts in {path: load_experiment(path) for path in files}.items():
        comparisons, experiment_directory = {}, output_directory / path.stem
        for name, part in parts.items():
            if not (data_path := data_directory / part.data).exists():
                logger.info("%s, %s: skipped, because %s does not exist.", path.stem, name, data_path)
                continue
            dataset, configs = part.load_dataset(data_directory), part.build_configs(path)
            part_directory = experiment_directory / filesystem.build_file_name(name)
            comparisons[name] = compare(
                dataset, configs, part_directory, metrics=part.metrics, train_seconds=part.train_seconds
            )
            filesystem.write_text(experiment_directory / PLOT_FILE_NAME, plots.plot_experiment(comparisons))
            yield f"{path.stem}: {name}", comparisons[name]


def _parse_section(name: str, value: Any, path: Path) -> dict[Any, Any]:
    entries = _require_mapping(value, name, path)
    if name not in _SECTION_FUNCTIONS:
        return normalize_flat_settings(entries, path) if name == "settings" else entries
    _, *parameters = inspect.signature(_SECTION_FUNCTIONS[name]).parameters.values()
    types = {parameter.name: parameter.annotation for parameter in parameters}
    arguments = normalize_names(entries.items(), path)
    for key in arguments:
        check_choice(f"argument in {path}", key, types)
    return {key: _convert_number(key, x, types[key], path) for key, x in arguments.items()}


def _convert_number(name: str, value: Any, annotation: Any, path: Path) -> Any:
    """Converts `value` if `annotation` admits only numbers. YAML parses `1e-1` as a string."""
    types = set(get_args(annotation) or [annotation])
    if not types <= {int, float, type(None)} or (value is None and type(None) in types):
        return value
    check_no_decimal_comma(f"In {path}, {name}", value)
    try:
        return float(str(value)) if float in types else int(str(value))
    except ValueError:
        expected = "a number" if float in types else "an integer"
        raise InputError(f"In {path}, {name} must be {expected}; got {str(value)[:60]!r}.") from None


def _require_mapping(value: Any, description: str, path: Path) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise InputError(f"In {path}, {description} must be lines of `name: value`.")
    return dict(value)
