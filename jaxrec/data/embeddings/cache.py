"""Embedding texts through a per-user cache, so that each text is encoded once by each encoder."""

import hashlib
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import platformdirs
from rich.console import Console
from rich.progress import track

from jaxrec.data.array_utils import iter_slices
from jaxrec.data.embeddings.encoder import SentenceEncoder

BATCH_SIZE = 32

logger = logging.getLogger(__name__)


def embed_texts(texts: Sequence[str], text_model: str) -> np.ndarray:
    """Returns the float32 [texts, width] vectors of the encoder `text_model`."""
    encoder = SentenceEncoder(text_model)
    path = platformdirs.user_cache_path("jaxrec") / "text" / f"{encoder.compute_fingerprint()}.sqlite"
    keys = {text: hashlib.sha256(text.encode(errors="replace")).digest() for text in texts}
    with closing(_open_cache(path)) as cache:
        vectors = {}
        with suppress(sqlite3.Error):  # The rest of a damaged cache is computed again.
            for text, key in keys.items():
                for (blob,) in cache.execute("SELECT vector FROM vectors WHERE key = ?", [key]):
                    vectors[text] = np.frombuffer(blob, np.float32)
        if missing_texts := [text for text in keys if text not in vectors]:
            logger.info("Embedding %s texts with %s.", f"{len(missing_texts):,}", text_model)
        for batch in _iterate_batches(missing_texts):
            vectors.update(zip(batch, encoder.encode_texts(batch), strict=True))
            with suppress(sqlite3.Error), cache:  # A full disk does not stop the run.
                rows = [(keys[text], vectors[text].tobytes()) for text in batch]
                cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
    return np.stack([vectors[text] for text in texts])


def _open_cache(path: Path) -> sqlite3.Connection:
    """Opens the database `path`, or else an empty one, in which every query fails."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(path)
        connection.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
    except (OSError, sqlite3.Error) as error:
        logger.warning("Text vectors are not cached, because %s cannot be opened: %s.", path, error)
        return sqlite3.connect(":memory:")
    return connection


def _iterate_batches(texts: list[str]) -> Iterator[list[str]]:
    """Yields batches of similar length, which need little padding, and shows a progress bar on a terminal."""
    texts, console = sorted(texts, key=len, reverse=True), Console(stderr=True)
    batches = [texts[rows] for rows in iter_slices(len(texts), BATCH_SIZE)]
    is_hidden = not (batches and console.is_terminal)
    yield from track(batches, "embedding text", console=console, transient=True, disable=is_hidden)
