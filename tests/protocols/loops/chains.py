"""Drive the detector as the bus does: each message is the child of the one before."""

from itertools import cycle, islice

import msgspec

from fiamme.protocols.loops.cycles import examine
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.loops.trail import Trail

DEFAULTS = LoopLimits()


def chain(bodies, agents="ab", *, count=500, limits=DEFAULTS, options=lambda hop: {}):
    """The examinations up to the first stop. The trail crosses the wire at each hop."""
    trail, seen = Trail(), []
    for hop, (body, agent) in enumerate(zip(islice(bodies, count), cycle(agents), strict=False)):
        if isinstance(body, str):
            body = body.encode()
        elif not isinstance(body, bytes):
            body = msgspec.json.encode(body)
        seen.append(examine(trail, agent, "work", body, limits, **options(hop)))
        if seen[-1].stop:
            break
        trail = msgspec.json.decode(msgspec.json.encode(seen[-1].trail), type=Trail)
    return seen


def stops_within(count, bodies, agents="ab", **more):
    """The message that is held counts as one."""
    return chain(bodies, agents, count=count, **more)[-1].stop is not None


def ring(size):
    return [f"agent-{n}" for n in range(size)]
