"""Every stream, subject and consumer name that a namespace uses."""

from fiamme.protocols.wire.fingerprints import fingerprint, slug


class Names:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        # Outside `<namespace>.>`, so that a subscriber to that pattern gets only users' messages.
        self.internal = f"_fiamme.{namespace}."
        self.registry_stream = f"{namespace}_registry"
        self.control_stream = f"{namespace}_control"
        self.plain_stream = f"{namespace}_plain"
        self.chunk_stream = f"{namespace}_chunks"
        self.control_subjects = [
            f"{self.internal}{kind}.>" for kind in ("notice", "answer", "freed")
        ]
        self.rules = f"{self.internal}registry.rules"
        self.agents = f"{self.internal}registry.agent.*"

    def stream(self, rule: str) -> str:
        return f"{self.namespace}_{rule}"

    def subject(self, rule: str, subject: str, *, v2: bool = False) -> str:
        """No consumer of 0.1.0 matches a `v2` subject, which is in the same stream."""
        return f"{self.namespace}.{rule}{'_v2' if v2 else ''}.{subject}"

    def unprefixed(self, stored: str) -> str:
        """The subject of a message in a rule's stream, as its publisher wrote it."""
        return stored.removeprefix(f"{self.namespace}.").partition(".")[2]

    def bucket(self, rule: str) -> str:
        """The object store's bucket for a rule's large bodies."""
        return self.stream(rule)

    def bucket_stream(self, rule: str) -> str:
        return f"OBJ_{self.bucket(rule)}"

    def chunks(self, session: str) -> str:
        return f"{self.internal}chunks.{session}"

    def live(self, session: str) -> str:
        """Where the broker republishes a session's stored chunks, or workers reply to a query."""
        return f"{self.internal}live.{session}"

    def query(self, kind: str) -> str:
        return f"{self.internal}query.{kind}"

    def agent(self, name: str) -> str:
        return self.agents[:-1] + slug(name)

    def retirement(self, name: str) -> str:
        """The record of when an agent was last retired."""
        return f"{self.internal}registry.retired.{slug(name)}"

    def owner(self, plain_pattern: str = "") -> str:
        """The description of our consumers for a plain rule, which tells them from others'."""
        return f"fiamme {self.namespace} {plain_pattern}"

    @staticmethod
    def consumer(agent: str, pattern: str, *, v2: bool = False) -> str:
        """A changed pattern gets a new consumer: editing a filter skips waiting messages."""
        return f"{slug(agent)}{'_v2' if v2 else ''}_{fingerprint(pattern)[:12]}"

    @staticmethod
    def notice_consumer(ledger_id: str) -> str:
        return f"ledger_{ledger_id}"

    @staticmethod
    def signal_consumer(agent: str) -> str:
        return f"signals_{slug(agent)}"
