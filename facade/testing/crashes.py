"""Crashing the handler of each message once at every failpoint that it reaches."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from fiamme.agents.agent import Agent
from fiamme.agents.attempt.attempt import Attempt, current_attempt
from fiamme.agents.attempt.interruptions import Postpone
from fiamme.agents.attempt.operations import inside
from fiamme.agents.context.effects import identify
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import effects
from fiamme.bus.store.effects import EffectId
from fiamme.client import Bus

from .places import Place, users_place
from .report import CrashReport
from .watching import Watcher

MOST_CRASHES = 100
"""For one message. Each crash replays the handler, so a long loop of steps would take for ever."""
_IN_EFFECT = {Failpoint.EFFECT_CHECKED, Failpoint.BEFORE_EFFECT, Failpoint.EFFECT_RAN}
_STORED = {Failpoint.STEP_STORED, Failpoint.EFFECT_STORED, Failpoint.WAIT_ENDED}
_IN_HANDLER = _IN_EFFECT | _STORED | {Failpoint.STEP_RAN, Failpoint.WAIT_OPENED, Failpoint.HANDLER}


@dataclass
class _Message:
    recorded: int = 0
    """Steps and effects so far, which tells a failpoint from the same one further on."""
    crashed_at: set[tuple[str, EffectId | int]] = field(default_factory=set)


@dataclass
class _Effect:
    who: str
    place: Place | None
    runs: int = 0
    denied: bool = False
    """Its check said no after it had run."""
    doubted: bool = False


class Crasher:
    def __init__(self, agents: Sequence[Agent], *, spare_steps: bool) -> None:
        self.watcher = Watcher(agents)
        self._crash_at = _IN_HANDLER - {Failpoint.EFFECT_CHECKED}
        if spare_steps:
            self._crash_at -= {Failpoint.STEP_RAN}
        self._messages: defaultdict[int, _Message] = defaultdict(_Message)
        self._effects: dict[EffectId, _Effect] = {}
        self._rerun_steps: dict[tuple[str, Place | None], None] = {}
        self._cut_off: set[EffectId] = set()

    def on_failpoint(self, failpoint: Failpoint) -> None:
        """A crash outside a handler runs none of the user's code again, so it is left out."""
        attempt = current_attempt.get()
        if attempt is None or failpoint not in _IN_HANDLER:
            return
        effect = self._note_effect(failpoint, attempt)
        message = self._messages[attempt.claim.seq]
        message.recorded += failpoint in _STORED
        point = failpoint, 0 if failpoint is Failpoint.HANDLER else effect or message.recorded
        is_spent = len(message.crashed_at) >= MOST_CRASHES and failpoint is not Failpoint.HANDLER
        is_new = failpoint in self._crash_at and point not in message.crashed_at
        if attempt.interruption or is_spent or not is_new:
            return
        message.crashed_at.add(point)
        if failpoint is Failpoint.STEP_RAN:
            self._rerun_steps[_who(attempt), users_place(self.watcher.handlers)] = None
        if effect:
            self._cut_off.add(effect)
        if effect and failpoint is Failpoint.BEFORE_EFFECT:
            # This attempt will record that the effect had not begun. A dead process could not.
            write = attempt.services.ledger.write
            asyncio.get_running_loop().call_soon(write, lambda tx: _forget_outcome(tx, effect))
        attempt.interrupt(Postpone())

    async def settle_doubts(self, bus: Bus) -> bool:
        """Answer as a person would, so that the code after the effect is crashed too."""
        settled = False
        for incident in await bus.incidents():
            id = EffectId(**incident.evidence["effect"]) if incident.kind == "in_doubt" else None
            if id and id in self._cut_off:
                self._cut_off.remove(id)
                self._effects[id].doubted = settled = True
                await bus.resume(incident.id, happened=self._effects[id].runs > 0)
        return settled

    def report(self) -> CrashReport:
        doubled: list[str] = []
        in_doubt: list[str] = []
        repeated: list[str] = []
        named: set[Place | None] = set()
        for act, times in sorted(self.watcher.repeats(), key=lambda each: each[0].source == "body"):
            within = f" inside the step {act.step!r}" if act.step else ""
            if act.source == "body":
                if act.place not in named:
                    repeated.append(_finding(f"{act.who}, outside any step or effect", act.place))
            elif act.source == "watched" or not act.step:
                named.add(act.place)
                text = f"{act.who} {act.what}{within}, in {times} attempts at one message"
                doubled.append(_finding(text, act.place))
            elif act.what != "uses the network":  # which is what a step is for
                repeated.append(_finding(f"{act.who} {act.what}{within}", act.place))
        for id, effect in self._effects.items():
            name = f"{effect.who}: the effect {id.name!r}"
            if effect.doubted:
                in_doubt.append(_finding(name, effect.place))
            if effect.runs > 1 and effect.denied:
                text = f"{name} ran {effect.runs} times, because its check did not find it"
                doubled.append(_finding(text, effect.place))
            elif effect.runs > 1:
                repeated.append(_finding(f"{name}, which is marked idempotent", effect.place))
        for who, place in self._rerun_steps:
            repeated.append(_finding(f"{who}: a step, crashed before its result was stored", place))
        return CrashReport(
            crashes=sum(len(message.crashed_at) for message in self._messages.values()),
            doubled=tuple(dict.fromkeys(doubled)),
            in_doubt=tuple(dict.fromkeys(in_doubt)),
            repeated=tuple(dict.fromkeys(repeated)),
        )

    def _note_effect(self, failpoint: Failpoint, attempt: Attempt) -> EffectId | None:
        within = inside.get()
        if failpoint not in _IN_EFFECT or not within:
            return None
        id = identify(attempt, within.name, within.key)
        if id not in self._effects:
            self._effects[id] = _Effect(_who(attempt), users_place(self.watcher.handlers))
        effect = self._effects[id]
        effect.runs += failpoint is Failpoint.EFFECT_RAN
        effect.denied |= failpoint is Failpoint.EFFECT_CHECKED and effect.runs > 0
        self._cut_off.discard(id)  # the effect went on, so no crash causes a later doubt
        return id


def _forget_outcome(tx: Transaction, effect: EffectId) -> None:
    if effects.state_of(tx, effect)[0] == "not_done":
        effects.end(tx, effect, None, "unknown")


def _who(attempt: Attempt) -> str:
    return f"{attempt.claim.agent} on {attempt.claim.envelope.subject}"


def _finding(text: str, place: Place | None) -> str:
    return f"{text}\n{place}" if place else text
