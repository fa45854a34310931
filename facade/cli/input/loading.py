"""Find the agents in a user's files and modules."""

import importlib
import importlib.machinery
import importlib.util
import logging
import os
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from fiamme.agents.agent import Agent
from fiamme.protocols.errors import FiammeError, UsageError
from fiamme.protocols.hints import closest, quoted
from fiamme.protocols.text import describe_error

log = logging.getLogger("fiamme")

_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def load_agents(targets: Sequence[str]) -> list[Agent]:
    """Each target is FILE or MODULE, with `:name` to choose one agent, or a list of them."""
    agents: list[Agent] = []
    for target in targets:
        source, _, name = target.rpartition(":")
        if not source or os.path.exists(target):
            source, name = target, ""
        module = _import(source)
        agents += _named(module, source, name) if name else _all(module, source)
    return list(dict.fromkeys(agents))


def in_users_code(error: BaseException) -> UsageError | None:
    """Describe the error with its file and line. Return None if no user code was involved."""
    if isinstance(error, SyntaxError) and error.filename:
        places = [(error.filename, error.lineno)]
        problem = f"{type(error).__name__}: {error.msg}"
    else:
        places = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not frame.f_code.co_filename.startswith(("<", *_LIBRARIES))
            and frame.f_globals.get("__name__", "").partition(".")[0] != "fiamme"
        ]
        problem = str(error) if isinstance(error, FiammeError) else describe_error(error)
    if not places:
        return None
    log.debug("the whole traceback", exc_info=error)
    file, line = places[-1]
    return UsageError(f"{file.removeprefix(os.getcwd() + os.sep)}, line {line}: {problem}")


def _import(source: str) -> ModuleType:
    path = Path(source)
    is_file = os.path.isfile(path)
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        if os.path.isdir(path):
            raise UsageError(f"{source} is a folder; name the Python files in it")
        raise _missing(source)
    if not is_file and source.endswith(".py"):
        raise _missing(source)
    try:
        if is_file:
            return _import_file(path.resolve())
        _search_first(Path.cwd())
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        if absent and not is_file and f"{source}.".startswith(f"{absent}."):
            raise _missing(source) from None
        fallback = UsageError(f"cannot import {source}: {describe_error(error)}")
        raise (in_users_code(error) or fallback) from None


def _import_file(path: Path) -> ModuleType:
    """Import the file under the name that its siblings use for it, so that it runs only once."""
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    _search_first(path.parent)
    _search_first(root)
    name = ".".join(parts)
    if root != path.parent:
        return importlib.import_module(name)
    while known := sys.modules.get(name):
        if getattr(known, "__file__", None) == str(path):
            return known
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _missing(source: str) -> UsageError:
    nearby = [str(path) for path in Path(source).parent.glob("*.py")]
    guess = closest(source, nearby)
    cure = f"did you mean {guess}?" if guess else "give a path such as app.py, or a module's name"
    return UsageError(f"there is no file or module {quoted(source)}; {cure}")


def _agents_in(module: ModuleType) -> dict[str, Agent]:
    return {name: value for name, value in vars(module).items() if isinstance(value, Agent)}


def _all(module: ModuleType, source: str) -> list[Agent]:
    if agents := _agents_in(module):
        return list(agents.values())
    raise UsageError(
        f'{source} has no agent; make one at its top level, as in writer = Agent("writer"), '
        "with Agent from fiamme"
    )


def _named(module: ModuleType, source: str, name: str) -> list[Agent]:
    value = getattr(module, name, None)
    chosen: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if chosen and all(isinstance(each, Agent) for each in chosen):
        return chosen
    if chosen := [agent for agent in _all(module, source) if agent.name == name]:
        return chosen
    raise UsageError(
        f"{source} has no agent {quoted(name)}; its agents are: {', '.join(_agents_in(module))}"
    )
