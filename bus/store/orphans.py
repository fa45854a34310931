"""Messages that wait for a handler which a deploy has removed."""

from collections.abc import Callable, Collection

import msgspec

from fiamme.bus.ledger.transaction import Transaction

from . import claims, processes, schedules, stalls
from .leases import Activity
from .stalls import Stall


def patterns_served(tx: Transaction, *, live: bool = True) -> set[tuple[str, str]]:
    """Each agent and pattern of the live workers, or else of all that the ledger remembers."""
    return {
        (agent, pattern)
        for _, machine, pid, state, _, _, expires, agents in tx.run("report_workers")
        if not live
        or (state == "running" and expires > tx.now and not processes.is_dead(machine, pid))
        for agent, activity in msgspec.json.decode(agents, type=dict[str, Activity]).items()
        for pattern in activity.patterns
    }


def review(
    tx: Transaction,
    agent: str,
    patterns: Collection[str],
    route: Callable[[str], str | None],
    functions: dict[str, str],
) -> None:
    """Give each such message to the handler that fits it now, and report the rest.

    A schedule's run goes to the schedule of the function of the same name. `functions` has those
    names, by pattern.
    """
    schedules.name_functions(tx, agent, functions)
    names = schedules.function_names(tx, agent)
    by_name = {name: pattern for pattern, name in functions.items() if name}

    def new_pattern(subject: str) -> str | None:
        is_tick = subject.startswith(schedules.TICK_SUBJECTS)
        return by_name.get(names.get(subject, "")) if is_tick else route(subject)

    left = claims.reroute(tx, agent, patterns, new_pattern)
    if left:  # in a rolling deploy, another replica may have the handler
        left -= {pattern for name, pattern in patterns_served(tx) if name == agent}
    stalls.keep_only(tx, "no_handler", agent, left)
    for pattern in left:
        for seq, session, subject, block in tx.run("first_ready", agent=agent, handler=pattern):
            reason = (
                f"messages wait for {agent}'s handler of {pattern}, which a deploy has removed; "
                "put the handler back, or cancel their sessions"
            )
            stall = Stall(
                cause="no_handler",
                agent=agent,
                item=pattern,
                topic=pattern,
                reason=reason,
                session=session,
                subject=subject,
                headers=block,
                handling=seq,
            )
            stalls.report(tx, stall)
