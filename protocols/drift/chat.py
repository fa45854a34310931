"""Read chat messages in the formats of OpenAI chat, OpenAI Responses and Anthropic.

A message or a part may be a dict or an SDK's object, since people append both to one list.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

PIN_MARK = "[Task reminder]\n"

_MEDIA = frozenset(
    {"image", "image_url", "input_image", "input_audio", "file", "input_file"}
    | {"computer_screenshot", "base64"}
)
_METADATA = frozenset(
    {"role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "status"}
    | {"cache_control", "signature", "encrypted_content"}
)
_MAX_DEPTH = 20


def field(item: object, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def is_system(message: object) -> bool:
    return field(message, "role") in ("system", "developer")


def is_pin(message: object) -> bool:
    content = field(message, "content")
    return (
        isinstance(content, str)
        and content.startswith(PIN_MARK)
        and field(message, "role") == "user"
    )


def contents(item: object, depth: int = 0) -> Iterator[str | None]:
    """What a model reads in a message: each piece of text, and None for each image or file."""
    if isinstance(item, str):
        yield item
    elif item is None or depth > _MAX_DEPTH:
        return
    elif isinstance(item, list | tuple):
        for part in item:
            yield from contents(part, depth + 1)
    elif _kind(item) in _MEDIA:
        yield None
    else:
        fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", None)
        if fields is None:
            yield str(item)
            return
        for name, value in fields.items():
            if name == "input" and isinstance(value, Mapping):
                yield json.dumps(value, ensure_ascii=False, default=str)
            elif name not in _METADATA:
                yield from contents(value, depth + 1)


def exchanges(messages: Sequence[object]) -> list[range]:
    """Split a chat into runs that must stay together, such as a tool call and its results."""
    starts: list[int] = []
    called_at: dict[str, int] = {}
    for index, message in enumerate(messages):
        results = _results(message)
        reach = min((called_at.get(call, index) for call in results), default=index)
        if index and (results or _continues(messages[index - 1], message)):
            reach = min(reach, index - 1)
        starts.append(index)
        while starts[-1] > reach:
            starts.pop()
        called_at.update(dict.fromkeys(_calls(message), index))
    return [
        range(start, end) for start, end in zip(starts, [*starts[1:], len(messages)], strict=False)
    ]


def awaits_result(messages: Sequence[object]) -> bool:
    called = {call for message in messages for call in _calls(message)}
    return bool(called.difference(*map(_results, messages)))


def _continues(previous: object, message: object) -> bool:
    """Whether two items are parts of one answer, which the Responses API requires together."""
    if _kind(previous) == "reasoning":
        return True
    from_model = field(previous, "role") == "assistant" or _kind(previous).endswith("_call")
    return from_model and _kind(message).endswith("_call")


def _calls(message: object) -> list[str]:
    if _kind(message).endswith("_call") and field(message, "call_id"):
        return [str(field(message, "call_id"))]
    if function := field(message, "function_call"):
        return [str(field(function, "name"))]
    calls = [*(field(message, "tool_calls") or ()), *_parts(message, "tool_use")]
    return [str(field(call, "id")) for call in calls]


def _results(message: object) -> list[str]:
    if _kind(message).endswith("_call_output"):
        return [str(field(message, "call_id"))]
    if field(message, "role") in ("tool", "function"):
        return [str(field(message, "tool_call_id") or field(message, "name"))]
    return [str(field(part, "tool_use_id")) for part in _parts(message, "tool_result")]


def _parts(message: object, kind: str) -> list[object]:
    content = field(message, "content")
    if not isinstance(content, list | tuple):
        return []
    return [part for part in content if _kind(part) == kind]


def _kind(item: object) -> str:
    kind = field(item, "type")
    return kind if isinstance(kind, str) else ""
