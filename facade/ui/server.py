"""Serving the dashboard on loopback, for as long as an `async with` lasts."""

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
    """Gives the address to open, with its token. Port 0 is any free one."""
    with _listen(port) as listener:
        admin = await core_of(bus).admin()
        lookout = StatusPoller(admin)
        await lookout.look()
        token = secrets.token_urlsafe(24)
        config = uvicorn.Config(
            application(bus, admin, lookout, token),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # it would hold the token
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=3,
        )
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]), name="fiamme dashboard")
        watching = asyncio.create_task(lookout.watch(), name="fiamme dashboard lookout")
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
        finally:
            server.should_exit = True
            watching.cancel()
            await asyncio.wait([serving, watching])
        serving.result()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's."""
        yield


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(
            f"cannot listen on port {port} ({cause}); choose another with --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
    return listener
