"""Builds batches on a background thread while the devices train."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Element = TypeVar("Element")


class Prefetcher(Iterator[Element]):
    """Iterates over `elements`, none of which may be None, one element ahead. It starts on construction."""

    def __init__(self, elements: Iterable[Element]) -> None:
        self._elements, self._executor = iter(elements), ThreadPoolExecutor(1, "jaxrec-prefetch")
        self._pending = self._executor.submit(next, self._elements, None)

    def peek(self) -> Element:
        """Waits for the next element, and returns it without consuming it."""
        if (element := self._pending.result()) is None:
            raise StopIteration
        return element

    def __next__(self) -> Element:
        element = self.peek()
        self._pending = self._executor.submit(next, self._elements, None)
        return element
