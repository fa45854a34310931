"""Endless streams of payloads: loops that must stop, and work that must go on."""

import json
import random
import string
import uuid
from datetime import UTC, date, datetime, timedelta
from itertools import count, cycle, permutations

from .small_talk import THANKS, WORK

WRAPPERS = {
    "plain": lambda text: text.encode(),
    "text": lambda text: json.dumps({"text": text}, ensure_ascii=False).encode(),
    "rich": lambda text: json.dumps(
        {
            "kind": "chat.message",
            "message": {"role": "assistant", "content": [{"type": "text", "text": text}]},
            "options": {"temperature": 0.7, "stream": False, "topic": "the weekly report"},
        },
        indent=1,
    ).encode(),
}


def jumble(rng, alphabet, length):
    return "".join(rng.choices(alphabet, k=length))


def vocabulary(rng, size):
    return [jumble(rng, string.ascii_lowercase, rng.randint(3, 9)) for _ in range(size)]


def alternate(*streams):
    for messages in zip(*streams, strict=False):
        yield from messages


def shuffled_thanks(rng, pool):
    while True:
        yield from rng.sample(pool, len(pool))


def drawn_thanks(rng, pool):
    while True:
        yield rng.choice(pool)


def assembled_thanks(rng):
    openers = ["Thanks", "Thank you", "Many thanks", "Thanks so much", "Cheers", "Much obliged"]
    reasons = ["for your help", "for everything", "for the kind words", "again", "my friend"]
    closers = ["Have a great day!", "Take care!", "You are the best.", "All the best.", "Bye!"]
    while True:
        yield f"{rng.choice(openers)} {rng.choice(reasons)}! {rng.choice(closers)}"


def random_words(rng, size, length, template="{}"):
    words = vocabulary(rng, size)
    while True:
        yield template.format(" ".join(rng.choices(words, k=length)))


def drafts(rng, sentences, size=3000, end="."):
    """One sentence is rewritten each round."""
    words = vocabulary(rng, size)
    draft = [" ".join(rng.choices(words, k=12)) + end for _ in range(sentences)]
    while True:
        yield " ".join(draft)
        draft[rng.randrange(sentences)] = " ".join(rng.choices(words, k=12)) + end


def polished(rng, sentences):
    """One word is replaced each round."""
    words = next(drafts(rng, sentences)).split()
    while True:
        yield " ".join(words)
        words[rng.randrange(len(words))] = vocabulary(rng, 1)[0]


def rewritten(language, length):
    """Real sentences: the oldest gives way to a new one each round."""
    sentences = WORK[language]
    return (" ".join(sentences[at : at + length]) for at in range(len(sentences) - length + 1))


def same(text):
    return cycle([text])


def numbered(template):
    return (template.format(n) for n in count(1))


def clock(rng):
    return datetime(2026, 3, 1, tzinfo=UTC) + timedelta(seconds=rng.uniform(0, 1e7))


LOOPS = {
    **{f"{name} thanks in turn": lambda rng, p=pool: cycle(p) for name, pool in THANKS.items()},
    **{
        f"{name} thanks shuffled": lambda rng, p=p: shuffled_thanks(rng, p)
        for name, p in THANKS.items()
    },
    **{f"{name} thanks drawn": lambda rng, p=p: drawn_thanks(rng, p) for name, p in THANKS.items()},
    "thanks from a pool of 6": lambda rng: drawn_thanks(rng, THANKS["florid"][:6]),
    "thanks from a pool of 10": lambda rng: cycle(rng.sample(THANKS["florid"], 10)),
    "thanks from parts": assembled_thanks,
    "one draft, reviews in varying words": lambda rng: alternate(
        same(" ".join(WORK["english"])), assembled_thanks(rng)
    ),
}

