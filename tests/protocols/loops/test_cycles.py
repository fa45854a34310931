import json
import random
from itertools import chain as joined
from itertools import count, cycle, islice, repeat

import pytest

from fiamme.protocols.loops.cycles import examine
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.loops.trail import Trail

from .chains import DEFAULTS, chain, ring, stops_within
from .payloads import (
    LOOPS,
    NOISE,
    STRUCTURED_WORK,
    WORKING,
    WRAPPERS,
    alternate,
    drafts,
    polished,
    random_words,
    shuffled_thanks,
)
from .small_talk import SPARSE_THANKS, THANKS, WORK

ERRORS = ["Error: the request could not be understood.", "错误：无法处理你的错误消息。"]  # noqa: RUF001
wrapped = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@wrapped
@pytest.mark.parametrize(
    ("agents", "lines"),
    [("a", ["ping"]), ("ab", ["Please confirm."]), ("ab", ERRORS), ("ab", [""])],
)
def test_exact_loops_stop_within_eleven_messages(agents, lines, wrap):
    assert stops_within(11, map(wrap, cycle(lines)), agents)


@pytest.mark.parametrize("noise", NOISE.values(), ids=NOISE)
def test_timestamps_and_ids_are_not_progress(noise):
    rng = random.Random(1)
    fields = ({"text": line, "meta": {"x": noise(rng)}} for line in cycle(ERRORS))
    inside = (f"[{noise(rng)}] {line} ({NOISE['UUID'](rng)})" for line in cycle(ERRORS))
    assert stops_within(14, fields)
    assert stops_within(14, inside)


@wrapped
@pytest.mark.parametrize("size", [3, 7, 50, 63])
def test_a_ring_that_passes_the_same_content_stops_within_five_laps(size, wrap):
    assert stops_within(4 * size, repeat(wrap("Please review the plan.")), ring(size))


def test_a_ring_in_which_each_has_its_own_line_stops_within_five_laps():
    assert stops_within(34, cycle(WORK["english"][:7]), ring(7))


# Only one side sounds friendly in these, so they stop by repetition or as retries.
SLOWER = {"russian thanks in turn", "spanish thanks drawn", "one draft, reviews in varying words"}


@pytest.mark.parametrize("name", LOOPS)
def test_loops_in_varying_words_stop_within_24_messages(name):
    for seed, wrap in enumerate(WRAPPERS.values()):
        assert stops_within(
            30 if name in SLOWER else 24, map(wrap, LOOPS[name](random.Random(seed)))
        )


@wrapped
@pytest.mark.parametrize("pool", SPARSE_THANKS.values(), ids=SPARSE_THANKS)
def test_thanks_with_little_in_common_stop_within_24_in_nine_orders_of_ten(pool, wrap):
    assert stops_within(24, map(wrap, cycle(pool)))
    orders = (shuffled_thanks(random.Random(seed), pool) for seed in range(20))
    assert sum(stops_within(24, map(wrap, order)) for order in orders) >= 18


@pytest.mark.parametrize("name", WORKING)
def test_work_runs_on(name):
    for seed, wrap in enumerate(WRAPPERS.values()):
        assert not stops_within(150, map(wrap, WORKING[name](random.Random(seed))))


@pytest.mark.parametrize("name", STRUCTURED_WORK)
def test_a_changed_value_is_progress(name):
    assert not any(seen.stalled for seen in chain(STRUCTURED_WORK[name](), count=300))


@pytest.mark.parametrize("agents", ["a", "ab", "abc"])
def test_always_new_content_is_left_to_the_hop_limit(agents):
    assert not stops_within(DEFAULTS.max_hops, random_words(random.Random(0), 500, 10), agents)


def test_an_empty_message_may_ask_a_productive_side_to_go_on():
    rng = random.Random(0)
    assert not stops_within(100, alternate(random_words(rng, 5000, 150), repeat("")))
    assert not stops_within(100, alternate(random_words(rng, 5000, 8), repeat({})))


def test_an_empty_text_field_is_an_empty_message():
    verdicts = [
        chain(map(WRAPPERS[name], alternate(repeat(""), cycle(THANKS["english"]))))
        for name in ("plain", "text")
    ]
    assert verdicts[0][-1].stop
    assert verdicts[0][-1].stop == verdicts[1][-1].stop


def test_one_working_member_keeps_a_ring_going():
    bodies = (f"page {hop}" if hop % 7 == 0 else "ok" for hop in count())
    assert not stops_within(300, bodies, ring(7))


def test_a_hub_may_show_each_version_to_many_workers():
    agents = [name for worker in ring(10) for name in (worker, "hub")]
    versions = drafts(random.Random(0), 8)
    assert not stops_within(
        200, (body for draft in versions for body in [draft, "ok"] * 10), agents
    )


@pytest.mark.parametrize("edits", [3, 12, 25])
def test_a_draft_edited_all_over_runs_on_while_the_review_stays_the_same(edits):
    review = repeat("This needs more work before we can publish it, please revise.")
    versions = islice(polished(random.Random(0), 10), 0, None, edits)
    assert not stops_within(62, alternate(versions, review))


def test_a_draft_that_flips_between_two_versions_stops():
    first, second = (" ".join(WORK["english"][at : at + 8]) for at in (0, 1))
    assert stops_within(16, alternate(cycle([first, second]), repeat("Needs work.")))


