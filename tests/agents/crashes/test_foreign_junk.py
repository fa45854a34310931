"""Whatever another client puts on the stream is handled or held, and the work behind it goes on."""

import json
import socket

from fiamme import Agent
from fiamme.client import core_of
from tests.chaos.site import RESULTS, record

NESTED = b"[" * 100_000
ID = b"0123456789abcdef" * 2


def block(*lines):
    return b"\r\n".join([b"NATS/1.0", *lines, b"", b""])


def envelope(chain, *lines):
    ids = b"ce-id: " + ID, b"ce-correlationid: " + ID
    rest = b"ce-type: in.a", b"ce-time: 2030-01-01T00:00:00Z", b"Fiamme-Chain: " + chain
    return block(*ids, *rest, *lines)


# With a sound body, each of these is a task. Subject, then header block.
ODD_WRAPPINGS = [
    (b"a", b""),
    (b"a", block(b"Status: ok")),
    (b"a", block(b"Status: 404", b"Description: No Messages")),
    (b"a", b"NATS/1.0 503\r\n\r\n"),
    (b"a", b"no header block at all"),
    (b"a", block(b"no colon", b": no name", b"\xff\xfe: \xff\x00")),
    (b"a", block(b"Nats-Msg-Id: \xff\x00", b"Fiamme-Key: %00%ff", b"Fiamme-Intent: %00\xff")),
    (b"a", block(b"ce-id: %00", b"ce-source: %00%ff", b"ce-time: never", b"traceparent: 00-x")),
    (b"a", block(b"X-Large: " + b"\x01" * 60_000)),
    (b"a", envelope(b"{garbled")),
    (b"a", envelope(NESTED[:50_000])),
    (b"a", envelope(b'{"v":1,"started":1e9,"hop":-1}')),
    (b"a", envelope(b'{"v":1,"started":1e9,"hop":99999999999999999999999}')),
    (b"\xff\xfe", b""),
    (b"nul\x00", b""),
    (b"*", b""),
    (b"x" * 3500, b""),
]
BAD_BODIES = [b"", b"\xff\xfe", b'{"n": "\xff"}', b"\x00", NESTED, b'{"x":' + NESTED, b'{"n": NaN}']


def send_raw(port, messages):
    """nats-py would refuse some of these. Returns once the broker has stored them all."""
    with socket.create_connection(("127.0.0.1", port), 30) as link, link.makefile("rb") as replies:
        replies.readline()
        link.sendall(
            b'CONNECT {"verbose":false,"pedantic":false,"headers":true}\r\nSUB stored 1\r\n'
        )
        for subject, headers, body in messages:
            verb, sizes = (b"HPUB", b"%d " % len(headers)) if headers else (b"PUB", b"")
            content = headers + body
            link.sendall(b"%b %b stored %b%d\r\n" % (verb, subject, sizes, len(content)))
            link.sendall(content + b"\r\n")
            while (line := replies.readline()).startswith((b"PING", b"INFO")):
                pass
            assert line.startswith(b"MSG"), (line, subject, headers)
            assert "error" not in json.loads(replies.readline())


def reader(world):
    agent = Agent("reader", schema=RESULTS)

    @agent.on("in.>")
    async def read(task: dict, ctx):
        record(ctx, "reader", task["n"])
        ctx.publish("out", task)  # the junk must not spoil its children either

    @agent.on("out")
    async def read_child(task: dict, ctx):
        record(ctx, "child", task["n"])

    return agent


async def test_junk_stops_nothing(nats, site):
    names = core_of(site.bus).broker.names
    prefix = names.subject("default", "in.").encode()
    odd = [(prefix + s, h, b'{"n": %d}' % n) for n, (s, h) in enumerate(ODD_WRAPPINGS)]
    bad = [(prefix + b"a", b"", body) for body in BAD_BODIES]
    control = [
        (f"{names.internal}notice.{kind}.x".encode(), b"", body)
        for kind in ("verdict", "duplicate", "unheard-of")
        for body in (b"{}", *BAD_BODIES)
    ]
    worker = await site.start(reader).ready()

    send_raw(nats.port, control + bad + odd)
    await site.bus.publish("in.a", {"n": len(odd)})
    await site.settled()

    assert worker.status is None, worker.log
    incidents = await site.bus.incidents()
    assert {incident.kind for incident in incidents} == {"invalid"}, incidents
    assert sum(incident.held for incident in incidents) == len(bad)
    assert site.results() == [(a, n) for a in ("child", "reader") for n in range(len(odd) + 1)]
    assert "lost the broker" not in worker.log
