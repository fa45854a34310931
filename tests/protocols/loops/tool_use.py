# ruff: noqa: E501
"""Endless streams like those of coding, browser and chat agents, written for these tests."""

import json
import random
from itertools import count, cycle, product

from .payloads import alternate, drafts, same, vocabulary
from .small_talk import THANKS, lines

THOUGHTS = lines("""
    That did not show what I was looking for yet, so I will go on with the next step and then check the result again.
    I need to see more before I can decide on anything. Let me carry on in the same way and look closely at the output.
    The last step went through as expected. Now I will do the next one, and keep an eye on anything that looks unusual.
""")
RETRIES = lines("""
    Let me try that again.
    Perhaps it was a passing glitch, so I will repeat the call.
    One more go, since the service may have recovered.
    I apologise for the trouble. Retrying now.
    That is unexpected; a second look should settle it.
    Running it afresh might clear whatever went stale.
    The request seems right to me, so here it is once more.
    Maybe the network dropped. Sending it anew.
    I still need this data before anything else can happen.
    Hmm, odd. Giving it another shot.
    Patience usually helps with flaky servers.
    Nothing else comes to mind except asking again.
    Surely this time we will get through.
    Back to the same endpoint, hoping for better luck.
    Let us see whether things have improved meanwhile.
    A further attempt costs little.
""")
REQUESTS = lines("""
    Please fetch the sales report for me.
    Could you get me that report on sales?
    Try to download the sales report once more.
    I would like the report with the sales figures, please.
    Go and retrieve our sales report again.
    Pull up the report about sales, if you can.
    Have another go at loading the sales report.
    We still need the sales report, so request it anew.
    Kindly bring me the latest report of sales.
    Open the sales report one more time.
    Ask the server for the report covering sales.
    See whether the sales report is reachable now.
    Get hold of that sales report somehow.
    Once again, obtain the report for the sales team.
    Look up the sales report and send it over.
""")
SHELL = lines("""
    mkdir -p build/{0}
    touch src/{0}.py
    git add src/{0}.py
    chmod +x bin/{0}
    cp conf/{0}.yml /etc/app/
    git tag {0}
    sudo systemctl restart {0}
""")


def shell_commands(rng):
    return (rng.choice(SHELL).format(word) for word in cycle(vocabulary(rng, 500)))


def explained(rng, actions):
    return (f"{rng.choice(THOUGHTS)}\n{action}" for action in actions)


def as_calls(commands):
    return (
        {"type": "tool_call", "name": "bash", "arguments": {"command": command, "timeout": 60}}
        for command in commands
    )


def code_line(rng, words):
    return "    {} = {}({}, {})".format(*rng.sample(words, 4))


def windows(rows, head, size, step):
    for start in range(0, len(rows) - size, step):
        yield "\n".join([head.format(start), *rows[start : start + size]])


def file_pages(rng):
    words = vocabulary(rng, 400)
    rows = [f"{n}:{code_line(rng, words)}" for n in range(9000)]
    return windows(rows, "[File: /repo/app/errors.py]\n({} more lines above)", 60, 58)


def page_scrolls(rng):
    words = vocabulary(rng, 900)
    rows = [f"[{n}] link '{' '.join(rng.sample(words, 3))}'" for n in range(2000)]
    menu = "\n".join(f"[m{n}] menuitem '{word}'" for n, word in enumerate(words[:40]))
    return windows(rows, f"Tab 0: Shop\n{menu}\nScrolled {{}}", 40, 10)


def form_filling(rng):
    words = vocabulary(rng, 900)
    fields = dict.fromkeys(words[:110], "")
    for n, name in enumerate(fields):
        fields[name] = rng.choice(words)
        yield f"{rng.choice(THOUGHTS)}\ntype [{n}] [{fields[name]}]"
        yield "\n".join(f"textbox '{key}' value: '{value}'" for key, value in fields.items())


def edited_files(rng):
    """The whole file each time, with one line changed."""
    words = vocabulary(rng, 400)
    rows = [code_line(rng, words) for _ in range(60)]
    while True:
        at = rng.randrange(len(rows))
        old, rows[at] = rows[at], code_line(rng, words)
        yield at, old, rows


