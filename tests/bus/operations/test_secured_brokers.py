"""Logging in, TLS, least permissions and namespaces, each against a real server."""

import logging
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import trustme

from fiamme import Agent, Bus, FiammeError
from fiamme.bus.reports.backlog import backlogs
from fiamme.client import core_of
from tests.support import NatsServer, OtlpReceiver, eventually

from .commands import doctor, doctor_text, ledger_command
from .identities import Key, creds, operator_config

SECRET, WRONG = "right-s3cret", "wrong-s3cret"
DOCS = Path(__file__).parents[3] / "docs" / "operations.md"
REFUSED = "refused the credentials"


@pytest.fixture
def server(nats_binary, tmp_path):
    return lambda config: NatsServer(tmp_path / "nats", binary=nats_binary, config=config)


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert "s3cret" not in "".join(record.getMessage() for record in caplog.get_records("call"))


def echo(name="echo"):
    agent = Agent(name)

    @agent.on("ping")
    async def ping(task: dict, ctx):
        return {"by": name, **task}

    return agent


async def works(url, **broker):
    async with Bus(url, config={"broker": broker}) as bus, bus.running(echo()):
        assert await bus.request("ping", {"n": 1}) == {"by": "echo", "n": 1}
        assert "s3cret" not in repr(
            [bus, core_of(bus).project, core_of(bus).project.settings.broker]
        )


async def fails(reason, url, **broker):
    with pytest.raises(FiammeError, match=reason) as failure:
        async with Bus(url, config={"broker": broker}):
            pass
    assert "s3cret" not in "".join(traceback.format_exception(failure.value))
    return str(failure.value)


def with_login(url, login):
    return url.replace("//", f"//{login}@")


