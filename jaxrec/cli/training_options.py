"""Options and data loading shared by `train`, `tune` and `compare`."""

import logging
import os
import signal
import sys
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import jaxrec
from jaxrec.cli.options import SplitFlags, get_explicit_flags
from jaxrec.cli.printing import format_cell
from jaxrec.errors import InputError
from jaxrec.filesystem import check_local_path

if TYPE_CHECKING:
    from jaxrec.experiments.config import Config
    from jaxrec.experiments.datasets import RunDataset

ModelName = Annotated[
    str | None,
    Option(help="A name from `jaxrec models`. Default: nextitnet; fbgd for unordered data; mf for ratings."),
]
ConfigFile = Annotated[
    str | None, Option(metavar="FILE", help="YAML config, or a GRU4Rec parameter file or string.")
]
ValidationMetric = Annotated[
    str | None, Option(help="Metric that selects the best epoch. Default: ndcg@10, or rmse for ratings.")
]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConfigFlags:
    """The flags that override a `Config`."""

    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Set a model option. Repeatable.")
    ] = None
    epochs: Annotated[int | None, Option(help="Maximum number of epochs.")] = None
    patience: Annotated[int | None, Option(help="Validations without improvement before stopping.")] = None
    seed: Annotated[int | None, Option(help="Random seed of the split and of training. Default: 0.")] = None

    @property
    def overrides(self) -> dict[str, Any]:
        """The flags that the user set, except --set."""
        return {name: value for name, value in get_explicit_flags(self).items() if name != "assignments"}

    def build_config(self, model: str | None = None, file: str | None = None) -> "Config":
        """Returns the config in which flags override --set, and --set overrides `file`."""
        from jaxrec.experiments.assignments import parse_settings
        from jaxrec.experiments.config import Config

        model = model and model.lower()
        config = Config.load(file, model) if file else Config(model)
        if model and config.model != model:
            raise InputError(
                f"{file} is for {config.model}, not {model}. Pass --model or --config, not both."
            )
        overrides = self.overrides | ({"model": model} if model else {})
        settings = parse_settings(self.assignments or ())
        return config.apply_settings(overrides).apply_settings(settings).apply_settings(overrides)


@dataclass(frozen=True)
class HostFlags:
    """The flags of a multi-host job."""

    distributed: Annotated[
        bool, Option("--distributed", help="Train on all hosts of a Slurm job or a TPU slice.")
    ] = False
    coordinator: Annotated[
        str | None, Option(metavar="ADDRESS:PORT", help="Address of host 0, outside Slurm and TPUs.")
    ] = None
    hosts: Annotated[int | None, Option(min=1, help="Number of hosts, with --coordinator.")] = None
    host: Annotated[int | None, Option(min=0, help="Index of this host, with --coordinator.")] = None

    @property
    def is_distributed(self) -> bool:
        return self != HostFlags()

    def join_job(self) -> bool:
        """Connects to the other hosts, if any, and returns whether this is the primary process."""
        import jax

        from jaxrec.distributed import multihost

        if self.is_distributed:
            multihost.initialize_hosts(self.coordinator, self.hosts, self.host)
        # The collective libraries print to standard output, which is reserved for results.
        if jax.process_count() > 1:
            sys.stdout = os.fdopen(os.dup(1), "w")
            os.dup2(2, 1)
            if jax.default_backend() == "cpu":  # See `enable_compilation_cache`.
                jax.config.update("jax_enable_compilation_cache", False)
        if not multihost.is_primary_process():
            logging.getLogger("jaxrec").setLevel(logging.WARNING)
        return multihost.is_primary_process()


@contextmanager
def log_resume_hint(flags: str) -> Iterator[None]:
    """On SIGINT or SIGTERM, logs the `flags` that resume the command."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        logger.info("Interrupted. To resume, repeat the command with %s.", flags)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def read_dataset(
    paths: list[Path],
    read_options: dict[str, Any],
    split_flags: SplitFlags,
    configs: Collection["Config"],
    **inherited: Any,
) -> "RunDataset":
    """Reads and splits `paths`. Flags override the `inherited` split options, which override `configs`."""
    from jaxrec.experiments.config import infer_split_arguments
    from jaxrec.experiments.datasets import read_and_split

    split_options = infer_split_arguments(configs) | inherited | get_explicit_flags(split_flags)
    dataset = read_and_split(paths, read_options, **split_options)
    _log_summary(dataset.split.interactions)
    protocol = dataset.split.protocol
    logger.info("Protocol: split %s, predict %s, seen %s.", protocol.split, protocol.predict, protocol.seen)
    return dataset


def _log_summary(data: "jaxrec.Interactions") -> None:
    stats, source = data.describe(), data.source
    counts = "{users:,} users, {items:,} items and {events:,} events".format(**stats)
    logger.info("Read %s; order: %s.", counts, stats["order"])
    for name in ("columns", "first_row"):
        if name in source:
            roles = ", ".join(f"{role} {value!r}" for role, value in source[name].items())
            logger.info("%s: %s.", name.replace("_", " ").capitalize(), roles)
    if "sessions" in stats:
        logger.info("The users have %s sessions.", f"{stats['sessions']:,}")
    if source.get("tie_order") == "file":
        message = "%.1f%% of the events have the same time as the previous one, and keep the file's order."
        logger.info(message, 100 * source["tie_share"])
    if known_count := stats["skipped"].get("known"):
        logger.info("The model already has %s of the file's events.", f"{known_count:,}")
    if file_count := source.get("files"):
        logger.info("The events are from %d files.", file_count)
    for name in stats.keys() & {"friendships", "items_with_coordinates"}:
        logger.info("%s: %s.", name.replace("_", " ").capitalize(), f"{stats[name]:,}")
    for name, features in data.side_information.items():
        logger.info("Fields of %s: %s.", name.replace("_", " "), format_cell(features.describe_fields()))


def resolve_output_directory(out: Path | None, data_paths: list[Path]) -> Path:
    """Returns `out`, by default a new directory in runs/. It must be outside the data directories."""
    out = out or Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")
    check_local_path(out)
    for path in data_paths:
        if path.is_dir() and out.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{out} is inside {path}, so it would be read as data. Pass another --out.")
    return out
