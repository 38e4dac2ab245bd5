"""Splits a model or objective into a static part, which keys compiled code, and its traced hyperparameters.

Models that differ only in traced options, such as a learning rate, therefore share compiled code. A value of 0
stays static, so that the code can skip the term that it scales.
"""

import copy
import dataclasses
import enum
import functools
from typing import Any, TypeVar

import jax
import numpy as np

Hyperparameters = dict[str, Any]
"""Traced values by field name. The entry of a field that is itself a dataclass is a nested dictionary."""

Config = TypeVar("Config")


class _Placeholder(enum.Enum):
    TRACED = "traced"  # Supports no arithmetic, so reading a stripped field is an error.


def get_hyperparameters(config: Any) -> Hyperparameters:
    """Returns the non-zero traced fields of the dataclass `config` and of the dataclasses that it holds."""
    hyperparameters: Hyperparameters = {}
    traced_names = _get_traced_names(config.__class__)
    for name, value in vars(config).items():
        if name in traced_names:
            if value:
                hyperparameters[name] = np.float32(value)
        elif hasattr(type(value), "__dataclass_fields__") and (nested := get_hyperparameters(value)):
            hyperparameters[name] = nested
    return hyperparameters


def strip_hyperparameters(config: Config) -> Config:
    """Returns `config` with placeholders for its traced values: the key for compiled code."""
    placeholders = jax.tree.map(lambda _: _Placeholder.TRACED, get_hyperparameters(config))
    return bind_hyperparameters(config, placeholders)


def bind_hyperparameters(config: Config, hyperparameters: Hyperparameters) -> Config:
    """Returns a copy of `config` with these values. They may be tracers, so validation is bypassed."""
    if not hyperparameters:
        return config
    bound = copy.copy(config)
    for name, value in hyperparameters.items():
        is_nested = isinstance(value, dict)
        vars(bound)[name] = bind_hyperparameters(getattr(config, name), value) if is_nested else value
    return bound


@functools.cache
def _get_traced_names(config_class: Any) -> frozenset[str]:
    fields = dataclasses.fields(config_class) if dataclasses.is_dataclass(config_class) else ()
    return frozenset(field.name for field in fields if field.metadata.get("traced"))
