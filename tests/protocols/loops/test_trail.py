import random
from itertools import repeat

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fiamme.protocols.loops.cycles import examine
from fiamme.protocols.loops.detector import Turn, observe
from fiamme.protocols.loops.memory import VERSION, Memory
from fiamme.protocols.loops.trail import PATH_HOPS, Trail

from .chains import DEFAULTS, chain, ring
from .payloads import random_words


@pytest.mark.parametrize("name", ["agent", "代理" * 170, '"\\\x00' * 340, "\ud800" * 300])
@pytest.mark.parametrize("words", [5, 24, 45, 600])
def test_a_trail_stays_under_3000_bytes(name, words):
    texts = random_words(random.Random(0), 5000, words)
    bodies = (f"{text} {n} {n * 7} {n * 13}" for n, text in enumerate(texts))
    seen = chain(bodies, [f"{n}{name}" for n in range(5)], count=100)
    assert len(seen) == 100
    assert max(len(msgspec.json.encode(each.trail)) for each in seen) < 3000
    assert seen[-1].cycle.isprintable()


def test_cycles_are_named_by_agent():
    assert chain(repeat(""), "xabcb", count=5)[-1].cycle == "b → c → b"
    assert chain(repeat(""), ring(50), count=51)[-1].cycle == " → ".join([*ring(50), "agent-0"])


def test_a_cycle_too_long_to_name_keeps_its_ends():
    names = [name * 5 for name in ring(40)]
    cycle = chain(repeat(""), names, count=41)[-1].cycle
    assert cycle.startswith(f"{names[0]} → … → ")
    assert cycle.endswith(f"{names[-1]} → {names[0]}")


def test_the_wire_format_is_stable():
    """Messages wait in brokers across upgrades. If the memory must change, raise its version."""
    trail = chain(repeat("Fetch page 17 of the list"), count=3)[-1].trail
    assert msgspec.json.encode(trail) == (
        b'["ymYSwH3+m5zKZhLA","YQpiCmEK",64,"A56TywAAAAAAAAAAywAAAAAAAAAAywAAAAAAAAAAAAACks0BA'
        b"M0BAMQB/8QBZMQBBcQD1b3HxATHN7BCxA7UaIULU9bat5ubMMuf68QAxAyh+rYgbeawQvgYY0ORlczKBs30U"
        b'cQOMMtT1oULm5uf69Ro2rcH","AAAA"]'
    )


RELEASED_TRAIL = (
    b'["ff6bnMpmEsB9/pucymYSwH3+m5zKZhLAff6bnA==","YgphCmIKYQpiCmEKYgo=",64,"Ap7LQCIAAAAAA'
    b"AADA8tAWQAAAAAAAAQCAcsAAAAAAAAAAMsAAAAAAAAAAMtAAAAAAAAAAMQKW/xb/Fv8W/xb/MQFfcp9yn3EA"
    b'JGYfQEBxAJb/MQAxAAAAQ==","AAAAAAAAAA=="]'
)
"""Written by the first release, for the message that it would have stopped a loop at."""


def test_a_chain_with_the_released_trail_goes_on_and_is_judged_afresh():
    trail, seen = msgspec.json.decode(RELEASED_TRAIL, type=Trail), []
    for agent in "abababab":
        seen.append(examine(trail, agent, "work", b"again", DEFAULTS))
        trail = seen[-1].trail
    assert (seen[0].cycle, seen[0].stalled) == ("a → b → a", False)
    assert [bool(each.stop) for each in seen].index(True) == 7


def test_a_memory_of_another_version_is_dropped_and_the_path_kept():
    trail = chain(repeat("again"))[-1].trail
    assert examine(trail, "a", "work", b"again", DEFAULTS).stalled
    other = trail.remembering(b"\xee" + trail.memory[1:])
    seen = examine(other, "a", "work", b"again", DEFAULTS)
    assert seen.reentry
    assert not seen.stalled


def test_the_detector_is_a_function_of_its_state_and_one_turn():
    state, found = b"", []
    for n in range(9):
        turn = Turn(party=n % 2, body=b"again")
        found.append(observe(state, turn, patience=6))
        assert observe(state, turn, patience=6) == found[-1]
        state = found[-1].state
    assert [each.stalled for each in found].index(True) == 3
    assert [bool(each.stop) for each in found].index(True) == 7


def test_a_trail_may_gain_fields():
    assert msgspec.json.decode(b'["", "", 3, "", "", "later"]', type=Trail) == Trail(since_pause=3)


counts = st.integers(-(2**63), 2**64 - 1) | st.integers(0, 99) | st.just(2**40)
fields = {bytes: st.binary(max_size=300), int: counts}
SOUND = chain(random_words(random.Random(0), 50, 8), count=9)[-1].trail


@st.composite
def damaged_memories(draw):
    memory = Memory.decode(SOUND.memory)
    name = draw(st.sampled_from(Memory.__struct_fields__[:-1]))
    value = getattr(memory, name)
    if isinstance(value, tuple):
        value = [draw(st.floats() | counts) for _ in value]
    else:
        value = draw(fields[type(value)])
    setattr(memory, name, value)
    sample = memory.samples[0]
    name = draw(st.sampled_from(sample.__struct_fields__))
    value = draw(fields[type(getattr(sample, name))])
    memory.samples[0] = msgspec.structs.replace(sample, **{name: value})
    return VERSION + msgspec.msgpack.encode(memory)


@settings(deadline=None, database=None, derandomize=True, max_examples=200)
@given(
    path=st.binary(max_size=999) | st.just(SOUND.path),
    names=st.binary(max_size=999),
    since_pause=st.integers(),
    memory=damaged_memories()
    | st.binary().map(VERSION.__add__)
    | st.just(VERSION + b"\x91" * 1400),
    body=st.binary() | st.text().map(str.encode),
)
def test_a_garbled_trail_is_made_sound(path, names, since_pause, memory, body):
    trail = Trail(path, names, since_pause, memory)
    for _ in range(PATH_HOPS + 12):  # it may claim that the longest of laps made progress
        seen = examine(trail, "a", "work", body, DEFAULTS)
        trail = seen.trail
        assert len(msgspec.json.encode(trail)) < 3000
        assert seen.cycle.isprintable()
        if seen.stop:
            break
    assert seen.stop
