"""The running handler's context, for code that is not handed it."""

from contextvars import ContextVar

from fiamme.agents.attempt.attempt import current_attempt

from .context import Context

current_context: ContextVar[Context | None] = ContextVar("fiamme_context", default=None)
"""It stays set in a task or a thread that outlives its handler."""


def current() -> Context | None:
    """The running handler's `Context`, also in its tasks and steps. None outside a handler."""
    attempt = current_attempt.get()
    return current_context.get() if attempt and attempt.in_handler else None
