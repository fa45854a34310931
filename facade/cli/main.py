"""The `fiamme` command. Only the sub-command that was asked for is imported."""

import contextlib
import gc
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any, NoReturn

import fiamme
from fiamme.cli.render.terminal import complain, say
from fiamme.protocols.errors import FiammeError, leaves
from fiamme.protocols.hints import closest, quoted

FAILED, MISUSED, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141

SECTIONS = {
    "Do work": {
        "run": "Run the agents in a file or module",
        "publish": "Publish a task, or a file of tasks",
        "tick": "Start a schedule's tick by hand",
        "rerun": "Publish a session's task again, as a new session",
        "once": "Run a command once for a key or a period, with no broker",
    },
    "See what happened": {
        "status": "Agents, backlog, outbox, incidents and duplicates",
        "trace": "One session, as a tree of who sent what to whom",
        "incidents": "What was stopped, and why",
        "waits": "The questions that handlers wait on",
        "outputs": "What agents did to the outside world",
        "ui": "Open the dashboard",
    },
    "Decide": {
        "signal": "Answer a question",
        "resume": "Let an incident's messages, or a held session, continue",
        "cancel": "Skip an incident's messages, or end a session",
        "pause": "Keep an agent from starting messages",
        "unpause": "Let a paused agent go on",
    },
    "Set up and check": {
        "demo": "Watch a crash, duplicates and a loop being handled",
        "subjects": "The dedup rules in force, and which one a subject gets",
        "scan": "Try the loop-breaker on logged conversations",
        "doctor": "Check the broker, the streams and the ledger",
        "broker": "The local broker's address, for other clients",
        "ledger": "Move an agent to another ledger, or recover from losing one",
    },
}
COMMANDS = [name for section in SECTIONS.values() for name in section]
# Commands that share a module are functions named after themselves.
_MODULES = {
    "resume": "resolve",
    "cancel": "resolve",
    "pause": "pause",
    "unpause": "pause",
    "signal": "waits",
    "waits": "waits",
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    try:
        status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except BaseException as error:
        status = exit_status(error)
    sys.exit(status)


def exit_status(error: BaseException) -> int:
    """Print an expected error as one line and return its exit status. Re-raise any other."""
    causes = leaves(error)
    for cause in causes:
        if isinstance(cause, FiammeError):
            complain(str(cause))
            return FAILED
    if any(isinstance(cause, KeyboardInterrupt) for cause in causes):
        return INTERRUPTED
    if any(isinstance(cause, BrokenPipeError) for cause in causes):
        with contextlib.suppress(OSError):  # or Python's flush at exit fails too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    raise error


def _dispatch(arguments: list[str]) -> int:
    match arguments:
        case [] | ["help"] | ["-h" | "--help", *_]:
            say(*_overview())
            return 0
        case ["--version" | "-V", *_]:
            say(f"fiamme {fiamme.__version__}")
            return 0
        case ["help", name, *_]:
            return _dispatch([name, "--help"])
    name, *rest = arguments
    if name in COMMANDS:
        return _invoke(name, rest)
    if name.startswith("-"):
        complain(f"options go after the command, as in `fiamme status --json`; got {quoted(name)}")
    elif meant := closest(name, COMMANDS):
        complain(f"there is no command {quoted(name)}; did you mean `fiamme {meant}`?")
    else:
        complain(f"there is no command {quoted(name)}; `fiamme --help` lists them")
    return MISUSED


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Pause garbage collection for imports, which make no garbage and dominate start-up time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def load_command(name: str) -> Any:
    import typer

    module = import_module(f"{__package__}.commands.{_MODULES.get(name, name)}")
    app = getattr(module, "app", None)
    if app is None:
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        app.command()(getattr(module, name) if name in _MODULES else module.command)
    return typer.main.get_command(app)


def _invoke(name: str, arguments: list[str]) -> int:
    with _no_collection():
        import typer

        from fiamme.cli.render.logs import log_to_stderr

        command = load_command(name)
    log_to_stderr()
    try:
        with command.make_context(
            f"fiamme {name}", arguments, help_option_names=["-h", "--help"]
        ) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except typer.Abort:
        return INTERRUPTED
    except Exception as error:
        # Typer does not export the base class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
        if type(error).__name__ == "NoArgsIsHelpError":
            say(*message.splitlines())
        elif re.fullmatch(r"-[\d.]", getattr(error, "option_name", "")):
            complain("a negative number reads as an option; put `--` before it, as in `-- -5`")
        else:
            complain(f"{' '.join(message.split()).rstrip('.')}; see `fiamme {name} --help`")
        return MISUSED
    return 0


def _overview() -> list[str]:
    lines = [
        "Usage: fiamme COMMAND [OPTIONS]",
        "",
        "Middleware for autonomous agents: work is done once, and every conversation ends.",
    ]
    for title, section in SECTIONS.items():
        lines += ["", f"{title}:", *(f"  {name:<11}{text}" for name, text in section.items())]
    lines += ["", "`fiamme COMMAND --help` tells more, and `fiamme --version` gives the version."]
    return lines
