"""A stand-in for a model's provider. It speaks Chat Completions, Responses and Anthropic Messages.

Like a real model, it gives each answer and each tool call a new id.
"""

import contextlib
import json
import secrets
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, OUTPUT_TOKENS = 1000, 100
TOKENS = INPUT_TOKENS + OUTPUT_TOKENS
REMINDER = "[Task reminder]"


@dataclass
class Asked:
    body: dict
    prompt: str
    """The user's first message."""
    results: list[str]
    reminders: list[str]


@dataclass
class Reply:
    text: str = ""
    calls: list[tuple[str, dict]] = field(default_factory=list)
    status: int = 200
    retry_after: str = "0.01"
    pause: threading.Event | None = None
    """A stream waits for it after its first word."""
    breaks_off: bool = False
    call_id: str | None = None


class ModelServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = lambda asked: Reply("Hello there.")
        self.asked = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send(200, "application/json", json.dumps({"object": "list", "data": []}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.asked.append(asked := _read(body))
        reply = self.server.script(asked)
        if reply.status != 200:
            error = json.dumps({"type": "error", "error": {"type": "refused", "message": "No."}})
            return self.send(reply.status, "application/json", error, reply.retry_after)
        api = APIS[self.path.split("?")[0].rpartition("/")[2]]
        calls = [(reply.call_id or _id("call"), name, args) for name, args in reply.calls]
        whole, events = api(body, reply.text, calls)
        if not body.get("stream"):
            return self.send(200, "application/json", json.dumps(whole))
        self.send(200, "text/event-stream", "")
        with contextlib.suppress(ConnectionError):
            for event in events:
                name = f"event: {event['type']}\n" if "type" in event else ""
                data = event if isinstance(event, str) else json.dumps(event)
                self.wfile.write(f"{name}data: {data}\n\n".encode())
                if reply.text and json.dumps(_words(reply.text)[0]) in data:
                    if reply.breaks_off:
                        return
                    assert not reply.pause or reply.pause.wait(30)

    def send(self, status, kind, text, retry_after=None):
        self.send_response(status)
        self.send_header("content-type", kind)
        if retry_after:
            self.send_header("retry-after", retry_after)
        self.end_headers()
        self.wfile.write(text.encode())


def _read(body):
    items = body.get("messages") or body["input"]
    said, results = [], []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        content = item.get("content")
        if item.get("role") == "tool" or item.get("type") == "function_call_output":
            results.append(_text(item.get("output", content)))
        elif item.get("role") == "user":
            for block in [content] if isinstance(content, str) else content:
                is_result = isinstance(block, dict) and block["type"] == "tool_result"
                (results if is_result else said).append(_text(block))
    return Asked(body, said[0], results, [text for text in said if text.startswith(REMINDER)])


def _text(content):
    if isinstance(content, list):
        return "".join(map(_text, content))
    return (
        _text(content.get("text", content.get("content"))) if isinstance(content, dict) else content
    )


def _id(kind):
    return f"{kind}_{secrets.token_hex(8)}"


def _words(text):
    first, space, rest = text.partition(" ")
    return [word for word in (first + space, rest) if word]


def _halves(arguments):
    text = json.dumps(arguments)
    return text[: len(text) // 2], text[len(text) // 2 :]


def _chat(body, text, calls):
    head = {"id": _id("chatcmpl"), "created": 1, "model": body["model"]}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
    finish = "tool_calls" if calls else "stop"

    def call(id, name, arguments):
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return head | {"object": "chat.completion.chunk", "choices": [choice]}

    message = {"role": "assistant", "content": text or None}
    if calls:
        message["tool_calls"] = [call(id, name, json.dumps(args)) for id, name, args in calls]
    choice = {"index": 0, "message": message, "finish_reason": finish}
    events = [chunk({"role": "assistant"}), *(chunk({"content": word}) for word in _words(text))]
    for index, (id, name, arguments) in enumerate(calls):
        first, second = _halves(arguments)
        events.append(chunk({"tool_calls": [{"index": index} | call(id, name, first)]}))
        events.append(chunk({"tool_calls": [{"index": index, "function": {"arguments": second}}]}))
    events.append(chunk({}, finish))
    if body.get("stream_options", {}).get("include_usage"):
        events.append(chunk({}) | {"choices": [], "usage": usage})
    whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return whole, [*events, "[DONE]"]


def _responses(body, text, calls):
    head = {"id": _id("resp"), "object": "response", "created_at": 1, "model": body["model"]}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    usage |= {"total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
    usage |= {"input_tokens_details": {"cached_tokens": 0}}
    usage |= {"output_tokens_details": {"reasoning_tokens": 0}}
    output, events = [], [("created", {"response": head | {"output": [], "status": "in_progress"}})]

    def add(item, empty, kind, pieces, **extra):
        at = {"output_index": len(output)}
        output.append(item := item | {"status": "completed"})
        events.append(("output_item.added", at | {"item": item | empty}))
        for part in item.get("content", ()):
            part = {"part": part | {"text": ""}, "content_index": 0, "item_id": item["id"]}
            events.append(("content_part.added", at | part))
        for piece in pieces:
            events.append((f"{kind}.delta", at | extra | {"item_id": item["id"], "delta": piece}))
        events.append(("output_item.done", at | {"item": item}))

    if text:
        part = {"type": "output_text", "text": text, "annotations": []}
        item = {"type": "message", "id": _id("msg"), "role": "assistant", "content": [part]}
        add(item, {"content": []}, "output_text", _words(text), content_index=0, logprobs=[])
    for id, name, arguments in calls:
        item = {"type": "function_call", "id": _id("fc"), "call_id": id, "name": name}
        item["arguments"] = json.dumps(arguments)
        add(item, {"arguments": ""}, "function_call_arguments", _halves(arguments))
    whole = head | {"output": output, "usage": usage, "status": "completed"}
    events.append(("completed", {"response": whole}))
    return whole, [
        {"type": f"response.{kind}", "sequence_number": number} | rest
        for number, (kind, rest) in enumerate(events)
    ]


def _messages(body, text, calls):
    head = {"id": _id("msg"), "type": "message", "role": "assistant", "model": body["model"]}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    stop = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    start = head | {"content": [], "usage": usage | {"output_tokens": 1}}
    content, events = [], [{"type": "message_start", "message": start}]

    def add(block, empty, deltas):
        at = {"index": len(content)}
        content.append(block)
        events.append(at | {"type": "content_block_start", "content_block": block | empty})
        events.extend(at | {"type": "content_block_delta", "delta": delta} for delta in deltas)
        events.append(at | {"type": "content_block_stop"})

    if text:
        deltas = [{"type": "text_delta", "text": word} for word in _words(text)]
        add({"type": "text", "text": text}, {"text": ""}, deltas)
    for id, name, arguments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(arguments)]
        add({"type": "tool_use", "id": id, "name": name, "input": arguments}, {"input": {}}, deltas)
    events.append(
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT_TOKENS}}
    )
    return head | stop | {"content": content, "usage": usage}, [*events, {"type": "message_stop"}]


APIS = {"completions": _chat, "responses": _responses, "messages": _messages}
