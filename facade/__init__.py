"""Middleware for autonomous agents on NATS JetStream.

A piece of work is done once, and every conversation between agents ends.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fiamme.agents.agent import Agent, Message
    from fiamme.agents.context.context import Context
    from fiamme.agents.errors import Reject, Retry
    from fiamme.agents.once import once
    from fiamme.bus.store.incidents import HeldMessage, Incident
    from fiamme.bus.telemetry.logs import log_context
    from fiamme.protocols.errors import (
        BrokerError,
        FiammeError,
        InDoubt,
        LedgerError,
        NoAnswer,
        SettingsError,
        TaskFailed,
        UsageError,
    )
    from fiamme.protocols.wire.outgoing import Receipt

    from .client import Bus

    __version__: str
else:
    # Loaded on first use, so that `fiamme --help` does not wait for the broker's client.
    _HOMES = {
        "Agent": "agents.agent",
        "BrokerError": "protocols.errors",
        "Bus": "client",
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
        "SettingsError": "protocols.errors",
        "TaskFailed": "protocols.errors",
        "UsageError": "protocols.errors",
        "log_context": "bus.telemetry.logs",
        "once": "agents.once",
    }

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


__all__ = [
    "Agent",
    "BrokerError",
    "Bus",
    "Context",
    "FiammeError",
    "HeldMessage",
    "InDoubt",
    "Incident",
    "LedgerError",
    "Message",
    "NoAnswer",
    "Receipt",
    "Reject",
    "Retry",
    "SettingsError",
    "TaskFailed",
    "UsageError",
    "log_context",
    "once",
]
