"""An HTTP client for the OpenAI and Anthropic SDKs, which makes each model call a step."""

import contextlib
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import httpx2
import msgspec

from fiamme.bus.store.incidents import Problem
from fiamme.protocols.errors import FiammeError, UsageError

from .core import wire
from .core.chat import Answer
from .core.live import Live
from .core.models import Exchange, Models, emit_text, should_record
from .core.prices import PriceList
from .core.scope import scope

__all__ = ["client"]

_MODEL_PATH = re.compile(r"/(chat/completions|responses|messages)/?$")
_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n")
_ABOUT_THE_BYTES = ("content-encoding", "content-length", "transfer-encoding")
_Send = Callable[[httpx2.Request], Awaitable[httpx2.Response]]


def client(
    *, limit: str | None = None, prices: PriceList | None = None, **options: Any
) -> httpx2.AsyncClient:
    """Pass it as `http_client=` to `AsyncOpenAI` or `AsyncAnthropic`. `options` are httpx2's."""
    made = _Client(**{"follow_redirects": True, **options})
    made.models = Models(limit, prices)
    return made


class _Client(httpx2.AsyncClient):
    models: Models

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        body = await _model_request(request) if should_record() else None
        if body is None:
            return await super().send(request, **options)
        streamed: dict[str, Any] = options | {"stream": True}
        send = partial(super().send, **streamed)
        response = await _Call(self.models, request, body, send).respond()
        if not options.get("stream"):
            await response.aread()
        return response


async def _model_request(request: httpx2.Request) -> wire.Json | None:
    if request.method == "POST" and _MODEL_PATH.search(request.url.path):
        with contextlib.suppress(ValueError):
            body = json.loads(await request.aread())
            if isinstance(body, dict) and not body.keys().isdisjoint(
                {"messages", "input", "model"}
            ):
                return body
    return None


class _Reply(msgspec.Struct):
    """What the step stores. It has no header."""

    is_stream: bool
    pieces: list[str]
    """The body whole, or each event of a stream."""


class ProviderError(FiammeError):
    """The provider answered with an error, which is no result to store."""

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"the model's provider answered with status {response.status_code}")
        self.status_code, self.text = response.status_code, response.text
        self.headers = {"retry-after": response.headers.get("retry-after")}


class _Call(httpx2.AsyncByteStream):
    """One request, and the body of its response."""

    def __init__(
        self, models: Models, request: httpx2.Request, body: wire.Json, send: _Send
    ) -> None:
        self._models, self._request, self._body, self._send = models, request, body, send
        self._headers: httpx2.Headers | None = None
        self._is_stream = False
        is_chat = "/chat/completions" in request.url.path
        self._adds_usage = is_chat and bool(body.get("stream")) and "stream_options" not in body
        """A chat's stream reports its tokens only if asked. The caller does not see that event."""
        self._live = Live(self._record)

    async def respond(self) -> httpx2.Response:
        status = 200
        content: dict[str, Any] = {"stream": self}
        try:
            await self._live.started()
        except ProviderError as refused:
            status, content = refused.status_code, {"content": refused.text}
        except UsageError as error:
            # The SDK would retry this, and then report only a "connection error".
            attempt, reason = scope().attempt, f"UsageError: {error}"
            attempt.interrupt(Problem("failed", ("failed", attempt.claim.agent, reason), reason))
        kind = "text/event-stream" if self._is_stream else "application/json"
        replayed = {"content-type": kind, "retry-after-ms": "1"}
        headers = replayed if self._headers is None else self._headers
        return httpx2.Response(status, headers=headers, request=self._request, **content)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for piece in self._live:
            event = _event(piece) if self._adds_usage else {}
            if event.get("choices") or not event.get("usage"):
                yield piece.encode()

    async def aclose(self) -> None:
        await self._live.close()

    async def _record(self, show: Callable[[str], None]) -> list[str]:
        request = wire.read_request(self._body, str(self._request.url.copy_with(query=None)))
        exchange = Exchange(request, lambda _: self._fetch(show), _read, _Reply)
        reply = await self._models.call(exchange)
        self._is_stream = reply.is_stream
        return reply.pieces

    async def _fetch(self, show: Callable[[str], None]) -> _Reply:
        request = self._request
        if self._adds_usage:
            body = json.dumps(self._body | {"stream_options": {"include_usage": True}})
            headers = _without_framing(request.headers)
            request = httpx2.Request(
                "POST", request.url, headers=headers, content=body, extensions=request.extensions
            )
        async with contextlib.aclosing(await self._send(request)) as response:
            self._headers = _without_framing(response.headers)
            if response.is_success and "event-stream" in self._headers.get("content-type", ""):
                self._is_stream = True
                return _Reply(True, await _follow(response, show))
            await response.aread()
        if not response.is_success or wire.is_error(response.json()):
            raise ProviderError(response)
        return _Reply(False, [response.text])


async def _follow(response: httpx2.Response, show: Callable[[str], None]) -> list[str]:
    """Read a stream to its end. One that fails or breaks off raises, and so is not stored."""
    pieces: list[str] = []
    has_ended = False
    async for piece in _pieces(response):
        event = _event(piece)
        pieces.append(piece)
        emit_text(wire.new_text(event))
        has_ended = has_ended or wire.is_ending(event) or piece.strip().endswith("[DONE]")
        if wire.is_error(event):
            show(piece)
            has_ended = False
            break
        if not has_ended:
            show(piece)
    if not has_ended:
        raise httpx2.RemoteProtocolError("the stream ended before the model had finished")
    return pieces


async def _pieces(response: httpx2.Response) -> AsyncIterator[str]:
    rest = b""
    async for data in response.aiter_bytes():
        *whole, rest = _END_OF_EVENT.split(rest + data)
        for piece in whole:
            yield piece.decode(errors="replace") + "\n\n"
    if rest.strip():
        yield rest.decode(errors="replace") + "\n\n"


def _event(piece: str) -> wire.Json:
    data = "\n".join(line[5:] for line in piece.split("\n") if line.startswith("data:"))
    with contextlib.suppress(ValueError):
        if isinstance(event := json.loads(data), dict):
            return event
    return {}


def _read(reply: _Reply) -> Answer:
    if reply.is_stream:
        return wire.read_stream(list(map(_event, reply.pieces)))
    return wire.read_answer(json.loads(reply.pieces[0]))


def _without_framing(headers: httpx2.Headers) -> httpx2.Headers:
    return httpx2.Headers([h for h in headers.multi_items() if h[0] not in _ABOUT_THE_BYTES])
