"""Finding sessions: by the start of an id, or by a part of a key or a subject."""

import re
import time
from collections.abc import Collection

from msgspec import Struct, structs

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.subjects import matches
from fiamme.protocols.text import printable

from .messages import preview_of
from .state import Pending, State, session_states
from .subscribers import Subscribers

PAGE = 50
SCAN_SECONDS = 0.4
SCAN_NUMBERS = 50_000
SCAN_MATCHES = 500


class Summary(Struct, frozen=True, kw_only=True):
    """The subject, key, time and preview are those of the session's first message."""

    session: str
    state: State
    waiting_for: list[Pending]
    subject: str
    key: str | None
    time: float
    preview: str
    messages: int
    matched: str | None = None
    """The key, or else the subject, by which a search found it."""


class Found(Struct, frozen=True):
    sessions: list[Summary]
    before: int | None
    """Where the next page starts, or None if every message was searched."""
    cut_short: bool = False
    """Time ran out before the page was full."""


def search(tx: Transaction, text: str, before: int | None, subscribers: Subscribers) -> Found:
    """If an id or a whole key matches, those sessions are the first page.

    Otherwise messages are scanned newest first, for a limited time, since subjects have no index.
    """
    ends = [number for number in tx.run("message_numbers")[0] if number is not None] or [0]
    lowest, top = min(ends), max(ends) + 1
    if before is None and text and (exact := [*_by_key(tx, text), *_by_id(tx, text)]):
        keyed = set(_by_key(tx, text))
        named = {session: text if session in keyed else None for session in exact[:PAGE]}
        return Found(_with_matches(tx, named, subscribers), top)
    high = top if before is None else min(top, before)
    sessions: dict[str, str | None] = {}
    wanted = Wanted(text)
    deadline = time.monotonic() + SCAN_SECONDS
    while high > lowest and len(sessions) < PAGE:
        low = high - SCAN_NUMBERS
        rows = tx.run("messages_like", low=low, high=high, like=wanted.like, limit=SCAN_MATCHES)
        high = rows[-1][0] if len(rows) == SCAN_MATCHES else low
        for seq, session, subject, key in rows:
            if wanted.is_in(subject, key):
                sessions[session] = text and (key if text in (key or "") else subject)
                if len(sessions) == PAGE:
                    high = seq
                    break
        if time.monotonic() > deadline:
            break
    more = high > lowest
    found = _with_matches(tx, sessions, subscribers)
    return Found(found, high if more else None, more and len(sessions) < PAGE)


def _with_matches(
    tx: Transaction, matches: dict[str, str | None], subscribers: Subscribers
) -> list[Summary]:
    return [
        structs.replace(each, matched=printable(matches[each.session] or "", 200) or None)
        for each in summaries(tx, matches, subscribers)
    ]


class Wanted:
    """LIKE only narrows the rows: it knows nothing of tokens, and SQLite's ignores case."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._is_pattern = not {"*", ">"}.isdisjoint(text.split("."))
        escaped = re.sub("[!%_]", r"!\g<0>", text)
        self.like = f"%{re.sub('[*>]', '%', escaped) if self._is_pattern else escaped}%"

    def starts(self, id: str) -> bool:
        return len(self._text) >= 6 and id.startswith(self._text.lower())

    def is_in(self, subject: str, key: str | None) -> bool:
        if self._text in subject or self._text in (key or ""):
            return True
        return self._is_pattern and matches(self._text, subject)


def _by_key(tx: Transaction, key: str) -> list[str]:
    rows = tx.run("sessions_with_key", key=key, start=key[:100], limit=SCAN_MATCHES)
    return list(dict.fromkeys(session for session, _ in sorted(rows, key=lambda row: -row[1])))


def _by_id(tx: Transaction, text: str) -> list[str]:
    """Match the start of a session's id, or of the id of one of its messages or incidents."""
    prefix = text.lower()
    if not re.fullmatch("[0-9a-f]{6,32}", prefix):  # a shorter prefix would hide a key like "1042"
        return []
    rows = tx.run("sessions_with_id_like", prefix=prefix, beyond=prefix + "g", limit=PAGE)
    return sorted(session for (session,) in rows)


def summaries(
    tx: Transaction, sessions: Collection[str], subscribers: Subscribers
) -> list[Summary]:
    firsts = {row[0]: row for row in tx.batch("first_messages", [(id,) for id in sessions])}
    found = []
    for session, state in session_states(tx, sessions, subscribers).items():
        rows = (
            [firsts[session]] if session in firsts else tx.run("some_message_of", session=session)
        )
        for _, subject, key, began, body in rows[:1]:
            found.append(
                Summary(
                    session=session,
                    state=state.state,
                    waiting_for=state.waiting_for,
                    subject=printable(subject),
                    key=key and printable(key, 200),
                    time=began,
                    preview=printable(preview_of(body)),
                    messages=state.messages,
                )
            )
    return found
