"""A timer that separates JAX's compilation time from run time."""

import time
from typing import Self

import jax


class Stopwatch:
    """Times a `with` block.

    Attributes:
        compile_seconds: Seconds that JAX spent tracing and compiling.
        seconds: The elapsed seconds, excluding `compile_seconds`.
        compilation_count: The number of XLA compilations.
    """

    seconds: float
    compile_seconds: float
    compilation_count = 0

    def __enter__(self) -> Self:
        self._compile_spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._record_event)
        self._start_time = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        elapsed_seconds = time.perf_counter() - self._start_time
        jax.monitoring.unregister_event_time_span_listener(self._record_event)
        self.compile_seconds, latest_end = 0.0, 0.0
        for start, end in sorted(self._compile_spans):  # Nested traces overlap.
            self.compile_seconds += max(0, end - max(start, latest_end))
            latest_end = max(latest_end, end)
        self.seconds = max(elapsed_seconds - self.compile_seconds, 1e-9)

    def _record_event(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            self._compile_spans.append((start_time, end_time))
            if event.endswith("backend_compile_duration"):
                self.compilation_count += 1
