"""Access control: a request needs the token, a loopback host and the dashboard's own origin."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port is allowed, for SSH tunnels. Other host names are refused, to prevent DNS rebinding.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """ASGI middleware. The token is not a cookie, because browsers send cookies to every port."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        await (self._refusal(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host = request.headers.get("host", "").lower()
        if not _LOOPBACK.fullmatch(host):
            return PlainTextResponse("the dashboard answers only at 127.0.0.1 or localhost", 403)
        if request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return PlainTextResponse("the dashboard answers only its own page", 403)
        if request.scope["path"].startswith("/static/"):  # static files contain no user data
            return None
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if request.method in ("GET", "HEAD"):
            given = given or request.query_params.get("token", "")
        if not secrets.compare_digest(given.encode(errors="replace"), self._token):
            return PlainTextResponse(
                "the token is missing or old; open the whole address that `fiamme ui` printed",
                401,
                {"WWW-Authenticate": "Bearer"},
            )
        return None
