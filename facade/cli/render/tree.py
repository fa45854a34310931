"""Draw a session's messages. Only a fork indents, so a long chain stays at the margin."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from fiamme.bus.reports.messages import Event, TracedMessage
from fiamme.bus.reports.session import SessionReport
from fiamme.protocols.text import one_line

from .terminal import Line, Style
from .words import count, moment, settlement, short, span

STYLES: dict[str, Style] = {
    "done": "green",
    "running": "cyan",
    "held": "red",
    "cancelled": "yellow",
    "skipped": "yellow",
    "duplicate": "yellow",
}
SIMILAR_SIBLINGS = 20
"""How many uneventful messages of a fan-out are drawn. The rest are only counted."""
DEEPEST_MARGIN = 60
PREVIEW_LENGTH = 60
MARGIN = " " * 9
_DRIFT_ACTIONS = {"pin": ", pin asked for", "replan": ", new plan asked for", "halt": ", halt"}


def tree(report: SessionReport, *, fold: bool) -> Iterator[Line]:
    messages, origin = report.messages, report.started or 0.0
    children, plain = _shape(messages)
    # An entry is a message's index or a note, its first line's prefix, and its other lines' prefix.
    stack: list[tuple[int | str, str, str]] = [(root, "", "") for root in reversed(children[-1])]
    while stack:
        entry, lead, margin = stack.pop()
        if isinstance(entry, str):
            yield Line(MARGIN + lead + entry, "dim")
            continue
        message = messages[entry]
        below = _folded(children[entry], messages, plain) if fold else [*children[entry]]
        offset = f"+{span(message.time - origin)}"
        yield Line(f"{offset:>7}  {lead}", "dim") + _headline(message)
        for detail in _details(message):
            yield Line(MARGIN + margin + ("│   " if below else "    "), "dim") + detail
        # A chain with a leaf at each hop is not indented either, or it would leave the screen.
        chain = len(below) == 1 or [c for c in children[entry] if children[c]] == below[-1:]
        for place, child in enumerate(reversed(below)):
            branch, rest = ("├─ ", "│  ") if place else ("↳ ", "") if chain else ("└─ ", "   ")
            stack.append((child, margin + branch, (margin + rest)[-DEEPEST_MARGIN:]))


def _shape(messages: list[TracedMessage]) -> tuple[dict[int, list[int]], list[bool]]:
    """Return each index's children (the roots are under -1), and which subtrees are uneventful."""
    children: dict[int, list[int]] = {-1: []}
    path = [-1]
    for index, message in enumerate(messages):
        del path[message.depth + 1 :]
        children[path[-1]].append(index)
        children[index] = []
        path.append(index)
    plain = [not (m.events or m.duplicates or m.state == "held") for m in messages]
    for index in reversed(range(len(messages))):
        plain[index] = plain[index] and all(plain[child] for child in children[index])
        children[index].sort(key=lambda child: bool(children[child]))
    return children, plain


def _folded(
    siblings: list[int], messages: list[TracedMessage], plain: list[bool]
) -> list[int | str]:
    shown: list[int | str] = []
    seen: Counter[tuple[str | None, str]] = Counter()
    for index in siblings:
        kind = messages[index].agent, messages[index].state
        seen[kind] += plain[index]
        if not plain[index] or seen[kind] <= SIMILAR_SIBLINGS:
            shown.append(index)
    for (agent, state), total in seen.items():
        if total > SIMILAR_SIBLINGS:
            to = f" to {agent}" if agent else ""
            shown.append(f"… and {total - SIMILAR_SIBLINGS:,} more{to}, {state} (--all shows them)")
    return shown


def _headline(message: TracedMessage) -> Line:
    line = Line(message.sender)
    if message.agent:
        line += " → " + Line(message.agent, "bold")
    line += "  " + Line(message.subject, "cyan") + "  "
    line += Line(message.state, STYLES.get(message.state, "plain")) + _outcome(message)
    if message.preview and message.preview != "null":
        line += "  " + Line(one_line(message.preview, PREVIEW_LENGTH), "dim")
    return line


