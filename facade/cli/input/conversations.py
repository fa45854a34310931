"""Read logged conversations: one JSON object each, with `messages` of `from` and `text`."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec

from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import UsageError
from fiamme.protocols.loops.replay import Turn
from fiamme.protocols.text import one_line

from .task_file import Task, read_tasks

_SHAPE = 'write each as {"messages": [{"from": "a", "text": "..."}, ...]}'


class Message(msgspec.Struct):
    sender: str | int = msgspec.field(name="from")
    text: Any


class Conversation(msgspec.Struct):
    messages: list[Message]
    id: Any = None
    """The line that it starts on, if the file gives none."""
    label: Any = None
    """Either "loop" or "healthy". A log's own labels, of any other kind, are not scored."""
    onset: int | None = None
    """The index of a loop's first message that brings nothing new."""
    system: Any = None

    def turns(self) -> list[Turn]:
        return [
            Turn(str(message.sender), encode_payload(message.text)[0]) for message in self.messages
        ]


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
        conversation = msgspec.json.decode(task.body, type=Conversation, strict=False)
    except msgspec.DecodeError as error:
        problem = f"not a conversation: {one_line(error, 120)}"
        raise UsageError(f"{name}, line {task.line}: {problem}; {_SHAPE}") from None
    if conversation.id is None:
        conversation.id = task.line
    label = str(conversation.label).strip().lower()
    conversation.label = label if label in ("loop", "healthy") else None
    if label != "loop":
        conversation.onset = None
    elif conversation.onset is None:
        conversation.onset = 0
    return conversation
