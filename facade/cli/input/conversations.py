"""Read logged conversations: one JSON object each, with a list of `messages`."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec

from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import one_line

from .chat_messages import LoggedMessage, LoggedTurn, turns_of
from .task_file import Task, read_tasks

_SHAPE = (
    'write each as {"messages": [{"from": "a", "text": "..."}, ...]}, '
    "or with `role` and `content` in each message"
)


class _Record(msgspec.Struct):
    messages: list[LoggedMessage]
    id: Any = None
    label: Any = None
    onset: int | None = None
    system: Any = None


class Conversation(msgspec.Struct, frozen=True):
    id: Any
    """The line that it starts on, if the file gives none."""
    file: str
    system: str
    """The file's name, if the file gives none."""
    turns: list[LoggedTurn]
    length: int
    """Its messages, including those that are no turns."""
    label: str | None
    """Either "loop" or "healthy". A log's own labels, of any other kind, are not scored."""
    onset: int
    """The index of a loop's first message that brings nothing new."""


def read_conversations(file: Path) -> Iterator[Conversation]:
    """`-` is standard input. Those before a bad one are yielded; UsageError names its line."""
    piped = str(file) == "-"
    name = "standard input" if piped else one_line(file)
    try:
        source = nullcontext(sys.stdin.buffer) if piped else file.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    found = False
    with source as stream:
        # Loggers cut long texts, and often in the middle of an emoji.
        for task in read_tasks(stream, name, None, mend=True):
            found = True
            yield _conversation(task, name)
    if not found:
        raise UsageError(f"{name} holds no conversation; {_SHAPE}")


def _conversation(task: Task, name: str) -> Conversation:
    try:
        record = msgspec.json.decode(task.body, type=_Record, strict=False)
    except msgspec.DecodeError as error:
        problem = f"not a conversation: {one_line(error, 120)}"
        raise UsageError(f"{name}, line {task.line}: {problem}; {_SHAPE}") from None
    label = str(record.label).strip().lower()
    # In Anthropic's shape, `system` is the system prompt, which names nothing.
    is_name = isinstance(record.system, str) and 0 < len(record.system.split()) <= 3
    return Conversation(
        id=task.line if record.id is None else record.id,
        file=name,
        system=record.system.strip() if is_name else name,
        turns=turns_of(record.messages),
        length=len(record.messages),
        label=label if label in ("loop", "healthy") else None,
        onset=record.onset or 0,
    )
