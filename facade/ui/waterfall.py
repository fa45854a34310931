"""A session's tree as a page of lines, with long runs of siblings folded into one."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from msgspec import Struct, structs

from fiamme.bus.reports.messages import TracedMessage
from fiamme.bus.reports.search import Wanted
from fiamme.protocols.text import printable

from .text import json_text

PAGE = 100
FOLD_ABOVE = 6
SHOWN_BESIDE_FOLD = 5
"""How many unfinished, skipped or retried siblings stay visible beside a fold."""
DEEPEST = 8
LATEST_PARTS = 50
LONGEST_RESULT = 2000


class MessageLine(Struct, tag="message"):
    key: str
    indent: int
    message: TracedMessage
    left_out: int
    """How many steps, calls, effects and events are omitted. LATEST_PARTS of each are shown."""
    found: bool


class FoldLine(Struct, tag="fold"):
    key: str
    indent: int
    unfolded: bool
    agent: str | None
    subjects: int
    subject: str
    states: dict[str, int]
    descendants: int
    found: int
    """How many of its messages and their descendants the search found."""
    start: float
    end: float


class Waterfall(Struct):
    lines: list[MessageLine | FoldLine]
    page: int
    pages: int
    start: float
    end: float


@dataclass(slots=True, eq=False)
class _Branch:
    """A message. `troubled`, `found`, `size` and `end` include its descendants."""

    message: TracedMessage
    troubled: bool
    end: float
    is_found: bool
    found: int
    size: int = 1
    children: list["_Branch"] = field(default_factory=list)


@dataclass(slots=True)
class _Fold:
    key: str
    members: list[_Branch]


def waterfall(
    messages: list[TracedMessage],
    now: float,
    page: int | None,
    unfolded: Collection[str],
    only_trouble: bool,
    find: str = "",
) -> Waterfall:
    """`messages` are in the order of their tree. `unfolded` has the keys of folds to open.

    The messages that a search for `find` matches are marked. The default page has the first one.
    """
    roots = _tree(messages, now, _matching(messages, find))
    entries: list[tuple[_Branch | _Fold, int]]
    if only_trouble:
        entries = [(each, 0) for each in _flat(roots) if _is_troubled(each.message)]
    else:
        entries = list(_walk(roots, unfolded))
    pages = max(1, -(-len(entries) // PAGE))
    if page is None:
        marked = (n for n, (e, _) in enumerate(entries) if isinstance(e, _Branch) and e.is_found)
        page = next(marked, 0) // PAGE
    page = min(page, pages - 1)
    return Waterfall(
        [_line(*entry, unfolded) for entry in entries[page * PAGE : (page + 1) * PAGE]],
        page,
        pages,
        min((message.time for message in messages), default=now),
        max((root.end for root in roots), default=now),
    )


def _matching(messages: list[TracedMessage], text: str) -> set[str]:
    """As in the search, a whole key or an id comes before a part of a key or a subject."""
    if not text:
        return set()
    wanted = Wanted(text)
    exact = {m.id for m in messages if m.key == text or wanted.starts(m.id)}
    return exact or {m.id for m in messages if wanted.is_in(m.subject, m.key)}


def _is_troubled(message: TracedMessage) -> bool:
    return message.state not in ("done", "sent", "duplicate") or message.attempts > 1


def _end(message: TracedMessage, now: float) -> float:
    """The bar's end. A held message's bar does not grow, or a long wait would fill the axis."""
    if message.state in ("running", "waiting"):
        return now
    return message.finished or (message.events[-1].time if message.events else message.time)


def _tree(messages: list[TracedMessage], now: float, matching: set[str]) -> list[_Branch]:
    """Build from the last message to the first, so that children are built before parents."""
    orphans: dict[int, list[_Branch]] = defaultdict(list)
    for message in reversed(messages):
        found = message.id in matching
        branch = _Branch(message, _is_troubled(message), _end(message, now), found, int(found))
        for child in reversed(orphans.pop(message.depth + 1, [])):
            branch.children.append(child)
            branch.found += child.found
            branch.size += child.size
            branch.end = max(branch.end, child.end)
            branch.troubled |= child.troubled
        orphans[message.depth].append(branch)
    return orphans[0][::-1]


def _flat(roots: list[_Branch]) -> Iterator[_Branch]:
    stack = roots[::-1]
    while stack:
        yield (branch := stack.pop())
        stack += reversed(branch.children)


def _walk(roots: list[_Branch], unfolded: Collection[str]) -> Iterator[tuple[_Branch | _Fold, int]]:
    """Yield entries with their indents. A chain keeps one indent, so that 500 hops fit."""
    stack = [(each, 0, len(roots) == 1) for each in reversed(_fold(roots, "root"))]
    while stack:
        entry, indent, alone = stack.pop()
        yield entry, min(indent, DEEPEST)
        if isinstance(entry, _Fold):
            if entry.key in unfolded:
                stack += [(member, indent + 1, False) for member in reversed(entry.members)]
        elif len(entry.children) == 1:
            stack.append((entry.children[0], indent + (not alone), True))
        elif entry.children:
            children = _fold(entry.children, _key(entry.message))
            stack += [(child, indent + 1, False) for child in reversed(children)]


def _fold(siblings: list[_Branch], parent: str) -> list[_Branch | _Fold]:
    if len(siblings) <= FOLD_ABOVE:
        return list(siblings)
    by_agent: dict[str | None, list[_Branch]] = defaultdict(list)
    for sibling in siblings:
        by_agent[sibling.message.agent].append(sibling)
    entries: list[_Branch | _Fold] = []
    for agent, group in by_agent.items():
        troubled = sorted((b for b in group if b.troubled), key=lambda b: b.message.state != "held")
        found = [each for each in group if each.found]
        notable = dict.fromkeys(found[:SHOWN_BESIDE_FOLD] + troubled[:SHOWN_BESIDE_FOLD])
        shown = list(notable) if len(group) > FOLD_ABOVE else group
        entries += shown
        if rest := [each for each in group if each not in shown]:
            entries.append(_Fold(f"{parent}/{agent or ''}", rest))
    return entries


def _key(message: TracedMessage) -> str:
    return f"{message.id[:16]}/{message.agent or message.parent}"


def _line(entry: _Branch | _Fold, indent: int, unfolded: Collection[str]) -> MessageLine | FoldLine:
    if isinstance(entry, _Branch):
        return _message_line(entry.message, indent, entry.is_found)
    messages = [member.message for member in entry.members]
    return FoldLine(
        key=entry.key,
        indent=indent,
        unfolded=entry.key in unfolded,
        agent=messages[0].agent,
        subjects=len({message.subject for message in messages}),
        subject=messages[0].subject,
        states=Counter(message.state for message in messages),
        descendants=sum(member.size - 1 for member in entry.members),
        found=sum(member.found for member in entry.members),
        start=min(message.time for message in messages),
        end=max(member.end for member in entry.members),
    )


def _message_line(message: TracedMessage, indent: int, found: bool) -> MessageLine:
    parts = {name: getattr(message, name) for name in ("steps", "calls", "effects", "events")}
    shown = structs.replace(
        message,
        preview=message.preview and printable(message.preview, keep="\n"),
        key=message.key and printable(message.key),
        **{name: each[-LATEST_PARTS:] for name, each in parts.items()},
    )
    shown.effects = [
        structs.replace(
            e, key=e.key and printable(e.key), result=json_text(e.result, LONGEST_RESULT)
        )
        for e in shown.effects
    ]
    left_out = sum(len(each[:-LATEST_PARTS]) for each in parts.values())
    return MessageLine(_key(message), indent, shown, left_out, found)
