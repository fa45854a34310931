"""Which part, and which run of it, each of an attempt's chunks belongs to."""

from fiamme.bus.chunks.sender import ChunkSender, PartRun
from fiamme.bus.store.work import Claim
from fiamme.protocols.wire.fingerprints import fingerprint

from .operations import Operation


class Emitter:
    """A part is a step, an effect, or None for the rest of the handler."""

    def __init__(self, claim: Claim, sender: ChunkSender) -> None:
        self._claim, self._sender = claim, sender
        self._runs: dict[Operation | None, PartRun] = {}

    def emit(self, part: Operation | None, data: object) -> None:
        run = self._runs.get(part) or self._runs.setdefault(part, self._run(part, 0))
        self._sender.emit(run, data)

    def begin(self, part: Operation | None) -> None:
        """The part's code is about to run, perhaps not for the first time."""
        earlier = self._runs.get(part)
        if earlier or self._claim.fence > 1:
            self._runs[part] = run = self._run(part, earlier.run[2] + 1 if earlier else 0)
            self._sender.begin(run)

    def _run(self, part: Operation | None, number: int) -> PartRun:
        claim, envelope = self._claim, self._claim.envelope
        name = f"{claim.agent}/{envelope.id[:16]}"
        if part:
            name += f"/{part.kind}/{part.name}"
            if part.key is not None:
                name += f"/{fingerprint(part.key)[:16]}"
        return PartRun(envelope.session, name, (envelope.time, claim.fence, number))
