"""Crashing each handling at every boundary that it reaches, once."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from fiamme.agents.agent import Agent
from fiamme.agents.attempt.attempt import Handling, Later, inside
from fiamme.agents.context.effects import identify
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import effects
from fiamme.bus.store.effects import EffectId
from fiamme.client import Bus

from .places import Place, users_place
from .report import CrashReport
from .watching import Watcher

MOST_CRASHES = 100
"""For one message. Each crash replays the handler, so a long loop of steps would take for ever."""


@dataclass
class _Message:
    recorded: int = 0
    """Steps and effects so far, which tells a boundary from the same one further on."""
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
        self._boundaries = {"step", "before effect", "after effect", "effect", "handler"}
        if not spare_steps:
            self._boundaries.add("step ran")
        self._messages: defaultdict[int, _Message] = defaultdict(_Message)
        self._effects: dict[EffectId, _Effect] = {}
        self._rerun_steps: dict[tuple[str, Place | None], None] = {}
        self._cut_off: set[EffectId] = set()

    def reach(self, boundary: str, handling: Handling | None) -> None:
        """A crash at a boundary that has no handling runs none of the user's code again."""
        if handling is None:
            return
        effect = self._note_effect(boundary, handling)
        message = self._messages[handling.claim.seq]
        message.recorded += boundary in ("step", "effect")
        point = boundary, 0 if boundary == "handler" else effect or message.recorded
        is_spent = len(message.crashed_at) >= MOST_CRASHES and boundary != "handler"
        is_new = boundary in self._boundaries and point not in message.crashed_at
        if handling.interruption or is_spent or not is_new:
            return
        message.crashed_at.add(point)
        if boundary == "step ran":
            self._rerun_steps[_who(handling), users_place(self.watcher.handlers)] = None
        if effect:
            self._cut_off.add(effect)
        if effect and boundary == "before effect":
            # A dead process cannot say that it had not begun, as this one is about to.
            write = handling.runtime.ledger.write
            asyncio.get_running_loop().call_soon(write, lambda tx: _forget_outcome(tx, effect))
        handling.interrupt(Later())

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

    def _note_effect(self, boundary: str, handling: Handling) -> EffectId | None:
        within = inside.get()
        if boundary not in ("checked", "before effect", "after effect") or not within:
            return None
        id = identify(handling, within[1], within[2])
        if id not in self._effects:
            self._effects[id] = _Effect(_who(handling), users_place(self.watcher.handlers))
        effect = self._effects[id]
        effect.runs += boundary == "after effect"
        effect.denied |= boundary == "checked" and effect.runs > 0
        self._cut_off.discard(id)  # it has gone on, so a later doubt is not of our making
        return id


def _forget_outcome(tx: Transaction, effect: EffectId) -> None:
    if tx.value("effect", **effect._asdict()) == "not_done":
        effects.end(tx, effect, None, "unknown")


def _who(handling: Handling) -> str:
    return f"{handling.claim.agent} on {handling.claim.envelope.subject}"


def _finding(text: str, place: Place | None) -> str:
    return f"{text}\n{place}" if place else text
