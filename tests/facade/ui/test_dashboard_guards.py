import asyncio
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import httpx
import pytest

from fiamme import Bus
from fiamme.protocols.errors import UsageError
from fiamme.ui.api import STATIC
from fiamme.ui.server import dashboard
from tests.support import free_port

from .conftest import client_of
from .newsroom import Newsroom

pytestmark = pytest.mark.once_only

PAGES = ["pulse", "overview", "incidents", "sessions", "rules"]
FIAMME = [sys.executable, "-c", "from fiamme.cli.main import main; main()"]


async def test_only_the_token_on_this_host_from_this_page_is_answered(open_site):
    async with open_site() as site:
        await site.bus.publish("invoices.eu", "42")
        cancel = f"api/cancel/{(await site.incident('failed')).id}"
        client, (_, token) = site.client, site.address.split("?token=")
        port = urlsplit(site.address).port

        async def statuses(**headers):
            answers = [await client.get(f"api/{page}", headers=headers) for page in PAGES]
            answers += [await client.get("", headers=headers)]
            answers += [await client.post(cancel, headers=headers)]
            return {answer.status_code for answer in answers}

        for wrong in (
            "",
            "Bearer",
            f"Bearer {token[:-1]}",
            f"Bearer {token}x",
            "Bearer é".encode(),
        ):
            assert await statuses(Authorization=wrong) == {401}
        for host in ("other.test", f"localhost.other.test:{port}", "127.0.0.1.test", "a@localhost"):
            assert await statuses(Host=host) == {403}
        for origin in ("http://other.test", "null", f"http://127.0.0.1:{port + 1}"):
            assert await statuses(Origin=origin) == {403}
        by_address = await client.post(f"{cancel}?token={token}", headers={"Authorization": ""})
        assert by_address.status_code == 401
        assert len(await site.bus.incidents()) == 1

        page = await client.get(site.address, headers={"Authorization": ""})
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert page.headers["referrer-policy"] == "no-referrer"
        assert await statuses(Host="localhost:9", Origin="http://localhost:9") == {200}  # a tunnel
        assert await site.bus.incidents() == []


async def test_no_get_changes_the_ledger(open_site, nats, namespace, tmp_path):
    async with open_site() as site:
        session = (await site.bus.publish("invoices.eu", "42")).session
        id = (await site.incident("failed")).id

    def dump():
        with closing(sqlite3.connect(tmp_path / "ledger.db")) as database:
            return list(database.iterdump())

    async with (
        Bus(nats.url, ledger=tmp_path / "ledger.db", config={"namespace": namespace}) as bus,
        dashboard(bus) as address,
        client_of(address) as client,
    ):
        before = dump()
        for path in (*PAGES, f"sessions/{session}", f"incidents/{id}", "sessions?q=invoices"):
            assert (await client.get(f"api/{path}")).status_code == 200
        for path in (f"resume/{id}", f"cancel/{id}", f"cancel/{session}"):
            assert (await client.get(f"api/{path}")).status_code == 405
        assert dump() == before
        await client.post(f"api/cancel/{id}")
        assert dump() != before


async def test_bad_requests_get_one_line(open_site):
    async with open_site() as site:
        get, post = site.client.get, site.client.post
        for answer, status, words in [
            (await get("api/sessions/xyz"), 400, "is not an id"),
            (await get("api/sessions/abcdef"), 400, "no session abcdef"),
            (await get("api/incidents/abcdef"), 400, "no incident abcdef"),
            (await get("api/incidents?page=-1"), 400, "whole number"),
            (await get(f"api/sessions?before={10**30}"), 400, "whole number"),
            (await get("api/sessions?q=a%00b"), 400, "search for text"),
            (await post("api/cancel/abcdef"), 400, "no incident or session"),
            (await post("api/resume/abcdef", json={"happened": "yes"}), 400, "cannot be read"),
            (await post("api/resume/abcdef", content=b" " * 70_000), 413, "over the limit"),
            (await get("static/..%2Fapi.py"), 404, "Not Found"),
        ]:
            assert (answer.status_code, words in answer.text) == (status, True), answer.text
            assert "\n" not in answer.text
        with pytest.raises(UsageError, match="choose another with --port"):
            async with dashboard(site.bus, urlsplit(site.address).port):
                pass


def test_the_page_names_no_other_host_and_parses_no_markup():
    for path in STATIC.iterdir():
        text = path.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"https?://|innerHTML|outerHTML|insertAdjacentHTML", text), path.name


async def test_the_command_prints_its_address_and_stops_on_a_signal(nats, namespace, tmp_path):
    (tmp_path / "fiamme.toml").write_text(f'namespace = "{namespace}"')
    async with Bus(nats.url) as bus:
        await bus.serve(*Newsroom().agents, until_idle=True)
    port = free_port()
    arguments = ["ui", "--no-open", "--port", str(port), "--url", nats.url]
    process = await asyncio.create_subprocess_exec(
        *FIAMME, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        address = (await process.stdout.readline()).decode().split()[-1]
        assert address.startswith(f"http://127.0.0.1:{port}/?token=")
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            assert "<title>Fiamme</title>" in (await client.get(address)).text
    finally:
        process.send_signal(signal.SIGINT)
        _, errors = await process.communicate()
    assert process.returncode == 0
    assert b"Traceback" not in errors and address.split("=")[1].encode() not in errors
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize("arguments", [["ui"], ["demo", "--ui"]])
def test_without_the_extra_the_command_says_how_to_get_it(tmp_path, arguments):
    script = f"import sys; sys.modules['starlette'] = None; {FIAMME[2]}"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("\n") == 1 and "`ui` extra" in done.stderr
    assert not (tmp_path / ".fiamme").exists()
