"""Every report shows the tenant, and none shows meta."""

import json

import pytest

from fiamme import Bus
from fiamme.ui.server import dashboard
from tests.release.versions import TODAY

from .ui.conftest import client_of

pytestmark = pytest.mark.once_only

AGENT = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from fiamme import Agent, Reject

provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
trace.set_tracer_provider(provider)
desk = Agent("desk")

@desk.on("jobs")
async def refuse(payload, ctx):
    await ctx.effect("pay", len, ctx.meta["token"], key="k")
    raise Reject("no")
"""


async def test_reports_spans_and_the_dashboard(nats, namespace, ledger, tmp_path):
    (tmp_path / "app.py").write_text(AGENT)
    (tmp_path / "fiamme.toml").write_text(
        f'url = "{nats.url}"\nnamespace = "{namespace}"\nledger = "{ledger}"\n'
        "[telemetry]\npayloads = true\n"
    )
    flags = "--tenant acme --meta token=s3cret=1 --budget cost=0.5,tokens=70 --delay 0.01 --json"
    session = json.loads(TODAY.fiamme("publish", "jobs", *flags.split(), cwd=tmp_path))["session"]
    spans = TODAY.fiamme("run", "app.py", "--until-idle", cwd=tmp_path)
    assert '"fiamme.tenant": "acme"' in spans
    lines = [["trace", session], ["incidents", session], ["outputs", "--key", "k"]]
    results = TODAY.commands(lines + [[*line, "--json"] for line in lines], cwd=tmp_path)
    shown = [spans, *(result["stdout"] for result in results)]
    assert "0 of 70 tokens, cost 0 of 0.5" in shown[1]
    assert json.loads(shown[-1])[0]["result"] == len("s3cret=1")
    async with Bus() as bus, dashboard(bus) as address, client_of(address) as client:
        for path in (f"sessions/{session}", "incidents"):
            shown.append((await client.get(f"/api/{path}")).text)
    for text in shown:
        assert "acme" in text
        assert "s3cret" not in text
