"""Run a command in the foreground, forwarding signals to it and returning its exit status."""

import os
import resource
import signal
import sys
from collections.abc import Sequence

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_AWAITED = _FORWARDED | {signal.SIGCHLD}
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def start(command: Sequence[str]) -> int:
    """Start the command and return its process id. Signals are blocked, for `wait` to forward."""
    signal.signal(signal.SIGCHLD, lambda *_: None)  # ignoring it would discard the exit status
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    return os.posix_spawnp(
        command[0], list(command), os.environ, setsigmask=before, setsigdef=_IGNORED_BY_PYTHON
    )


def wait(pid: int) -> int:
    """Return the exit status, or the negated number of the signal that killed the command."""
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        number, child_has_it = _next_signal()
        if number in _FORWARDED and not child_has_it:
            os.kill(pid, number)


def die_of(number: int) -> None:
    """End this process with the signal.

    A shell aborts its script only if the signal killed its child. An exit status is not enough.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)


def _next_signal() -> tuple[int, bool]:
    """Return the next signal, and whether the terminal also sent it to the command.

    Such a signal must not be forwarded, because many programs abort on a second Ctrl-C.
    """
    if sys.platform == "darwin":
        number = signal.sigwait(_AWAITED)
        return number, number in _FROM_KEYBOARD and os.isatty(0)
    received = signal.sigwaitinfo(_AWAITED)
    return received.si_signo, received.si_signo in _FROM_KEYBOARD and received.si_code > 0
