"""The demo's checks: each expected count, beside the count that was found."""

from pathlib import Path
from typing import NamedTuple

from fiamme.bus.reports.session import SessionReport

from . import agents

TRIGGERS = 5


class Figure(NamedTuple):
    name: str
    found: int
    promised: int


def figures(night: SessionReport, chat: SessionReport, folder: Path) -> list[Figure]:
    """Count from the files as well as the ledger, because a repeat would show in a file."""
    messages = night.messages
    tasks = sum(message.hop == 0 for message in messages)
    stopped = night.duplicates.broker + night.duplicates.inbox
    takeovers = sum(event.kind == "takeover" for m in messages for event in m.events)
    posts = sum(effect.state == "done" for m in messages for effect in m.effects)
    return [
        Figure("triggers", tasks + stopped, TRIGGERS),
        Figure("duplicates stopped", stopped, TRIGGERS - 1),
        Figure("crashes recovered from", takeovers, 2),
        Figure("model calls recorded", sum(len(message.steps) for message in messages), 1),
        Figure("  and on the model's bill", len(agents.lines_of(folder / agents.BILL)), 1),
        Figure("articles published", posts, 1),
        Figure("  and on the blog", len(agents.lines_of(folder / agents.BLOG)), 1),
        Figure("loops stopped", sum(incident.kind == "loop" for incident in chat.incidents), 1),
    ]
