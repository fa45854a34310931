"""Steps: work that is paid for once, and the spending that goes with it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from fiamme.agents.attempt.attempt import Handling, inside
from fiamme.agents.invoking import check_callable, invoke, resolved, result_type
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.protocols.codec.payloads import as_stored, decode_result, encode_result
from fiamme.protocols.errors import UsageError

ADOPT_SECONDS = 600.0
MAX_RESULT_BYTES = 16 * 2**20


async def step(
    handling: Handling,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    returns: object,
) -> Any:
    check_callable("step", function)
    runtime, annotation = handling.runtime, result_type(function, returns)
    with handling.named("step", name), runtime.tracing.inner("step", name) as span:
        stored = (await handling.recorded()).get(("step", name))
        span.set_attribute("fiamme.replayed", stored is not None)
        if stored is not None:
            result = decode_result(stored, annotation)
        else:
            handling.course.check_budget()
            with handling.working("step", name):
                started = time.time()
                result = await _run(handling, name, function, args, annotation)
                runtime.reach("step ran", handling)
                data = _frozen(name, result, annotation)
                result = as_stored(result, data, annotation)
                handling.note_step("step", name, data, started)
                await handling.save()
            runtime.reach("step", handling)
    handling.after_step(replayed=stored is not None)
    return result


async def _run(
    handling: Handling,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    annotation: object,
) -> Any:
    """A thread outlives a timeout. A later attempt waits for it, rather than paying again."""
    runtime, place, started = handling.runtime, (handling.claim.seq, name), time.time()

    def keep(thread: asyncio.Future[Any]) -> None:
        runtime.abandoned[place] = thread
        thread.add_done_callback(store)

    def store(thread: asyncio.Future[Any]) -> None:
        """For an attempt in another process, or a much later one."""
        thread.get_loop().call_later(ADOPT_SECONDS, runtime.abandoned.pop, place, None)
        with contextlib.suppress(Exception):
            row = {"started": started, "value": _frozen(name, thread.result(), annotation)}
            write = runtime.ledger.write(
                lambda tx: tx.run(
                    "write_late_step", handling=place[0], name=name, now=tx.now, **row
                )
            )
            write.add_done_callback(lambda done: done.exception())

    if thread := runtime.abandoned.get(place):
        await asyncio.wait([thread])
        runtime.abandoned.pop(place, None)
        if not thread.exception():
            return await resolved(thread.result())
    return await invoke(function, args, keep)


def _frozen(name: str, result: object, annotation: object) -> bytes:
    try:
        data = encode_result(result, annotation)
    except UsageError as error:
        raise UsageError(f"step {name!r}: {error}") from None
    if len(data) > MAX_RESULT_BYTES:
        raise UsageError(
            f"step {name!r} gave {len(data):,} bytes, over the limit of {MAX_RESULT_BYTES:,}; "
            "store the data elsewhere and return a reference"
        )
    return data


def spend(handling: Handling, tokens: int, cost: float) -> None:
    handling.check_open("ctx.spend")
    try:
        valid = 0 <= tokens == int(tokens) < 2**50 and math.isfinite(cost) and cost >= 0
    except (TypeError, ValueError, OverflowError):
        valid = False
    if not valid:
        raise UsageError(
            f"ctx.spend(tokens={tokens!r}, cost={cost!r}) cannot count; "
            "give a whole number of tokens and a finite cost, neither negative"
        )
    tokens, cost = int(tokens), float(cost)
    if handling.spends is not None and not inside.get():
        # The code after a replayed step runs again, and reports what the step spent again.
        amount = f"{tokens} {cost!r}"
        handling.spends[amount] += 1
        name = f"{amount} #{handling.spends[amount]}"
        if not handling.known("spend", name):
            handling.note_step("spend", name, b"")
        elif handling.has_replayed:
            return
    notes = handling.note()
    notes.tokens += tokens
    notes.cost += cost
    if metrics := handling.runtime.metrics:
        labels = {AGENT: handling.claim.agent}
        metrics.tokens.add(tokens, labels)
        metrics.cost.add(cost, labels)
