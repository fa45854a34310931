"""A sentence-embedding model on ONNX Runtime. Only this file needs the extra `drift`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy
import onnxruntime  # type: ignore[import-untyped]
import tokenizers
from huggingface_hub import hf_hub_download

MAX_TOKENS = 256
WEIGHTS = ("onnx/model.onnx", "model.onnx")


class OnnxModel:
    """Embeds a text as the mean of its tokens' vectors. Loading may download, and blocks."""

    def __init__(self, name: str) -> None:
        self._tokenizer = _tokenizer(_find(name, "tokenizer.json"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # leave the other cores to the agents
        self._session = onnxruntime.InferenceSession(
            _find(name, *WEIGHTS), options, providers=["CPUExecutionProvider"]
        )
        self._inputs = [entry.name for entry in self._session.get_inputs()]

    def __call__(self, texts: list[str]) -> list[list[float]]:
        # One at a time: on one thread, padding a batch costs more than batching saves.
        return [self._embed(text) for text in texts]

    def _embed(self, text: str) -> list[float]:
        tokens = self._tokenizer.encode(text)
        known = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        feed = {name: numpy.array([known[name]], dtype=numpy.int64) for name in self._inputs}
        output = self._session.run(None, feed)[0][0]
        vector: list[float] = (output.mean(axis=0) if output.ndim == 2 else output).tolist()
        return vector


def _tokenizer(path: str) -> Any:
    tokenizer: Any = tokenizers.Tokenizer.from_file(path)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer.padding = None
        tokenizer.truncation = tokenizers.Truncation(max_length=MAX_TOKENS)
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    return tokenizer


def _find(model: str, *names: str) -> str:
    """The path of the first of these files that the model has."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        for name in names:
            if (folder / name).is_file():
                return str(folder / name)
        raise FileNotFoundError(f"{folder} holds no {' or '.join(names)}")
    for name in names:
        with suppress(FileNotFoundError):  # try the cache first, since the hub may be unreachable
            return hf_hub_download(model, name, local_files_only=True)
    for name in names[:-1]:
        with suppress(Exception):  # the last name's error is the one to report
            return hf_hub_download(model, name)
    return hf_hub_download(model, names[-1])
