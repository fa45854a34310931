"""Comparing the dedup rules in force with their streams and with the settings."""

from typing import Literal

import msgspec

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.jetstream import NANOSECONDS
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.settings.rules import Rule, Rules
from fiamme.protocols.subjects import specificity


class Stream(msgspec.Struct, kw_only=True):
    """The stream as the broker has it. With dedup off it keeps a window for retried publishes."""

    name: str
    subject: str
    dedup_window: float
    retention: float
    messages: int
    bytes: int
    replicas: int


class RuleReport(msgspec.Struct, kw_only=True):
    """Times are seconds, and a window of 0 is "off". The default rule has no pattern.

    A `retired` rule takes no new messages. A `pending` one is only in the settings so far.
    """

    pattern: str | None
    name: str
    state: Literal["active", "retired", "pending"]
    dedup_window: float
    retention: float
    stream: Stream | None = None
    differences: list[str] = []


async def rule_reports(broker: Broker | None, wanted: Rules | None) -> list[RuleReport]:
    """The most specific first. `wanted` is what a settings file says, if there is one."""
    asked = {rule.pattern: rule for rule in wanted.all()} if wanted else {}
    reports = []
    for rule in broker.streams.rules.all() if broker else ():
        assert broker
        retired = rule in broker.streams.rules.retired
        report = _report(rule, "retired" if retired else "active")
        await _compare_with_stream(report, rule, broker)
        if wanted and not retired:
            report.differences += _compare_with_settings(rule, asked.pop(rule.pattern, None))
        reports.append(report)
    for rule in asked.values() if broker or wanted else Rules().all():
        reports.append(_report(rule, "pending"))
        if broker:
            reports[-1].differences.append("the settings have it, and the broker does not")
    return sorted(reports, key=lambda r: specificity(r.pattern) if r.pattern else (), reverse=True)


def window_text(seconds: float) -> str:
    return format_duration(seconds) if seconds else "off"


def _report(rule: Rule, state: Literal["active", "retired", "pending"]) -> RuleReport:
    return RuleReport(
        pattern=rule.pattern,
        name=rule.name,
        state=state,
        dedup_window=rule.dedup_window,
        retention=rule.retention,
    )


async def _compare_with_stream(report: RuleReport, rule: Rule, broker: Broker) -> None:
    expected = broker.streams.config(rule)
    info = await broker.jetstream.stream_info(expected["name"])
    if info is None:
        report.differences.append(f"its stream {expected['name']} is missing")
        return
    actual = info["config"]
    report.stream = Stream(
        name=actual["name"],
        subject=actual["subjects"][0],
        dedup_window=actual["duplicate_window"] / NANOSECONDS,
        retention=actual["max_age"] / NANOSECONDS,
        messages=info["state"]["messages"],
        bytes=info["state"]["bytes"],
        replicas=actual["num_replicas"],
    )
    for setting, field in (("dedup_window", "duplicate_window"), ("retention", "max_age")):
        if actual[field] != expected[field]:
            has = window_text(actual[field] / NANOSECONDS)
            report.differences.append(f"its stream was changed to a {setting} of {has}")


def _compare_with_settings(rule: Rule, asked: Rule | None) -> list[str]:
    if asked is None:
        return ["the settings no longer have it"]
    return [
        f'the settings say {setting} = "{window_text(getattr(asked, setting))}"'
        for setting in ("dedup_window", "retention")
        if getattr(asked, setting) != getattr(rule, setting)
    ]
