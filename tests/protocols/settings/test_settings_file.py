import re
from datetime import time, timedelta
from pathlib import Path
from typing import Annotated

import pytest
from msgspec import Meta

from fiamme.protocols.calendar.units import Rate
from fiamme.protocols.errors import SettingsError, UsageError
from fiamme.protocols.settings.file import parse_settings, settings_from
from fiamme.protocols.settings.model import (
    BrokerSettings,
    Settings,
    TelemetrySettings,
    WorkerSettings,
)
from fiamme.protocols.settings.rules import Rule
from fiamme.protocols.settings.values import read_value

MANUAL = Path(__file__).parents[3] / "docs" / "settings.md"
DAY = 86400
FULL = """\
url = "one:4222, TLS://two"  # é
timezone = "Europe/Rome"
day_starts = "6:00"

[defaults]
dedup_window = "90 s"

[subjects."orders.refund"]
dedup_window = "24H"
max_age = "off"

[subjects."orders.>"]
retention = "30 days"
hold_above = "20/min"

[subjects."chat.*".loops]
max_hops = 5

[agents.writer]
max_hops = 9
loops.max_cost = 2

[loops]
mode = "Observe"
max_age = "1h30m"
"""


def parse(text):
    return parse_settings(text.encode(), "fiamme.toml")


def refusal(text):
    with pytest.raises(SettingsError, match=r"^fiamme\.toml: [^\n]+$") as raised:
        parse(text)
    return str(raised.value)


def test_a_full_file():
    settings = parse(FULL)
    assert settings.urls == ("nats://one:4222", "tls://two")
    assert (settings.timezone, settings.day_starts) == ("Europe/Rome", time(6))
    assert settings.rules.all() == (
        Rule(dedup_window=90),
        Rule(pattern="orders.refund", dedup_window=DAY, retention=30 * DAY),
        Rule(pattern="orders.>", dedup_window=90, retention=30 * DAY),
    )
    assert settings.rate_limit("orders.new") == Rate(20, 60)
    limits = settings.loop_limits("writer", "orders.new")
    assert (limits.mode, limits.max_hops, limits.max_cost, limits.max_age) == (
        "observe",
        9,
        2,
        5400,
    )
    assert settings.loop_limits("writer", "chat.a").max_hops == 5
    assert settings.loop_limits("writer", "orders.refund").max_age is None


def test_an_empty_file_is_the_defaults():
    assert parse("") == Settings()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_editors_save_them(encoding):
    for line_end in ("\r\n", "\r"):
        assert parse_settings(FULL.replace("\n", line_end).encode(encoding), "f") == parse(FULL)


def test_windows_can_be_off_and_an_unset_one_shrinks_to_retention():
    rules = parse(
        '[defaults]\nretention = "1m"\n[subjects.a]\nretention = "1h"\n'
        '[subjects."b.>"]\ndedup_window = "off"\n[subjects."b.c"]\nretention = "1s"'
    ).rules
    assert [rule.dedup_window for rule in rules.all()] == [60, 120, 0, 0]


def test_a_mapping_takes_python_values():
    table = {"ledger": Path("x.db"), "url": None, "worker": {"lease": 2, "grace": timedelta(1)}}
    worker = WorkerSettings(lease=2, grace=DAY)
    assert settings_from(table, "config") == Settings(ledger="x.db", worker=worker)


def test_zero_is_taken_only_where_it_has_a_meaning():
    assert parse("[loops]\npatience = 0").loops.patience == 0
    share = Annotated[float, Meta(ge=0, le=1)]
    assert read_value("share", 0, share, numbers_are_seconds=False) == 0
    with pytest.raises(UsageError, match="<= 1"):
        read_value("share", 2, share, numbers_are_seconds=False)


