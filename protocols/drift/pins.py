"""Pins: reminders of the objective at the end of a chat, where a model heeds them most."""

from collections.abc import Iterable
from typing import Any

from fiamme.protocols.errors import UsageError

from .chat import PIN_MARK, awaits_result, exchanges, field, is_pin, is_system
from .plan import Plan

_CARRY_ON = "Make your next step serve this objective."
_RESTATE = "Before you go on, restate the objective in your own words, and say what is left to do."
_REPLAN = (
    "The work has moved away from this objective. "
    "Stop, write a new plan that leads back to it, and follow that plan."
)


def pin(
    messages: Iterable[Any],
    *,
    intent: str | None,
    goal: str | None,
    plan: Plan,
    every: int,
    urgent: bool,
    replan: bool,
    restate: bool,
    hop: int,
) -> list[Any]:
    """Return a new list with at most one pin. If a pin is due, it becomes the newest message.

    A pin is due in any of these cases:

    - `urgent` or `replan` is set.
    - `every` messages have followed the last pin, or that pin is out of date.
    - The list has no pin, and the list or the chain (`hop`) is at least `every` long.

    With `every=0`, length alone never makes a pin due.
    """
    if every < 0:
        raise UsageError(f"every={every} is not a number of turns: give 1 or more, or 0 for never")
    messages = list(messages)
    if not (intent or goal):
        return messages
    reminder = _reminder(intent, goal, plan)
    pins = [index for index, message in enumerate(messages) if is_pin(message)]
    if pins:
        turns = _turns(messages[pins[-1] + 1 :])
        current = [reminder + request for request in (_CARRY_ON, _RESTATE, _REPLAN)]
        outdated = field(messages[pins[-1]], "content") not in current
    else:
        turns, outdated = max(_turns(messages), hop), False

    if not (urgent or replan or outdated or 0 < every <= turns):
        return [message for index, message in enumerate(messages) if index not in pins[:-1]]
    request = _REPLAN if replan else _RESTATE if restate else _CARRY_ON
    kept = [message for message in messages if not is_pin(message)]
    kept.insert(_pin_position(kept), {"role": "user", "content": reminder + request})
    return kept


def _reminder(intent: str | None, goal: str | None, plan: Plan) -> str:
    if intent and goal and goal != intent:
        sections = [f"Your objective: {goal}", f"It is part of a larger task: {intent}"]
    else:
        sections = [f"Your objective: {intent or goal}"]
    if plan:
        sections.append(f"The plan:\n{plan.markdown()}")
    return PIN_MARK + "\n\n".join(sections) + "\n\n"


def _turns(messages: list[Any]) -> int:
    return sum(not is_system(message) for message in messages)


def _pin_position(messages: list[Any]) -> int:
    """The end of the list, or just before a tool call that still waits for its result."""
    start = exchanges(messages)[-1].start if messages else 0
    return start if awaits_result(messages[start:]) else len(messages)
