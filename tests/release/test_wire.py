"""Each version's publisher works with the other's worker, and leaves the same in the broker."""

import asyncio
import contextlib
import json
import re
import secrets
from datetime import UTC, datetime, timedelta

import pytest
from nats import connect
from nats.js.errors import NotFoundError

from fiamme import Bus
from tests.support import eventually

from .comparing import changes
from .versions import PROGRAMS, TODAY

SETTINGS = """
url = "{url}"
namespace = "{namespace}"
timezone = "{timezone}"
day_starts = "{day_starts:%H:%M}"

[subjects."orders.>"]
dedup_window = "1h"
retention = "30d"
"""
MAY_DIFFER = (
    *("ce-time", "started", "time", "opened", "held", "messages"),  # depend on the moment
    *("reason", "traceback"),  # prose
    *("trail", "branch", "Fiamme-Plan", "token"),  # opaque
    *("ledger", "ledger_id", "body.traceparent", "original_traceparent"),  # new in each run
)
LAST_MESSAGES = ("outputs.delayed", "fiamme.incidents.failed", "notice.verdict.")


@pytest.fixture(scope="module")
def converse(nats, tmp_path_factory):
    """Gives what a publisher was told by a worker, and all that the two stored in the broker."""
    now = datetime.now(UTC)
    # No hour and no day turns over in the next quarter of an hour.
    timezone = "UTC" if now.minute < 45 else "Asia/Kolkata"
    day_starts = now + timedelta(hours=12)

    def run(publisher, worker):
        folder, namespace = tmp_path_factory.mktemp("wire"), f"t{secrets.token_hex(6)}"
        (folder / "fiamme.toml").write_text(
            SETTINGS.format(
                url=nats.url, namespace=namespace, timezone=timezone, day_starts=day_starts
            )
        )
        with worker.started("-m", "fiamme", "run", PROGRAMS / "office.py", cwd=folder):
            told = json.loads(publisher.python(PROGRAMS / "client.py", cwd=folder))
            stored = asyncio.run(read_broker(nats.url, namespace))
        return {"told": told, **json.loads(json.dumps(stored).replace(namespace, "NS"))}

    return run


async def read_broker(url, namespace):
    async with await connect(url) as client:
        jetstream = client.jetstream()
        infos = []
        while page := await jetstream.streams_info(offset=len(infos)):  # 256 at a time
            infos += page
        configs = [info.config for info in infos if info.config.name.startswith(namespace)]

        async def complete_messages():
            found = []
            for config in configs:
                state = (await jetstream.stream_info(config.name)).state
                for seq in range(state.first_seq or 1, state.last_seq + 1):
                    with contextlib.suppress(NotFoundError):  # a record that was replaced
                        found.append(await jetstream.get_msg(config.name, seq))
            subjects = " ".join(message.subject for message in found)
            return all(subject in subjects for subject in LAST_MESSAGES) and found

        messages = await eventually(complete_messages)
        streams = {}
        for config in configs:
            consumers = await jetstream.consumers_info(config.name)
            streams[config.name] = {
                "subjects": dict.fromkeys(config.subjects, True),
                "retention": config.max_age,
                "window": config.duplicate_window,
                "consumers": {
                    re.sub("^ledger_.*", "ledger_ID", each.name): each.config.filter_subject
                    for each in consumers
                },
            }
    # The backlog's records depend on the moment at which a worker looked. The clock's is random.
    steady = [m for m in messages if not re.search(r"\.registry\.(backlog|clock)", m.subject)]
    return {"streams": streams, "stored": without_random_ids(steady)}


