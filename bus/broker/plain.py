"""The streams behind plain subjects: the user's own, which Fiamme only reads, and its own.

Fiamme's stream sends no acknowledgements, because those would answer other services' requests.
So Fiamme stores its own messages under their prefix, and then publishes a copy on the plain
subject. A user's stream that acknowledges a subject gets the message directly.
"""

import contextlib
import json
import re
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from fiamme.protocols.errors import SettingsError
from fiamme.protocols.settings.rule_changes import TURNED_OFF
from fiamme.protocols.settings.rules import PlainRule, Rules
from fiamme.protocols.subjects import covers, intersection, overlaps

from .bindings import Binding, bindings
from .client import Refused
from .jetstream import JetStream, Json
from .names import Names
from .registry import AgentRecord, Registry

LATE_SECONDS = 2.0
"""For how long after a rule is turned off a publisher may still follow it."""


def own_subjects(rules: Rules) -> list[str]:
    """The subjects of Fiamme's plain stream. The broker allows no overlap among them."""
    patterns = [rule.pattern for rule in rules.active_plain() if rule.stream is None]
    widest = [p for p in patterns if not any(o != p and covers(o, p) for o in patterns)]
    for index, first in enumerate(widest):
        for second in widest[:index]:
            if overlaps(first, second):
                raise SettingsError(
                    f"the plain patterns {second} and {first} partly overlap, which a stream "
                    "cannot hold; use one pattern that covers both"
                )
    return sorted(widest)


