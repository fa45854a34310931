"""The dedup rules in force, which every process follows, and the stream behind each rule."""

import logging

from msgspec.structs import replace

from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.errors import BrokerError
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.settings.rules import Rule, Rules
from fiamme.protocols.subjects import check_subject

from .jetstream import NANOSECONDS, NO_STREAM, STREAM_EXISTS, ApiError, JetStream, Json
from .names import Names
from .registry import Registry

log = logging.getLogger("fiamme")

# With dedup off the broker still needs a window, to recognise a retried publish.
RETRY_WINDOW = 120.0
SHORTEST_CONTROL_RETENTION = 3600.0


class Streams:
    def __init__(self, jetstream: JetStream, names: Names, settings: Settings) -> None:
        self._jetstream = jetstream
        self._names = names
        self._settings = settings
        self._routes: dict[str, tuple[Rule, str]] = {}
        self.registry = Registry(jetstream, names)
        self.rules = settings.rules

    def route(self, subject: str) -> tuple[Rule, str]:
        """A subject's rule, and its subject on the wire. Refuses one that cannot be published."""
        route = self._routes.get(subject) if isinstance(subject, str) else None
        if route is None:
            check_subject(subject)
            if len(self._routes) > 10_000:
                self._routes.clear()
            rule = self.rules.for_subject(subject)
            route = self._routes[subject] = rule, self._names.subject(rule.name, subject)
        return route

    async def load(self) -> None:
        """Follow the rules in force. The first process to arrive sets them."""
        rules = await self.registry.get(self._names.rules, Rules)
        if rules is None:
            await self._update(None, shorten=False)
        else:
            self._follow(rules)

    async def apply(self, *, shorten: bool = False) -> None:
        """Put this process's rules in force."""
        await self._update(self._settings.rules, shorten=shorten)

    async def repair(self) -> None:
        """Recreate any stream that was deleted."""
        await self.load()
        for config in self._configs(self.rules):
            await self._ensure(config, edit=False)

    def config(self, rule: Rule) -> Json:
        """File storage, limited only by age: a restarted broker knows only stored messages' ids."""
        window = min(rule.dedup_window or RETRY_WINDOW, rule.retention)
        subjects = [self._names.subject(rule.name, ">")]
        return self._config(self._names.stream(rule.name), subjects, rule.retention, window)

    def _config(self, name: str, subjects: list[str], retention: float, window: float) -> Json:
        return {
            "name": name,
            "subjects": subjects,
            "storage": "file",
            "retention": "limits",
            "max_age": round(retention * NANOSECONDS),
            "duplicate_window": round(window * NANOSECONDS),
            "num_replicas": self._settings.broker.replicas,
        }

    def _configs(self, rules: Rules) -> list[Json]:
        names = self._names
        longest = max(SHORTEST_CONTROL_RETENTION, *(rule.retention for rule in rules.all()))
        control = self._config(names.control_stream, names.control_subjects, longest, RETRY_WINDOW)
        return [control, *map(self.config, rules.all())]

    async def _update(self, wanted: Rules | None, *, shorten: bool) -> None:
        names = self._names
        registry = self._config(names.registry_stream, [f"{names.internal}registry.>"], 0, 120)
        await self._ensure(registry | {"max_msgs_per_subject": 1}, edit=wanted is not None)
        drained: list[Rule] = []

        async def change(current: Rules | None, _: float) -> Rules:
            if current and wanted is None:
                return current
            rules = wanted or self.rules
            if current:
                drained[:] = [rule for rule in current.retired if await self._is_empty(rule)]
                rules = _next_rules(current, rules, drained, shorten)
            # Streams come first, so that no process follows a rule that the broker refused.
            for config in self._configs(rules):
                await self._ensure(config, edit=True, shorten=shorten)
            return rules

        self._follow(await self.registry.update(names.rules, Rules, change))
        for rule in drained:
            if rule.name not in {kept.name for kept in self.rules.all()}:
                stream = names.stream(rule.name)
                await self._jetstream.call(f"STREAM.DELETE.{stream}", None, NO_STREAM)

    async def _is_empty(self, rule: Rule) -> bool:
        info = await self._jetstream.stream_info(self._names.stream(rule.name))
        return not info or not info["state"]["messages"]

    async def _ensure(self, wanted: Json, *, edit: bool, shorten: bool = False) -> None:
        name = wanted["name"]
        try:
            info = await self._jetstream.stream_info(name)
            if info is None:
                await self._jetstream.call(f"STREAM.CREATE.{name}", wanted, STREAM_EXISTS)
            elif edit:
                # An update replaces the whole config, so start from what is there.
                actual = info["config"]
                config = actual | {key: wanted[key] for key in ("max_age", "duplicate_window")}
                config["num_replicas"] = max(actual["num_replicas"], wanted["num_replicas"])
                if not shorten:
                    config["max_age"] = max(actual["max_age"], wanted["max_age"])
                if config != actual:
                    await self._jetstream.call(f"STREAM.UPDATE.{name}", config)
        except ApiError as error:
            raise BrokerError(
                f"{error}; check the namespace, dedup_window, retention and [broker] replicas "
                "against the broker's limits and its other streams"
            ) from None

    def _follow(self, rules: Rules) -> None:
        if rules != self.rules:
            self.rules = rules
            self._routes.clear()


def _next_rules(current: Rules, wanted: Rules, drained: list[Rule], shorten: bool) -> Rules:
    """The rules that replace `current`. Removed rules retire, and retention does not shrink."""
    before = {rule.pattern: rule for rule in current.all()}

    def kept(rule: Rule) -> Rule:
        old = before.get(rule.pattern)
        if shorten or old is None or old.retention <= rule.retention:
            return rule
        log.warning(
            "retention of %s stays %s, since shortening it deletes messages; "
            "run `fiamme subjects --apply` to shorten it",
            rule.pattern or "[defaults]",
            format_duration(old.retention),
        )
        return replace(rule, retention=old.retention)

    staying = {rule.pattern for rule in wanted.subjects}
    removed = [rule for rule in (*current.subjects, *current.retired) if rule not in drained]
    return Rules(
        default=kept(wanted.default),
        subjects=tuple(map(kept, wanted.subjects)),
        retired=tuple(rule for rule in removed if rule.pattern not in staying),
    )
