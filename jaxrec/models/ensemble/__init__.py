"""Blends and fallback chains of other models."""

from jaxrec.models.ensemble.model import Ensemble

__all__ = ["Ensemble"]