def _outcome(message: TracedMessage) -> str:
    text = ""
    if message.started and message.finished:
        text = f" in {span(message.finished - message.started)}"
        if message.attempts > 1:
            text += f", at attempt {message.attempts}"
    elif message.due:
        text = f" until {moment(message.due)}"
    elif message.incident:
        return f" in incident {short(message.incident)}"
    elif message.duplicate_of:
        return f" of a message in session {short(message.duplicate_of)}"
    elif message.state == "sent":
        return f", and {message.reason}" if message.reason else ", not handled here"
    if message.reason and message.state == "done":
        return f"{text}, and ended the session: {message.reason}"
    if message.reason and message.state != "delayed":
        return f"{text}: {message.reason}"
    return text


def _details(message: TracedMessage) -> list[Line]:
    timed = [(event.time, _event(event)) for event in message.events]
    for step in message.steps:
        text = f"step {step.name}: {span(step.finished - step.started)}"
        timed.append((step.finished, Line(text)))
    for name, group in groupby(sorted(message.calls, key=lambda c: c.name), lambda c: c.name):
        calls = list(group)
        began, ended = min(c.started for c in calls), max(c.finished for c in calls)
        text = f"call {name}: {count(len(calls), 'answer')} in {span(ended - began)}"
        timed.append((ended, Line(text)))
    for effect in message.effects:
        line = Line(f"effect {effect.name}{f' (key {effect.key})' if effect.key else ''}: ")
        line += Line(
            effect.state.replace("_", " "), "red" if effect.state == "unknown" else "plain"
        )
        if effect.result is not None:
            line += f", gave {one_line(json.dumps(effect.result, ensure_ascii=False), 80)}"
        timed.append((effect.finished or effect.started, line))
    for copies in message.duplicates:
        text = f"{count(copies.count, 'duplicate')} from {copies.sender} stopped"
        timed.append((copies.first, Line(f"{text} by the {copies.layer}", "yellow")))
    lines = []
    for _, same in groupby((line for _, line in sorted(timed, key=lambda t: t[0])), str):
        first, *repeats = same
        lines.append(first + f" ({len(repeats) + 1:,} times)" if repeats else first)
    return lines


def _event(event: Event) -> Line:
    detail = event.detail
    match event.kind:
        case "failed":
            return Line(f"attempt {detail['attempt']} failed: ", "yellow") + str(detail["reason"])
        case "postponed":
            return Line(f"asked to retry after {span(detail['seconds'] or 0)}")
        case "takeover":
            return Line("its process died or fell silent, and it was taken over", "yellow")
        case "held":
            return Line("held: ", "red") + str(detail["reason"])
        case "observed":
            return Line("would have been held: ", "yellow") + str(detail["reason"])
        case "unattended" | "overdue":
            return Line(f"{event.kind}: ", "yellow") + str(detail["reason"])
        case "timed_out":
            cancelled = count(detail["cancelled"], "sub-task")
            return Line(f"call {detail['call']} timed out: ", "yellow") + f"{cancelled} cancelled"
        case "stalled":
            return Line("stalled: ", "yellow") + f"nothing new in {detail['cycle']}"
        case "other_arguments":
            return Line(f"step {detail['step']} had other arguments, and got its stored result")
        case "waiting":
            limit = "" if detail["seconds"] is None else f", for up to {span(detail['seconds'])}"
            return Line(f"waits on {detail['name']}{limit}")
        case "wait_ended":
            return Line(f"wait {detail['name']}: {detail['ending']}")
        case "answer_discarded":
            return Line("its invalid answer was discarded", "yellow")
        case "effect_skipped":
            return Line(f"effect {detail['name']} (key {detail['key']}): skipped, done earlier")
        case "settled":
            return Line(f"effect {detail['name']}: a person said {settlement(detail['happened'])}")
        case "debounced":
            return Line(f"handled with a later message, in session {short(detail['session'])}")
        case "pinned":
            return Line(f"intent pinned ({detail['reason']})")
        case "drift":
            score = "not measured" if detail["score"] is None else f"{detail['score']:.2f}"
            action = _DRIFT_ACTIONS.get(detail["action"], "")
            return Line(f"drift {score}{action}", "yellow" if action else "plain")
    return Line(event.kind)
