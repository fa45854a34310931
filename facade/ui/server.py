"""The dashboard's HTTP server, on loopback."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Iterator

from fiamme.client import Bus, core_of
from fiamme.protocols.errors import SettingsError, UsageError

from .status_poller import StatusPoller

try:
    import uvicorn

    from .api import application
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("starlette", "uvicorn"):
        raise
    raise SettingsError(
        "the dashboard needs Starlette and uvicorn; install Fiamme with its `ui` extra"
    ) from None


@contextlib.asynccontextmanager
async def dashboard(bus: Bus, port: int = 0) -> AsyncIterator[str]:
    """Serve the dashboard, and yield its address with the token. Port 0 picks a free port."""
    with _listen(port) as listener:
        admin = await core_of(bus).admin()
        poller = StatusPoller(admin)
        await poller.poll()
        token = secrets.token_urlsafe(24)
        config = uvicorn.Config(
            application(bus, admin, poller, token),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # it would log the token
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=3,
        )
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]), name="fiamme dashboard")
        polling = asyncio.create_task(poller.run(), name="fiamme status poller")
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
        finally:
            server.should_exit = True
            polling.cancel()
            await asyncio.wait([serving, polling])
        serving.result()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signal handling to the caller."""
        yield


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(
            f"cannot listen on port {port} ({cause}); choose another with --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delay
    return listener
