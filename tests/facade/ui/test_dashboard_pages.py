import re
from importlib.resources import files

import pytest

from fiamme import Agent, Context
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.queries import PARAMETER, queries
from fiamme.bus.reports import search, traffic
from fiamme.ui import status_poller
from tests.support import eventually

pytestmark = pytest.mark.once_only


def edges_of(overview):
    return {
        (edge["start"]["name"], edge["end"]["name"]): (edge["messages"], edge["stopped"])
        for edge in overview["traffic"]["edges"]
    }


async def test_the_overview_and_the_rules(open_site, ledger, monkeypatch):
    monkeypatch.setattr(status_poller, "EVERY_SECONDS", 0.1)
    auditor = Agent("auditor")

    @auditor.on("invoices.*")
    async def audit(text: str, ctx: Context):
        ctx.publish(f"receipts.{text}", text)

    rule = {"invoices.>": {"dedup_window": "24h"}}
    async with open_site(auditor, ledger=ledger, subjects=rule) as site:
        site.room.bank_is_up = True
        await site.bus.publish("articles.draft", {"title": "Again", "hopeless": True})
        loop = await site.incident("loop")
        slow = await site.bus.publish("articles.draft", {"title": "Long", "slow": True})
        for n in [*range(10), 3, 3]:
            await site.until((await site.bus.publish(f"invoices.{n}", str(n))).session, "done")

        async def finished():
            overview = await site.get("overview")
            edges = edges_of(overview)
            counts = [edges["invoices.*", name][0] for name in ("auditor", "billing")]
            running = [each["session"] for each in overview["running"]]
            duplicates = overview["status"]["duplicates"]["broker"]
            return (counts, running, duplicates) == ([10, 10], [slow.session], 2) and overview

        overview = await eventually(finished)
        edges = edges_of(overview)
        assert [each["id"] for each in overview["incidents"]] == [loop.id]
        assert edges["client", "invoices.*"] == edges["auditor", "receipts.>"] == (10, False)
        cycle = {ends for ends, (_, stopped) in edges.items() if stopped}
        assert cycle == {
            ("articles.draft", "writer"),
            ("writer", "articles.review"),
            ("articles.review", "editor"),
            ("editor", "articles.draft"),
        }
        monkeypatch.setattr(traffic, "NEWEST", 1)  # a night's traffic must not hide the cycle
        assert {e for e, (_, stop) in edges_of(await site.get("overview")).items() if stop} == cycle

        rules = {rule["pattern"]: rule for rule in await site.get("rules")}
        assert rules[None]["stopped"] == {"broker": 0, "inbox": 0}
        assert rules["invoices.>"]["dedup_window"] == 86400
        assert [copy["subject"] for copy in rules["invoices.>"]["latest"]] == ["invoices.3"] * 2

        await site.client.post(f"api/cancel/{loop.id}")
        assert not any(stopped for _, stopped in edges_of(await site.get("overview")).values())
        listed = await site.get("incidents")
        assert (listed["open"], [each["state"] for each in listed["settled"]]) == (
            [],
            ["cancelled"],
        )


async def test_search(open_site, ledger, monkeypatch):
    async with open_site(ledger=ledger) as site:
        site.room.bank_is_up = True
        keys = ["100%", "1000", "a_b", "aXb", "Order!", "order!", "it's é"]
        by_key = {k: (await site.bus.publish("invoices.eu", "x", key=k)).session for k in keys}
        late = (await site.bus.publish("articles.draft", {"title": "Late"})).session
        doubt = await site.incident("in_doubt")
        await eventually(lambda: len(site.room.invoices) == len(keys))

        async def find(text):
            found, page = [], {}
            while True:
                answer = await site.get("sessions", q=text, **page)
                found += [each["session"] for each in answer["sessions"]]
                if answer["before"] is None:
                    return list(dict.fromkeys(found))
                page = {"before": answer["before"]}

        async def check():
            for key, session in by_key.items():
                assert await find(key) == [session]
            assert set(await find("100")) == {by_key["100%"], by_key["1000"]}
            assert await find("articles.rev") == await find("*.ready") == [late]
            assert await find(late[:8].upper()) == await find(late) == [late]
            assert await find(doubt.id) == await find(doubt.messages[0].id[:12]) == [late]
            assert set(await find("invoices.>")) == set(by_key.values())
            assert await find("invoices.*.*") == []
            assert set(await find("")) == {late, *by_key.values()}

        await check()
        [summary] = (await site.get("sessions", q=late))["sessions"]
        assert (summary["state"], summary["messages"]) == ("held", 3)
        assert (summary["subject"], summary["preview"]) == ("articles.draft", '{"title":"Late"}')
        # A large ledger is searched in pieces, and nothing may fall between them.
        for name, value in {
            "SCAN_SECONDS": 0,
            "SCAN_NUMBERS": 5,
            "SCAN_MATCHES": 3,
            "PAGE": 2,
        }.items():
            monkeypatch.setattr(search, name, value)
        await check()


async def test_a_search_finds_what_a_handler_published_and_nobody_has_received(open_site):
    clerk = Agent("clerk")

    @clerk.on("orders")
    async def confirm(_, ctx: Context):
        ctx.publish("ship", key="parcel-77")
        ctx.publish("remind", key="reminder-77", delay="1h")

    async def subjects(text):
        return [each["subject"] for each in (await site.get("unreceived", q=text))["messages"]]

    async with open_site(clerk) as site:
        await site.bus.request("orders", key="order-77")
        found = [await subjects(text) for text in ("parcel-77", "reminder-77", "order-77")]
    assert found == [["ship"], ["remind"], []]


async def test_pages_answer_while_the_broker_is_down(open_site, own_nats):
    async with open_site(url=own_nats.url) as site:
        await site.bus.publish("invoices.eu", "42")
        incident = await site.incident("failed")
        own_nats.kill()

        async def problems():
            return (await site.get("overview"))["status"]["problems"]

        assert "broker is out of reach" in (await eventually(problems))[-1]
        assert (await site.get(f"incidents/{incident.id[:12]}"))["held"] == 1
        own_nats.start()


async def test_no_query_reads_the_whole_inbox_of_sqlite(tmp_path):
    modules = ("dashboard", "rule_counts", "search", "traffic")
    text = "".join(files("fiamme.bus.reports").joinpath(f"{m}.sql").read_text() for m in modules)
    ledger = Ledger(str(tmp_path / "ledger.db"), "fiamme")
    await ledger.open()

    def scans(tx):
        for name in re.findall(r"-- name: (\w+)", text):
            sql = queries()[name].sql
            explain = f"EXPLAIN QUERY PLAN WITH batch AS (SELECT :limit AS session, 1 AS id) {sql}"
            plan = tx.database.run_sql(explain, dict.fromkeys(PARAMETER.findall(explain), 1))
            if any(re.match(r"SCAN (TABLE )?(fiamme__inbox|i)\b", step[-1]) for step in plan):
                yield name

    try:
        # That one reads from the end, up to its limit.
        assert await ledger.read(lambda tx: list(scans(tx))) == ["newest_finished"]
    finally:
        await ledger.close()
