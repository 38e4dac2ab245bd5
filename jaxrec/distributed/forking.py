"""Detection of a fork after JAX has started. The child has none of JAX's threads, so it would deadlock."""

import functools
import os

from jaxrec.errors import InputError


def check_not_forked() -> None:
    """Raises in a process that was forked after the first call. Call it before JAX is used."""
    if _get_first_process_id() != os.getpid():
        raise InputError(
            "This process was forked after JAX had started, and JAX deadlocks after a fork. "
            'Start workers with multiprocessing.get_context("spawn"), use threads, '
            "or call jaxrec.load only in the workers."
        )


@functools.cache
def _get_first_process_id() -> int:
    return os.getpid()
