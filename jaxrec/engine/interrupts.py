"""Defers SIGINT and SIGTERM until the training loop has saved a checkpoint."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, NoReturn, Self


class DeferredInterrupts:
    """A context manager that defers the first signal. A second signal is delivered immediately."""

    def __enter__(self) -> Self:
        self.pending_signal: int | None = None
        self._original_handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # Only the main thread receives signals.
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    self._original_handlers[signal_number] = signal.signal(signal_number, self._defer_signal)
        return self

    def __exit__(self, *_: object) -> None:
        while self._original_handlers:
            signal.signal(*self._original_handlers.popitem())
        signal_number, self.pending_signal = self.pending_signal, None
        if signal_number is not None:
            signal.raise_signal(signal_number)

    def deliver(self) -> NoReturn:
        """Raises the pending signal; or `KeyboardInterrupt` if another host received it or its handler returns."""
        self.__exit__()
        raise KeyboardInterrupt

    def _defer_signal(self, signal_number: int, _frame: object) -> None:
        is_second_signal, self.pending_signal = self.pending_signal is not None, signal_number
        if is_second_signal:
            self.deliver()
        # Unlike `sys.stderr`, `os.write` is reentrant.
        with suppress(OSError):  # Ctrl-C also terminates a `tee` that reads the stream.
            os.write(2, b"\nStopping after a checkpoint. Interrupt again to stop immediately.\n")
