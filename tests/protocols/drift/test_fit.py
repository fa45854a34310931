import pytest

from fiamme.protocols.drift.chat import PIN_MARK
from fiamme.protocols.drift.fit import estimate_tokens, fit
from fiamme.protocols.errors import UsageError

from .chats import SHAPES, say

SYSTEM, PIN = say("system", "be brief"), say("user", PIN_MARK + "book a train")
TURNS = [say("user", f"turn {number} " + "word " * 8) for number in range(20)]
CHAT = [SYSTEM, *TURNS[:5], PIN, *TURNS[5:]]


def words(text):
    return len(text.split())


def size(messages):
    return sum(words(message["content"]) for message in messages)


def test_the_prompt_the_pin_and_the_newest_turns_stay():
    assert fit(CHAT, 37, count=words) == [SYSTEM, PIN, *TURNS[-3:]]
    assert fit(CHAT, size(CHAT), count=words) == CHAT
    assert fit([], 10) == []


def test_too_small_a_budget_is_refused():
    with pytest.raises(UsageError, match="take 17 tokens, and max_tokens is 16"):
        fit(CHAT, 16, count=words)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_call_and_its_results_stay_or_go_together(shape):
    turns = [shape(f"t{number}") for number in range(4)]
    chat = [SYSTEM, *(message for turn in turns for message in turn)]
    lengths = {len(fit(chat, budget, count=words)) - 1 for budget in range(100, 400, 7)}
    assert lengths == {len(turns[0]) * kept for kept in (1, 2, 3, 4)}


def test_a_summary_stands_where_the_dropped_turns_were():
    fitted = fit(CHAT, 100, count=words, summarize=lambda dropped: f"{len(dropped)} gone")
    assert fitted[1]["content"].endswith("13 gone")
    assert [fitted[0], *fitted[2:]] == [SYSTEM, PIN, *TURNS[13:]]


def test_a_long_summary_never_breaks_the_budget():
    for budget in range(17, size(CHAT)):
        assert size(fit(CHAT, budget, count=words, summarize=lambda _: "bla " * 500)) <= budget


async def test_an_async_summariser_is_awaited_and_called_only_if_needed():
    calls = []

    async def summarize(dropped):
        calls.append(dropped)
        return "the gist"

    for function in (summarize, lambda dropped: summarize(dropped)):
        assert await fit(CHAT, 10_000, summarize=function) == CHAT
        assert "the gist" in (await fit(CHAT, 150, summarize=function))[1]["content"]
    assert len(calls) == 2


def test_an_image_costs_a_flat_rate_whatever_its_bytes():
    image = say("user", [{"type": "image_url", "image_url": {"url": "data:" + "A" * 99_000}}])
    assert fit([image, TURNS[0]], 1100) == [image, TURNS[0]]
    assert fit([image, TURNS[0]], 900) == [TURNS[0]]


def test_the_estimate_gives_chinese_a_token_a_character():
    assert estimate_tokens("预订火车票" * 100) >= 500
    assert 100 <= estimate_tokens("word " * 100) <= 150