@pytest.mark.parametrize(
    ("slip", "cure"),
    [
        ("[defaults]\ndedup_window = 120", 'dedup_window = "120s"'),
        ("[defaults]\ndedup_window = 2m  # short", 'dedup_window = "2m"'),
        ("[defaults]\ndedup_window: \u201c2 min\u201d", 'dedup_window = "2 min"'),
        ("[defaults]\ndedup_window = 0", 'dedup_window = "off"'),
        ("[subjects.orders.refund.eu]", '[subjects."orders.refund.eu"]'),
        ("[subjects.orders.>]", '[subjects."orders.>"]'),
        ("[subjects.a]\nhold_above = 20", 'hold_above = "20/min"'),
        ("[loops]\nmax_messages = 10,000", "max_messages = 10_000"),
        ("[telemetry]\npayloads = True", "payloads = true"),
        ("day_starts = 6", 'day_starts = "06:00"'),
    ],
)
def test_a_slip_is_answered_with_a_line_that_works(slip, cure):
    assert f"write {cure}" in refusal(slip)
    parse("\n".join([*slip.split("\n")[:-1], cure]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[defaults]\ndedup_windw = "1s"', "did you mean dedup_window?"),
        ('[defaults]\nwindow = "1s"', "did you mean dedup_window?"),
        ("[loop]", "did you mean loops?"),
        ("[subjects.a.loop]\nmax_hops = 1", "did you mean loops?"),
        ('[subjects.a.loops]\nretention = "1d"', 'write [subjects."a.loops"]'),
        ("max_hops = 5", "put it under [loops]"),
        ("max_hop = 5", "did you mean max_hops, under [loops]?"),
        ('[worker]\nurl = "a:1"', "put it at the top"),
        ('[subjects]\nretention = "1d"', "needs a name"),
        ('[subjects]\n"a.b" = "30s"', 'write [subjects."a.b"]'),
        ("```toml", "Markdown fence"),
        ("[[loops]]", "must be a table"),
        ('[loops]\nmode = "observ"', 'did you mean "observe"?'),
        ("[loops]\nmax_hops = 0", "above zero"),
        ("[loops]\nmax_hops = 1.5", "whole number"),
        ("[loops]\nmax_hops = true", "whole number"),
        ('[loops]\nmax_hops = "off"', "whole number"),
        ("[loops]\nmax_cost = nan", "is nan"),
        ("[loops]\nmax_cost = inf", "too large"),
        ("[loops]\nmax_tokens = -1", 'max_tokens = "off"'),
        ("[loops]\nmax_hops = 1\nmax_hops = 2", "line 3: this key or table was given before"),
        ("[agents.a]\nmax_hops = 1\nloops.max_hops = 2", "keep one"),
        ('[defaults]\ndedup_window = "50ms"', "100ms"),
        ('[subjects.a]\ndedup_window = "8d"', "longer than retention (7d)"),
        ('defaults.dedup_window = "1h"\nsubjects.a.retention = "1m"', "longer than retention"),
        ('subjects.">".hold_above = "1/s"\nsubjects.a.hold_above = "off"', "higher rate"),
        ('[subjects."a b"]', "space"),
        ('[worker]\nlease = "-1s"', "[worker] lease is negative"),
        ('[worker]\nfirst_retry = "1h"', "longest_retry"),
        ("[broker]\nreplicas = 7", "1 to 5"),
        ('[telemetry]\ntrace_url = "javascript:{trace_id}"', "http"),
        ('namespace = "a.b"', "letters, digits"),
        ('timezone = "Europe/Roma"', "Europe/Rome"),
        ('day_starts = "25:00"', "time of day"),
        ('ledger = ":memory:"', "forget"),
        ('ledger = "C:\\users\\x.db"', "single quotes"),
    ],
)
def test_mistakes_are_named(text, message):
    assert message in refusal(text)


def test_oversized_files_are_refused():
    assert "1 MiB" in refusal("#" * 2**21)
    assert "nested" in refusal("url = " + "[" * 100_000)


@pytest.mark.parametrize(
    "text",
    [
        "[broker]\ntoken = s3cret",
        "[broker]\npasword = s3cret",
        '[broker]\npassword = "s3cret',
        '[broker]\npassword = ["s3cret"]',
        'password = "s3cret"',
        'broker = "nats://s3cret@host"',
        "url = nats://s3cret@host",
        'url = "nats://ann:s3cret/x@host"',
        'url = "nats://s3cret,x@host:4222"',
        'url = "http://s3cret@host"',
        'ledger = "mysql://ann:s3cret@host"',
        'ledger = "host=db password=s3cret"',
    ],
)
def test_errors_keep_secrets(text):
    assert "s3cret" not in refusal(text)


def test_the_manual_has_every_setting_and_its_examples_parse():
    manual = MANUAL.read_text()
    for struct in (BrokerSettings, WorkerSettings, TelemetrySettings):
        assert [key for key in struct.__struct_fields__ if f"`{key}`" not in manual] == []
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert examples and all(parse(example) != Settings() for example in examples)
