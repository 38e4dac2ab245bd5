"""Turns out-of-memory errors into messages that say what to reduce."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jaxrec.errors import InputError


@contextmanager
def translate_out_of_memory_errors(model: Any, *, training: bool) -> Iterator[None]:
    """Reraises a host or device out-of-memory error as an `InputError` that lists the sizes of `model`."""
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        is_host = isinstance(error, MemoryError)
        is_device = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if isinstance(error, InputError) or not (is_host or is_device):
            raise
        sizes = [f"`{name}` (now {value:,})" for name, value in _get_size_options(model, training)]
        size_hint = f"Lower {' or '.join(sizes)}. " if sizes else ""
        sharding_hint = "" if is_host else ", and `shard_tables=True` distributes it over several devices"
        raise InputError(
            f"{model.name} ran out of {'host' if is_host else 'device'} memory. "
            f"{size_hint}`min_item_events` shrinks the catalogue{sharding_hint}."
        ) from error


def _get_size_options(model: Any, training: bool) -> list[tuple[str, int]]:
    """Returns the options that declare `affects_memory` and can be lowered, largest first."""
    scopes = (True, "training") if training else (True,)
    names = [field.name for field in dataclasses.fields(model) if field.metadata["affects_memory"] in scopes]
    sizes = [(name, getattr(model, name)) for name in names if (getattr(model, name) or 0) > 1]
    return sorted(sizes, key=lambda size: -size[1])
