"""Numbering a handler's model calls, so that each gets the same number at every attempt.

The order of calls cannot decide alone, because runs side by side overtake each other. Nor can
their content, because prompts hold clocks. So the journal notes which answer each call followed,
and digests of its request. A replayed call takes the number of the closest call recorded there.
"""

import asyncio
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from fiamme.agents.attempt.journal import Journal
from fiamme.agents.attempt.operations import inside
from fiamme.protocols.loops.noise import without_noise
from fiamme.protocols.wire.fingerprints import fingerprint

from .chat import Answer, Request

MODEL = "model"
GRACE_SECONDS = 1.0
"""Once in an attempt, a changed request lets unchanged ones take their numbers first."""
_DIGITS = re.compile(r"\d+")


class _Digests(NamedTuple):
    exact: str
    timeless: str
    """Without times and random ids."""
    digitless: str


class _Note(msgspec.Struct, array_like=True):
    after: str
    """The call whose answer this one follows, or else the step or effect that it is made in."""
    digests: _Digests


@dataclass
class ModelCall:
    number: int
    note: _Note
    parent: "ModelCall | None"
    opening: str
    """The first thing that the user said."""
    loop: str
    """Names the conversation."""
    digest: str
    """Of the conversation so far, without times and random ids."""
    is_retry: bool
    followers: int = 0
    answer: Answer | None = None


class Numbering:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._loaded = False
        self._last = 0
        self._recorded: defaultdict[str, dict[int, _Digests]] = defaultdict(dict)
        """The calls of earlier attempts that this one has not made yet."""
        self._failed: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        self._by_mark: defaultdict[str, list[ModelCall]] = defaultdict(list)
        self._grace_ends: float | None = None

    async def begin(self, request: Request) -> ModelCall:
        await self._load()
        opening = next((said.text for said in request.messages if said.role == "user"), "")
        parent = self._parent(request, opening)
        messages = request.messages
        if parent:
            messages = [*(said for said in messages if said.role == "system"), *request.news]
            parent.followers += 1
        first_follower = parent if parent and parent.followers == 1 else None
        text = "\n".join([request.model, *(said.content for said in messages)])
        digests = _Digests(*map(fingerprint, (text, without_noise(text), _DIGITS.sub("", text))))
        note = _Note(
            str(parent.number) if parent else " ".join(map(str, inside.get() or ())), digests
        )
        failed = self._failed.get((note.after, digests.timeless))
        is_retry = bool(failed)
        number = failed.pop(0) if failed else await self._number(note)
        loop = first_follower.loop if first_follower else f"run {number}"
        said = parent.answer.said.content if parent and parent.answer else ""
        digest = fingerprint(parent.digest if parent else "", said, digests.timeless)
        return ModelCall(number, note, parent, opening, loop, digest, is_retry)

    def fail(self, call: ModelCall) -> None:
        """A retry of the same request gets the same number."""
        self._failed[call.note.after, call.note.digests.timeless].append(call.number)
        if call.parent:
            call.parent.followers -= 1

    def finish(self, call: ModelCall, answer: Answer) -> None:
        call.answer = answer
        for mark in {answer.id, answer.said.text.strip(), *(each.id for each in answer.said.calls)}:
            if mark:
                self._by_mark[mark].append(call)

    def askers(self, call_id: str) -> list[ModelCall]:
        """The calls that asked for a tool under this id, oldest first. Some providers reuse ids."""
        return self._by_mark.get(call_id, [])

    def _parent(self, request: Request, opening: str) -> ModelCall | None:
        answers = [said.text.strip() for said in request.messages if said.role == "model"]
        marks = [request.previous_id, *(said.call_id for said in request.news), *answers[-1:]]
        for mark in marks:
            if found := self._by_mark.get(mark or ""):
                return max(reversed(found), key=lambda c: (c.opening == opening, not c.followers))
        return None

    async def _number(self, note: _Note) -> int:
        recorded, digests = self._recorded[note.after], note.digests
        if recorded and not any(other[1:] == digests[1:] for other in recorded.values()):
            self._grace_ends = self._grace_ends or time.monotonic() + GRACE_SECONDS
            await asyncio.sleep(self._grace_ends - time.monotonic())
        if recorded:
            number = max(recorded, key=lambda n: (_likeness(recorded[n], digests), -n))
            if recorded.pop(number) == digests:
                return number
        else:
            number = self._last = self._last + 1
        self._journal.add(MODEL, str(number), msgspec.json.encode(note))
        return number

    async def _load(self) -> None:
        records = await self._journal.records()
        if not self._loaded:
            self._loaded = True
            for (kind, name), record in records.items():
                if kind == MODEL:
                    note = msgspec.json.decode(record.value, type=_Note)
                    self._recorded[note.after][int(name)] = note.digests
                    self._last = max(self._last, int(name))


def _likeness(one: _Digests, other: _Digests) -> list[bool]:
    return [mine == theirs for mine, theirs in zip(one, other, strict=True)]