WORKING = {
    "pages in text": lambda rng: numbered("Please fetch page {} of the catalogue"),
    "pages in Chinese": lambda rng: numbered("请获取第{}页"),
    "pages in varying words": lambda rng: (
        f"{rng.choice(THANKS['english'])} Page {n}." for n in count()
    ),
    "pages in a long text": lambda rng: numbered(" ".join(WORK["english"]) + " Page {}."),
    "numbered names": lambda rng: numbered("Process report{:04}.csv and item_{{}}"),
    "next and a counter": lambda rng: alternate(same("next"), numbered("row {}")),
    "next and new words": lambda rng: alternate(same("next"), random_words(rng, 5000, 8)),
    "next and one new word": lambda rng: alternate(same("next"), random_words(rng, 20000, 1)),
    "one word in a template": lambda rng: random_words(
        rng, 20000, 1, "Write a short report about {} for me"
    ),
    "words in a template": lambda rng: random_words(rng, 2000, 4, "Now research this topic: {}"),
    "few words in a template": lambda rng: random_words(rng, 50, 6, "Now research this topic: {}"),
    **{
        f"{length} words of {size}": lambda rng, s=size, n=length: random_words(rng, s, n)
        for size, length in [
            (26, 8),
            (40, 12),
            (50, 5),
            (60, 30),
            (200, 3),
            (200, 8),
            (200, 60),
            (1000, 20),
            (5000, 2),
            (300, 300),
        ]
    },
    **{
        f"a draft of {n} sentences": lambda rng, n=n: alternate(drafts(rng, n), same("Needs work."))
        for n in (2, 3, 5, 20, 200)
    },
    "a draft in few words": lambda rng: alternate(drafts(rng, 8, size=40), same("Needs work.")),
    "a draft without stops": lambda rng: alternate(drafts(rng, 20, end=""), same("Needs work.")),
    "a draft and a polite reviewer": lambda rng: alternate(drafts(rng, 10), assembled_thanks(rng)),
    **{
        f"a word in {n} sentences": lambda rng, n=n: alternate(
            polished(rng, n), same("Needs work.")
        )
        for n in (1, 3, 30)
    },
    **{f"{name} work": lambda rng, turns=turns: iter(turns) for name, turns in WORK.items()},
    **{
        f"{name} work and next": lambda rng, turns=turns: alternate(turns, same("next"))
        for name, turns in WORK.items()
    },
    **{
        f"{name} draft": lambda rng, name=name: alternate(rewritten(name, 5), same("No."))
        for name in WORK
    },
}


NOISE = {
    "ISO time": lambda rng: clock(rng).isoformat(),
    "ISO time in seconds": lambda rng: clock(rng).strftime("%Y-%m-%dT%H:%M:%SZ"),
    "log time": lambda rng: str(clock(rng)),
    "compact time": lambda rng: clock(rng).strftime("%Y%m%d_%H%M%S"),
    "time of day": lambda rng: clock(rng).strftime("%H:%M:%S"),
    "epoch": lambda rng: clock(rng).timestamp(),
    "epoch seconds": lambda rng: int(clock(rng).timestamp()),
    "epoch milliseconds": lambda rng: int(clock(rng).timestamp() * 1e3),
    "epoch nanoseconds": lambda rng: int(clock(rng).timestamp() * 1e9),
    "UUID": lambda rng: str(uuid.UUID(int=rng.getrandbits(128), version=4)),
    "hex": lambda rng: rng.randbytes(16).hex(),
    "short hex": lambda rng: "req-" + rng.randbytes(6).hex(),
    "ULID": lambda rng: "01J" + jumble(rng, "0123456789ABCDEFGHJKMNPQRSTVWXYZ", 23),
    "call id": lambda rng: "call_" + jumble(rng, string.ascii_letters + string.digits, 24),
    "URL-safe token": lambda rng: jumble(rng, string.ascii_letters + string.digits + "-_", 22),
}

STRUCTURED_WORK = {
    "a counter": lambda: ({"n": n} for n in count()),
    "a bare number": lambda: count(),
    "a countdown": lambda: ({"left": 1000 - n} for n in count()),
    "a page with noise": lambda: (
        {"url": f"https://example.com/items?page={n}", "id": str(uuid.uuid4())} for n in count()
    ),
    "an order number": lambda: ({"order": f"A{10_000_000 + n}"} for n in count()),
    "a hex counter": lambda: ({"block": f"{n:08x}"} for n in count()),
    "a day": lambda: ({"day": str(date(2025, 1, 1) + timedelta(n))} for n in count()),
    "a grid": lambda: ({"row": n // 25, "column": n % 25} for n in count()),
    "a converging number": lambda: ({"error": 0.97**n} for n in count()),
    "an ordering": lambda: ({"route": list(route)} for route in permutations("abcdef")),
    "a growing list": lambda: ({"done": list(range(n))} for n in count(1)),
    "a shrinking list": lambda: (vocabulary(random.Random(0), 500)[n:] for n in count()),
    "binary": lambda: (b"\xff\xfe" + n.to_bytes(4) for n in count()),
}
