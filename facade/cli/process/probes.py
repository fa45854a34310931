"""`--http`: health, readiness and metrics. Threads answer, so a blocked loop can be reported."""

import asyncio
import contextlib
import logging
import re
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted

log = logging.getLogger("fiamme")

BEAT_SECONDS = 0.25
CLIENT_SECONDS = 5
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]:|([A-Za-z0-9_.-]+):)?([0-9]{1,5})")


class Probes:
    """It serves from when it is made until the process exits."""

    def __init__(self, address: str) -> None:
        from fiamme.bus.telemetry.prometheus import Prometheus  # it needs the extra

        self.not_ready: Callable[[], str | None] = lambda: "starting"
        """Why the process is not ready, or None. It is called in the server's threads."""
        self._deadline: float | None = None
        self._server = _listen(address)
        self._server.probes, self.prometheus = self, Prometheus()
        threading.Thread(target=self._server.serve_forever, name="fiamme http", daemon=True).start()

    @property
    def url(self) -> str:
        host, port = self._server.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def watch_loop(self, patience: float) -> None:
        """From now on, the process is unhealthy if the running loop stalls for this long."""
        self._deadline = time.monotonic() + BEAT_SECONDS + patience
        asyncio.get_running_loop().call_later(BEAT_SECONDS, self.watch_loop, patience)

    def answer(self, path: str) -> tuple[int, bytes]:
        if path == "/metrics":
            return 200, self.prometheus.scrape()
        if path not in ("/healthz", "/readyz"):
            return 404, b"not found; ask for /healthz, /readyz or /metrics\n"
        if self._deadline and time.monotonic() > self._deadline:
            return 503, b"the event loop is blocked\n"
        why = self.not_ready() if path == "/readyz" else None
        return (503, f"{why}\n".encode()) if why else (200, b"ok\n")


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64
    probes: Probes

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("cannot answer an HTTP request")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = CLIENT_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a probe that gave up
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        status, body = self.server.probes.answer(path)
        self.send_response_only(status)
        self.send_header("Content-Type", METRICS_TYPE if path == "/metrics" else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds."""


def _listen(address: str) -> _Server:
    parts = _ADDRESS.fullmatch(address)
    if not parts or int(parts[3]) > 65535:
        raise UsageError(
            f"--http {quoted(address)} is not [HOST:]PORT; write 9464 for this machine alone, "
            "or 0.0.0.0:9464 for others too"
        )

    ipv6, host, port = parts.groups()

    class Server(_Server):
        address_family = socket.AF_INET6 if ipv6 else socket.AF_INET

    try:
        return Server((ipv6 or host or "127.0.0.1", int(port)), _Handler)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {address} ({error.strerror}); give --http another address"
        ) from None
