"""Use an installed Fiamme in an empty folder. The arguments are the extras that it has."""

import contextlib
import io
import json
import os
import pkgutil
import re
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import fiamme
from fiamme.cli import main

FIAMME = [sys.executable, "-m", "fiamme"]
LIBRARIES = {
    "drift": ["fiamme.bus.meter.model", "huggingface_hub", "onnxruntime", "tokenizers"],
    "llm": ["genai_prices"],
}
PROGRAM = """
from msgspec import Struct
from fiamme import Agent

class Order(Struct):
    id: int

agent = Agent("clerk")

@agent.on("orders")
async def take(order: Order, ctx):
    ctx.spend(tokens=1)
    return await ctx.step("double", lambda: order.id * 2)

@agent.every("*/30 * * * * *")
async def often(tick):
    pass
"""


def printed(*arguments, status=0):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main.main(arguments)
        except SystemExit as exit:
            assert exit.code == status, f"fiamme {' '.join(arguments)}: {output.getvalue()}"
    return output.getvalue()


def try_imports(extras):
    for module in pkgutil.walk_packages(fiamme.__path__, "fiamme."):
        # These need a framework, pytest or an extra.
        if not re.match(
            r"fiamme\.(__main__|bus\.meter\.model|integrations\.|pytest_plugin)", module.name
        ):
            import_module(module.name)
    for extra in extras:
        for library in LIBRARIES.get(extra, ()):
            import_module(library)


def try_help():
    for name in main.COMMANDS:
        for words in ([], *([each] for each in getattr(main.load_command(name), "commands", ()))):
            assert "Usage:" in printed(name, *words, "--help")
        assert "--help" in printed(name, "--no-such-option", status=2)


def try_bad_json():
    """The codec relies on msgspec's errors being ValueErrors."""
    assert "line 1" in printed("publish", "orders", "{bad", status=1)


def try_telemetry():
    """A worker serves its metrics, and says only once that its collector is down."""
    Path("clerk.py").write_text(PROGRAM)
    Path("fiamme.toml").write_text('[worker]\nlease = "60s"')  # a new install is slow to import
    command = [*FIAMME, "run", "clerk.py", "--http", "0", "--log-format", "json"]
    collector = socket.socket()
    collector.bind(("127.0.0.1", 0))  # and it never listens
    endpoint = f"http://127.0.0.1:{collector.getsockname()[1]}"
    env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1"}
    with open("log", "w") as log, subprocess.Popen(command, stderr=log, env=env) as worker:
        try:
            for id in (1, 2):
                order = [
                    *FIAMME,
                    "publish",
                    "orders",
                    json.dumps({"id": id}),
                    "--wait",
                    "--timeout=30s",
                ]
                assert int(subprocess.check_output(order)) == id * 2
            [url] = re.findall(r"http://127.0.0.1:\d+", Path("log").read_text())[:1]
            metrics = build_opener(ProxyHandler({})).open(f"{url}/metrics").read().decode()
        finally:
            worker.terminate()
            worker.wait()
            collector.close()
            logged = Path("log").read_text()
            print(
                *(line for line in logged.splitlines() if len(line) > 1 and line[0] != " "),
                sep="\n",
            )
    complaints = [each for each in map(json.loads, logged.splitlines()) if each["level"] != "info"]
    assert worker.returncode == 0 and len(complaints) <= 3
    assert not any("exception" in each for each in complaints)
    for name in ("fiamme_outbox_age_seconds", "messaging_client_consumed_messages_total"):
        assert re.search(rf"^{name}\b", metrics, re.MULTILINE), metrics
    assert 'le="3600' in metrics, "the histograms lack Fiamme's buckets"


def try_dashboard():
    with subprocess.Popen([*FIAMME, "ui", "--no-open"], stdout=subprocess.PIPE, text=True) as ui:
        try:
            opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())
            assert b"<html" in opener.open(ui.stdout.readline().split()[-1]).read()
        finally:
            ui.terminate()
    assert ui.returncode == 0


if __name__ == "__main__":
    with subprocess.Popen([*FIAMME, "demo"]) as demo:
        try_imports(sys.argv[1:])
        try_help()
        try_bad_json()
        try_telemetry()
        try_dashboard()
    sys.exit(demo.returncode)
