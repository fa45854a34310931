"""Comparing the dedup rules in force with their streams and with the settings."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.jetstream import NANOSECONDS, Json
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
    plain: bool = False
    """Whether this describes plain subjects. With a user's stream, the window is that stream's."""
    stream: Stream | None = None
    differences: list[str] = []


async def rule_reports(broker: Broker | None, wanted: Rules | None) -> list[RuleReport]:
    """The most specific first. `wanted` is what a settings file says, if there is one."""
    asked = {rule.pattern: rule for rule in wanted.all()} if wanted else {}
    reports = await _plain_reports(broker, wanted)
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


async def _plain_reports(broker: Broker | None, wanted: Rules | None) -> list[RuleReport]:
    rules = broker.streams.rules if broker else Rules()
    asked = {plain.key: plain for plain in wanted.plain} if wanted else {}
    reports = []
    for plain in rules.plain:
        assert broker
        report = _report(rules.for_subject(plain.pattern), "retired" if plain.until else "active")
        name = plain.stream or broker.names.plain_stream
        if info := await broker.jetstream.stream_info(name):
            report.stream = _stream(info)
            if plain.acknowledged:
                report.dedup_window = report.stream.dedup_window
        else:
            report.differences.append(f"its stream {name} is missing")
        if wanted and not plain.until and not asked.pop(plain.key, None):
            report.differences.append("the settings no longer have it")
        reports.append(replace(report, pattern=plain.pattern, name=name, plain=True))
    for plain in asked.values():
        report = _report((wanted or rules).for_subject(plain.pattern), "pending")
        report.differences += ["the settings have it, and the broker does not"] if broker else []
        reports.append(replace(report, pattern=plain.pattern, name=plain.stream or "", plain=True))
    return reports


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
    report.stream = _stream(info)
    for setting, field in (("dedup_window", "duplicate_window"), ("retention", "max_age")):
        if expected[field] and actual[field] != expected[field]:
            has = window_text(actual[field] / NANOSECONDS)
            report.differences.append(f"its stream was changed to a {setting} of {has}")


def _stream(info: Json) -> Stream:
    config = info["config"]
    return Stream(
        name=config["name"],
        subject=" ".join(config.get("subjects") or ()),
        dedup_window=config.get("duplicate_window", 0) / NANOSECONDS,
        retention=config["max_age"] / NANOSECONDS,
        messages=info["state"]["messages"],
        bytes=info["state"]["bytes"],
        replicas=config["num_replicas"],
    )


def _compare_with_settings(rule: Rule, asked: Rule | None) -> list[str]:
    if asked is None:
        return ["the settings no longer have it"]
    return [
        f'the settings say {setting} = "{window_text(getattr(asked, setting))}"'
        for setting in ("dedup_window", "retention")
        if getattr(asked, setting) != getattr(rule, setting)
    ]
