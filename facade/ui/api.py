"""The dashboard's routes. A GET only reads the ledger; a POST resumes or cancels."""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path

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
from fiamme.bus.store.decisions import check_prefix
from fiamme.client import Bus, core_of
from fiamme.protocols.errors import FiammeError, UsageError
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.text import printable

from . import pages
from .guard import Guard
from .status_poller import StatusPoller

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


class _Resume(msgspec.Struct, forbid_unknown_fields=True):
    happened: bool | None = None
    intent: str | None = None


def application(bus: Bus, admin: Admin, poller: StatusPoller, token: str) -> ASGIApp:
    ledger, routes = admin.ledger, [Route("/", _file), Route("/static/{name}", _file)]

    def route(path: str, method: str = "GET") -> Callable[[_Answer], None]:
        return lambda answer: routes.append(Route(path, _json(answer), methods=[method]))

    @route("/api/pulse")
    async def pulse(_: Request) -> object:
        now, count = await ledger.read(lambda tx: (tx.now, tx.value("open_incident_count")))
        database = "PostgreSQL" if is_postgres(ledger.location) else "SQLite"
        return {"now": now, "incidents": count, "namespace": ledger.namespace, "database": database}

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

    @route("/api/sessions")
    async def sessions(request: Request) -> object:
        text, before = request.query_params.get("q", "").strip(), _number(request, "before")
        if len(text) > LONGEST_SEARCH or "\0" in text:
            raise UsageError(f"search for text of up to {LONGEST_SEARCH} characters")
        return await ledger.read(lambda tx: search(tx, text, before, poller.subscribers(tx)))

    @route("/api/sessions/{id}")
    async def session(request: Request) -> object:
        prefix, query = check_prefix(request.path_params["id"]), request.query_params
        page, unfolded = _number(request, "page") or 0, query.get("unfolded", "").split(",")
        view = page, unfolded, query.get("only_trouble") == "true"
        settings = core_of(bus).project.settings
        return await ledger.read(
            lambda tx: pages.session(tx, prefix, settings, poller.subscribers(tx), *view)
        )

    @route("/api/rules")
    async def rules(_: Request) -> object:
        rules = admin.broker.streams.rules
        return await ledger.read(lambda tx: rule_counts(tx, rules))

    @route("/api/resume/{id}", "POST")
    async def resume(request: Request) -> object:
        try:
            body = msgspec.json.decode(await _body(request) or b"{}", type=_Resume)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"the request cannot be read ({error}); send JSON with `happened` or `intent`"
            ) from None
        id = request.path_params["id"]
        return await bus.resume(id, happened=body.happened, intent=body.intent)

    @route("/api/cancel/{id}", "POST")
    async def cancel(request: Request) -> object:
        return await bus.cancel(request.path_params["id"])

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


async def _body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > LONGEST_BODY:
            raise HTTPException(413, f"the request is over the limit of {LONGEST_BODY} bytes")
    return body
