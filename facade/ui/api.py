"""The dashboard's routes. A GET only reads the ledger; a POST resumes, cancels or answers."""

import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from fiamme.bus.admin import Admin
from fiamme.bus.reports.rule_counts import rule_counts
from fiamme.bus.reports.search import search
from fiamme.bus.reports.waiting import waiting_session
from fiamme.bus.store.decisions import check_prefix
from fiamme.bus.store.held import Action
from fiamme.bus.store.resolution import resolve
from fiamme.client import Bus, core_of
from fiamme.protocols.errors import FiammeError, UsageError
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.text import printable

from . import pages, waits
from .broker_access import reaching
from .guard import Guard
from .status_poller import StatusPoller
from .unreceived import search_broker

T = TypeVar("T")
_Answer = Callable[[Request], Awaitable[object]]

STATIC = Path(__file__).with_name("static")
LONGEST_SEARCH = 1024
LONGEST_BODY = 65536

# `mimetypes` is not used, because it reads the machine's tables, which may be wrong.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class _Decision(msgspec.Struct, forbid_unknown_fields=True):
    happened: bool | None = None
    intent: str | None = None
    message: str | None = None


def application(bus: Bus, admin: Admin, poller: StatusPoller, token: str) -> ASGIApp:
    ledger, routes = admin.ledger, [Route("/", _file), Route("/static/{name}", _file)]

    def route(path: str, method: str = "GET") -> Callable[[_Answer], None]:
        return lambda answer: routes.append(Route(path, _json(answer), methods=[method]))

    @route("/api/pulse")
    async def pulse(_: Request) -> object:
        database = "PostgreSQL" if is_postgres(ledger.location) else "SQLite"
        return await ledger.read(
            lambda tx: {
                "now": tx.now,
                "incidents": tx.value("open_incident_count"),
                "waits": tx.value("open_wait_count", limit=waits.MOST_COUNTED),
                "namespace": ledger.namespace,
                "database": database,
            }
        )

    @route("/api/overview")
    async def overview(_: Request) -> object:
        return await ledger.read(
            lambda tx: pages.overview(tx, poller.add_broker_status, poller.subscribers(tx))
        )

    @route("/api/incidents")
    async def incidents(request: Request) -> object:
        page = _number(request, "page") or 0
        return await ledger.read(lambda tx: pages.incident_list(tx, page))

    @route("/api/incidents/{id}")
    async def incident(request: Request) -> object:
        prefix = check_prefix(request.path_params["id"])
        return await ledger.read(lambda tx: pages.incident(tx, prefix))

    @route("/api/incidents/{id}/messages")
    async def held_messages(request: Request) -> object:
        prefix, page = check_prefix(request.path_params["id"]), _number(request, "page") or 0
        return await ledger.read(lambda tx: pages.held_list(tx, prefix, page))

    @route("/api/incidents/{id}/messages/{message}")
    async def payload(request: Request) -> object:
        prefix, message = (check_prefix(request.path_params[name]) for name in ("id", "message"))
        return await ledger.read(lambda tx: pages.payload(tx, prefix, message))

    @route("/api/waits")
    async def open_waits(request: Request) -> object:
        return await waits.wait_list(admin, _number(request, "page") or 0)

    @route("/api/sessions")
    async def sessions(request: Request) -> object:
        text, before = _search_text(request), _number(request, "before")
        return await ledger.read(lambda tx: search(tx, text, before, poller.subscribers(tx)))

    @route("/api/unreceived")
    async def unreceived(request: Request) -> object:
        return await search_broker(admin, poller, _search_text(request))

    @route("/api/sessions/{id}")
    async def session(request: Request) -> object:
        prefix, query = check_prefix(request.path_params["id"]), request.query_params
        unfolded, trouble = query.get("unfolded", "").split(","), query.get("only_trouble")
        view = pages.View(
            _number(request, "page"), unfolded, trouble == "true", _search_text(request)
        )
        settings = core_of(bus).project.settings
        try:
            return await ledger.read(
                lambda tx: pages.session(tx, prefix, settings, poller.subscribers(tx), view)
            )
        except pages.Unknown:
            async with reaching(admin.broker, f"session {prefix} may or may not wait in it"):
                if report := await waiting_session(admin.broker, prefix, settings):
                    return pages.session_page(report, time.time(), view)
            raise

    @route("/api/rules")
    async def rules(_: Request) -> object:
        rules = admin.broker.streams.rules
        return await ledger.read(lambda tx: rule_counts(tx, rules))

    async def decide(action: Action, request: Request) -> object:
        """Without `?report`, the answer is the incidents as they were before."""
        choices = msgspec.structs.asdict(await _read(request, _Decision))
        async with reaching(admin.broker, "nothing was changed; try again when it is back"):
            await admin.catch_up()
            target = await admin.find(request.path_params["id"])
        resolution = await admin.decide(partial(resolve, target=target, action=action, **choices))
        return resolution if "report" in request.query_params else resolution.incidents

    route("/api/resume/{id}", "POST")(partial(decide, "resumed"))
    route("/api/cancel/{id}", "POST")(partial(decide, "cancelled"))

    @route("/api/signal", "POST")
    async def signal(request: Request) -> object:
        return await waits.answer(admin, await _read(request, waits.Reply))

    return Guard(Starlette(routes=routes), token)


def _json(answer: _Answer) -> Callable[..., Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            value = await answer(request)
        except FiammeError as error:
            status = 400 if isinstance(error, UsageError) else 503
            return PlainTextResponse(printable(str(error)), status)
        return Response(msgspec.json.encode(value), media_type="application/json")

    return endpoint


def _file(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    for path in STATIC.iterdir():
        if path.name == name and path.suffix in _TYPES:
            return FileResponse(path, media_type=_TYPES[path.suffix])
    raise HTTPException(404)


def _number(request: Request, name: str) -> int | None:
    text = request.query_params.get(name)
    if text is not None and not re.fullmatch("[0-9]{1,15}", text):
        raise UsageError(f"`{name}` must be a whole number of up to 15 digits")
    return None if text is None else int(text)


def _search_text(request: Request) -> str:
    text = request.query_params.get("q", "").strip()
    if len(text) > LONGEST_SEARCH or "\0" in text:
        raise UsageError(f"search for text of up to {LONGEST_SEARCH} characters")
    return text


async def _read(request: Request, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await _body(request) or b"{}", type=shape)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the request cannot be read ({error}); send a JSON object") from None


async def _body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > LONGEST_BODY:
            raise HTTPException(413, f"the request is over the limit of {LONGEST_BODY} bytes")
    return body
