"""Turn logged messages into turns: Fiamme's own shape, and those of OpenAI and Anthropic."""

from typing import Any
from zlib import crc32

import msgspec
from msgspec import UNSET, UnsetType

from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.loops.noise import call_text

_TOOLS = "tools"
_PROMPTS = ("system", "developer")
_PRIVATE = ("thinking", "redacted_thinking", "reasoning")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "document", "file")


class _Function(msgspec.Struct):
    name: str = ""
    arguments: Any = ""
    input: Any = ""


class _ToolCall(msgspec.Struct):
    function: _Function | None = None
    custom: _Function | None = None


class LoggedMessage(msgspec.Struct):
    sender: str | int | UnsetType = msgspec.field(name="from", default=UNSET)
    text: Any = UNSET
    role: Any = None
    name: Any = None
    content: Any = UNSET
    refusal: Any = None
    tool_calls: Any = None
    function_call: Any = None

    def __post_init__(self) -> None:
        if self.sender is not UNSET and self.text is not UNSET:
            return
        if self.role is None:
            raise ValueError("a message needs `from` and `text`")
        calls = msgspec.convert(self.tool_calls or [], list[_ToolCall])
        functions = [call.function or call.custom for call in calls]
        if calls and not all(functions):
            raise ValueError("a tool call needs `function`")
        functions.append(msgspec.convert(self.function_call, _Function | None))
        if self.content is UNSET and not any(functions):
            raise ValueError("a message with a `role` needs `content` or `tool_calls`")
        parts = [_text(self.content), _text(self.refusal)]
        parts += [_call(each.name, each.arguments or each.input) for each in functions if each]
        self.sender, self.text = UNSET, "\n".join(filter(None, parts))


class LoggedTurn(msgspec.Struct, frozen=True):
    index: int
    """Its place in the log's `messages`."""
    sender: str
    body: bytes


def turns_of(messages: list[LoggedMessage]) -> list[LoggedTurn]:
    """System prompts are left out. The results of tools that were called together are one turn."""
    groups: list[tuple[int, str, list[bytes]]] = []
    for index, message in enumerate(messages):
        body, role = encode_payload(message.text)[0], str(message.role).lower()
        if message.sender is not UNSET:
            groups.append((index, str(message.sender), [body]))
        elif role in ("tool", "function") or _holds_tool_result(message.content):
            if not groups or groups[-1][1] != _TOOLS:
                groups.append((index, _TOOLS, []))
            groups[-1][2].append(body)
        elif role not in _PROMPTS:
            groups.append((index, str(message.name or role), [body]))
    return [LoggedTurn(index, sender, b"\n".join(bodies)) for index, sender, bodies in groups]


def _holds_tool_result(content: object) -> bool:
    blocks = content if isinstance(content, list) else []
    return any(isinstance(block, dict) and block.get("type") == "tool_result" for block in blocks)


def _text(content: object) -> str:
    """The ids of tool calls are left out, because they differ every time."""
    match content:
        case None | UnsetType():
            return ""
        case str():
            return content
        case list():
            return "\n".join(filter(None, map(_text, content)))
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "tool_use" | "server_tool_use", "name": name, "input": arguments}:
            return _call(name, arguments)
        case {"type": "tool_result", **block}:
            return ("Error: " if block.get("is_error") else "") + _text(block.get("content"))
        case {"type": kind} if kind in _PRIVATE:
            return ""
        case {"type": kind} if kind in _MEDIA:
            # Nine digits, which cannot pass for a time.
            return f"[{kind} {crc32(msgspec.json.encode(content)) % 10**9}]"
    return msgspec.json.encode(content).decode()


def _call(name: object, arguments: object) -> str:
    written = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return call_text(str(name), written)
