"""Work that looks repetitive, because it is short or has few words, and must run on."""

import random
from itertools import accumulate, product

import pytest

from .chains import DEFAULTS, stops_within
from .payloads import WRAPPERS, vocabulary
from .small_talk import NOTES, SLOGANS, TERSE_WORK

ROUNDS = 30


def replace(rng, draft, words, count):
    places = rng.sample(range(len(draft)), count)
    return [rng.choice(words) if at in places else word for at, word in enumerate(draft)]


def insert_and_cut(rng, draft, words):
    draft = replace(rng, draft, words, 1)
    at = rng.randrange(len(draft))
    return draft[:at] + rng.choices(words, k=rng.choice((0, 2))) + draft[at + 1 :]


EDITS = {
    "two words": lambda rng, draft, words: replace(rng, draft, words, 2),
    "a third": lambda rng, draft, words: replace(rng, draft, words, len(draft) // 3),
    "words added and cut": insert_and_cut,
    "one more sentence": lambda rng, draft, words: draft + rng.choices(words, k=8),
    "written anew": lambda rng, draft, words: rng.choices(words, k=len(draft)),
}
REVIEWS = {
    "the same note": lambda rng, draft: "Needs more work, please revise.",
    "a varying note": lambda rng, draft: rng.choice(NOTES),
    "the draft": lambda rng, draft: {"draft": draft},
    "the draft and the same note": lambda rng, draft: {"draft": draft, "note": "Please revise."},
    "the draft and a varying note": lambda rng, draft: {"draft": draft, "note": rng.choice(NOTES)},
}
reviewed = pytest.mark.parametrize("review", REVIEWS.values(), ids=REVIEWS)


def rounds(rng, drafts, review):
    for draft in drafts:
        yield {"draft": draft}
        yield review(rng, draft)


def versions(rng, edit, length, words):
    draft = rng.choices(words, k=length)
    for _ in range(ROUNDS):
        yield " ".join(draft)
        draft = edit(rng, draft, words)


@reviewed
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_draft_that_changes_runs_thirty_rounds(edit, review):
    for length, size in product((14, 60), (25, 1000)):
        rng = random.Random(length + size)
        drafts = versions(rng, edit, length, vocabulary(rng, size))
        assert not stops_within(2 * ROUNDS, rounds(rng, drafts, review)), (length, size)


@reviewed
def test_a_line_rewritten_on_one_subject_runs_thirty_rounds(review):
    assert not stops_within(2 * ROUNDS, rounds(random.Random(0), SLOGANS, review))


@reviewed
@pytest.mark.parametrize("draft", [SLOGANS[0], " ".join(SLOGANS[:6])], ids=["short", "long"])
def test_a_draft_that_does_not_change_stops(draft, review):
    assert stops_within(24, rounds(random.Random(0), [draft] * ROUNDS, review))


@pytest.mark.parametrize("size", [25, 100, 2000])
@pytest.mark.parametrize("lengths", [(5, 5), (5, 8), (5, 40), (40, 40)], ids=str)
def test_fresh_draws_from_one_vocabulary_are_left_to_the_hop_limit(size, lengths):
    rng = random.Random(size)
    words, hops = vocabulary(rng, size), DEFAULTS.max_hops
    draws = (" ".join(rng.choices(words, k=rng.randint(*lengths))) for _ in range(hops))
    assert not stops_within(hops, draws)


def test_terse_forms_with_new_words_in_them_run_on():
    rng = random.Random(0)
    words = vocabulary(rng, 2000)
    forms = ["Done, next: {} {}", "Thanks! Now look at {}.", "Summarise {}, then {}"]
    texts = (rng.choice(forms).format(*rng.sample(words, 2)) for _ in range(200))
    assert not stops_within(200, texts)


@pytest.mark.parametrize("name", TERSE_WORK)
@pytest.mark.parametrize("wrap", ["plain", "text"])
def test_terse_work_is_no_small_talk(name, wrap):
    assert not stops_within(99, map(WRAPPERS[wrap], TERSE_WORK[name]))


CITIES = "北京 上海 广州 深圳 成都 重庆 武汉 西安 杭州 南京 天津 苏州 青岛 厦门 昆明 长沙"
NAMES = {
    "cities": CITIES.split(),
    "people": [" ".join(vocabulary(random.Random(n), 2)).title() for n in range(ROUNDS)],
    "lines": SLOGANS,
}


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_a_new_value_that_is_echoed_in_the_reply_runs_on(names):
    envelopes = {"action": "lookup"}, {"status": "ok"}
    assert not stops_within(500, [each | {"name": name} for name in names for each in envelopes])


@pytest.mark.parametrize(
    "place",
    [
        lambda n: {"after_id": 1_700_000_000 + 50 * n},
        lambda n: {"since_id": str(1_790_000_000_000_000_000 + 4097 * n)},
        lambda n: {"since": f"2026-03-01T{n // 60:02}:{n % 60:02}:00Z"},
    ],
)
def test_paging_by_time_or_by_an_id_that_looks_like_one_runs_on(place):
    assert not stops_within(150, ({"query": "orders"} | place(n) for n in range(150)))


@pytest.mark.parametrize(
    "stamp",
    [
        lambda n: {"retry_after": 1_700_000_000 + n},
        lambda n: {"at": {"seconds": 1_700_000_000 + n, "nanos": 7919 * n}},
        lambda n: {"at": f"10时07分{n:02}秒"},
    ],
)
def test_other_times_are_no_progress(stamp):
    assert stops_within(14, ({"error": "not found"} | stamp(n) for n in range(60)))


@pytest.mark.parametrize("agents", ["a", "ab"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda hop, got: f"Error: could not understand: {got}",
        lambda hop, got: f"{['I cannot parse', 'Unknown command'][hop % 2]}: {got}",
        lambda hop, got: {"error": "bad request", "original": got},
    ],
)
def test_errors_that_quote_each_other_stop(wrap, agents):
    errors = accumulate(range(20), lambda got, hop: wrap(hop, got), initial="Run the report.")
    assert stops_within(14, errors, agents)
