"""Compares several models on one split. Finished runs are saved, so repeating a comparison resumes it."""

import hashlib
import json
import logging
import math
import shutil
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import jax

from jaxrec import filesystem, models
from jaxrec.data.interactions import Interactions
from jaxrec.engine.callbacks import time_limit
from jaxrec.errors import InputError
from jaxrec.evaluation import parse_metrics
from jaxrec.evaluation.exposure import EXPOSURE_METRICS
from jaxrec.evaluation.metrics import DEFAULT_METRICS, RATING_METRICS
from jaxrec.experiments import runner
from jaxrec.experiments.config import Config
from jaxrec.experiments.datasets import RunDataset
from jaxrec.experiments.report import html
from jaxrec.experiments.report.results import CSV_FILE_NAME, JSON_FILE_NAME, Comparison, ModelResult
from jaxrec.models.ensemble import Ensemble
from jaxrec.serving.recommender import load
from jaxrec.serving.serialization import CHECKPOINT_DIRECTORY
from jaxrec.version import __version__

DEFAULT_MINUTES_PER_EVENT = 8 / 100_000
MIN_DEFAULT_MINUTES = 8
BLEND_MEMBER_COUNT = 3

logger = logging.getLogger(__name__)


def list_applicable_models(train: Interactions) -> list[str]:
    """Returns the names of the models that are applicable to `train`, roughly from fastest to slowest."""
    candidates = [cls() for cls in reversed(models.MODELS.values()) if cls is not Ensemble]
    candidates = [model for model in candidates if train.task != "rating" or model.has_feedback_option]
    names = [model.name for model in candidates if model.is_applicable(train)]
    return [*names, Ensemble.name]


def compute_default_minutes(train: Interactions) -> float:
    """Returns the default time limit of a comparison on `train`, in minutes."""
    return max(MIN_DEFAULT_MINUTES, round(DEFAULT_MINUTES_PER_EVENT * len(train)))


def compare(
    dataset: RunDataset,
    configs: Mapping[str, Config],
    output_directory: Path,
    *,
    metrics: str | None = None,
    metric: str | None = None,
    train_seconds: float = math.inf,
    minutes: float = math.inf,
) -> Comparison:
    """Trains and tests each config. Writes the results after every run, and the HTML report at the end.

    Args:
        dataset: The split, and how its data was read.
        configs: The models by label. An ensemble without members runs last, and blends the best of the others.
        output_directory: The directory for the results and the models.
        metrics: The test metrics, separated by commas.
        metric: The metric that selects epochs and the best model. The default is the first of `metrics`.
        train_seconds: The training time limit of each model, excluding compilation and validation.
        minutes: The time limit of the comparison. Time that one model does not use goes to the later ones.

    Returns:
        The result of every config, including the failures.
    """
    split, start_time = dataset.split, time.monotonic()
    if split.test is None or split.validation is None:
        raise InputError(
            "A comparison needs a test set and a validation set. Choose a split that holds both out."
        )
    metric_names = _resolve_metrics(metrics, metric, split.protocol.predict)
    output_names = ("runs", "models", JSON_FILE_NAME, CSV_FILE_NAME, html.FILE_NAME)
    filesystem.mark_output_directory(output_directory, "compare", output_names, split.train.fingerprint)
    run_cache = _RunCache(dataset, output_directory, metric_names, train_seconds, minutes)
    comparison = Comparison(split.interactions.describe(), asdict(split.protocol), metric_names[0], [])
    queue = sorted(configs.items(), key=lambda entry: _is_automatic_blend(entry[1]))
    costs = [models.MODELS.get(config.model or "", models.Model).training_cost for _, config in queue]
    for index, (label, config) in enumerate(queue):
        time_fraction = costs[index] / sum(costs[index:])
        timeout_seconds = time_fraction * (60 * minutes - (time.monotonic() - start_time))
        if index and config.model != queue[index - 1][1].model:
            jax.clear_caches()  # Compiled code takes memory maps, of which a process has a limited number.
        members = comparison.ranked[:BLEND_MEMBER_COUNT] if _is_automatic_blend(config) else []
        result = run_cache.load_or_run(label, config, members, timeout_seconds)
        logger.info("[%d/%d] %s", index + 1, len(queue), result.format_summary(comparison.metric))
        comparison = replace(comparison, results=[*comparison.results, result])
        comparison.write(output_directory)
    filesystem.write_text(output_directory / html.FILE_NAME, html.render_report(comparison))
    return comparison


