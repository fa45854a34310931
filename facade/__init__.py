"""Middleware for autonomous agents on NATS JetStream.

A piece of work is done once, and every conversation between agents ends.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fiamme.agents.agent import Agent as Agent
    from fiamme.agents.agent import Message as Message
    from fiamme.agents.context.context import Context as Context
    from fiamme.agents.context.current import current as current
    from fiamme.agents.errors import Reject as Reject
    from fiamme.agents.errors import Retry as Retry
    from fiamme.agents.once import once as once
    from fiamme.bus.reports.progress import SessionInfo as SessionInfo
    from fiamme.bus.store.incidents import HeldMessage as HeldMessage
    from fiamme.bus.store.incidents import Incident as Incident
    from fiamme.bus.store.waits import Wait as Wait
    from fiamme.bus.telemetry.logs import log_context as log_context
    from fiamme.protocols.errors import BrokerError as BrokerError
    from fiamme.protocols.errors import FiammeError as FiammeError
    from fiamme.protocols.errors import InDoubt as InDoubt
    from fiamme.protocols.errors import LedgerError as LedgerError
    from fiamme.protocols.errors import NoAnswer as NoAnswer
    from fiamme.protocols.errors import SettingsError as SettingsError
    from fiamme.protocols.errors import TaskFailed as TaskFailed
    from fiamme.protocols.errors import UsageError as UsageError
    from fiamme.protocols.wire.chunks import Chunk as Chunk
    from fiamme.protocols.wire.outgoing import Receipt as Receipt

    from .client import Bus as Bus
    from .sync_client import SyncBus as SyncBus

    __version__: str
else:
    # Loaded on first use, so that `fiamme --help` does not wait for the broker's client.
    _HOMES = {
        "Agent": "agents.agent",
        "BrokerError": "protocols.errors",
        "Bus": "client",
        "Chunk": "protocols.wire.chunks",
        "Context": "agents.context.context",
        "FiammeError": "protocols.errors",
        "HeldMessage": "bus.store.incidents",
        "InDoubt": "protocols.errors",
        "Incident": "bus.store.incidents",
        "LedgerError": "protocols.errors",
        "Message": "agents.agent",
        "NoAnswer": "protocols.errors",
        "Receipt": "protocols.wire.outgoing",
        "Reject": "agents.errors",
        "Retry": "agents.errors",
        "SessionInfo": "bus.reports.progress",
        "SettingsError": "protocols.errors",
        "SyncBus": "sync_client",
        "TaskFailed": "protocols.errors",
        "UsageError": "protocols.errors",
        "Wait": "bus.store.waits",
        "current": "agents.context.current",
        "log_context": "bus.telemetry.logs",
        "once": "agents.once",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "__version__":
            from importlib.metadata import PackageNotFoundError, version

            try:
                return version("fiamme")
            except PackageNotFoundError:
                return "0+unknown"
        if name not in _HOMES:
            raise AttributeError(f"module 'fiamme' has no attribute {name!r}")
        return getattr(import_module(f"fiamme.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
