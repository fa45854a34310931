"""Asking the workers of other ledgers how far a session has got."""

from typing import Literal

from msgspec import Struct

QueryKind = Literal["state", "result"]


class Progress(Struct, frozen=True):
    """One ledger's reply to a `state` query."""

    ledger: str
    state: str | None = None
    """None if it does not know the session."""
    stopped: bool = False
    """Nothing more will be emitted here, unless a message, a signal or a decision comes."""
    messages: int = 0
