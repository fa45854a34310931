"""Embed messages and intents, and pass the measurements to the drift rule."""

import asyncio
import inspect
import logging
import math
import time
from array import array
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from importlib.util import find_spec
from typing import SupportsFloat

from fiamme.protocols.drift.control import DriftSettings, DriftState, steer
from fiamme.protocols.drift.measurement import Measurement, Vector, measure, unit
from fiamme.protocols.drift.scale import UNRELATED_TEXTS, common_part, direction
from fiamme.protocols.drift.text import passages, text_of, topic_words
from fiamme.protocols.errors import SettingsError, UsageError

from .thread import EmbedderThread

Vectors = Iterable[Iterable[SupportsFloat]]
Embedder = Callable[[list[str]], Vectors | Awaitable[Vectors]]
"""Any function, sync or async, that gives one vector for each text."""

CACHED_INTENTS = 256
TIMEOUT = 30.0
"""Seconds that a message waits for its measurement before it goes on without one."""
COOLDOWN = 120.0
"""Seconds without measuring after a timeout, so that a hung embedder delays few messages."""

_FEWEST_WORDS = 2
_EXTRA = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")

log = logging.getLogger("fiamme.drift")


class Meter:
    """Measures drift. If measuring fails, the message is handled without a measurement."""

    def __init__(self, settings: DriftSettings, embed: Embedder | None) -> None:
        """A meter on `embed`, or else on `settings.model`, which loads at its first use."""
        if embed is not None and not callable(embed):
            raise UsageError("embed= takes a function; a model's name goes in [drift] model")
        if embed is None and settings.model and not all(map(find_spec, _EXTRA)):
            raise SettingsError(
                "[drift] model needs ONNX Runtime: pip install 'fiamme[drift]', or pass embed="
            )
        self._settings = settings
        self._embed = embed
        self._model = settings.model if embed is None else None
        self._cache: OrderedDict[str, Vector] = OrderedDict()
        self._common: Vector | None = None
        self._ready = False
        self._paused_until = -math.inf
        self._starting = asyncio.Lock()
        self._thread = EmbedderThread()
        self._warned: set[str] = set()

    @property
    def available(self) -> bool:
        return self._embed is not None or bool(self._model)

    async def observe(
        self, state: DriftState, intent: str, content: str | bytes, *, goal: str | None = None
    ) -> DriftState | None:
        """The state after this message, or None if it was not measured or has no topic."""
        objectives = [text for text in (intent, goal) if text and text.strip()]
        if not (self.available and objectives) or time.monotonic() < self._paused_until:
            return None
        try:
            async with asyncio.timeout(TIMEOUT):
                measurement = await self._measure(content, objectives, state.sketch)
        except _BadVectors as error:
            self._warn(f"the embedder gave {error}")
        except TimeoutError:
            self._paused_until = time.monotonic() + COOLDOWN
            self._warn("the embedder is slow, or its model is still loading")
        except Exception as error:
            # Log only the type: an embedding service's error may quote a key or a user's text.
            self._warn(f"the embedder failed with {type(error).__name__}")
        else:
            return steer(state, measurement, self._settings) if measurement else None
        return None

    def close(self) -> None:
        self._embed = self._model = None
        self._cache.clear()
        self._thread.close()

    async def _measure(
        self, content: str | bytes, objectives: list[str], sketch: str
    ) -> Measurement | None:
        texts, words = await self._thread.run(_prepare, content, objectives)
        if words < _FEWEST_WORDS:
            return None
        if not self._ready:
            await self._start()
        if not self._ready:
            return None
        targets = [await self._objective_vector(text) for text in objectives]
        message = await self._direction(texts)
        if not (any(message) and any(map(any, targets))):  # a zero vector has no direction
            return None
        return await self._thread.run(measure, message, targets, words, sketch)

    async def _start(self) -> None:
        async with self._starting:
            await self._thread.run(self._load)
            if self._embed is not None and not self._ready:
                self._common = common_part(await self._vectors(list(UNRELATED_TEXTS)))
                self._ready = True

    def _load(self) -> None:
        if self._embed is not None or not self._model:
            return
        try:
            from .model import OnnxModel

            self._embed = OnnxModel(self._model)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            self._warn(
                f"[drift] model {self._model!r} did not load ({reason}): "
                "name a model or a folder with tokenizer.json and onnx/model.onnx"
            )
            self._model = None

    async def _objective_vector(self, text: str) -> Vector:
        vector = self._cache.get(text) or array(
            "f", await self._direction(passages(text) or [text])
        )
        self._cache[text] = vector
        self._cache.move_to_end(text)
        if len(self._cache) > CACHED_INTENTS:
            self._cache.popitem(last=False)
        return vector

    async def _direction(self, texts: list[str]) -> Vector:
        return await self._thread.run(direction, await self._vectors(texts), self._common)

    async def _vectors(self, texts: list[str]) -> list[Vector]:
        assert self._embed is not None
        answer = await self._thread.run(self._embed, texts)
        vectors = await answer if inspect.isawaitable(answer) else answer
        return await self._thread.run(_checked, vectors, len(texts))

    def _warn(self, cause: str) -> None:
        if cause not in self._warned and not self._thread.closed:
            self._warned.add(cause)
            log.warning("drift is not measured: %s", cause)


class _BadVectors(Exception):
    """The embedder's answer is unusable."""


def _prepare(content: str | bytes, objectives: list[str]) -> tuple[list[str], int]:
    texts = passages(text_of(content, ignore=objectives))
    return texts, topic_words(" ".join(texts))


def _checked(answer: Vectors, expected: int) -> list[Vector]:
    try:
        vectors: list[Vector] = [unit(vector) for vector in answer]
    except (TypeError, ValueError):
        vectors = []
    if len(vectors) != expected or not all(
        vector and math.isfinite(sum(vector)) for vector in vectors
    ):
        raise _BadVectors("something other than one list of finite numbers for each text")
    return vectors
