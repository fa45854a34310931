"""Embeds messages and intents, and hands the readings to the drift rule."""

import asyncio
import inspect
import logging
import math
from array import array
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from importlib.util import find_spec
from typing import SupportsFloat

from fiamme.protocols.drift.control import DriftState, steer
from fiamme.protocols.drift.reading import Vector, read, unit
from fiamme.protocols.drift.settings import DriftSettings
from fiamme.protocols.drift.text import passages, text_of, topic_words
from fiamme.protocols.errors import SettingsError, UsageError

from .lane import Lane

Vectors = Iterable[Iterable[SupportsFloat]]
Embedder = Callable[[list[str]], Vectors | Awaitable[Vectors]]
"""Any function, sync or async, that gives one vector for each text."""

CACHED_INTENTS = 256
PATIENCE = 30.0
"""Seconds that a message waits for its measurement before it goes on without one."""

_EXTRA = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")

log = logging.getLogger("fiamme.drift")


class Meter:
    """Measures drift. Whatever goes wrong in here, the message goes on unmeasured."""

    def __init__(self, settings: DriftSettings, embed: Embedder | None) -> None:
        self._settings = settings
        self._embed = embed
        self._model = settings.model if embed is None else None
        self._intents: OrderedDict[str, list[Vector]] = OrderedDict()
        self._lane = Lane()
        self._warned = False

    @staticmethod
    def create(settings: DriftSettings, embed: Embedder | None) -> "Meter":
        """A meter on `embed`, or else on `settings.model`, which loads at its first use."""
        if embed is not None and not callable(embed):
            raise UsageError("embed= takes a function; a model's name goes in [drift] model")
        if embed is None and settings.model and not all(map(find_spec, _EXTRA)):
            raise SettingsError(
                "[drift] model needs ONNX Runtime: pip install 'fiamme[drift]', or pass embed="
            )
        return Meter(settings, embed)

    @property
    def available(self) -> bool:
        return self._embed is not None or bool(self._model)

    async def observe(
        self, state: DriftState, intent: str, content: str | bytes, *, goal: str | None = None
    ) -> DriftState | None:
        """The state after this message, or None if it was not measured or has no topic."""
        aims = [aim for aim in (intent, goal) if aim and aim.strip()]
        if not (self.available and aims):
            return None
        try:
            async with asyncio.timeout(PATIENCE):
                return await self._measure(state, aims, content)
        except Exception as error:
            # Only the type: an embedding service's error may quote a key or a user's text.
            self._warn(f"the embedder failed with {type(error).__name__}", error)
            return None

    def close(self) -> None:
        self._embed = self._model = None
        self._intents.clear()
        self._lane.close()

    async def _measure(
        self, state: DriftState, aims: list[str], content: str | bytes
    ) -> DriftState | None:
        texts, words = await self._lane.run(_prepare, content, aims)
        if words < 2:
            return None
        if self._embed is None:
            await self._lane.run(self._load)
        if self._embed is None:
            return None
        objective = [vector for aim in aims for vector in await self._intent(aim)]
        reading = await self._lane.run(read, await self._vectors(texts), objective, words)
        return steer(state, reading, self._settings)

    def _load(self) -> None:
        if self._embed is not None or not self._model:
            return
        try:
            from .model import OnnxModel

            self._embed = OnnxModel(self._model)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            self._warn(f"[drift] model {self._model!r} did not load ({reason})", error)
            self._model = None

    async def _intent(self, text: str) -> list[Vector]:
        vectors = self._intents.pop(text, None) or await self._vectors(passages(text) or [text])
        self._intents[text] = vectors
        if len(self._intents) > CACHED_INTENTS:
            self._intents.popitem(last=False)
        return vectors

    async def _vectors(self, texts: list[str]) -> list[Vector]:
        assert self._embed is not None
        answer = await self._lane.run(self._embed, texts)
        vectors = await answer if inspect.isawaitable(answer) else answer
        return await self._lane.run(_checked, vectors, len(texts))

    def _warn(self, cause: str, error: Exception) -> None:
        if not self._warned and not self._lane.closed:
            self._warned = True
            detail = f" ({error})" if isinstance(error, _BadVectors) else ""
            log.warning("drift is not measured: %s%s", cause, detail)


class _BadVectors(ValueError):
    pass


def _prepare(content: str | bytes, aims: list[str]) -> tuple[list[str], int]:
    texts = passages(text_of(content, echoes=aims))
    return texts, topic_words(" ".join(texts))


def _checked(answer: Vectors, expected: int) -> list[Vector]:
    vectors: list[Vector] = [array("f", unit(vector)) for vector in answer]
    if len(vectors) != expected:
        raise _BadVectors(f"it gave {len(vectors)} vectors for {expected} texts")
    if not all(vector and math.isfinite(sum(vector)) for vector in vectors):
        raise _BadVectors("it gave a vector that is empty or not finite")
    return vectors
