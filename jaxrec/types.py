"""Type aliases that several packages share."""

from typing import Any

Params = dict[str, Any]
"""Nested dictionaries of arrays."""
