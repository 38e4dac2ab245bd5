"""The results of a comparison, as data, as a table and as files."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxrec import filesystem
from jaxrec.evaluation import Report, parse_metrics
from jaxrec.evaluation.report import REQUEST_TIME_NOTE
from jaxrec.evaluation.statistics import UserSums, apply_holm_correction
from jaxrec.serving.recommender import Recommender

JSON_FILE_NAME, CSV_FILE_NAME = "results.json", "results.csv"
_DIRECTORY_KEY = "folder"  # The JSON key of `ModelResult.model_directory`.
_TRAINING_FIELDS = ("validation", "best_epoch", "epochs", "cut_short", "train_seconds", "targets_per_second")
_CSV_FIELDS = (*_TRAINING_FIELDS, "use_request_time")


@dataclass(frozen=True, eq=False)
class ModelResult:
    """One model's metrics, or its `error`. `seconds` is the duration of the entire run."""

    label: str
    error: str | None = None
    model: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    model_directory: str = ""
    test: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Any] = field(default_factory=dict)
    by_user: UserSums | None = None
    protocol: str = ""
    use_request_time: bool = False
    validation: float = 0
    breakdown: dict[str, float] = field(default_factory=dict)
    replay: dict[str, float] = field(default_factory=dict)
    epochs: int = 0
    best_epoch: int = 0
    cut_short: bool = False
    seconds: float = 0
    train_seconds: float = 0
    compile_seconds: float = 0
    targets_per_second: float = 0
    curve: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_run(cls, label: str, recommender: Recommender, test: Report, metric: str) -> Self:
        """Collects the test report and the training record of `recommender`."""
        model, record = recommender.model, recommender.record
        progress_keys = ("epochs", "best_epoch", "cut_short", "curve")
        timing_keys = ("train_seconds", "compile_seconds", "targets_per_second")
        return cls(
            label,
            model=model.name,
            options=model.options,
            test=dict(test),
            intervals={name: test.interval(name) for name in test},
            by_user=test.by_user[metric],
            protocol=test.describe_protocol().partition("\n")[0],
            use_request_time="use_request_time" in test.protocol,
            validation=record["best_score"],
            breakdown=test.breakdown,
            replay=test.replay,
            **{name: record[name] for name in progress_keys + timing_keys},
        )

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Inverts `to_json`."""
        fields: dict[str, Any] = values | {"by_user": UserSums(*map(np.array, values["by_user"]))}
        return cls(model_directory=fields.pop(_DIRECTORY_KEY), **fields)

    def to_json(self) -> dict[str, Any]:
        """Returns the fields under their JSON keys. "by_user" still holds arrays."""
        return {_DIRECTORY_KEY if name == "model_directory" else name: x for name, x in vars(self).items()}

    def format_summary(self, metric: str) -> str:
        """Returns one line for the progress log."""
        if self.error:
            return f"{self.label} failed: {self.error if self.error.isprintable() else repr(self.error)}"
        ending = ", stopped by the time limit" if self.cut_short else ""
        return f"{self.label}: {metric} {self.test[metric]:.4f} in {self.seconds:.0f} s{ending}"


@dataclass(frozen=True, eq=False)
class Comparison:
    """The results of several models on one split, ranked by `metric`."""

    data: dict[str, Any]
    protocol: dict[str, Any]
    metric: str
    results: list[ModelResult]

    @cached_property
    def ranked(self) -> list[ModelResult]:
        """The successful results, best on validation first. The test set never affects the order."""
        sign = parse_metrics(self.metric)[self.metric].sign
        return sorted((x for x in self.results if not x.error), key=lambda x: -sign * x.validation)

    @property
    def failed(self) -> list[ModelResult]:
        """The results with an error."""
        return [result for result in self.results if result.error]

    @cached_property
    def p_values(self) -> dict[str, float]:
        """The Holm-corrected p-value of each other model against the best, by label."""
        samples = [(result.label, result.by_user) for result in self.ranked if result.by_user]
        p_values = {label: sample.compute_p_value(samples[0][1]) for label, sample in samples[1:]}
        return dict(zip(p_values, apply_holm_correction(list(p_values.values())), strict=True))

    def to_json(self) -> dict[str, Any]:
        """Returns the content of `results.json`."""
        results = [
            {name: x for name, x in result.to_json().items() if name not in ("by_user", "protocol")}
            | {"p_value": self.p_values.get(result.label)}
            for result in self.ranked
        ]
        results += [{"label": result.label, "error": result.error} for result in self.failed]
        best = self.ranked[0].label if self.ranked else None
        header = {"data": self.data, "protocol": self.protocol, "metric": self.metric}
        return header | {"best": best, "results": results}

    def format_table(self, metric_count: int | None = None) -> list[list[str]]:
        """Returns a header and a row of cells per model, with the first `metric_count` metrics and coverage."""
        names = list(self.ranked[0].test) if self.ranked else []
        other_metrics = [x for x in names[1:] if x in names[:metric_count] or x.startswith("coverage")]
        variants = f"new_{self.metric}", f"repeat_{self.metric}"
        breakdown = [name for name in variants if self.ranked and name in self.ranked[0].breakdown]
        header = ["model", "validation", self.metric, "95% interval", "p", *other_metrics, *breakdown]
        rows = [[*header, "epoch", "train s", "targets/s"]]
        for result in self.ranked:
            bounds, p_value = result.intervals[self.metric], self.p_values.get(result.label)
            epochs = f"{result.best_epoch}/{result.epochs}" if result.curve else ""
            rows.append([
                result.label,
                f"{result.validation:.4f}",
                f"{result.test[self.metric]:.4f}",
                "{:.4f} to {:.4f}".format(*bounds) if bounds else "",
                "best" if p_value is None else f"{p_value:.3f}" if p_value >= 0.001 else "<0.001",
                *(f"{result.test[name]:.4f}" for name in other_metrics),
                *(f"{result.breakdown[name]:.4f}" for name in breakdown),
                epochs + ("*" if result.cut_short else ""),
                f"{result.train_seconds:.1f}",
                f"{result.targets_per_second:,.0f}" if result.train_seconds >= 0.01 else "",
            ])  # fmt: skip
        return rows

    def format_notes(self) -> list[str]:
        """Returns the footnotes of `format_table`."""
        notes, metric = [result.protocol for result in self.ranked[:1]], self.metric
        if self.ranked and metric in (replay := self.ranked[0].replay):
            notes.append(f"Replaying each history's latest items gets {metric} {replay[metric]:.4f}.")
        notes.append(f"Models are ranked by {metric} on validation. The other metrics are on the test set.")
        notes.append("p: a paired t-test against the best, over users, after Holm's correction.")
        for result in self.ranked:
            if isinstance(members := result.options.get("members"), list | tuple):
                notes.append(f"{result.label} blends {', '.join(member['model'] for member in members)}.")
        if labels := [result.label for result in self.ranked if result.use_request_time]:
            notes.append(f"{', '.join(labels)} read {REQUEST_TIME_NOTE}")
        if any(result.cut_short for result in self.ranked):
            notes.append("* Stopped by the time limit.")
        return notes

    def write(self, output_directory: Path) -> None:
        """Writes `results.json` and `results.csv`."""
        filesystem.write_text(output_directory / JSON_FILE_NAME, json.dumps(self.to_json(), indent=2))
        with filesystem.replace_text_file(output_directory / CSV_FILE_NAME) as file:
            csv.writer(file).writerows(map(_escape_formula, row) for row in self._iter_csv_rows())

    def _iter_csv_rows(self) -> Iterator[list[Any]]:
        names = list(self.ranked[0].test) if self.ranked else []
        header = [f"{name}{suffix}" for name in names for suffix in ("", " low", " high")]
        header += ["p_value", *_CSV_FIELDS]
        yield ["model", *header, "error"]
        for result in self.ranked:
            row: list[Any] = []
            for name in names:
                row += [result.test[name], *(result.intervals[name] or (None, None))]
            row += [self.p_values.get(result.label), *(getattr(result, name) for name in _CSV_FIELDS)]
            yield [result.label, *row, None]
        for result in self.failed:
            yield [result.label, *[None] * len(header), result.error]


def _escape_formula(cell: Any) -> Any:
    """Prefixes text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
