import math
import random

import msgspec
import pytest

from fiamme.protocols.drift.control import DriftSettings, DriftState, steer
from fiamme.protocols.drift.measurement import Measurement, blend, measure, unit

NEAR, LOOSE, FAR = 0.65, 0.25, 0.03


def actions(closenesses, gain=1.0):
    state, seen = DriftState(), []
    for closeness in closenesses:
        state = steer(state, Measurement(closeness), DriftSettings(gain=gain))
        seen.append(state.action)
    return seen


def random_vector(seed, size=384):
    rng = random.Random(seed)
    return unit(rng.gauss(0, 1) for _ in range(size))


def test_each_remedy_gets_its_chance_before_the_next():
    assert actions([FAR] * 9) == ["none"] * 2 + ["pin"] * 3 + ["replan"] * 3 + ["halt"]


def test_a_high_gain_is_quicker_but_skips_no_remedy():
    assert actions([FAR] * 3, gain=50) == ["pin", "replan", "halt"]


def test_an_agent_that_returns_starts_afresh():
    seen = actions([FAR] * 7 + [NEAR] * 3 + [FAR] * 7)
    assert seen[6:10] == ["replan", "none", "none", "none"]
    assert seen[10:] == seen[:7]


def test_an_agent_that_heeds_each_pin_is_never_halted():
    assert set(actions(([FAR] * 4 + [NEAR] * 2) * 50)) == {"none", "pin"}


def test_loose_work_is_pinned_but_never_halted():
    assert set(actions([LOOSE] * 500)) == {"none", "pin"}


def test_the_score_is_absent_at_first_and_rises_with_distance():
    near = steer(DriftState(), Measurement(NEAR), DriftSettings())
    assert DriftState().score is None
    assert 0 < near.score < steer(near, Measurement(FAR), DriftSettings()).score < 1


@pytest.mark.parametrize("junk", [-5, 10**400, math.nan, math.inf, None, "é!", "AAAA"])
def test_a_garbled_state_is_survived(junk):
    state, aim = DriftState(*[junk] * 6), random_vector(0)
    assert state.action in ("none", "halt")
    for _ in range(2):
        state = steer(state, measure(aim, [aim], 9, state.sketch), DriftSettings())
    assert state.action == "none"
    assert 0 <= state.score <= 1


@pytest.mark.parametrize("size", [3, 384, 3072])
def test_the_state_fits_a_header_whatever_the_model(size):
    aim = random_vector(0, size)
    state = steer(DriftState(), measure(aim, [aim], 9, ""), DriftSettings())
    encoded = msgspec.json.encode(state)
    assert state.sketch and len(encoded) < 600
    assert msgspec.json.decode(encoded, type=DriftState) == state


@pytest.mark.parametrize("size", [384, 1536])
def test_a_subject_met_on_task_counts_as_near_but_cannot_lead_further(size):
    aim, detail, beyond = (random_vector(seed, size) for seed in range(3))
    sketch = ""
    assert measure(detail, [aim], 9, sketch).closeness < 0.15
    for _ in range(3):
        sketch = measure(blend([aim, detail]), [aim], 9, sketch).sketch
    assert measure(detail, [aim], 9, sketch).closeness > 0.4
    for _ in range(20):
        sketch = measure(blend([detail, beyond]), [aim], 9, sketch).sketch
    assert measure(beyond, [aim], 9, sketch).closeness < 0.15
