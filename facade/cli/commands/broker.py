"""`fiamme broker`: the local broker's address, for other clients."""

import asyncio
from typing import Annotated

import msgspec
import typer

from fiamme.bus.config import Project, load_project
from fiamme.bus.local.broker import LocalBroker
from fiamme.cli.options import ConfigOption, JsonOption, UrlOption
from fiamme.cli.process.shutdown import stop_event
from fiamme.cli.render.terminal import print_json, say
from fiamme.protocols.errors import BrokerError, UsageError
from fiamme.protocols.secrets import redact


class Address(msgspec.Struct, kw_only=True):
    url: str
    local: bool
    namespace: str
    pid: int | None = None
    version: str | None = None


def command(
    keep: Annotated[
        bool, typer.Option("--keep", help="Start it if needed, and keep it running until Ctrl-C.")
    ] = False,
    show_token: Annotated[
        bool, typer.Option("--show-token", help="With --json: leave the token in the address.")
    ] = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
    config: ConfigOption = None,
) -> None:
    """Print the local broker's address, token included, for other NATS clients.

    It runs only while something uses it, so use --keep if no agent is running.
    """
    project = load_project(url, None, config)
    if not keep:
        _show(_address(project), as_json, show_token)
        return
    if project.settings.urls:
        raise UsageError("--keep is for the local broker, and a URL is set; leave one out")

    from fiamme.core import Core  # slow to import, and only --keep needs it

    async def keep_up() -> None:
        stop = stop_event()
        async with Core(project):
            _show(_address(project), as_json, show_token)
            say("It stays up until Ctrl-C.", stderr=True)
            await stop.wait()

    asyncio.run(keep_up())


def _address(project: Project) -> Address:
    settings = project.settings
    if settings.urls:
        return Address(url=",".join(settings.urls), local=False, namespace=settings.namespace)
    if not (info := LocalBroker.running(project.state)):
        raise BrokerError(
            "the local broker is not running, since nothing uses it; "
            "start an agent with `fiamme run`, or keep it up with `fiamme broker --keep`"
        )
    return Address(
        url=info.url, local=True, namespace=settings.namespace, pid=info.pid, version=info.version
    )


def _show(address: Address, as_json: bool, show_token: bool) -> None:
    """Only the address goes to stdout, so that `$(fiamme broker)` can be used."""
    if not address.local or (as_json and not show_token):
        address.url = redact(address.url)
    if as_json:
        print_json(address)
        return
    say(address.url)
    namespace = address.namespace
    which = f"nats-server {address.version}, process {address.pid}."
    say(
        which if address.local else "This is the broker that the settings name; no local one runs.",
        f"Clients publish to {namespace}.default.SUBJECT, and listen on {namespace}.*.SUBJECT.",
        stderr=True,
    )
