"""The real command, as a process, in a project of its own."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fiamme import Bus
from fiamme.bus.reports.session import session_report
from fiamme.client import core_of
from tests.support import wait_until

COMMAND = [sys.executable, "-m", "fiamme"]
NEWSROOM = Path(__file__).with_name("newsroom.py")


async def report_on(bus, session):
    ledger = (await core_of(bus).admin(caught_up=True)).ledger
    return await ledger.read(lambda tx: session_report(tx, session, core_of(bus).project.settings))


class Background:
    def __init__(self, arguments, log, env):
        self._log = log
        with log.open("w") as stream:
            self.process = subprocess.Popen(
                [*COMMAND, *arguments],
                stdin=subprocess.PIPE,
                stdout=stream,
                stderr=stream,
                env=os.environ | env,
            )

    @property
    def output(self):
        return self._log.read_text()

    def until(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output
        return self


class Cli:
    def __init__(self, folder):
        self._folder, self.started = folder, []

    def __call__(self, *arguments, status=0, input=None, env=None):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            input=input or b"",
            capture_output=True,
            env=os.environ | (env or {}),
            timeout=60,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == status, done.stdout + done.stderr
        return done

    async def aside(self, *arguments, **options):
        """While agents go on running in this process."""
        return await asyncio.to_thread(self, *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def refusal(self, *arguments, status=1, **options):
        [line] = self(*arguments, status=status, **options).stderr.splitlines()
        assert line.startswith("error: ")
        return line

    def start(self, *arguments, env=None):
        log = self._folder / f"process{len(self.started)}.log"
        self.started.append(Background(list(map(str, arguments)), log, env or {}))
        return self.started[-1]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))  # `once` keeps a ledger there
    cli = Cli(tmp_path)
    yield cli
    for background in cli.started:
        background.process.kill()
        background.process.wait()
        background.process.stdin.close()


@pytest.fixture
def project(nats, namespace, tmp_path):
    """A settings file in the working folder, which commands and a plain `Bus()` both find."""
    file = tmp_path / "fiamme.toml"
    file.write_text(
        f'url = "{nats.url}"\nnamespace = "{namespace}"\n[worker]\nfirst_retry = "10ms"\n'
    )
    return file


@pytest.fixture
async def bus(project):
    async with Bus() as bus:
        yield bus
