"""The result of an evaluation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxrec.evaluation.metrics import parse_metrics
from jaxrec.evaluation.statistics import UserSums

REQUEST_TIME_NOTE = (
    "the request time (use_request_time), which offline is the target's own timestamp. "
    "Models that do not read it have less information."
)
# The readers report the other causes.
_SKIP_CAUSES = {
    "known": "already in the model's histories",
    "trained": "in the model's training set",
    "history": "serving only as history",
    "copy": "with a copy in training or in the history",
    "unrated": "without a rating",
    "outlier_user": "of outlier users, who would dominate the metrics",
}


@dataclass(frozen=True, eq=False)
class Report(Mapping[str, float]):
    """A mapping from metric names to values, with the protocol under which they were measured.

    Attributes:
        metrics: The values of the requested metrics.
        protocol: The split, task and rule for seen items, and counts of users, targets and skipped events. It
            has "use_request_time" if the model read the targets' times as the times of the queries.
        by_user: The per-user sums of each metric, for confidence intervals.
        breakdown: The `new_` and `repeat_` variants of the metrics, if seen items are kept.
        replay: The metrics of recommending each history's latest items, if seen items are kept and events are
            ordered.
    """

    metrics: dict[str, float]
    protocol: dict[str, Any]
    by_user: dict[str, UserSums] = field(repr=False)
    breakdown: dict[str, float] = field(default_factory=dict)
    replay: dict[str, float] = field(default_factory=dict)

    def __getitem__(self, name: str) -> float:
        return self.metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.metrics)

    def __len__(self) -> int:
        return len(self.metrics)

    def __str__(self) -> str:
        lines = []
        for label, row in self.list_rows("").items():
            values = "  ".join(f"{name} {value:.4f}" for name, value in row.items())
            lines.append(f"{label}: {values}" if label else values)
        return "\n".join([*lines, self.describe_protocol()])

    def list_rows(self, label: str) -> dict[str, dict[str, float]]:
        """Returns the rows of a table: the metrics under `label`, their breakdown, and the replay baseline."""
        rows = {label: {name: value for name, value in self.items() if name not in self.breakdown}}
        for prefix, title in (("new_", "new targets"), ("repeat_", "repeated targets")):
            rows[title] = {x: self.breakdown[prefix + x] for x in self if prefix + x in self.breakdown}
        return {title: row for title, row in (rows | {"replaying the history": self.replay}).items() if row}

    def interval(self, name: str) -> tuple[float, float] | None:
        """Returns the 95% confidence interval of the metric `name`, or None for an exposure metric or one user."""
        bounds = self.by_user[name].compute_interval() if name in self.by_user else None
        metric = parse_metrics(name)[name]
        return bounds and (metric.transform_mean(bounds[0]), metric.transform_mean(bounds[1]))

    def describe_protocol(self) -> str:
        """Returns the protocol and the target counts as sentences."""
        lines = []
        if "ratings" in self.protocol:
            lines.append(
                "Protocol: split {split}, predict {predict}; {ratings:,} ratings by {users:,} users, of which "
                "{unknown_items:,} are of items and {unknown_users:,} by users that training never saw."
            )
        if "queries" in self.protocol:
            lines.append(
                "Protocol: split {split}, predict {predict}, seen {seen}; {queries:,} queries of {users:,} users, "
                "each ranking all {items:,} items as candidates, with ties against the target.\n"
                "Of {targets:,} targets, {unknown_targets:,} are misses because training never saw the item and "
                "{seen_targets:,} because the history holds it. The fallback answered "
                "{fallback_queries:,} queries."
            )
        if "repeated_targets" in self.protocol:
            lines[-1] += " {repeated_targets:,} targets repeat an item of their history."
        skipped = self.protocol["skipped"]
        if causes := [f"{skipped[key]:,} {text}" for key, text in _SKIP_CAUSES.items() if key in skipped]:
            lines.append(f"Held-out events that are not targets: {'; '.join(causes)}.")
        if "popularity_penalty" in self.protocol:
            lines.append("The popularity penalty is {popularity_penalty:g}.")
        if "use_request_time" in self.protocol:
            lines.append(f"The model read {REQUEST_TIME_NOTE}")
        return "\n".join(lines).format(**self.protocol)
