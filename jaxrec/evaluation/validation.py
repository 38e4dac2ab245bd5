"""Per-epoch validation. Work that does not depend on the parameters is done once."""

from jaxrec.data.holdout import Holdout
from jaxrec.evaluation.evaluator import compute_report
from jaxrec.evaluation.metrics import RATING_METRICS, parse_metrics
from jaxrec.evaluation.ranking_task import RankingTask
from jaxrec.serving.recommender import Recommender


class Validator:
    """Computes `metric` on `holdout` for recommenders that differ only in their parameters."""

    def __init__(self, holdout: Holdout, metric: str) -> None:
        self._holdout, self._metrics = holdout, parse_metrics(metric)
        self._task: RankingTask | None = None

    def compute_score(self, recommender: Recommender) -> float:
        """Returns the value that `evaluate` would report."""
        ((name, metric),) = self._metrics.items()
        if metric.kind in RATING_METRICS:
            return compute_report(recommender, self._holdout, self._metrics)[name]
        with recommender.translate_memory_errors():
            self._task = self._task or RankingTask(recommender, self._holdout, self._metrics, resident=True)
            return self._task.accumulate_metrics(recommender).get_value(name)
