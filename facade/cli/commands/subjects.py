"""`fiamme subjects`: the dedup rules in force, and which one a subject gets."""

import asyncio
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer

from fiamme.bus.broker.names import Names
from fiamme.bus.config import SETTINGS_FILE, Project, load_project
from fiamme.bus.reports.rules import RuleReport, rule_reports, window_text
from fiamme.cli.actions.project import broker_of
from fiamme.cli.options import ConfigOption, JsonOption, LedgerOption, UrlOption
from fiamme.cli.render.terminal import Line, print_json, say, table
from fiamme.core import Core
from fiamme.protocols.calendar.durations import format_duration, format_rate
from fiamme.protocols.errors import UsageError
from fiamme.protocols.subjects import check_subject, matches


class SubjectReport(msgspec.Struct, kw_only=True):
    subject: str
    wire_subject: str
    rule: RuleReport
    hold_above: str | None
    agents: list[str]


def command(
    subject: Annotated[
        str | None, typer.Argument(metavar="SUBJECT", help="Show only what applies to this one.")
    ] = None,
    apply: Annotated[
        bool,
        typer.Option(
            "--apply",
            help="Put the settings' rules in force. A shorter retention deletes messages.",
        ),
    ] = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Show the dedup rules in force, what the broker really has, and where the settings differ."""
    if subject is not None:
        check_subject(subject)
    project = load_project(url, ledger, config)
    if apply:
        asyncio.run(_apply(project))
    rules, one = asyncio.run(_read(project, subject))
    if as_json:
        print_json(one or rules)
        return
    if apply:
        say(f"Applied the rules in {project.file}.", "")
    say(*(table((), _facts(one)) if one else _rule_lines(rules)))
    concerned = [r for r in rules if subject is None or matches(r.pattern or ">", subject)]
    if differences := [f"  {_title(r)}: {text}" for r in concerned for text in r.differences]:
        say("", Line("Differences:", "yellow"), *differences)
        if project.file:
            say(f"`fiamme subjects --apply` makes the broker follow {project.file}.")
    elif all(rule.state == "pending" for rule in rules):
        say("", "The broker has no rules yet. The first publish or run puts these in force.")


async def _apply(project: Project) -> None:
    if not project.has_rules:
        raise UsageError(
            f"there is no {SETTINGS_FILE} to apply, and the defaults would remove every rule; "
            "write one, or name it with --config"
        )
    async with Core(project) as core:
        await core.broker.streams.apply(shorten=True)


async def _read(
    project: Project, subject: str | None
) -> tuple[list[RuleReport], SubjectReport | None]:
    settings = project.settings
    async with broker_of(project) as broker:
        rules = await rule_reports(broker, settings.rules if project.has_rules else None)
        if subject is None:
            return rules, None
        in_force = broker.streams.rules if broker else settings.rules
        agents = await broker.streams.registry.agents() if broker else []
    name, plain = in_force.for_subject(subject).name, in_force.plain_for(subject)
    report = next(rule for rule in rules if rule.name == name and not rule.plain)
    if plain and plain.stream and (plain.acknowledges(subject) or not broker):
        theirs = next(rule for rule in rules if (rule.pattern, rule.name) == plain.key)
        report = msgspec.structs.replace(theirs, retention=report.retention)
    rate = settings.rate_limit(subject)
    return rules, SubjectReport(
        subject=subject,
        wire_subject=subject if plain else Names(settings.namespace).subject(name, subject),
        rule=report,
        hold_above=format_rate(rate) if rate else None,
        agents=sorted(a.name for a in agents if any(matches(p, subject) for p in a.patterns)),
    )


def _title(rule: RuleReport) -> str:
    return f"{rule.pattern} (plain)" if rule.plain else rule.pattern or "(default)"


def _rule_lines(rules: list[RuleReport]) -> list[Line]:
    notes = {"active": "", "retired": "removed, and being drained", "pending": "not in force yet"}
    rows = [
        (
            _title(rule),
            window_text(rule.dedup_window),
            format_duration(rule.retention),
            f"{rule.stream.messages:,}" if rule.stream else "-",
            rule.stream.name if rule.stream else "-",
            notes[rule.state],
        )
        for rule in rules
    ]
    return table(("SUBJECTS", "DEDUP WINDOW", "RETENTION", "MESSAGES", "STREAM", ""), rows)


def _facts(report: SubjectReport) -> Iterator[tuple[str, str]]:
    rule = report.rule
    yield "Subject", report.subject
    yield "Rule", _title(rule)
    yield "Dedup window", window_text(rule.dedup_window)
    yield "Retention", format_duration(rule.retention)
    if report.hold_above:
        yield "Hold above", report.hold_above
    if stream := rule.stream:
        window = window_text(stream.dedup_window)
        if not rule.dedup_window:
            window += " (for retried publishes only)"
        kept = format_duration(stream.retention) if stream.retention else "unlimited"
        has = f"window {window}, retention {kept}"
        yield "Stream", f"{stream.name}: {has}, {stream.messages:,} stored"
    yield "On the wire", report.wire_subject
    yield "Agents", ", ".join(report.agents) or "none"