def failing_run(rng):
    return (
        "FAILED tests/test_models.py::test_load - AssertionError: assert None\n"
        f"1 failed, 20 passed in {rng.uniform(0.2, 0.9):.2f}s"
    )


def edit_and_test(rng, *, view=False, thought=""):
    for at, old, rows in edited_files(rng):
        edit = {"command": "str_replace", "path": "/repo/app.py", "old": old, "new": rows[at]}
        yield f"{thought}\nedit({json.dumps(edit)})"
        yield "The file has been edited."
        if view:
            yield "cat /repo/app.py"
            yield "\n".join(rows)
        yield f"{thought}\npython -m pytest tests -q"
        yield failing_run(rng)


TOOL_WORK = {
    "commands with no output": lambda rng: alternate(shell_commands(rng), same("")),
    "commands as calls": lambda rng: alternate(
        as_calls(shell_commands(rng)), same({"exit_code": 0, "stdout": "", "stderr": ""})
    ),
    "explained commands": lambda rng: alternate(
        explained(rng, shell_commands(rng)),
        same("Your command ran successfully and did not produce any output."),
    ),
    "ten commands on ten files": lambda rng: alternate(
        map(" ".join, product(vocabulary(rng, 10), vocabulary(rng, 10))), same("")
    ),
    "addresses that are all missing": lambda rng: alternate(
        (f"curl -s http://shop.test/{word}" for word in vocabulary(rng, 200)),
        same("Error: 404 Not Found"),
    ),
    "edit and test": edit_and_test,
    "edit, view and test": lambda rng: edit_and_test(rng, view=True),
    "explained edit and test": lambda rng: edit_and_test(rng, thought=THOUGHTS[0]),
    "edit and test, with new reasons": lambda rng: (
        f"{next(drafts(rng, 2))}\n{text}" if text.startswith("\nedit") else text
        for text in edit_and_test(rng)
    ),
    "a template about errors": lambda rng: alternate(
        (f"Classify this error. {THOUGHTS[0]} It is {word}." for word in vocabulary(rng, 200)),
        same("Saved."),
    ),
    "a whole file for each test": lambda rng: alternate(
        ("\n".join(rows) for _, _, rows in edited_files(rng)), (failing_run(rng) for _ in count())
    ),
    "one edit for each test": lambda rng: alternate(
        (f"sed -i '{at}c{rows[at]}' app.py && pytest -q" for at, _, rows in edited_files(rng)),
        (failing_run(rng) for _ in count()),
    ),
    "scrolling a file": lambda rng: alternate(same("scroll_down"), file_pages(rng)),
    "scrolling a file, explained": lambda rng: alternate(
        same(f"{THOUGHTS[0]}\nscroll_down"), file_pages(rng)
    ),
    "scrolling a page": lambda rng: alternate(same("scroll [down]"), page_scrolls(rng)),
    "scrolling a page, explained": lambda rng: alternate(
        explained(rng, same("scroll [down]")), page_scrolls(rng)
    ),
    "filling in a form": form_filling,
    "clicks on a page that stays the same": lambda rng: alternate(
        explained(rng, (f"click [{n}]" for n in count())), same(next(page_scrolls(rng)))
    ),
    "watching a job advance": lambda rng: alternate(
        same("tail -1 train.log"), (f"epoch {n}: loss {0.98**n:.4f}" for n in count())
    ),
    "a long template": lambda rng: alternate(
        (f"{' '.join(THOUGHTS)} The customer is {word}." for word in vocabulary(rng, 200)),
        same("Saved."),
    ),
    "a page beside a sentence": lambda rng: (
        {"text": "Please fetch the next page of failed payments.", "page": n} for n in count()
    ),
    "a page in a chat envelope": lambda rng: (
        {"message_id": 7000 + n, "text": f"Please fetch page {n}."} for n in count()
    ),
    "ids of things to work on": lambda rng: alternate(
        ({"action": "archive", "message_id": n} for n in count()), same({"ok": True})
    ),
    "orders beside a sentence": lambda rng: alternate(
        ({"text": "Please ship this order.", "order_id": n} for n in count()), same("Done!")
    ),
}