def without_random_ids(messages):
    """Each subject's first message. A random id is replaced by a name. Fingerprints stay."""
    names, described = {}, {}
    for message in messages:
        headers = dict(message.headers or {})
        subject = headers.get("ce-type")
        if subject and not headers.keys() & {"Fiamme-Key", "Fiamme-Period"}:
            names[headers["ce-id"]] = f"ID({subject})"
        if "traceparent" in headers:
            version, trace, _span, flags = headers["traceparent"].split("-")
            headers["traceparent"] = [version, trace, flags]
        if "Fiamme-Incident" in headers:
            names[headers["Fiamme-Incident"]] = "INCIDENT"
        if "Fiamme-Chain" in headers:
            headers["Fiamme-Chain"] = json.loads(headers["Fiamme-Chain"])
        first_header = next(iter(headers), None)
        body = (message.data or b"").decode("latin-1")
        if not subject or subject.startswith("fiamme.incidents."):
            headers.pop("Nats-Msg-Id", None)
            body = json.loads(message.data) if body.startswith("{") else body
        entry = {"first header": first_header, "headers": headers, "body": body}
        about = f" for {body['subject']}" if message.subject.endswith(".duplicate") else ""
        described.setdefault(message.subject + about, entry)
    text = json.dumps(described)
    for id, name in names.items():
        text = text.replace(id, name)
    return json.loads(text)


@pytest.fixture(scope="module")
def released(converse, release):
    return converse(release, release)


def differences(released, other):
    return changes(released, other, may_differ=MAY_DIFFER)


def test_the_samples_hold_what_the_protocol_page_says(released):
    assert set(released["streams"]) == {
        "NS_default",
        "NS_orders-all-7d48e2d7",
        "NS_control",
        "NS_registry",
    }
    order = released["stored"]["NS.orders-all-7d48e2d7.orders.new"]
    assert order["headers"]["ce-id"] == "b8c51882922304c99c7dc16545c71f43"
    assert released["told"]["stored answer"]["price"] == "Find the price: tea costs 30"


def test_the_releases_publisher_works_with_todays_worker(converse, release, released):
    assert differences(released, converse(release, TODAY)) == []


def test_todays_publisher_works_with_the_releases_worker(converse, release, released):
    assert differences(released, converse(TODAY, release)) == []


def test_a_changed_header_fingerprint_or_name_is_found(converse, release, released, tmp_path):
    edits = [
        ("protocols/fingerprints.py", '"period-key"', '"period and key"'),
        ("protocols/headers.py", "Fiamme-Period-Ends", "Fiamme-Period-End"),
        ("bus/broker/names.py", 'f"ledger_{ledger_id}"', 'f"notices_{ledger_id}"'),
    ]
    changed = release.edited(tmp_path / "changed", edits)
    found = "\n".join(differences(released, converse(changed, changed)))
    assert "tasks.day.headers.ce-id was" in found
    assert "tasks.week.headers.Fiamme-Period-Ends is gone" in found
    assert "consumers.ledger_ID is gone" in found


async def test_a_loop_between_the_two_versions_goes_on_to_the_hop_limit(
    release, nats, namespace, tmp_path
):
    """The loop-breaker's trail passes through both. Neither judges by the other's memory."""
    (tmp_path / "fiamme.toml").write_text(
        f'url = "{nats.url}"\nnamespace = "{namespace}"\n[loops]\nmax_hops = 40\n'
    )

    def serving(version, agent):
        run = ("-m", "fiamme", "run", f"{PROGRAMS / 'office.py'}:{agent}")
        return version.started(*run, "--ledger", f"{agent}.db", cwd=tmp_path)

    with serving(release, "clerk"), serving(TODAY, "runner"):
        async with await connect(nats.url) as client, Bus() as bus:
            notices = await client.subscribe(f"{namespace}.*.fiamme.incidents.*")
            await client.flush()
            session = (await bus.publish("thanks.clerk", "Thank you!")).session
            incident = json.loads((await notices.next_msg(timeout=60)).data)
    assert (incident["kind"], incident["session"]) == ("budget", session)
    assert "40 hops" in incident["reason"]
    assert incident["evidence"]["cycle"] == "Front desk → runner → Front desk"
