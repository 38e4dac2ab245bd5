"""Ranking, rating and exposure metrics, for every model and protocol."""

from jaxrec.evaluation.evaluator import evaluate, resolve_metrics, resolve_validation_metric
from jaxrec.evaluation.metrics import Metric, parse_metrics
from jaxrec.evaluation.report import Report

__all__ = ["Metric", "Report", "evaluate", "parse_metrics", "resolve_metrics", "resolve_validation_metric"]