ENVELOPES = {
    "a Slack event": lambda n, text: {"event_id": f"Ev0{n * 7919**3:X}", "event": {"text": text}},
    "Discord's gateway": lambda n, text: {"op": 0, "s": n, "d": {"content": text}},
    "Direct Line": lambda n, text: {"id": f"8kQ2mZpL0aB-eu|{n:07}", "text": text},
    "a queue's count": lambda n, text: {"Body": text, "ApproximateReceiveCount": str(n)},
    "a prefix": lambda n, text: f"[msg {n}] {text}",
    "message id": lambda n, text: {"message_id": 4100 + n, "chat": {"id": 77}, "text": text},
    "nested": lambda n, text: {"update_id": 900 + n, "message": {"id": n, "text": text}},
    "string id": lambda n, text: {"id": f"msg_{n}", "author": "bot", "content": text},
    "snowflake": lambda n, text: {"id": str(1187654321098765432 + 4096 * n), "content": text},
    "camel case": lambda n, text: {"messageId": f"m-{n}", "sequenceNumber": n, "body": text},
    "a name's last word": lambda n, text: {"deliveryAttempt": n, "smsMessageId": n, "body": text},
    "sequence": lambda n, text: {"seq": n, "channel": "C024", "text": text},
    "attempt": lambda n, text: {"text": text, "meta": {"attempt": n, "max_attempts": 99}},
    "in the text": lambda n, text: f"{text} (attempt {n})",
}


def enveloped(wrap, texts=tuple(THANKS["english"][:4])):
    return (wrap(n, text) for n, text in enumerate(cycle(texts)))


FAILURE = "Error: connection refused by reports.test"
RETRYING = {
    "a command": lambda rng: alternate(
        (f"{words}\ncurl http://reports.test/sales" for words in cycle(RETRIES)), same(FAILURE)
    ),
    "a call": lambda rng: alternate(
        ({"thought": words, "tool": "fetch", "args": {"id": "sales"}} for words in cycle(RETRIES)),
        same({"ok": False, "error": "upstream said no", "code": 503}),
    ),
    "two sentences": lambda rng: alternate(
        (f"{' '.join(rng.sample(RETRIES, 2))} I run `pip install sales`." for _ in count()),
        (f"{FAILURE} after {rng.randint(900, 3000)} ms" for _ in count()),
    ),
    "an error that quotes the try": lambda rng: (
        text
        for n in count()
        for text in (
            f"{rng.choice(THOUGHTS)}\nedit 40:41\nif total > {n}\nend_of_edit",
            f"SyntaxError: expected ':'\n{next(file_pages(random.Random(0)))}\nif total > {n}",
        )
    ),
    "prose alone": lambda rng: alternate(cycle(REQUESTS), same(FAILURE)),
}

BRAINSTORM = lines("""
    Let's plan the spring fair! I think the school garden would make a lovely setting.
    Great idea! The garden has shade, and we could put the stalls along the old brick wall.
    Perfect! The older pupils could run a seed swap, and parents might bring cuttings from home.
    Love it! We should also ask the beekeeper from the allotments to show an empty hive.
    Yes! Food matters too, so the kitchen could bake flatbread in the outdoor oven.
    Wonderful! I will check allergies with the office and print labels for every tray.
    Excellent! For music, the brass band needs a level floor, which rules out the lawn.
    Good catch! The tennis court is flat, and its fence can hold bunting and lights.
    Brilliant! If it rains, we move everything into the gym and cancel the pony rides.
    Agreed! The caretaker has mats to protect the floor, but he wants a week of notice.
    Noted! Money is the next thing: tokens at the gate would keep cash off the stalls.
    Smart! Wooden discs from the workshop would do, and children can paint them beforehand.
    Lovely! Whatever we raise should go towards the pond, which has leaked since autumn.
    Absolutely! A drawing of the finished pond near the entrance will encourage donations.
    Right! Neighbours complained about parking last year, so let's borrow the church yard.
    Good thinking! Two volunteers in bright vests can guide cars and walk families across.
    Super! I'll write to the vicar tonight and draft a rota for the volunteers.
    Thanks! Meanwhile I will design the poster and send it to the library and the bakery.
""")
