"""docs/protocol.md against the product, and against the Node example's own implementation."""

import json
import random
import re
from pathlib import Path

import msgspec
import nats as nats_py

from fiamme import Agent, Incident, Reject
from fiamme.protocols.codec.canonical import canonical
from fiamme.protocols.settings.rules import Rule
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.envelope import Chain, Envelope
from fiamme.protocols.wire.fingerprints import fingerprint, of_content
from fiamme.protocols.wire.notices import Answer, DuplicateNotice
from fiamme.protocols.wire.verdicts import Verdict

from .node import evaluate

PAGE = (Path(__file__).parents[2] / "docs/protocol.md").read_text(encoding="utf-8")
IMPORT = 'const node = await import("./fingerprints.js");'


def table(heading):
    """The columns of the table that starts with `heading`."""
    lines = PAGE.split(f"\n{heading}\n")[1].split("\n\n")[0].splitlines()[1:]
    rows = [[cell.strip().strip("`") for cell in line.split("|")[1:-1]] for line in lines]
    return [list(column) for column in zip(*rows, strict=True)]


PARTS, OF_PARTS = table("| Parts | Fingerprint |")
*CONTENT, OF_CONTENT = table("| Media type | Body | Intent | Fingerprint |")
CONTENT = list(zip(*CONTENT, strict=True))
PATTERNS, CLASSES = table("| Pattern | Class |")


def test_the_product_gives_the_vectors():
    assert [fingerprint(*json.loads(parts)) for parts in PARTS] == OF_PARTS
    assert [of_content("orders.new", b.encode(), t, i) for t, b, i in CONTENT] == OF_CONTENT
    assert [Rule(pattern=pattern).name for pattern in PATTERNS] == CLASSES


async def test_node_gives_the_vectors(node_folder):
    script = """return [
        given.parts.map((parts) => node.fingerprint(...JSON.parse(parts))),
        given.content.map(([t, b, i]) => node.ofContent("orders.new", Buffer.from(b), t, i)),
        given.patterns.map((pattern) => node.className({ pattern })),
    ];"""
    given = {"parts": PARTS, "content": CONTENT, "patterns": PATTERNS}
    assert await evaluate(node_folder, IMPORT + script, given) == [OF_PARTS, OF_CONTENT, CLASSES]


def random_json(rng, depth=0):
    def text():
        pieces = ["a", "é", "🔥", "\uffff", "\\n", "\\u001F", "\\/", '\\"', "\\\\", "\x7f", ",]"]
        return '"' + "".join(rng.choices(pieces, k=rng.randrange(3))) + '"'

    def several(make):
        return " , ".join(make() for _ in range(rng.randrange(4)))

    match rng.randrange(5 if depth < 3 else 3):
        case 0:
            whole = rng.choice(["0", "-0", "7", "-120", "9007199254740993", "1" * 30])
            fraction = rng.choice(["", "", ".0", ".050", "." + "3" * 30])
            return whole + fraction + rng.choice(["", "", "e0", "E+3", "e-25", "e400", "e-401"])
        case 1:
            return text()
        case 2:
            return rng.choice(["true", "false", "null"])
        case 3:
            return "[" + several(lambda: random_json(rng, depth + 1)) + "]"
        case _:
            return "{" + several(lambda: f"{text()}: {random_json(rng, depth + 1)}") + "}"


async def test_node_and_the_product_agree_on_canonical_bodies(node_folder):
    rng = random.Random(1)
    edges = [
        '"\\ud800"',
        '["\\ud83d\\udd25"]',
        "\ufeff{}",
        "NaN",
        "01",
        " ",
        "1" * 4300,
        "1" * 4301,
    ]
    nested = ["[ " * depth + "]" * depth for depth in (100, 101)]
    bodies = [text.encode() for text in [*edges, *nested, *(random_json(rng) for _ in range(2000))]]
    bodies.append(b'["\xff" ]')
    script = 'return given.map((hex) => node.canonical(Buffer.from(hex, "hex")).toString("hex"));'
    theirs = await evaluate(node_folder, IMPORT + script, [body.hex() for body in bodies])
    for body, their_form in zip(bodies, theirs, strict=True):
        assert canonical(body, None) == bytes.fromhex(their_form), body


def test_the_page_names_every_header_and_field():
    optional = {f.name: "x" for f in msgspec.structs.fields(Envelope) if not f.required}
    optional["period_ends"] = optional["due"] = 1.0
    chain = Chain(v=1, started=1.0)
    envelope = Envelope(id="x", session="x", subject="x", time=1.0, chain=chain, **optional)
    blocks = [headers.render(envelope), Answer("held", b"", "x", "x", "x", True).headers("x")]
    names = {name for block in blocks for name in headers.split(block)}
    for struct in (Chain, DuplicateNotice, Verdict, Incident):
        names |= set(struct.__struct_fields__)
    assert names - set(re.findall(r"`([\w-]+)`", PAGE.lower())) == set()


async def test_a_plain_client_finds_the_rules_and_hears_of_incidents(open_bus, nats, namespace):
    agent = Agent("clerk")

    @agent.on("orders.new")
    async def refuse(order, ctx):
        raise Reject("closed today")

    async with (
        open_bus(subjects={"orders.>": {"dedup_window": "30s"}}) as bus,
        bus.running(agent),
        await nats_py.connect(nats.url) as client,
    ):
        jetstream = client.jetstream()
        registry = f"{namespace}_registry", f"_fiamme.{namespace}.registry.rules"
        rules = (await jetstream.get_last_msg(*registry)).data
        incidents = await client.subscribe(f"{namespace}.*.fiamme.incidents.*")
        answers = await client.subscribe(f"_fiamme.{namespace}.answer.t-1")
        fields = {"Fiamme-Reply": "t-1", "Fiamme-Key": "A-17"}
        await jetstream.publish(f"{namespace}.default.orders.new", b"{}", headers=fields)
        answer, incident = (
            await answers.next_msg(30),
            json.loads((await incidents.next_msg(30)).data),
        )

    shown = PAGE.split("```json")[1].split("```")[0]
    assert json.loads(rules) == json.loads(shown)
    assert answer.headers["Fiamme-Status"] == "held"
    assert answer.headers["Fiamme-Incident"] == incident["id"]
    assert incident["session"] == OF_PARTS[PARTS.index('["key", "orders.new", "A-17"]')]
