"""The rules in force, which every process follows, and the streams behind them."""

import logging
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fiamme.protocols.settings.model import Settings
from fiamme.protocols.settings.rule_changes import next_rules
from fiamme.protocols.settings.rules import Rule, Rules
from fiamme.protocols.subjects import check_subject

from .jetstream import NANOSECONDS, STREAM_EXISTS, SUBJECTS_OVERLAP, ApiError, JetStream, Json
from .names import Names
from .plain import PlainStreams, own_subjects
from .registry import Registry

log = logging.getLogger("fiamme")

# A stream needs a window to recognise a retried publish, even with dedup off. Given 0, the broker
# uses two minutes, or its own limit or the retention if either is shorter.
BROKERS_WINDOW = 0.0
# The broker compares ids across subjects and drops in silence. For other services' messages,
# the inbox is the better judge.
PLAIN_WINDOW = 0.1
SHORTEST_CONTROL_RETENTION = 3600.0
CHUNK_RETENTION = 3600.0
# An object is written before its message, and read after its message is delivered.
LONGEST_OBJECT_MARGIN = 600.0


class Route(NamedTuple):
    rule: Rule
    address: str
    """The subject on which a stream stores and acknowledges the message."""
    copied: bool
    """Whether a copy then goes to the plain subject."""


class KnownRules(Struct, frozen=True):
    """The rules that a worker last saw. It restores them if the broker comes back empty."""

    registry_created: str
    rules: Rules


