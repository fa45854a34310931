"""The layout of fiamme.toml: which keys go in which table, and how they become Settings."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import time
from typing import Any

from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.calendar.periods import time_zone
from fiamme.protocols.calendar.units import Rate, Seconds
from fiamme.protocols.drift.control import DriftSettings
from fiamme.protocols.errors import SettingsError, UsageError
from fiamme.protocols.flow import Limit, TenantLimits
from fiamme.protocols.hints import closest, quoted
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.subjects import by_specificity, check_pattern, covers, overlaps, specificity
from fiamme.protocols.text import one_line

from .addresses import broker_urls, ledger_address
from .model import LARGEST_BODY, BrokerSettings, Settings, TelemetrySettings, WorkerSettings
from .rules import PlainRule, Rule, Rules
from .toml_text import read_toml
from .values import annotations_of, read_value

Table = Mapping[str, Any]

SHORTEST_WINDOW = 0.1  # the broker's minimum for both dedup window and retention
MAX_REPLICAS = 5

_SECTIONS: dict[str, type] = {
    "loops": LoopLimits,
    "drift": DriftSettings,
    "broker": BrokerSettings,
    "worker": WorkerSettings,
    "telemetry": TelemetrySettings,
}
_TABLES = ("defaults", "subjects", "agents", "limits", "tenants", *_SECTIONS)
_TOP: Table = {"url": Any, "ledger": Any, "namespace": str, "timezone": str, "day_starts": time}
_RULE: Table = {"dedup_window": Seconds | None, "retention": Seconds}
_LIMITS: Table = annotations_of(LoopLimits)
_SUBJECT: Table = {**_RULE, "hold_above": Rate | None, "plain": bool, "stream": str, **_LIMITS}
_BROKER_NAME = re.compile(r"[^\s.*>/\\\x00-\x1f]{1,255}")
_KEYS_BY_PLACE: dict[str, Table] = {
    "at the top of the file, above every [table]": _TOP,
    "under [defaults]": _RULE,
    **{f"under [{name}]": annotations_of(struct) for name, struct in _SECTIONS.items()},
    'under [subjects."PATTERN"]': _SUBJECT,
    "under [limits.NAME]": annotations_of(Limit),
}
_PUBLIC_KEYS = {key for keys in _KEYS_BY_PLACE.values() for key in keys}.difference(
    ("url", "ledger", "trace_url", "token", "user", "password", "nkey_file", "creds_file")
)


def parse_settings(data: bytes, source: str) -> Settings:
    """Parse a TOML file, in which every duration needs a unit. `source` names it in errors."""
    with _errors_from(source):
        return _Reader(numbers_are_seconds=False).settings(read_toml(data, _PUBLIC_KEYS))


def settings_from(table: Mapping[str, Any], source: str) -> Settings:
    """Read a mapping laid out like the file. A duration may be in seconds, and None is unset."""
    with _errors_from(source):
        return _Reader(numbers_are_seconds=True).settings(table)


@contextmanager
def _errors_from(source: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise SettingsError(f"{source}: {one_line(error, 500)}") from None


class _Reader:
    def __init__(self, numbers_are_seconds: bool) -> None:
        self._numbers_are_seconds = numbers_are_seconds

    def settings(self, given: Table) -> Settings:
        top = self._values("", given, _TOP, inner_tables=_TABLES)
        if "url" in top:
            top["urls"] = broker_urls(top.pop("url"), "url")
        if "ledger" in top:
            top["ledger"] = ledger_address(top["ledger"], "ledger")
        for name, struct in _SECTIONS.items():
            top[name] = struct(**self._values(name, given.get(name), annotations_of(struct)))

        subjects = self._named_tables("subjects", given.get("subjects"), _SUBJECT)
        for pattern in subjects:
            check_pattern(pattern)
        limits = self._named_tables("limits", given.get("limits"), annotations_of(Limit))
        tenants = self._named_tables("tenants", given.get("tenants"), annotations_of(TenantLimits))
        every = tenants.get("*", {})
        defaults = self._values("defaults", given.get("defaults"), _RULE)
        settings = Settings(
            **top,
            limits={name: Limit(**table) for name, table in limits.items()},
            tenants={str(name): TenantLimits(**{**every, **own}) for name, own in tenants.items()},
            rules=_rules(defaults, subjects, v2=given.get("tenants") is not None),
            not_plain=tuple(name for name, table in subjects.items() if not _is_plain(table)),
            hold_above=_rates(subjects),
            subject_loops=_only(_LIMITS, subjects),
            agent_loops=_only(_LIMITS, self._named_tables("agents", given.get("agents"), _LIMITS)),
        )
        _check(settings)
        return settings

    def _values(
        self, header: str, given: object, known: Table, inner_tables: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        values = {}
        for key, value in _table(header, given).items():
            if key in inner_tables:
                continue
            try:
                if key not in known:
                    raise UsageError(_unknown(str(key), [*known, *inner_tables]))
                if value is not None:
                    values[key] = read_value(
                        key, value, known[key], numbers_are_seconds=self._numbers_are_seconds
                    )
            except UsageError as error:
                raise UsageError(f"[{header}] {error}" if header else str(error)) from None
        return values

    def _named_tables(self, group: str, given: object, known: Table) -> dict[str, Table]:
        """Read the table of each subject or agent, merged with its `.loops` table."""
        tables: dict[str, Table] = {}
        for name, table in _table(group, given).items():
            header = f'{group}."{name}"'
            if name in known and not isinstance(table, Mapping):
                raise UsageError(f'[{group}] {name} needs a name; put it under [{group}."NAME"]')
            _refuse_unquoted_dots(group, name, _table(header, table), known)
            inner = ("loops",) if group in ("subjects", "agents") else ()
            direct = self._values(header, table, known, inner_tables=inner)
            limits = self._values(f"{header}.loops", _table(header, table).get("loops"), _LIMITS)
            if twice := direct.keys() & limits.keys():
                raise UsageError(f"[{header}] sets {min(twice)} in .loops too; keep one of them")
            tables[name] = direct | limits
        return tables


def _table(header: str, given: object) -> Table:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise UsageError(f"{header} must be a table; write [{header}], with its keys below it")
    return given


def _refuse_unquoted_dots(group: str, name: str, table: Table, known: Table) -> None:
    """Refuse [subjects.a.b], which TOML reads as a table `b` inside a table `a`."""
    for key, inner in table.items():
        if not isinstance(inner, Mapping) or key in known:
            continue
        if key == "loops" and not inner.keys() & (known.keys() - _LIMITS.keys()):
            continue
        if key != "loops" and closest(str(key), ["loops"], cutoff=0.8):
            continue  # reported as a misspelling
        _refuse_unquoted_dots(group, f"{name}.{key}", inner, known)
        raise UsageError(f'a name with dots needs quotes; write [{group}."{name}.{key}"]')


def _unknown(key: str, here: list[str]) -> str:
    places = {name: place for place, names in reversed(_KEYS_BY_PLACE.items()) for name in names}
    if key in places:
        return f"{key} does not belong here; put it {places[key]}"
    if key in _TABLES:
        return f"{key} does not belong here; write it as its own table, [{key}]"
    parts_of = [name for name in here if key.lower() in name.split("_")]
    if guess := closest(key, here, cutoff=0.75) or next(iter(parts_of), None):
        cure = f"did you mean {guess}?"
    elif guess := closest(key, places, cutoff=0.75):
        cure = f"did you mean {guess}, {places[guess]}?"
    else:
        cure = f"use one of {', '.join(here)}"
    return f"{quoted(key)} is not a setting; {cure}"


def _only(keys: Table, tables: dict[str, Table]) -> dict[str, dict[str, Any]]:
    return {
        name: kept
        for name, table in tables.items()
        if (kept := {key: value for key, value in table.items() if key in keys})
    }


def _rules(defaults: Table, subjects: dict[str, Table], *, v2: bool) -> Rules:
    own = _only(_RULE, subjects)
    merged: dict[str, Table] = {}
    for pattern in reversed(by_specificity(own)):
        wider = [other for other in merged if covers(other, pattern)]
        inherited = merged[max(wider, key=specificity)] if wider else defaults
        merged[pattern] = {**inherited, **own[pattern]}
    return Rules(
        default=_rule(None, defaults),
        subjects=tuple(_rule(pattern, merged[pattern]) for pattern in own),
        plain=_plain_rules(subjects),
        v2=v2,
    )


def _is_plain(table: Table) -> bool:
    return bool(table.get("plain", "stream" in table))


def _plain_rules(subjects: dict[str, Table]) -> tuple[PlainRule, ...]:
    rules = tuple(
        PlainRule(pattern=pattern, stream=table.get("stream"))
        for pattern, table in subjects.items()
        if _is_plain(table)
    )
    for rule in rules:
        if rule.stream and not _BROKER_NAME.fullmatch(rule.stream):
            raise UsageError(
                f'[subjects."{rule.pattern}"] stream {quoted(rule.stream)} cannot name a stream; '
                "give the name that `nats stream ls` shows"
            )
        for inner, table in subjects.items():
            if table.get("plain") is False and covers(rule.pattern, inner):
                raise UsageError(
                    f'[subjects."{inner}"] plain cannot be false while "{rule.pattern}" is plain; '
                    "list the plain subjects in narrower tables instead"
                )
    return rules


def _rule(pattern: str | None, values: Table) -> Rule:
    header = f'[subjects."{pattern}"]' if pattern else "[defaults]"
    for key, seconds in values.items():
        if seconds is not None and seconds < SHORTEST_WINDOW:
            raise UsageError(f'{header} {key} is too short for the broker; give "100ms" or more')
    retention = values.get("retention", Rule().retention)
    window = values.get("dedup_window", min(Rule().dedup_window, retention)) or 0.0
    if window > retention:
        raise UsageError(
            f"{header} dedup_window ({format_duration(window)}) is longer than retention "
            f"({format_duration(retention)}); shorten it, or write "
            f'retention = "{format_duration(window)}"'
        )
    return Rule(pattern=pattern, dedup_window=window, retention=retention)


def _rates(subjects: dict[str, Table]) -> dict[str, Rate]:
    given = {name: table["hold_above"] for name, table in subjects.items() if "hold_above" in table}
    rates = {pattern: rate for pattern, rate in given.items() if rate is not None}
    for pattern in given.keys() - rates.keys():
        for wider in rates:
            if overlaps(wider, pattern) and specificity(wider) < specificity(pattern):
                raise UsageError(
                    f'[subjects."{pattern}"] hold_above cannot be "off" while "{wider}" has a '
                    "rate; give it a higher rate instead"
                )
    return rates


def _check(settings: Settings) -> None:
    time_zone(settings.timezone)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", settings.namespace):
        raise UsageError(
            f"namespace {quoted(settings.namespace)} cannot name a stream; "
            "use up to 32 letters, digits, - and _"
        )
    if (domain := settings.broker.domain) and not _BROKER_NAME.fullmatch(domain):
        raise UsageError(
            f"[broker] domain {quoted(domain)} cannot name a JetStream domain; "
            "give the one word that the server's `jetstream { domain }` has"
        )
    for rule in settings.rules.plain:
        first = rule.pattern.partition(".")[0]
        reserved = first in (settings.namespace, "_fiamme", "_INBOX") or first.startswith("$")
        if reserved or (first in ("*", ">") and not rule.stream):
            raise UsageError(
                f'[subjects."{rule.pattern}"] cannot be plain, since it overlaps the subjects of '
                "Fiamme or of NATS; start the pattern with a word of your own, such as orders"
            )
    if (settings.broker.max_body or 0) > LARGEST_BODY:
        raise UsageError(
            f"[broker] max_body is over the limit of {LARGEST_BODY >> 20}MiB; lower it, and keep "
            "larger data elsewhere"
        )
    if settings.broker.replicas > MAX_REPLICAS:
        raise UsageError(f"[broker] replicas is over the broker's limit; use 1 to {MAX_REPLICAS}")
    if settings.worker.first_retry > settings.worker.longest_retry:
        raise UsageError(
            f"[worker] first_retry ({format_duration(settings.worker.first_retry)}) is longer than "
            f"longest_retry ({format_duration(settings.worker.longest_retry)}); set both"
        )
    link = settings.telemetry.trace_url
    if link and not (link.startswith(("http://", "https://")) and "{trace_id}" in link):
        raise UsageError(
            "[telemetry] trace_url must be an http(s) link that holds {trace_id}; "
            'write it like "http://localhost:16686/trace/{trace_id}"'
        )