def test_work_that_turns_into_a_loop_stops():
    assert stops_within(216, joined((f"page {n}" for n in range(200)), cycle(THANKS["english"])))


def test_twice_round_a_cycle_is_no_loop():
    for size in (1, 2, 3, 7):
        assert not stops_within(2 * size + 1, repeat("the same"), ring(size))


def test_a_chain_without_reentry_keeps_no_content():
    seen = chain(repeat("progress: running"), ring(100), count=100)
    assert len(seen) == 100
    assert not any(each.reentry or each.cycle or each.trail.memory for each in seen)


def test_a_handler_is_an_agent_and_a_pattern():
    trail = examine(Trail(), "a", "orders.*", b"", DEFAULTS).trail
    assert not examine(trail, "a", "refunds.*", b"", DEFAULTS).reentry
    assert not examine(trail, "ao", "rders.*", b"", DEFAULTS).reentry
    assert examine(trail, "a", "orders.*", b"", DEFAULTS).cycle == "a → a"


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize("patience", [1, 6, 30])
@pytest.mark.parametrize("lines", [["again"], THANKS["italian"]], ids=["exact", "reworded"])
def test_the_handler_that_is_stopped_was_warned_on_its_last_turn(size, patience, lines):
    seen = chain(cycle(lines), ring(size), limits=LoopLimits(patience=patience))
    assert seen[-1].stop
    assert seen[-1].lap == size
    assert seen[-1 - size].stalled


def test_a_warned_handler_can_change_course():
    warned_at = next(hop for hop, seen in enumerate(chain(repeat("again"))) if seen.stalled)
    bodies = joined(repeat("again", warned_at + 1), (f"step {n}" for n in count()))
    seen = chain(bodies, count=50)
    assert len(seen) == 50
    assert not seen[-1].stalled


@pytest.mark.parametrize("lines", [["again"], THANKS["english"]], ids=["exact", "reworded"])
def test_a_stop_names_the_cycle_and_a_setting_that_allows_it(lines):
    seen = chain(cycle(lines))
    stop = seen[-1].stop
    assert seen[-1].cycle in ("a → b → a", "b → a → b")
    assert 2 <= stop.repeats < len(seen)
    assert f"last {stop.repeats} messages" in stop.reason
    name, value = stop.setting.split(" = ")
    assert not stops_within(len(seen) + 4, cycle(lines), limits=LoopLimits(**{name: int(value)}))


def test_a_forgiven_trail_has_a_fresh_allowance():
    trail = chain(repeat("again"), "a")[-1].trail.forgiven()
    verdicts = []
    for _ in range(8):
        verdicts.append(examine(trail, "a", "work", b"again", DEFAULTS))
        trail = verdicts[-1].trail
    assert verdicts[0].reentry
    assert not any(verdict.stop for verdict in verdicts[:3])
    assert verdicts[-1].stop


@pytest.mark.parametrize("size", [1, 2, 7])
def test_polling_runs_on_if_one_message_of_the_lap_is_delayed(size):
    def one_delay(hop):
        return {"paced": hop % size == size - 1}

    assert not any(seen.stalled for seen in chain(repeat("ready?"), ring(size), options=one_delay))


def test_an_old_delay_excuses_no_tight_loop():
    assert stops_within(15, repeat("ready?"), options=lambda hop: {"paced": hop <= 5})


def test_progress_stands_in_for_the_content():
    rng = random.Random(0)
    pages = ({"page": n} for n in count())
    assert not stops_within(200, repeat("x"), options=lambda _: {"progress": NOISE["UUID"](rng)})
    assert not stops_within(200, repeat("x"), options=lambda _: {"progress": True})
    assert stops_within(10, pages, options=lambda _: {"progress": False})
    assert stops_within(14, pages, options=lambda hop: {"progress": "abc"[hop % 3]})


@pytest.mark.parametrize("at", [0, 2040, 2048, 500_000, -2049, -1])
def test_an_edit_anywhere_in_a_large_payload_is_progress(at):
    text = "All work and no play makes a dull agent. " * 25_000
    assert not stops_within(20, (f"{text[:at]} {n} {text[at:]}" for n in count()))


def test_a_large_payload_with_a_fresh_timestamp_is_a_repeat():
    rng = random.Random(0)
    text = " ".join(WORK["chinese"]) * 500
    bodies = (
        {"at": NOISE["log time"](rng), "text": text, "id": NOISE["UUID"](rng)} for _ in count()
    )
    assert stops_within(14, bodies)


def test_escapes_read_as_the_characters_they_stand_for():
    spellings = (json.dumps({"text": ERRORS[1]}, ensure_ascii=flag) for flag in (True, False))
    trails = [chain(repeat(body), count=3)[-1].trail for body in spellings]
    assert trails[0] == trails[1]


ODD_BODIES = {
    "nested": b"[" * 100_000 + b"]" * 100_000,
    "nested and small": b"[" * 3000 + b"1" + b"]" * 3000,
    "not UTF-8": b"\xff\xfe\x00caf\xe9",
    "lone surrogate": b'{"text": "\\ud83d and \\u12"}',
    "one token": b"a" * 6000,
    "one number": b"9" * 6000,
    "backslashes": b"\\" * 6001,
    "accents": "\u0301".encode() * 3000,
}


@pytest.mark.parametrize("body", ODD_BODIES.values(), ids=ODD_BODIES)
def test_any_bytes_can_be_seen_to_repeat(body):
    assert stops_within(11, repeat(body))
