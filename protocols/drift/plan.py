"""The to-do list that travels with a chain."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b

import msgspec
from msgspec import Struct

from fiamme.protocols.errors import UsageError
from fiamme.protocols.hints import quoted

MAX_PLAN_BYTES = 8192
_REMEMBERED = 64


class Item(Struct, frozen=True):
    text: str
    done: bool = False

    def __str__(self) -> str:
        return self.text


class _Dumped(Struct, omit_defaults=True):
    items: list[tuple[str, int]] = []
    past: list[str] = []


class Plan:
    """A list of items, each a line of text that is open or done. No text is listed twice."""

    def __init__(self, items: Iterable[str | Item] = ()) -> None:
        self._items: dict[str, bool] = {}
        self._past: list[str] = []  # digests of done items that were since removed
        self._inherited: frozenset[str] = frozenset()
        self._advanced = False
        self._extend({}, items)

    def add(self, *texts: str) -> None:
        """Append open items. A text that is already listed stays as it is, even if done."""
        self._extend(self._items, texts)

    def replace(self, texts: Iterable[str | Item]) -> None:
        """Rewrite the open items. Those that are done stay."""
        self._extend({text: True for text, done in self._items.items() if done}, texts)

    def tick(self, item: str | int | Item) -> None:
        """Mark an item as done, by its text or its position in the whole list, from 0."""
        text = self._find(item)
        if text in self._inherited and _digest(text) not in self._past:
            self._advanced = True
        self._items[text] = True

    def remove(self, item: str | int | Item) -> None:
        text = self._find(item)
        if self._items.pop(text) and _digest(text) not in self._past:
            self._past = [*self._past, _digest(text)][-_REMEMBERED:]

    @property
    def open(self) -> list[str]:
        """The texts of the items still to do."""
        return [text for text, done in self._items.items() if not done]

    @property
    def advanced(self) -> bool:
        """Whether an item that was open at `load` has since been ticked for the first time."""
        return self._advanced

    def markdown(self) -> str:
        return "\n".join(f"- [{'x' if item.done else ' '}] {item.text}" for item in self)

    def dump(self) -> str:
        """Compact JSON for `load`, or "" when there is nothing to carry."""
        if not (self._items or self._past):
            return ""
        past = self._past
        while len(dumped := _encode(self._items, past)) > MAX_PLAN_BYTES and past:
            past = past[1:]
        return dumped.decode()

    @classmethod
    def load(cls, text: str) -> "Plan":
        """The plan that `dump` wrote. Anything else gives an empty plan."""
        if not text or len(text) > MAX_PLAN_BYTES:
            return cls()
        try:
            dumped = msgspec.json.decode(text, type=_Dumped)
            plan = cls(Item(line, bool(done)) for line, done in dumped.items)
        except (ValueError, RecursionError):
            return cls()
        plan._past = dumped.past[-_REMEMBERED:]
        plan._inherited = frozenset(plan.open)
        return plan

    def __iter__(self) -> Iterator[Item]:
        return iter([Item(text, done) for text, done in self._items.items()])

    def __getitem__(self, index: int) -> Item:
        return list(self)[index]

    def __contains__(self, item: object) -> bool:
        return " ".join(str(item).split()) in self._items

    def __len__(self) -> int:
        return len(self._items)

    def __str__(self) -> str:
        return self.markdown()

    def __repr__(self) -> str:
        return f"Plan({list(self)!r})"

    def _extend(self, kept: dict[str, bool], new: Iterable[str | Item]) -> None:
        items = dict(kept)
        for item in [new] if isinstance(new, str) else new:
            text, done = (item.text, item.done) if isinstance(item, Item) else (item, False)
            items.setdefault(_line(text), done)
        if (size := len(_encode(items, []))) > MAX_PLAN_BYTES:
            raise UsageError(
                f"the plan would take {size} bytes, and the limit is {MAX_PLAN_BYTES}: "
                "shorten its items, or remove some that are done"
            )
        self._items = items

    def _find(self, item: str | int | Item) -> str:
        if isinstance(item, int):
            if -len(self) <= item < len(self):
                return list(self._items)[item]
            raise UsageError(f"the plan has no item {item}: it has {len(self)}, counted from 0")
        text = _line(item.text if isinstance(item, Item) else item)
        if text not in self._items:
            raise UsageError(f"the plan has no item {quoted(text)}: add it, or give its position")
        return text


def _line(text: object) -> str:
    if not isinstance(text, str):
        raise UsageError(
            f"a plan's item is text, not {type(text).__name__}: for a list, use add(*texts)"
        )
    if not text.strip():
        raise UsageError("a plan's item cannot be blank: leave it out")
    return " ".join(text.encode(errors="replace").decode().split())


def _encode(items: dict[str, bool], past: list[str]) -> bytes:
    # 0 and 1 are the same length, so ticking never takes a plan over its limit.
    return msgspec.json.encode(_Dumped([(text, int(done)) for text, done in items.items()], past))


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=4).hexdigest()
