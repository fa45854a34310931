"""The doctor's checks of the broker: its version, limits, clock and streams."""

import re
import time
from collections.abc import Iterator

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.jetstream import NANOSECONDS, Json
from fiamme.bus.config import Project
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.rules import Rules

from .findings import Finding, Level, skew

NEARLY_FULL, FULL = 0.8, 0.98
_RAISE = "raise the account's JetStream limit"
_APPLY = "run `fiamme subjects --apply`"


def version(text: str, url: str) -> Finding:
    number = tuple(int(part) for part in re.findall(r"\d+", text)[:3])
    name = f"nats-server {text} at {redact(url)}"
    if number < (2, 9):
        return Finding("broker", "problem", f"{name} is too old", "upgrade to 2.10.23 or later")
    if (2, 10, 20) <= number <= (2, 10, 22):
        cause = f"{name} can erase a stream after a crash"
        return Finding("broker", "problem", cause, "upgrade to 2.10.23 or later")
    if number < (2, 10):
        cause = f"{name} cannot sync each write, so a power cut can lose accepted messages"
        cure = "upgrade to 2.10.23 or later, and set `sync_interval: always`"
        return Finding("broker", "warning", cause, cure)
    return Finding("broker", "ok", name)


async def limits(broker: Broker) -> list[Finding]:
    account = await broker.jetstream.call("INFO") or {}
    found = []
    for usage in (account.get("tiers") or {"": account}).values():
        for what, unit in (("storage", "bytes"), ("streams", "streams")):
            used, most = usage.get(what, 0), usage.get("limits", {}).get(f"max_{what}", -1)
            if most > 0 and used >= most * NEARLY_FULL:
                full = what == "storage" and used >= most * FULL
                text = f"the account uses {used} of its {most} {unit}"
                cure = f"{_RAISE}, or shorten retention" if what == "storage" else _RAISE
                found.append(Finding("limits", "problem" if full else "warning", text, cure))
    size = broker.connection.max_payload
    fine = f"{account.get('storage', 0)} bytes stored; a message may have {size} bytes"
    return found or [Finding("limits", "ok", fine)]


async def clock(broker: Broker) -> list[Finding]:
    before = time.time()
    return [skew("the broker", await broker.streams.registry.now(), before, time.time())]


async def streams(broker: Broker, project: Project) -> list[Finding]:
    names, rules, found = broker.names, broker.streams.rules, []
    if project.has_rules and _settable(project.settings.rules) != _settable(rules):
        text = "the rules in force are not those in the settings"
        found.append(
            Finding("streams", "warning", text, f"compare with `fiamme subjects`, or {_APPLY}")
        )
    wanted = {names.stream(rule.name): broker.streams.config(rule) for rule in rules.all()}
    copies: list[Finding] = []
    for name in (config["name"] for config in broker.streams.configs(rules)):
        if info := await broker.jetstream.stream_info(name):
            found += _differences(info["config"], wanted.get(name))
            found += _fullness(info)
            readers = await broker.jetstream.consumers(info["config"]["name"])
            copies += _replicas(info, readers, project.settings.broker.replicas)
        else:
            cure = f"{_APPLY}, and publish again whatever was waiting in it"
            found.append(Finding("streams", "problem", f"stream {name} is missing", cure))
    fine = Finding("streams", "ok", f"{len(wanted)} stream(s) match the rules in force")
    return (found or [fine]) + list(dict.fromkeys(copies))


def _settable(rules: Rules) -> set[object]:
    return {rules.default, *rules.subjects, *(rule.key for rule in rules.active_plain())}


def _fullness(info: Json) -> Iterator[Finding]:
    name, used, most = info["config"]["name"], info["state"]["bytes"], info["config"]["max_bytes"]
    if most > 0 and used >= most * NEARLY_FULL:
        text = f"stream {name} holds {used} of its {most} bytes, and refuses messages when full"
        level: Level = "problem" if used >= most * FULL else "warning"
        yield Finding("limits", level, text, "raise [broker] max_bytes, or shorten retention")


def _differences(actual: Json, wanted: Json | None) -> Iterator[Finding]:
    name = actual["name"]
    if (actual["storage"], actual["retention"]) != ("file", "limits"):
        text = f"stream {name} has {actual['storage']} storage and {actual['retention']} retention"
        cure = f"let agents empty it, delete it, and {_APPLY}: it needs file and limits"
        yield Finding("streams", "problem", text, cure)
    if wanted is None:
        return
    for key, setting in (("duplicate_window", "dedup_window"), ("max_age", "retention")):
        if wanted[key] and actual[key] != wanted[key]:
            has, should = (format_duration(c[key] / NANOSECONDS) for c in (actual, wanted))
            text = f"stream {name} has a {setting} of {has}, and its rule says {should}"
            yield Finding("streams", "problem", text, _APPLY)
    for key in ("max_msgs", "max_bytes", "max_msgs_per_subject"):
        if actual.get(key, -1) > 0 and actual.get("discard") != "new":
            text = f"stream {name} drops its oldest messages past {key} = {actual[key]}"
            cure = f"remove that limit with `nats stream edit {name}`, or set discard to new"
            yield Finding("streams", "problem", text, cure)


def _replicas(info: Json, consumers: list[Json], wanted: int) -> Iterator[Finding]:
    name, count = info["config"]["name"], info["config"]["num_replicas"]
    cluster = info.get("cluster") or {}
    if count < wanted:
        text = f"stream {name} has {count} replica(s), and the settings ask for {wanted}"
        yield Finding("replicas", "problem", text, _APPLY)
    elif count == 1 and cluster.get("name"):
        text = "streams have one replica on a cluster, so they stop when their server does"
        yield Finding("replicas", "warning", text, f"set [broker] replicas = 3, and {_APPLY}")
    elif late := [peer["name"] for peer in cluster.get("replicas") or () if not peer["current"]]:
        text = f"the replicas on {', '.join(sorted(late))} are offline or behind"
        yield Finding("replicas", "warning", text, "bring that server back before another fails")
    elif any(_current_copies(consumer) < count for consumer in consumers):
        text = f"a consumer on stream {name} has fewer than {count} current replicas"
        yield Finding("replicas", "warning", text, "stop no server until the broker has copied it")
    elif count > 1:
        yield Finding("replicas", "ok", f"streams have {count} current replicas")


def _current_copies(consumer: Json) -> int:
    followers = (consumer.get("cluster") or {}).get("replicas") or ()
    return 1 + sum(peer["current"] for peer in followers)
