"""`fiamme pause` and `fiamme unpause`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer

from fiamme.cli.options import ConfigOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import say
from fiamme.client import Bus

AgentArgument = Annotated[str, typer.Argument(metavar="AGENT", help="The agent's name.")]


def pause(
    agent: AgentArgument,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Keep every replica of an agent from starting messages. Running handlers finish."""
    asyncio.run(_apply(Bus(url, ledger=ledger, config=config), Bus.pause, agent))
    say(f"{agent} is paused, also across restarts. Its messages wait for `fiamme unpause`.")


def unpause(
    agent: AgentArgument,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Let a paused agent start messages again."""
    asyncio.run(_apply(Bus(url, ledger=ledger, config=config), Bus.unpause, agent))
    say(f"{agent} is not paused any more.")


async def _apply(bus: Bus, change: Callable[[Bus, str], Awaitable[None]], agent: str) -> None:
    async with bus:
        await change(bus, agent)
