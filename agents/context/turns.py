"""`ctx.turn`: the loop-breaker, for a loop that stays inside one handler."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.operations import Operation, inside
from fiamme.bus.store.incidents import preview
from fiamme.bus.store.verdicts import SHOWN_REPEATS, Stop
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import UsageError
from fiamme.protocols.loops.budgets import Breach
from fiamme.protocols.loops.detector import Repetition, Turn, observe
from fiamme.protocols.loops.trail import PATH_HOPS
from fiamme.protocols.wire.fingerprints import fingerprint

TURN = "turn"


class _Spoken(NamedTuple):
    speaker: str
    start: bytes


@dataclass
class _Loop:
    state: bytes = b""
    stalled: bool = False
    latest: deque[_Spoken] = field(default_factory=partial(deque, maxlen=PATH_HOPS))

    def lap(self, speaker: str) -> int:
        """The turns since this speaker's last one, or 0 for a newcomer."""
        speakers = [spoken.speaker for spoken in reversed(self.latest)]
        return speakers.index(speaker) + 1 if speaker in speakers else 0


class Turns:
    """Each attempt judges its turns from the first, so a replayed turn is no repeat."""

    stalled = False
    """The latest turn brought a warning."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._loops: defaultdict[str, _Loop] = defaultdict(_Loop)
        self._counts: Counter[tuple[str, Operation | None]] = Counter()

    async def take(self, speaker: str, content: object, name: str) -> None:
        attempt = self._attempt
        attempt.check_open("ctx.turn")
        attempt.check_uninterrupted()
        for label in (speaker, name or "loop"):
            if not isinstance(label, str) or not label.isprintable() or not 0 < len(label) <= 200:
                raise UsageError(
                    "ctx.turn takes names for the speaker and the loop: "
                    "up to 200 printable characters"
                )
        body, loop = encode_payload(content)[0], self._loops[name]
        patience = attempt.guard.limits.patience
        if patience <= 0:
            return
        generation = await self._first_taken_in(name)
        if generation not in (None, attempt.guard.chain.generation):
            return  # a resume has forgiven this turn
        lap = loop.lap(speaker)
        loop.latest.append(_Spoken(speaker, body[:160]))
        party = int(fingerprint(speaker)[:2], 16)
        found = observe(loop.state, Turn(party, body, lap or 2, afresh=not lap), patience)
        if found.stalled and not loop.stalled and generation is None:
            attempt.add_event("stalled", cycle=_cycle(loop, lap))
        loop.state, loop.stalled, self.stalled = found.state, found.stalled, found.stalled
        if found.stop:
            self._hold(loop, lap, found.stop)

    async def _first_taken_in(self, loop: str) -> int | None:
        """The generation in which an earlier attempt took this turn. A new turn is recorded."""
        # A replay skips the turns inside a stored step, so each step counts its own.
        place = loop, inside.get()
        self._counts[place] += 1
        name, journal = f"{self._counts[place]} {fingerprint(repr(place))}", self._attempt.journal
        if stored := (await journal.records()).get((TURN, name)):
            return int(stored.value)
        journal.add(TURN, name, b"%d" % self._attempt.guard.chain.generation)
        return None

    def _hold(self, loop: _Loop, lap: int, found: Repetition) -> None:
        attempt, guard = self._attempt, self._attempt.guard
        agent, subject, cycle = attempt.claim.agent, guard.envelope.subject, _cycle(loop, lap)
        setting = attempt.services.settings.placed(found.setting, agent, subject)
        reason = f"inside {agent}, {cycle}: {found.reason}"
        repeated = [
            {"from": spoken.speaker, "subject": subject, "preview": preview(spoken.start)}
            for spoken in list(loop.latest)[-SHOWN_REPEATS:]
        ]
        breach = Breach("loop", "cycle", reason, setting, found.repeats)
        stop = Stop(breach, "", 0, guard.generation, {"cycle": cycle, "repeated": repeated})
        if why := guard.stop(stop, enforce=guard.limits.mode == "enforce"):
            attempt.interrupt(why)


def _cycle(loop: _Loop, lap: int) -> str:
    return " → ".join(spoken.speaker for spoken in list(loop.latest)[-lap - 1 :])