class PlainStreams:
    def __init__(self, jetstream: JetStream, names: Names, registry: Registry) -> None:
        self._jetstream, self._names, self._registry = jetstream, names, registry

    async def completed(self, rules: Rules, checked: Sequence[PlainRule]) -> Rules:
        """Fill in what the broker knows of each plain rule. New and `checked` rules must work."""
        keys, now, result = {rule.key for rule in checked}, 0.0, []
        for rule in rules.plain:
            if rule.stream and rule.until is None and (rule.key in keys or not rule.since):
                config = await self.check(rule)
                subjects = () if config.get("no_ack") else tuple(config.get("subjects") or ())
                work_queue = config["retention"] == "workqueue"
                rule = replace(rule, acknowledged=subjects, work_queue=work_queue)
            if not rule.since:
                rule = replace(rule, since=(now := now or await self._registry.now()))
            if rule.until == TURNED_OFF:
                rule = replace(rule, until=(now := now or await self._registry.now()))
            result.append(rule)
        return replace(rules, plain=tuple(result))

    async def check(self, rule: PlainRule) -> Json:
        """Return the configuration of the rule's stream, or raise if agents cannot use it."""
        stream, table = rule.stream or "", f'[subjects."{rule.pattern}"]'
        info = await self._jetstream.stream_info(stream)
        if info is None:
            raise SettingsError(
                f"{table} names the stream {stream}, which the broker does not have; check its "
                "name and [broker] domain, or leave `stream` out to have Fiamme make one"
            )
        config: Json = info["config"]
        subjects = config.get("subjects") or ()
        derived = config.get("sources") or config.get("subject_transform") or not subjects
        if not derived and not any(overlaps(subject, rule.pattern) for subject in subjects):
            raise SettingsError(
                f"{table} names the stream {stream}, whose subjects are {', '.join(subjects)}; "
                "use a pattern that matches them, or name another stream"
            )
        if config["retention"] == "workqueue":
            for consumer in await self._jetstream.consumers(stream):
                if not consumer["config"].get("description", "").startswith(self._names.owner()):
                    raise SettingsError(
                        f"{table} names the work queue {stream}, which {consumer['name']} "
                        "consumes, so agents would take its messages; name a stream with limits "
                        "or interest retention instead"
                    )
        return config

    async def explain_overlap(self, subjects: Sequence[str]) -> SettingsError:
        """The error for plain subjects that another stream already has."""
        with contextlib.suppress(Refused):
            for config in await self._jetstream.streams(subjects):
                theirs = config.get("subjects") or ()
                clash = [ours for ours in subjects if any(overlaps(ours, s) for s in theirs)]
                if clash and config["name"] != self._names.plain_stream:
                    return SettingsError(
                        f"the stream {config['name']} already has subjects of {clash[0]}; add "
                        f'stream = "{config["name"]}" under [subjects."{clash[0]}"]'
                    )
        return SettingsError(
            f"another stream already has subjects of {', '.join(subjects)}; "
            "name it as `stream` in that [subjects] table"
        )

    async def drained(self, rules: Rules) -> list[PlainRule]:
        """The rules that are turned off, and from which no message waits any more."""
        retired = [rule for rule in rules.plain if rule.until]
        now = await self._registry.now() if retired else 0.0
        return [rule for rule in retired if await self._is_drained(rules, rule, now)]

    async def _is_drained(self, rules: Rules, rule: PlainRule, now: float) -> bool:
        jetstream, end = self._jetstream, (rule.until or 0.0) + LATE_SECONDS
        if rule.stream is None:  # an agent that has not started yet may want its messages
            oldest = await jetstream.first(self._names.plain_stream, rule.pattern)
            return now > end and not (oldest and oldest.time <= end)
        if now <= end:
            return not await jetstream.stream_info(rule.stream)
        for agent in await self._registry.agents():
            for pattern in agent.patterns:
                for binding in bindings(self._names, rules, agent, pattern):
                    if binding.plain == rule and await self._waits(binding, end):
                        return False
        return True

    async def _waits(self, binding: Binding, end: float) -> bool:
        info = await self._jetstream.consumer_info(binding.stream, binding.consumer)
        if info is None:
            newest = await self._jetstream.last(binding.stream, binding.filter)
            return bool(newest and newest.time >= (binding.since or 0))
        done = info["ack_floor" if info["num_ack_pending"] else "delivered"]["stream_seq"]
        oldest = await self._jetstream.first(binding.stream, binding.filter, done)
        return bool(oldest and oldest.time <= end)

    async def delete_consumers(self, rule: PlainRule) -> None:
        """A consumer that is left behind would make an interest stream keep messages for ever."""
        stream = rule.stream or self._names.plain_stream
        for info in await self._jetstream.consumers(stream):
            if info["config"].get("description") == self._names.owner(rule.pattern):
                await self._jetstream.delete_consumer(stream, info["name"])

    async def unheard(self, rules: Rules, agents: Collection[AgentRecord]) -> list[str]:
        """A warning for each user's stream that has an agent's subjects and no plain rule."""
        patterns = [pattern for agent in agents for pattern in agent.patterns]
        try:
            configs = [c for c in await self._jetstream.streams(patterns) if not _is_internal(c)]
        except Refused:
            return []
        warnings = []
        for agent in agents:
            for config in configs:
                stream = config["name"]
                heard = [rule.pattern for rule in rules.active_plain() if rule.stream == stream]
                missed = dict.fromkeys(
                    intersection(subject, pattern)
                    for subject in config["subjects"]
                    for pattern in agent.patterns
                    if overlaps(subject, pattern) and not subject.startswith("$")
                )
                if shared := [s for s in missed if not any(covers(p, s) for p in heard)]:
                    tables = "".join(
                        f"\n[subjects.{_toml(subject)}]\nplain = true\nstream = {_toml(stream)}"
                        for subject in shared
                    )
                    warnings.append(
                        f"{agent.name} does not hear {', '.join(shared)} in the stream {stream}; "
                        f"if it should, add this to the settings:{tables}"
                    )
        return warnings


def _is_internal(config: Json) -> bool:
    """Whether a stream has no subjects of its own, or is one that any Fiamme namespace made."""
    first = (config.get("subjects") or ["_fiamme."])[0]
    prefixed = re.fullmatch(r"([^.]+)\.([^.]+)\.>", first)
    is_rule = prefixed and re.fullmatch("default|.+-[0-9a-f]{8}", prefixed[2])
    if prefixed and is_rule and config["name"] == f"{prefixed[1]}_{prefixed[2]}":
        return True
    return bool(first.startswith("_fiamme.") or config.get("description") == "fiamme")


def _toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
