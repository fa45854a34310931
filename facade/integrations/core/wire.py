"""Reading the JSON of OpenAI's Chat Completions and Responses, and of Anthropic's Messages."""

from collections.abc import Iterator, Sequence
from typing import Any

from fiamme.protocols.wire.fingerprints import fingerprint

from .chat import Answer, Request, Said, ToolCall, Usage, as_text

Json = dict[str, Any]


def read_request(body: Json, url: str | None = None) -> Request:
    items = body.get("messages") or body.get("input") or []
    prompt = text_of(body.get("system") or body.get("instructions"))
    messages = [Said("system", prompt)] if prompt else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        messages += _messages(item)
    limits = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    limit = next((body[name] for name in limits if isinstance(body.get(name), int)), None)
    tools, previous = body.get("tools") or (), body.get("previous_response_id")
    return Request(str(body.get("model") or ""), messages, limit, tools, url, previous)


def read_answer(body: Json) -> Answer:
    if "choices" in body:
        items = [choice.get("message") or {} for choice in body["choices"][:1]]
    else:
        items = (body["output"] or []) if "output" in body else [body]
    parts = [said for item in items for said in _messages({"role": "assistant"} | item)]
    parts = [said for said in parts if said.role == "model"]
    calls = [call for part in parts for call in part.calls]
    said = Said("model", "".join(part.text for part in parts), calls)
    return Answer(said, _usage(body.get("usage") or {}), body.get("model"), body.get("id"))


def read_stream(events: Sequence[Json]) -> Answer:
    """The answer that a whole stream adds up to."""
    head: Json = {}
    usage: Json = {}
    calls: dict[object, list[str]] = {}
    for event in events:
        if "response" in event and is_ending(event):
            return read_answer(event["response"])
        message = event.get("message") or event
        head = head or (message if message.get("model") else {})
        usage |= {name: n for name, n in (message.get("usage") or {}).items() if n}
        for index, *pieces in _call_pieces(event):
            whole = calls.get(index, ["", "", ""])
            id, name, arguments = (piece or "" for piece in pieces)
            calls[index] = [whole[0] or id, whole[1] or name, whole[2] + arguments]
    text = "".join(map(new_text, events))
    said = Said("model", text, [ToolCall.of(*call) for call in calls.values()])
    return Answer(said, _usage(usage), head.get("model"), head.get("id"))


def new_text(event: Json) -> str:
    match event:
        case {"type": "response.output_text.delta", "delta": str(text)}:
            return text
        case {"type": "content_block_delta", "delta": {"text": str(text)}}:
            return text
        case {"choices": [{"delta": {"content": str(text)}} as choice]} if not choice.get("index"):
            return text
    return ""


def is_ending(event: Json) -> bool:
    """Whether the event tells its reader that the answer is whole."""
    if event.get("type") in ("response.completed", "response.incomplete", "message_delta"):
        return True
    return any(choice.get("finish_reason") for choice in event.get("choices") or ())


def is_error(event: Json) -> bool:
    return event.get("type") in ("error", "response.failed") or bool(event.get("error"))


def text_of(content: object) -> str:
    """An image or a file stands as a digest, so that two requests with other files differ."""
    match content:
        case None:
            return ""
        case str():
            return content
        case list() | tuple():
            return "".join(map(text_of, content))
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": str(kind)} if any(
            word in kind for word in ("tool", "think", "reason", "call")
        ):
            return ""
    return digest_of(as_text(content).encode(errors="replace"))


def digest_of(data: bytes) -> str:
    """Nine digits, which the loop-breaker cannot take for a time or a random id."""
    return f"[file {int(fingerprint(data), 16) % 10**9}]"


def _messages(item: object) -> Iterator[Said]:
    if not isinstance(item, dict):
        return
    kind, role, content = str(item.get("type")), item.get("role"), item.get("content")
    blocks = [b for b in content if isinstance(b, dict)] if isinstance(content, list) else []
    if kind.endswith("_call_output"):
        yield Said("tool", text_of(item.get("output")), call_id=str(item.get("call_id")))
    elif kind.endswith("_call"):
        arguments = item.get("arguments") or item.get("input") or item.get("action") or ""
        yield Said(
            "model", "", [ToolCall.of(item.get("call_id"), item.get("name", kind), arguments)]
        )
    elif role in ("system", "developer"):
        yield Said("system", text_of(content))
    elif role in ("tool", "function"):
        yield Said("tool", text_of(content), call_id=str(item.get("tool_call_id") or ""))
    elif role == "assistant":
        uses = [block for block in blocks if block.get("type") == "tool_use"]
        calls = [ToolCall.of(use.get("id"), use.get("name"), use.get("input")) for use in uses]
        for call in item.get("tool_calls") or ():
            function = call.get("function") or call.get("custom") or {}
            arguments = function.get("arguments") or function.get("input") or ""
            calls.append(ToolCall.of(call.get("id"), function.get("name"), arguments))
        yield Said("model", text_of(content), calls)
    elif role:
        results = [block for block in blocks if block.get("type") == "tool_result"]
        for result in results:
            call_id = str(result.get("tool_use_id"))
            yield Said("tool", text_of(result.get("content")), call_id=call_id)
        if (text := text_of(content)) or not results:
            yield Said("user", text)


def _call_pieces(event: Json) -> Iterator[tuple[object, str | None, str | None, str | None]]:
    """Each is a tool call's index, its id, its name and a piece of its arguments."""
    match event:
        case {"content_block": {"type": "tool_use", "id": id, "name": name}}:
            yield event.get("index"), id, name, None
        case {"delta": {"partial_json": str(piece)}}:
            yield event.get("index"), None, None, piece
        case {"choices": [{"delta": {"tool_calls": list(calls)}}]}:
            for call in calls:
                function = call.get("function") or {}
                yield (
                    call.get("index"),
                    call.get("id"),
                    function.get("name"),
                    function.get("arguments"),
                )


def _usage(usage: Json) -> Usage:
    def count(*names: str, within: Json = usage) -> int:
        return sum(int(within.get(name) or 0) for name in names)

    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    # Anthropic counts cached tokens beside the input, and OpenAI within it.
    read, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
    given = count("prompt_tokens") or count("input_tokens") + read + written
    output = count("completion_tokens") or count("output_tokens")
    return Usage(given, output, read or count("cached_tokens", within=details), written)
