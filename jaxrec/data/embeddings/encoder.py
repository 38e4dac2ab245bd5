"""A pretrained sentence encoder in the layout of Sentence Transformers, run by ONNX Runtime."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxrec.checksums import hash_file
from jaxrec.data.ragged import Ragged
from jaxrec.errors import InputError, require_extra
from jaxrec.filesystem import describe_error

DEFAULT_TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
DEFAULT_MAX_TOKENS = 512

_GRAPH_FILES = ("onnx/model.onnx", "model.onnx")
_POOLING_FILE, _SENTENCE_FILE = "1_Pooling/config.json", "sentence_bert_config.json"
_TOKENIZER_FILE, _TOKENIZER_CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
_MODEL_FILES = (
    *(name + suffix for name in _GRAPH_FILES for suffix in ("", "_data")),  # Large weights are separate.
    *(_POOLING_FILE, _SENTENCE_FILE, _TOKENIZER_FILE, _TOKENIZER_CONFIG_FILE),
)
_POOLING_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt_len": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, axis=0, weights=np.arange(len(tokens)) + 1),
}


def resolve_text_model(text_model: str | os.PathLike | None) -> str:
    """Returns a Hugging Face name, or the absolute path of a directory."""
    name = DEFAULT_TEXT_MODEL if text_model is None else os.fspath(text_model)
    return str(Path(name).resolve()) if name and Path(name).exists() else name


class SentenceEncoder:
    """Maps texts to unit vectors. `name` is a directory, or a Hugging Face model, which is downloaded."""

    def __init__(self, name: str) -> None:
        with require_extra("text", "`item_text`"):
            import huggingface_hub
            import onnxruntime  # noqa: F401
            import tokenizers  # noqa: F401

        self._name, self._directory = name, Path(name)
        if not (name and self._directory.is_dir()):
            with self._translate_errors("is not a directory, and cannot be downloaded from Hugging Face"):
                self._directory = Path(
                    huggingface_hub.snapshot_download(name, allow_patterns=[*_MODEL_FILES])
                )
        self._files = {x: path for x in _MODEL_FILES if (path := self._directory / x).is_file()}
        if _TOKENIZER_FILE not in self._files or self._files.keys().isdisjoint(_GRAPH_FILES):
            raise InputError(
                f"`text_model={name!r}` needs the files {_TOKENIZER_FILE} and {' or '.join(_GRAPH_FILES)}. "
                f"Pass an ONNX export, such as {DEFAULT_TEXT_MODEL}."
            )

    def compute_fingerprint(self) -> str:
        """Returns a digest of all files that determine the vectors."""
        digests = {name: hash_file(path) for name, path in self._files.items()}
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns float32 [texts, width] vectors of unit length, computed as one batch."""
        with self._translate_errors("is not a usable sentence encoder"):
            if self._read_config(_SENTENCE_FILE).get("do_lower_case"):
                texts = [text.lower() for text in texts]
            tokens = Ragged.from_rows(encoding.ids for encoding in self._tokenizer.encode_batch(list(texts)))
            ids = tokens.to_padded(int(tokens.lengths.max())).astype(np.int64)
            inputs = {
                "input_ids": ids.clip(0),
                "attention_mask": np.int64(ids >= 0),
                "token_type_ids": 0 * ids,
            }
            results = self._session.run(None, {x.name: inputs[x.name] for x in self._session.get_inputs()})
            # A graph that includes the pooling also includes any layers that follow it.
            outputs = dict(zip((x.name for x in self._session.get_outputs()), results, strict=True))
            vectors = outputs.get("sentence_embedding", results[0])
            if vectors.ndim == 3:
                rows = (row[:length] for row, length in zip(vectors, tokens.lengths, strict=True))
                vectors = [np.concatenate([pool(row) for pool in self._pooling_functions]) for row in rows]
            vectors = np.asarray_chkfinite(vectors, np.float32)
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        path = next(self._files[name] for name in _GRAPH_FILES if name in self._files)
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # It wastes shared cores.
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    @cached_property
    def _tokenizer(self) -> Any:
        import tokenizers

        # Without a limit, `model_max_length` is 1e30.
        limit = min(
            self._read_config(_TOKENIZER_CONFIG_FILE).get("model_max_length", np.inf), DEFAULT_MAX_TOKENS
        )
        max_tokens = self._read_config(_SENTENCE_FILE).get("max_seq_length") or limit
        tokenizer = tokenizers.Tokenizer.from_file(str(self._files[_TOKENIZER_FILE]))
        tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(max_tokens)
        return tokenizer.compile()

    @cached_property
    def _pooling_functions(self) -> list[Callable[[np.ndarray], np.ndarray]]:
        """The configured modes: named by `pooling_mode`, or by flags such as `pooling_mode_cls_token`."""
        config = self._read_config(_POOLING_FILE)
        flags = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
        modes = config.get("pooling_mode") or [
            flag[len("pooling_mode_") :].split("_token")[0] for flag in flags
        ]
        return [_POOLING_FUNCTIONS[mode] for mode in np.atleast_1d(modes or "mean").tolist()]

    def _read_config(self, name: str) -> dict[str, Any]:
        return json.loads(self._files[name].read_bytes()) if name in self._files else {}

    @contextmanager
    def _translate_errors(self, problem: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # The three libraries' exceptions have no other common base.
            raise InputError(f"`text_model={self._name!r}` {problem}: {describe_error(error)}") from error