def _resolve_metrics(metrics: str | None, metric: str | None, predict: str) -> list[str]:
    """Returns the names of the test metrics, starting with the one that ranks the models."""
    default_metrics = list(RATING_METRICS) if predict == "rating" else ["ndcg@10", *DEFAULT_METRICS]
    test_metrics = parse_metrics(metrics or default_metrics)
    primary = parse_metrics(metric) if metric else dict([next(iter(test_metrics.items()))])
    if len(primary) > 1 or any(parsed.kind in EXPOSURE_METRICS for parsed in primary.values()):
        raise InputError(
            f"Models are compared by one accuracy metric, such as ndcg@10; got {', '.join(primary)}."
        )
    names = list(primary | test_metrics)
    if predict != "rating" and all(parsed.kind != "coverage" for parsed in test_metrics.values()):
        names.append("coverage@10")
    return names


def _is_automatic_blend(config: Config) -> bool:
    return config.model == Ensemble.name and "members" not in config.options


@dataclass(frozen=True)
class _RunCache:
    """Runs configs, and saves their results. The first of `metrics` selects the epoch."""

    dataset: RunDataset
    output_directory: Path
    metrics: list[str]
    train_seconds: float
    minutes: float

    def load_or_run(
        self, label: str, config: Config, members: list[ModelResult], timeout_seconds: float
    ) -> ModelResult:
        """Runs `config`, unless an identical run is saved and more time would not change its result."""
        name = filesystem.build_file_name(label)
        run_path, relative_directory = self.output_directory / "runs" / f"{name}.json", f"models/{name}"
        model_directory = self.output_directory / relative_directory
        metadata = {"identity": self._compute_run_identity(config, members), "minutes": self.minutes}
        saved = json.loads(run_path.read_bytes()) if run_path.exists() else {}
        is_same_run = saved.get("identity") == metadata["identity"] and model_directory.exists()
        saved_result = saved.get("result") if is_same_run else None
        if saved_result and not (saved_result["cut_short"] and self.minutes > saved["minutes"]):
            return ModelResult.from_json(saved_result)

        start_time = time.monotonic()
        try:
            if not is_same_run:  # Another run's checkpoints must not be resumed.
                shutil.rmtree(model_directory / CHECKPOINT_DIRECTORY, ignore_errors=True)
                filesystem.write_text(run_path, json.dumps(metadata))
            run = self._run_config(config, members, model_directory, timeout_seconds)
            assert run.test is not None
            result = ModelResult.from_run(label, run.recommender, run.test, self.metrics[0])
        except Exception as error:  # One model's failure must not stop the others.
            message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            return ModelResult(label, error=message.partition("\n")[0][:400])
        result = replace(result, model_directory=relative_directory, seconds=time.monotonic() - start_time)
        serialized = result.to_json() | {"by_user": [column.tolist() for column in result.by_user or ()]}
        filesystem.write_text(run_path, json.dumps(metadata | {"result": serialized}))
        return result

    def _run_config(
        self, config: Config, members: list[ModelResult], model_directory: Path, timeout_seconds: float
    ) -> runner.RunResult:
        if _is_automatic_blend(config) and len(members) < 2:
            raise InputError(
                f"An ensemble blends the best of the other models, and needs 2; got {len(members)}."
            )
        return runner.train(
            self.dataset,
            config,
            model_directory,
            metrics=",".join(self.metrics),
            validation_metric=self.metrics[0],
            resume=True,
            members=[load(self.output_directory / member.model_directory) for member in members],
            callbacks=[time_limit(timeout_seconds), lambda epoch: epoch.train_seconds >= self.train_seconds],
            progress=sys.stderr.isatty(),
            in_comparison=True,
        )

    def _compute_run_identity(self, config: Config, members: list[ModelResult]) -> str:
        split = self.dataset.split
        identity = [
            split.interactions.fingerprint,
            split.train.fingerprint,
            [holdout.fingerprint for holdout in (split.validation, split.test) if holdout],
            asdict(split.protocol),
            self.metrics,
            config.to_dict(),
            __version__,
            self.train_seconds,
            [(member.label, member.test) for member in members],
        ]
        return hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()
