"""Running a command in the foreground, as if nothing stood between it and its caller."""

import os
import resource
import signal
import sys
from collections.abc import Sequence

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def start(command: Sequence[str]) -> int:
    """Returns its process id. From here on signals are held back, for `wait` to pass on."""
    signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored one would leave no exit status
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    return os.posix_spawnp(
        command[0], list(command), os.environ, setsigmask=before, setsigdef=_IGNORED_BY_PYTHON
    )


def wait(pid: int) -> int:
    """The exit status, or minus the signal that killed it."""
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        number, reached_both = _next_signal()
        if number in _PASSED_ON and not reached_both:
            os.kill(pid, number)


def die_of(number: int) -> None:
    """A shell stops its script only for a child that the signal really killed."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)


def _next_signal() -> tuple[int, bool]:
    """A terminal sends Ctrl-C to the command as well, and many programs take two for "abort"."""
    if sys.platform == "darwin":
        number = signal.sigwait(_AWAITED)
        return number, number in _FROM_KEYBOARD and os.isatty(0)
    received = signal.sigwaitinfo(_AWAITED)
    return received.si_signo, received.si_signo in _FROM_KEYBOARD and received.si_code > 0
