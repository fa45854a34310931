"""Every error that Fiamme raises. The text is one line that names the cause and the cure."""


class FiammeError(Exception):
    """Base of every error that Fiamme raises."""


class Postponement(FiammeError):
    """Asks to be called again later. It is no failure."""


class UsageError(FiammeError, ValueError):
    """The caller passed something that cannot work: a subject, a payload, an argument."""


class SettingsError(FiammeError):
    """The settings are wrong, or do not fit what the broker or the ledger holds."""


class BrokerError(FiammeError):
    """The broker could not be started or reached, or it refused a request."""


class LedgerError(FiammeError):
    """The ledger could not be opened, read or written."""


class InvalidPayload(FiammeError, ValueError):
    """A body does not decode as the type that was asked for."""


class NoAnswer(FiammeError, TimeoutError):
    """Nobody answered in time. A request's task may still be handled. A call's is cancelled."""


class TaskFailed(FiammeError):
    """A requested task or a sub-task failed, is held, or was skipped.

    `kind` is the incident's kind, or "skipped". `incident` is its id, if there is one.
    """

    def __init__(self, reason: str, kind: str = "failed", incident: str | None = None) -> None:
        super().__init__(reason)
        self.kind = kind
        self.incident = incident


class InDoubt(FiammeError):
    """An earlier run of `once` may have had its effect. A person must say whether it did."""


def leaves(error: BaseException) -> list[BaseException]:
    """The error itself, or the members of an exception group at any depth."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]
