"""Limits on the size of input. `docs/scale.md` lists them."""

from jaxrec.errors import InputError

# Indices are int32, and tables are padded. The user count never exceeds the event count.
MAX_EVENTS = 2_000_000_000
MAX_ITEMS = MAX_K = 1_000_000_000
MAX_HISTORY_LENGTH = 1_000_000  # Applies to requests. Training histories may have any length.
MAX_LINE_LENGTH = 1 << 25  # Characters.


def check_size(unit: str, count: int, limit: int, hint: str) -> None:
    """Raises an `InputError` that ends with `hint` if `count` exceeds `limit`."""
    if count > limit:
        raise InputError(f"There are over {limit:,} {unit}, which is the limit. {hint}")
