"""Every trial, with its size. A trial runs one contender once, and gives figures."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from . import chunks, footprint, large, stalls, throughput
from .rig import Figures, Rig
from .throughput import RELAY, backlog

BACKLOG = 20_000
MILLION = 1_000_000


class Trial(NamedTuple):
    run: Callable[[Rig], Awaitable[Figures]]
    repeated: bool


def once(function: Callable[..., Awaitable[Figures]], *arguments, **options) -> Trial:
    """For a trial that is long, or whose figure timers set."""
    return Trial(lambda rig: function(rig, *arguments, **options), False)


def repeated(function: Callable[..., Awaitable[Figures]], *arguments, **options) -> Trial:
    return once(function, *arguments, **options)._replace(repeated=True)


TRIALS = {
    "fiamme-agent": once(backlog, "ours.agent", 800, "distant"),
    "dbos-agent": once(backlog, "durable.agent", 800, "distant"),
    "fiamme-agent-four": once(backlog, "ours.agent", 3200, "distant", replicas=4),
    "dbos-agent-four": once(backlog, "durable.agent", 3200, "distant", replicas=4),
    "fiamme-steps-distant": once(backlog, "ours.steps", 20, "distant"),
    "dbos-steps-distant": once(backlog, "durable.steps", 20, "distant"),
    "fiamme-steps": repeated(backlog, "ours.steps", 50),
    "dbos-steps": repeated(backlog, "durable.steps", 50),
    "fiamme": repeated(backlog, RELAY, BACKLOG, concurrency=256),
    "release": repeated(throughput.released, BACKLOG),
    "faststream": repeated(backlog, "fast_stream.each", 10_000),
    "faststream-batch": repeated(backlog, "fast_stream.batched", BACKLOG),
    "fiamme-traced": repeated(throughput.traced, RELAY, 5000),
    "faststream-traced": repeated(throughput.traced, "fast_stream.each", 5000),
    "dbos": once(backlog, "durable.relay", 500),
    "fiamme-distant": once(backlog, RELAY, 10_000, "distant", concurrency=256),
    "fiamme-chain": once(throughput.chain),
    "fiamme-blocked": once(stalls.blocked_statement),
    "fiamme-idle": once(footprint.idle),
    "fiamme-large": once(backlog, RELAY, 100, concurrency=256, size=MILLION),
    "fiamme-outage": once(footprint.outage, 100, MILLION),
    "fiamme-object": repeated(large.one_body, 64 * 2**20),
    "fiamme-object-postgres": repeated(large.one_body, 64 * 2**20, "postgres"),
    "fiamme-objects": once(large.backlog, 8, 50 * MILLION),
    "fiamme-keyed": once(backlog, RELAY, 10_000, concurrency=256, keyed=True),
    "fiamme-parked": once(footprint.parked, 100_000),
    "fiamme-chunks": once(chunks.latency, 200),
    "fiamme-cancel": once(stalls.mass_cancel, "sqlite", 50_000),
    "fiamme-cancel-postgres": once(stalls.mass_cancel, "postgres", 50_000),
    "fiamme-history": once(throughput.with_history, 10_000, MILLION),
    "fiamme-delayed": once(stalls.many_delayed, "sqlite", MILLION),
    "fiamme-delayed-postgres": once(stalls.many_delayed, "postgres", MILLION),
}