class Streams:
    def __init__(self, jetstream: JetStream, names: Names, settings: Settings) -> None:
        self._jetstream = jetstream
        self._names = names
        self._settings = settings
        self._routes: dict[str, Route] = {}
        self.registry = Registry(jetstream, names)
        self.plain = PlainStreams(jetstream, names, self.registry)
        self.rules = settings.rules
        self.known: KnownRules | None = None
        """Set only in workers, since a publisher's credentials may not change the rules."""

    def route(self, subject: str) -> Route:
        """Raises UsageError for a subject that cannot be published."""
        route = self._routes.get(subject) if isinstance(subject, str) else None
        if route is None:
            check_subject(subject)
            if len(self._routes) > 10_000:
                self._routes.clear()
            rule, plain = self.rules.for_subject(subject), self.rules.plain_for(subject)
            if plain and plain.acknowledges(subject):
                route = Route(rule, subject, False)
            else:
                route = Route(rule, self._names.subject(rule.name, subject), plain is not None)
            self._routes[subject] = route
        return route

    async def load(self) -> None:
        """Follow the rules in force. The first process to arrive sets them."""
        rules = await self.registry.get(self._names.rules, Rules)
        max_body = self._settings.broker.max_body
        if rules is None or await self._lost_rules():
            await self._update(None)
        elif self.known and not rules.v2 and (max_body or await self._has_v2()):
            await self.add_v2()  # 0.1.0 drops the flag when it changes the rules
        else:
            self._follow(rules)

    async def apply(self, *, shorten: bool = False) -> None:
        """Put this process's rules in force."""
        await self._update(self._settings.rules, force=shorten)

    async def add_v2(self) -> None:
        """Give every stream its v2 subjects, and have workers consume them."""
        await self._update(None, v2=True)

    async def _has_v2(self) -> bool:
        rule = self.rules.default.name
        info = await self._jetstream.stream_info(self._names.stream(rule))
        return bool(info and self._names.subject(rule, ">", v2=True) in info["config"]["subjects"])

    async def repair(self) -> None:
        """Recreate any stream that was deleted."""
        await self.load()
        for config in self.configs(self.rules):
            await self._ensure(config, edit=False)

    async def ensure_chunks(self) -> None:
        """The first chunk makes this stream, so a project that emits none does without it."""
        names, every = self._names, self._names.chunks(">")
        config = self._config(names.chunk_stream, [every], CHUNK_RETENTION)
        config["republish"] = {"src": every, "dest": names.live(">")}
        await self._ensure(config, edit=False)

    async def drop_drained(self) -> None:
        """Remove the plain rules that are turned off, once agents have caught up with them."""
        if await self.plain.drained(self.rules):
            await self._update(None)

    def config(self, rule: Rule, variants: tuple[bool, ...] = (False,)) -> Json:
        """File storage that never evicts: a restarted broker knows only stored messages' ids."""
        window = min(rule.dedup_window, rule.retention) or BROKERS_WINDOW
        subjects = [self._names.subject(rule.name, ">", v2=v2) for v2 in variants]
        return self._config(self._names.stream(rule.name), subjects, rule.retention, window)

    def configs(self, rules: Rules) -> list[Json]:
        """Every stream that Fiamme keeps under these rules."""
        names = self._names
        longest = max(SHORTEST_CONTROL_RETENTION, *(rule.retention for rule in rules.all()))
        control = self._config(names.control_stream, names.control_subjects, longest)
        configs = [
            self._registry_config(),
            control,
        ]
        configs += [self.config(rule, rules.variants()) for rule in rules.all()]
        if own := [plain.pattern for plain in rules.plain if plain.stream is None]:
            retention = max(rule.retention for pattern in own for rule in rules.holding(pattern))
            subjects = own_subjects(rules) or [f"{names.internal}plain"]
            config = self._config(names.plain_stream, subjects, retention, PLAIN_WINDOW)
            configs.append(config | {"no_ack": True, "description": "fiamme"})
        return configs + self._bucket_configs(rules) if self._settings.broker.max_body else configs

    def _bucket_configs(self, rules: Rules) -> list[Json]:
        """Each rule has a bucket in the object store, which keeps a body as long as its message."""
        names, configs = self._names, []
        for rule in rules.all():
            subjects = [f"$O.{names.bucket(rule.name)}.{kind}.>" for kind in "CM"]
            age = rule.retention + min(rule.retention, LONGEST_OBJECT_MARGIN)
            config = self._config(names.bucket_stream(rule.name), subjects, age)
            configs.append(config | {"allow_rollup_hdrs": True, "discard": "new"})
        return configs

    def _registry_config(self) -> Json:
        names = self._names
        config = self._config(names.registry_stream, [f"{names.internal}registry.>"], 0)
        return config | {"max_msgs_per_subject": 1}

    def _config(
        self, name: str, subjects: list[str], retention: float, window: float = BROKERS_WINDOW
    ) -> Json:
        config = {
            "name": name,
            "subjects": subjects,
            "storage": "file",
            "retention": "limits",
            "max_age": round(retention * NANOSECONDS),
            "duplicate_window": round(window * NANOSECONDS),
            "num_replicas": self._settings.broker.replicas,
        }
        size = self._settings.broker.max_bytes
        return config | {"max_bytes": size, "discard": "new"} if size else config

    async def _lost_rules(self) -> Rules | None:
        known = self.known
        lost = known and known.registry_created != await self.registry.created()
        return known.rules if known and lost else None

    async def _update(self, wanted: Rules | None, *, force: bool = False, v2: bool = False) -> None:
        await self._ensure(self._registry_config(), edit=False)
        lost, created = await self._lost_rules(), await self.registry.created()
        before, v2 = self.rules, v2 or bool(self._settings.broker.max_body)
        warnings: list[str] = []

        async def change(current: Rules | None, _: float) -> Rules:
            nonlocal before, warnings
            rules = before = current or self.rules
            if lost:
                rules, warnings = next_rules(rules, lost)
            if wanted:
                not_plain = self._settings.not_plain
                rules, warnings = next_rules(rules, wanted, not_plain, force=force)
                retired = [rule for rule in rules.retired if await self._may_hold(rule, before)]
                rules = replace(rules, retired=tuple(retired))
            if not rules.v2 and (v2 or (wanted and await self._has_v2())):
                rules = replace(rules, v2=True)
            finished = await self.plain.drained(rules)
            rules = replace(rules, plain=tuple(r for r in rules.plain if r not in finished))
            rules = await self.plain.completed(rules, wanted.plain if wanted else ())
            # Streams come first, so that no process follows a rule that the broker refused.
            if wanted or rules != current:
                edit = bool(wanted or lost or not current or rules.v2 != current.v2)
                for config in self.configs(rules):
                    # A first start that failed may have left streams that reserve too much.
                    await self._ensure(config, edit=edit, force=force, shrink=force or not current)
                if edit and not self._settings.broker.max_body:
                    # Another service's buckets must follow a change of retention too.
                    for config in self._bucket_configs(rules):
                        if await self._jetstream.stream_info(config["name"]):
                            await self._ensure(config, edit=True, force=force)
            return rules

        rules = await self.registry.update(self._names.rules, Rules, change)
        if self.known:
            self.known = KnownRules(created, rules)
        self._follow(rules)
        for warning in warnings:
            log.warning("%s", warning)
        await self._delete_unused(before, rules)

    async def _delete_unused(self, before: Rules, after: Rules) -> None:
        for plain in before.plain:
            if plain.key not in {kept.key for kept in after.plain}:
                await self.plain.delete_consumers(plain)
        for name in self._stream_names(before) - self._stream_names(after):
            await self._jetstream.delete_stream(name)

    def _stream_names(self, rules: Rules) -> set[str]:
        return {config["name"] for config in self.configs(rules) + self._bucket_configs(rules)}

    async def _may_hold(self, rule: Rule, before: Rules) -> bool:
        """A rule that has only just been removed may still get messages from a slow publisher."""
        info = await self._jetstream.stream_info(self._names.stream(rule.name))
        return bool(info and (info["state"]["messages"] or rule not in before.retired))

    async def _ensure(
        self, wanted: Json, *, edit: bool, force: bool = False, shrink: bool = False
    ) -> None:
        """`force` allows a shorter retention, and `shrink` a smaller size."""
        name = wanted["name"]
        try:
            info = await self._jetstream.stream_info(name)
            if info is None:
                await self._jetstream.call(f"STREAM.CREATE.{name}", wanted, STREAM_EXISTS)
            elif edit and (config := self._edited(info, wanted, force, shrink)) != info["config"]:
                await self._jetstream.call(f"STREAM.UPDATE.{name}", config)
        except ApiError as error:
            if error.code == SUBJECTS_OVERLAP and name == self._names.plain_stream:
                raise await self.plain.explain_overlap(wanted["subjects"]) from None
            raise

    def _edited(self, info: Json, wanted: Json, force: bool, shrink: bool) -> Json:
        """An update replaces the whole configuration, so start from what is there."""
        actual, names = info["config"], self._names
        config: Json = actual | {"max_age": wanted["max_age"]}
        config["num_replicas"] = max(actual["num_replicas"], wanted["num_replicas"])
        if not force:
            config["max_age"] = max(actual["max_age"], wanted["max_age"])
        if wanted["name"] not in (names.registry_stream, names.control_stream):
            config["duplicate_window"] = wanted["duplicate_window"]
        if wanted["name"] == names.plain_stream:
            config["subjects"] = wanted["subjects"]
        else:
            config["subjects"] = list(dict.fromkeys(actual["subjects"] + wanted["subjects"]))
        if size := wanted.get("max_bytes"):
            # The broker deletes what no longer fits. Leave room for what is arriving meanwhile.
            limited, fits = actual["max_bytes"] > 0, info["state"]["bytes"] <= size * 0.9
            if (limited and size >= actual["max_bytes"]) or (fits and (shrink or not limited)):
                config |= {"max_bytes": size, "discard": "new"}
        return config

    def _follow(self, rules: Rules) -> None:
        if self.known:
            self.known = replace(self.known, rules=rules)
        if rules != self.rules:
            self.rules = rules
            self._routes.clear()
