"""A model's request and answer, reduced to what every framework has in common."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fiamme.protocols.loops.noise import call_text
from fiamme.protocols.text import printable

CHARACTERS_PER_TOKEN = 4


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: object
    """JSON values, or the model's text if that is not JSON."""

    @classmethod
    def of(cls, id: object, name: object, arguments: object) -> "ToolCall":
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                arguments = printable(arguments, 10_000)
        return cls(str(id or ""), str(name or ""), arguments)


class Said(NamedTuple):
    """One message."""

    role: Literal["system", "user", "model", "tool"]
    text: str
    calls: Sequence[ToolCall] = ()
    call_id: str = ""
    """The call that a tool's message answers."""

    @property
    def content(self) -> str:
        """It leaves out the ids of calls, which differ every time."""
        return self._with(f"{call.name}({as_text(call.arguments)})" for call in self.calls)

    @property
    def turn(self) -> str:
        """What the loop-breaker is shown."""
        return self._with(call_text(call.name, as_text(call.arguments)) for call in self.calls)

    def _with(self, calls: Iterable[str]) -> str:
        return "\n".join(filter(None, [self.text, *calls])).encode(errors="replace").decode()


class Usage(NamedTuple):
    """Tokens. `input` includes those read from a cache and written to it."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output


@dataclass(frozen=True)
class Request:
    model: str
    messages: Sequence[Said]
    max_tokens: int | None = None
    tools: object = ()
    """The tools' descriptions, which take up tokens."""
    url: str | None = None
    """The provider's, whose prices may differ from those of the model's maker."""
    previous_id: str | None = None
    """The answer that this request continues, if the provider keeps the history."""

    @property
    def news(self) -> Sequence[Said]:
        """What has been said since the model's last answer."""
        roles = [said.role for said in reversed(self.messages)]
        count = roles.index("model") if "model" in roles else len(roles)
        latest = self.messages[len(roles) - count :]
        return [said for said in latest if said.role != "system"]


@dataclass(frozen=True)
class Answer:
    said: Said
    usage: Usage
    model: str | None = None
    id: str | None = None


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=lambda other: type(other).__name__)


def estimate_tokens(messages: Sequence[Said], tools: object = "") -> int:
    size = sum(len(said.content.encode()) for said in messages) + len(as_text(tools))
    return size // CHARACTERS_PER_TOKEN + 1
