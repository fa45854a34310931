"""Agents with tools, and chat platforms: the same reply is no loop, and a new id is no progress."""

import json
import random
import uuid
from itertools import count

import pytest

from fiamme.protocols.loops.noise import call_text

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


@pytest.mark.parametrize(
    "taken",
    [
        "Time: {:.3f} s",
        "FAIL pkg {:.3f}s",
        "adds ({:.0f} ms)",
        "Took {:.3f}s",
        "Tests: 1, Time: {:.3f} s",
        "Time taken: {:.3f} seconds",
        "(fail) total [{:.3f}ms]",
        "total ...***Failed    {:.3f} sec",
        "real\t0m{:.3f}s",
        "Execution time: {:.3f}s",
        "time: {:.3f}s",
        "({:.3f}s elapsed)",
    ],
)
def test_the_time_that_a_failing_command_took_is_no_progress(taken):
    replies = [f"1 test failed\n{taken.format(n * 1.37)}" for n in range(15)]
    assert stops_within(30, [each for reply in replies for each in ("npm test", reply)])


@pytest.mark.parametrize("wrap", [str, lambda command: {"command": command}])
def test_commands_that_differ_only_in_a_hash_run_on(wrap):
    commands = [wrap(f"git cherry-pick -n {n * 2654435761 % 2**32:08x}") for n in range(1, 101)]
    assert not stops_within(200, [each for command in commands for each in (command, "")])


@pytest.mark.parametrize(
    "lap",
    [
        lambda n: (f"Transcribe the clip from {n * 7.5}s on", "Segment stored."),
        lambda n: ("run the benchmark on the next candidate", f"p99 is now {900 - n * 7.3:.1f} ms"),
        lambda n: ("run the benchmark on the next candidate", f"Response time: {900 - n * 7} ms"),
        lambda n: (f"Grab the frame at time {n * 7.5}s", "Frame stored."),
        lambda n: (f"Grab a frame. Start Time: {n * 7.5}s", "Frame stored."),
        lambda n: (f"grab --start-time={n * 7.5}s", "Frame stored."),
        lambda n: (f"Transcribe the range [{n * 7.5}s, end]", "Segment stored."),
        lambda n: (f"seek({n * 7.5}s)", "Frame stored."),
        lambda n: ("run the benchmark on the next candidate", f"runtime: {90 - n * 0.73:.2f}s"),
        lambda n: (call_text("grab", json.dumps({"time": f"{n * 7.5}s"})), "stored"),
        lambda n: (call_text("grab", json.dumps({"start_time": f"{n * 7.5}s"})), "stored"),
        lambda n: (call_text("simulate", json.dumps({"duration": f"{n + 0.25}s"})), "stable"),
        lambda n: (call_text("simulate", json.dumps({"duration": n + 0.25})), "stable"),
        lambda n: ({"text": "Quote a premium", "age": 18 + n}, "Quote stored"),
    ],
)
def test_a_duration_that_is_an_argument_or_a_measurement_is_progress(lap):
    assert not stops_within(120, [each for n in range(60) for each in lap(n)])


def test_a_new_idempotency_key_for_each_try_is_no_progress():
    tries = [json.dumps({"order": "A1", "idempotency_key": str(uuid.uuid4())}) for _ in range(15)]
    laps = [(call_text("charge", each), "Error: card declined") for each in tries]
    assert stops_within(30, [each for lap in laps for each in lap])
