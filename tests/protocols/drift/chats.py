"""One turn with two parallel tool calls, in each vendor's shape."""

from types import SimpleNamespace


def say(role, text):
    return {"role": role, "content": text}


def openai_chat(tag):
    ids = [f"{tag}a", f"{tag}b"]
    calls = [{"id": id, "type": "function", "function": {"arguments": "x " * 20}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": f"{id} " * 20} for id in ids]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


def openai_objects(tag):
    call, *results = openai_chat(tag)
    call["tool_calls"] = [SimpleNamespace(**entry) for entry in call["tool_calls"]]
    return [SimpleNamespace(**call), *results]


def openai_responses(tag):
    ids = [f"{tag}a", f"{tag}b"]
    return [
        {"type": "reasoning", "id": tag, "summary": []},
        *({"type": "function_call", "call_id": id, "arguments": "x " * 20} for id in ids),
        *({"type": "function_call_output", "call_id": id, "output": "y " * 20} for id in ids),
    ]


def anthropic(tag):
    ids = [f"{tag}a", f"{tag}b"]
    calls = [{"type": "tool_use", "id": id, "input": {"query": "x " * 20}} for id in ids]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "y " * 20} for id in ids]
    return [say("assistant", [{"type": "text", "text": "looking"}, *calls]), say("user", results)]


SHAPES = [openai_chat, openai_objects, openai_responses, anthropic]
