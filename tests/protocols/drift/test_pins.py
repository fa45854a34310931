import pytest

from fiamme.protocols.drift.chat import is_pin
from fiamme.protocols.drift.pins import pin
from fiamme.protocols.drift.plan import Plan

from .chats import SHAPES, say

HELLO = [say("system", "be brief"), say("user", "hello")]


def pinned(messages, **changes):
    usual = {"intent": "book a train", "goal": None, "plan": Plan(), "every": 3, "hop": 0}
    flags = {"urgent": False, "replan": False, "restate": False}
    return pin(messages, **(usual | flags | changes))


def test_the_pin_moves_to_the_end_every_few_turns_and_never_piles_up():
    messages, moved = [say("system", "be brief")], []
    for turn in range(1, 11):
        messages = pinned([*messages, say("assistant", str(turn))])
        assert sum(map(is_pin, messages)) <= 1
        if is_pin(messages[-1]):
            moved.append(turn)
    assert moved == [3, 6, 9]
    assert len(messages) == 12


def test_an_urgent_pin_holds_goal_intent_and_plan_and_spares_the_input():
    *before, last = pinned(HELLO, urgent=True, goal="compare fares", plan=Plan(["ask"]))
    assert before == HELLO
    assert set(last) == {"role", "content"}
    assert all(text in last["content"] for text in ("book a train", "compare fares", "- [ ] ask"))


def test_a_fresh_list_is_pinned_once_the_chain_is_long():
    assert [is_pin(pinned(HELLO, hop=hop)[-1]) for hop in (0, 2, 3, 4)] == [0, 0, 1, 1]
    assert pinned(HELLO, hop=9, every=0) == HELLO


def test_a_corrected_intent_replaces_the_old_pin_at_once():
    messages = pinned([*pinned(HELLO, urgent=True), say("assistant", "ok")], intent="book a bus")
    assert "book a bus" in messages[-1]["content"]
    assert "train" not in str(messages)


def test_the_pin_can_ask_for_a_restatement_or_a_plan():
    assert "restate" in pinned(HELLO, urgent=True, restate=True)[-1]["content"]
    assert "new plan" in pinned(HELLO, replan=True)[-1]["content"]


def test_nothing_is_pinned_without_an_objective():
    assert pinned(HELLO, intent=None, urgent=True) == HELLO


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pin_never_parts_a_call_from_its_result(shape):
    turn = shape("t")
    waiting = pinned([*HELLO, *turn[:-1]], urgent=True)
    assert is_pin(waiting[2]) and waiting[3:] == turn[:-1]
    assert is_pin(pinned([*HELLO, *turn], urgent=True)[-1])