def file(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


async def test_token(server):
    with server(f'authorization {{ token: "{SECRET}" }}') as nats:
        await works(nats.url, token=SECRET)
        await works(with_login(nats.url, SECRET))
        await fails(REFUSED, nats.url)
        await fails(REFUSED, nats.url, token=WRONG)
        await fails(REFUSED, with_login(nats.url, WRONG))


async def test_user_and_password(server):
    with server(f'authorization {{ user: me, password: "{SECRET}@/:" }}') as nats:
        await works(nats.url, user="me", password=f"{SECRET}@/:")
        await works(with_login(nats.url, f"me:{SECRET}%40%2F%3A"))
        await fails(REFUSED, nats.url, user="me", password=WRONG)
        await fails(REFUSED, with_login(nats.url, f"me:{WRONG}"))


async def test_nkey(server):
    user = Key("user")
    with server(f"authorization {{ users: [{{ nkey: {user.public} }}] }}") as nats:
        await works(nats.url, nkey_file=file("a.nk", f"{user.seed}\n"))
        await works(nats.url, nkey_file=file("b.nk", f"{user.seed}\r\n{user.public}", "utf-16"))
        await fails(REFUSED, nats.url, nkey_file=file("c.nk", Key("user").seed))
        await fails("holds no user's seed", nats.url, nkey_file=file("d.nk", user.public))
        assert user.seed not in await fails("cannot read", nats.url, nkey_file=user.seed)


async def test_creds_file(server):
    account, user = Key("account"), Key("user")
    text = creds(account, user)
    with server(operator_config(account)) as nats:
        await works(nats.url, creds_file=file("a", text))
        await works(nats.url, creds_file=file("b", text.replace("\n", "\r\n"), "utf-8-sig"))
        await fails(REFUSED, nats.url, creds_file=file("c", creds(Key("account"), user)))
        await fails("holds no JWT", nats.url, creds_file=file("d", user.seed))
        await fails("holds no user's seed", nats.url, creds_file=file("e", text[:-60]))


async def test_tls_with_a_private_authority_and_client_certificates(server, nats, tmp_path):
    ours, strange = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path("ca.pem")
    for name, authority in (("server", ours), ("client", ours), ("stranger", strange)):
        issued = authority.issue_cert("127.0.0.1" if name == "server" else name)
        issued.cert_chain_pems[0].write_to_path(f"{name}.pem")
        issued.private_key_pem.write_to_path(f"{name}.key")
    config = f"""tls {{
        cert_file: "{tmp_path}/server.pem", key_file: "{tmp_path}/server.key"
        ca_file: "{tmp_path}/ca.pem", verify: true, timeout: 10
    }}"""

    def shown(name):
        return {"tls_ca": "ca.pem", "tls_cert": f"{name}.pem", "tls_key": f"{name}.key"}

    with server(config) as secured:
        url = secured.url.replace("nats:", "tls:")
        await works(url, **shown("client"))
        await fails("is not trusted.*set .broker. tls_ca", url)
        await fails("made out to", url.replace("127.0.0.1", "localhost"), **shown("client"))
        await fails("client certificate", url, tls_ca="ca.pem")
        await fails("client certificate", url, **shown("stranger"))
        await fails("matching PEM", url, **shown("client") | {"tls_key": "stranger.key"})
    await fails("offers no TLS", nats.url.replace("nats:", "tls:"))
    await fails("offers no TLS", nats.url, tls_ca="ca.pem")


def documented_permissions():
    [lists] = re.findall(r"```conf\n(.*?)```", DOCS.read_text(), re.DOTALL)
    return f"""{lists}
        authorization {{ users: [
          {{ user: agent, password: "{SECRET}", permissions: $AGENT }}
          {{ user: publisher, password: "{SECRET}", permissions: $PUBLISHER }}
        ] }}"""


async def test_the_documented_permissions_are_enough(server):
    rules = {"subjects": {"ping": {"dedup_window": "1m"}, "gone": {"dedup_window": "1m"}}}
    with server(documented_permissions()) as nats:
        as_agent, as_publisher = (
            with_login(nats.url, f"{u}:{SECRET}") for u in ("agent", "publisher")
        )
        async with Bus(as_agent, config=rules) as bus:
            await bus.serve(echo(), until_idle=True)
        edited = {"subjects": {"ping": {"dedup_window": "5m"}}}
        async with Bus(as_agent, config=edited) as bus:
            await bus.serve(echo(), until_idle=True)
            async with bus.running(echo()), Bus(as_publisher) as publisher:
                for _ in range(2):
                    assert await publisher.request("ping", {}, key="k") == {"by": "echo"}
                first, second = await publisher.publish_many("ping", [{}, {}])
                assert (first.duplicate, second.duplicate) == (False, True)
                await bus.cancel(first.session)
            assert not core_of(bus).broker.streams.rules.retired
            assert len(await backlogs(core_of(bus).broker, None)) == 1
        assert "violation" not in nats.log.read_text().lower()

        async with Bus(as_publisher) as publisher:
            with pytest.raises(FiammeError, match=r"permissions violation.*docs/operations\.md"):
                await publisher.serve(echo("other"), until_idle=True)


async def test_a_publisher_names_tenants_once_an_agents_credentials_have(server):
    with server(documented_permissions()) as nats:
        as_agent, as_publisher = (
            with_login(nats.url, f"{u}:{SECRET}") for u in ("agent", "publisher")
        )
        async with Bus(as_agent) as bus, bus.running(echo()):
            async with Bus(as_publisher) as publisher:
                with pytest.raises(FiammeError, match="with an agent's credentials"):
                    await publisher.publish("ping", {}, tenant="acme")
            await bus.publish("setup", tenant="setup")
            async with Bus(as_publisher) as publisher:
                assert await publisher.request("ping", {}, tenant="acme") == {"by": "echo"}


async def test_the_documented_permissions_let_a_publisher_follow(server):
    poet = Agent("poet")

    @poet.on("poems")
    async def write(topic: str, ctx):
        ctx.emit(topic)
        return topic

    with server(documented_permissions()) as nats:
        async with (
            Bus(with_login(nats.url, f"agent:{SECRET}"), ledger="agents.db") as bus,
            bus.running(poet),
            Bus(with_login(nats.url, f"publisher:{SECRET}")) as publisher,
        ):
            session = (await publisher.publish("poems", "tea", key="k")).session
            assert [chunk.data async for chunk in publisher.stream(session)] == ["tea"]
            assert await publisher.result(session) == "tea"
        assert "violation" not in nats.log.read_text().lower()


async def test_a_publisher_that_does_not_follow_needs_no_permission_for_it(server):
    lines = documented_permissions().splitlines()
    with server("\n".join(line for line in lines if "only for bus.stream" not in line)) as nats:
        async with (
            Bus(with_login(nats.url, f"agent:{SECRET}"), ledger="agents.db") as bus,
            bus.running(echo()),
            Bus(with_login(nats.url, f"publisher:{SECRET}")) as publisher,
        ):
            assert await publisher.request("ping", {}) == {"by": "echo"}
            assert "violation" not in nats.log.read_text().lower()
            with pytest.raises(FiammeError, match="permissions violation"):
                await anext(publisher.stream((await publisher.publish("ping", {})).session))


async def test_the_documented_permissions_for_plain_subjects(server):
    granted = '"orders.>", "$JS.API.CONSUMER.DELETE.fiamme_plain.*"\n"$JS.ACK.>"'
    plain = {"subjects": {"orders.>": {"plain": True}}}
    with server(documented_permissions().replace('"$JS.ACK.>"', granted)) as nats:
        async with Bus(with_login(nats.url, f"agent:{SECRET}"), config=plain) as bus:
            await bus.serve(echo(), until_idle=True)
            await bus.publish("orders.new", 1)
        assert "violation" not in nats.log.read_text().lower()
        async with Bus(with_login(nats.url, f"publisher:{SECRET}")) as publisher:
            with pytest.raises(FiammeError, match=r'violation for publish to "orders\.new"'):
                await publisher.publish("orders.new", 2)


async def test_the_documented_permissions_for_large_payloads(server):
    page = DOCS.with_name("large-payloads.md").read_text()
    granted = " ".join(re.findall(r"`(\$[^`]+)`", page.partition("## Permissions")[2]))
    subjects = "".join(f'"{subject}"\n' for subject in granted.split())
    lists = documented_permissions().replace('"fiamme.>"', f'{subjects}"fiamme.>"')
    config, task = {"broker": {"max_body": "4MB"}}, {"text": "x" * 2**21}
    with server(lists) as nats:
        agent, publisher = (
            Bus(with_login(nats.url, f"{user}:{SECRET}"), config=config)
            for user in ("agent", "publisher")
        )
        async with agent, agent.running(echo()), publisher:
            for _ in range(2):
                assert await publisher.request("ping", task, key="k") == task | {"by": "echo"}
        assert "violation" not in nats.log.read_text().lower()


async def test_namespaces_do_not_see_each_other(nats, namespace, ledger):
    seen = {"": [], "_default": []}  # the second is also the name of the first's stream

    def listener(suffix):
        agent = Agent("same-name")

        @agent.on(">")
        async def hear(task: dict, ctx):
            seen[suffix].append(task["for"])

        return agent

    one, two = (Bus(nats.url, ledger=ledger, config={"namespace": namespace + s}) for s in seen)
    async with one, two:
        for bus, suffix in zip((one, two), seen, strict=True):
            assert not (await bus.publish("job", {"for": suffix}, key="same-key")).duplicate
        for bus, suffix in zip((one, two), seen, strict=True):
            await bus.serve(listener(suffix), until_idle=True)
    assert seen == {"": [""], "_default": ["_default"]}


async def test_no_secret_in_reports_spans_or_the_brokers_records(server, postgres, tmp_path):
    database = postgres.new_database()
    ledger = database.replace("fiamme@", f"fiamme:{SECRET}@")
    Path("app.py").write_text(
        "from fiamme import Agent\nagent = Agent('echo')\n"
        "@agent.on('ping')\nasync def ping(task: dict, ctx): raise ValueError('no')\n"
    )
    with server(f'authorization {{ token: "{SECRET}" }}') as nats, OtlpReceiver() as collector:
        url = with_login(nats.url, SECRET)
        async with Bus(url) as bus:
            await bus.publish("ping", {})
        variables = {"FIAMME_URL": url, "FIAMME_LEDGER": ledger, "FIAMME_CONFIG": "fiamme.toml"}
        variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        Path("fiamme.toml").write_text('[worker]\nfirst_retry = "1ms"')
        said = ""
        for command in ("run app.py --until-idle", "status --json"):
            done = subprocess.run(
                [sys.executable, "-m", "fiamme", *command.split()],
                env=os.environ | variables,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr
            said += done.stdout + done.stderr
        await eventually(lambda: collector.spans)
        gauges = {point.name for point in collector.metrics}
        assert {"fiamme.backlog", "fiamme.outbox.age"} <= gauges
        said += repr(collector.spans) + repr(collector.metrics)
        said += await doctor_text("--json", "--url", url, "--ledger", ledger)
        said += str(await doctor("--url", with_login(nats.url, WRONG), "--ledger", f"{ledger}x"))
        said += await ledger_command("move", "--url", url, "--ledger", ledger, "--to", "new.db")
        said += await ledger_command("move", "--url", url, "--ledger", "new.db", "--to", ledger)
        said += await ledger_command("recover", "echo", "--url", url, "--ledger", ledger, "--yes")
    postgres.drop_database(database)
    assert "fiamme:***@" in said and "s3cret" not in said
    stored = (path for path in (tmp_path / "nats" / "store").rglob("*") if path.is_file())
    assert not any(b"s3cret" in path.read_bytes() for path in stored)
