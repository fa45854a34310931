"""Agents with tools, and chat platforms: the same reply is no loop, and a new id is no progress."""

import random
from itertools import count

import pytest

from .chains import chain, stops_within
from .payloads import alternate, same
from .tool_use import BRAINSTORM, ENVELOPES, FAILURE, RETRYING, TOOL_WORK, enveloped


@pytest.mark.parametrize("name", TOOL_WORK)
def test_work_with_tools_runs_on(name):
    for seed in range(3):
        assert chain(TOOL_WORK[name](random.Random(seed)), count=200)[-1].stop is None


@pytest.mark.parametrize("wrap", ENVELOPES.values(), ids=ENVELOPES)
def test_a_counter_beside_the_same_lines_is_no_progress(wrap):
    assert stops_within(16, enveloped(wrap))


@pytest.mark.parametrize("name", RETRYING)
def test_a_failing_action_that_is_retried_in_new_words_stops(name):
    for seed in range(3):
        stop = chain(RETRYING[name](random.Random(seed)), count=30)[-1].stop
        assert "try the same thing again" in stop.reason


def test_a_few_retries_between_pieces_of_work_never_add_up():
    def session():
        for n in count():
            yield from [f"deploy shop{n}", FAILURE] * 3
            yield from [f"restart gateway{n}", "ok"]

    assert not stops_within(300, session())


def test_the_same_command_with_the_same_output_stops():
    assert stops_within(12, alternate(same("ls -la /repo"), same("total 0")))


def test_a_cheerful_chat_that_gets_things_done_runs_on():
    assert not stops_within(99, BRAINSTORM)


@pytest.mark.parametrize("taken", ["Time: {:.3f} s", "FAIL pkg {:.3f}s", "adds ({:.0f} ms)"])
def test_the_time_that_a_failing_command_took_is_no_progress(taken):
    replies = [f"1 test failed\n{taken.format(n * 1.37)}" for n in range(15)]
    assert stops_within(30, [each for reply in replies for each in ("npm test", reply)])


@pytest.mark.parametrize("wrap", [str, lambda command: {"command": command}])
def test_commands_that_differ_only_in_a_hash_run_on(wrap):
    commands = [wrap(f"git cherry-pick -n {n * 2654435761 % 2**32:08x}") for n in range(1, 101)]
    assert not stops_within(200, [each for command in commands for each in (command, "")])
