"""Today's code keeps the release's names, arguments, commands, flags and settings keys."""

import json
import secrets

import pytest

from .versions import PROGRAMS, TODAY


@pytest.fixture(scope="module")
def surface_of(nats, tmp_path_factory):
    def dump(version):
        folder = tmp_path_factory.mktemp(f"s{secrets.token_hex(6)}")
        return json.loads(version.python(PROGRAMS / "surface.py", nats.url, cwd=folder))

    return dump


@pytest.fixture(scope="module")
def released(release, surface_of):
    return surface_of(release)


def breaks(old, new):
    found = {f"no longer: {offer}" for offer in set(old["offers"]) - set(new["offers"])}
    for call, required in old["demands"].items():
        added = set(new["demands"].get(call, ())) - set(required)
        found |= {f"{call} now requires {argument}" for argument in added}
    return found


def test_today_offers_all_that_the_release_did(released, surface_of):
    assert breaks(released, surface_of(TODAY)) == set()


def test_the_release_takes_every_sample_setting(released):
    samples = (PROGRAMS / "settings.txt").read_text().splitlines()
    assert [line for line in samples if f"settings take {line}" not in released["offers"]] == []


def test_only_removals_and_changes_are_breaks(release, released, surface_of, tmp_path):
    additions = [
        ("front.py", "        dedup: bool = True,\n", "        dedup: bool = True, tenant=None,\n"),
        ("front.py", "    async def serve(", "    def pause(self): ...\n    async def serve("),
        ("cli/status.py", "    url: UrlOption", "    strict: bool = False,\n    url: UrlOption"),
        ("protocols/settings.py", "    replicas:", '    domain: str = ""\n    replicas:'),
    ]
    faults = [
        ("__init__.py", '    "log_context",\n    "once",\n', '    "once",\n'),
        ("agents/agent.py", "attempts: int = 5", "attempts: int = 3"),
        ("agents/context.py", "def end_session(self, reason", "def end_session(self, *, reason"),
        ("agents/context.py", "def spend(self, *, ", "def spend(self, *, model, "),
        ("agents/db.py", "async def fetch(", "async def query("),
        ("protocols/errors.py", "UsageError(FiammeError, ValueError)", "UsageError(FiammeError)"),
        ("testing/report.py", "    def assert_clean(", "    async def assert_clean("),
        ("cli/ui.py", '"--no-open"', '"--headless"'),
        ("cli/ledger.py", "def retire(", "def forget("),
        ("protocols/settings.py", "    payloads: bool", "    bodies: bool"),
        ("front.py", "telemetry.payloads", "telemetry.bodies"),
    ]
    changed = surface_of(release.edited(tmp_path / "changed", additions + faults))
    assert set(changed["offers"]) >= {
        "Bus.publish takes tenant by name",
        "Bus.pause exists",
        "fiamme status takes --strict with no value",
    }
    # A call that is gone takes its arguments with it.
    gone = ("log_context", "ctx.db.fetch", "fiamme ledger retire")
    found = {line.removeprefix("no longer: ") for line in breaks(released, changed)}
    assert {line for line in found if line.endswith("exists") or not line.startswith(gone)} == {
        "fiamme.log_context exists",
        "Agent.on has the default attempts=5",
        "Agent.every has the default attempts=5",
        "ctx.end_session takes reason at position 0",
        "ctx.spend now requires model",
        "ctx.db.fetch exists",
        "UsageError is a ValueError",
        "CrashReport.assert_clean is not async",
        "fiamme ui takes --no-open with no value",
        "fiamme ledger retire exists",
        "settings take [telemetry] payloads = true",
    }
