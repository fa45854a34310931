"""The transactions that can meet, each with the guards that keep it right."""

import time
from functools import partial
from itertools import combinations_with_replacement
from unittest.mock import patch

from msgspec.structs import replace

from fiamme.bus.ledger.user_sql import Statement
from fiamme.bus.store import (
    agent_tables,
    attempts,
    blocked,
    claims,
    decisions,
    duplicates,
    effects,
    incidents,
    journal,
    ordering,
    outbox,
    permits,
    pruning,
    resolution,
    runs,
    schedules,
    settling,
    stalls,
    verdicts,
    waits,
    work,
)
from fiamme.bus.store.claims import InboundMessage, Subscription
from fiamme.bus.store.decisions import Target
from fiamme.bus.store.effects import EffectId
from fiamme.bus.store.events import DuplicateStopped
from fiamme.bus.store.incidents import Case, Problem
from fiamme.bus.store.leases import Lease
from fiamme.protocols.calendar.units import Rate
from fiamme.protocols.flow import Limit, Reservation
from fiamme.protocols.loops.budgets import Breach
from fiamme.protocols.replay import Record
from fiamme.protocols.wire import headers, identity
from fiamme.protocols.wire.notices import DuplicateNotice
from fiamme.protocols.wire.outgoing import Outgoing
from fiamme.protocols.wire.signals import Question, Signal
from fiamme.protocols.wire.verdicts import Verdict

from .racing import Race

START = round(time.time() - 100)
SESSION = identity.task("in", b"", "text/plain", START, key="m").session
SUB_TASK = "5" * 32
FAILED = Problem("failed", ("failed",), "it failed")
TOO_FAR = verdicts.Stop(Breach("budget", "max_hops", "too far", ""), "", 0, 0)
CHARGE = EffectId("agent", "charge", 1, "order")
QUESTION = Question(None, "approve", "order")
_SUCCESSES = {}


def admit(tx, _=None, key="m", copy=0, session=None, agent="agent", **options):
    """Gives the claim, if the message is claimed."""
    envelope = identity.task("in", b"", "text/plain", START + copy, key=key)
    envelope.session = session or envelope.session
    subscription, position = Subscription(agent, "default", 3600.0), (START + copy) * 10**9
    block = headers.render(envelope)
    inbound = InboundMessage(subscription, "in", envelope, block, b"", position, **options)
    [claimed] = claims.receive(tx, [[inbound]])
    return claimed[0] if claimed else None


def quietly(function, **options):
    """For a result that holds numbers or times, which differ from run to run."""

    def call(tx, given):
        function(tx, given, **options)

    return call


def fenced(logic):
    return lambda tx, claim: attempts.fenced(tx, claim, None, lambda tx, row: logic(tx, row, claim))


def commit(tx, claim, ending=None):
    completion = work.Completion(claim, 1.0, ending)
    statement = Statement("INSERT INTO results VALUES (1)", {})
    success = attempts.Success(completion, None, False, [Outgoing("out", b"", b"")], [statement])
    # As in a worker, a transaction that runs again gets the same request.
    return attempts.commit(tx, [_SUCCESSES.setdefault((claim.seq, tx.database), success)])


def take_due(tx):
    return claims.take_due(tx, "agent", "in", 10, 1000)


def take(tx, _=None):
    return len(take_due(tx))


def take_over(tx, _=None):
    """As worker `b` would once the lease of `a` has lapsed."""
    return len(work.take_back(tx, "a", crashed=True)), take(tx)


def store_step(tx, claim):
    step = Record(claim.seq, "step", "draft", 1.0, 2.0, b"1")
    return attempts.checkpoint(tx, [(claim, journal.Entries([step]))])


def take_over_and_replay(tx, claim):
    return take_over(tx), list(journal.read(tx, claim.seq))


def incident_of(tx):
    [(id,)] = tx.database.run_sql("SELECT id FROM fiamme.incidents", {})
    return Target("incident", id)


def resume(tx, _=None, happened=None):
    return [each.state for each in decisions.resume(tx, incident_of(tx), happened, None)]


def cancel(tx, _=None):
    return [each.state for each in decisions.cancel(tx, incident_of(tx))]


def decide_one(tx, _=None, action="cancelled"):
    return resolution.resolve(tx, incident_of(tx), action, message=SESSION).changed


def cancel_session(tx, _=None):
    decisions.cancel(tx, Target("session", SESSION))


def resume_session(tx, _=None):
    decisions.resume(tx, Target("session", SESSION), None, None)


def ask_again(tx, _=None, token="second"):
    """The broker dropped a copy of the message, and the copy's sender waits for the answer."""
    where = {"id": SESSION, "session": SESSION, "subject": "in", "rule": "default"}
    copy = DuplicateNotice(**where, source="client", time=START + 1, reply=token)
    duplicates.record(tx, token, DuplicateStopped("broker", copy))


def ask_again_inside(tx, _):
    ask_again(tx, token="third")


postpone = fenced(lambda tx, row, _: work.postpone(tx, row, 0, "failed"))
queue_behind = fenced(lambda tx, row, _: work.queue_behind(tx, row, "key"))
skip = fenced(lambda tx, row, _: work.skip(tx, row, "ended", whole_session=False))
hold = fenced(
    lambda tx, row, claim: verdicts.hold_unless_cancelled(
        tx, [Case(row, claim.envelope, FAILED, failed=True)]
    )[row.seq]
)
stop = fenced(lambda tx, row, claim: verdicts.stop(tx, row, claim, [], TOO_FAR))
ask = fenced(
    lambda tx, row, _: (
        waits.poll(tx, row, waits.Request("w", QUESTION, b"1", None, 999), 0)[0].state
    )
)
park = fenced(lambda tx, row, claim: waits.park(tx, row, claim.envelope, ["w"], 0))
copy = quietly(admit, copy=1)


def answer(tx, _=None, after=0):
    waits.answer(tx, [{QUESTION.id: Signal("id", START + after, "text/plain", b"yes")}])


def asking(tx, **options):
    ask(tx, claim := admit(tx, **options))
    return claim


def parked(tx):
    park(tx, asking(tx))


def ready(tx):
    admit(tx, wanted=False)


def held(tx, **options):
    hold(tx, admit(tx, **options))


def behind(tx):
    """Gives the claim of the message that is ahead."""
    ahead = admit(tx, key="ahead", serial="key")
    admit(tx, serial="key")
    return ahead


def burst(tx, keys=("ahead", "m")):
    """`cancel_session` and the copies concern "m". The last message would lead the batch."""
    for key in keys:
        admit(tx, key=key, serial="key", wanted=False)


def form_batch(tx, _=None):
    return len(take_in_order(tx, debounce=1))


def batched(tx):
    """Gives the claim of a batch's leader."""
    burst(tx, ("m", "later"))
    return take_in_order(tx, debounce=1)[0]


def join_burst(tx, _):
    admit(tx, key="last", serial="key", wanted=False)


def done(tx, **options):
    commit(tx, admit(tx, **options))


def every_pair(name, prepare, of_a, of_others=()):
    """`of_a` need the claim, so they race as worker `a`, whose writes may use two connections."""
    moves = {**of_a, **dict(of_others)}
    return {
        f"{name}: {x}, {y}": Race(
            prepare, moves[x], moves[y], b_is="a" if y in of_a else "b", a_may_pass=x == "claim"
        )
        for x, y in combinations_with_replacement(moves, 2)
    }


_ON_A_CLAIM = {
    "commit": commit,
    "postpone": postpone,
    "queue_behind": queue_behind,
    "give_back": lambda tx, claim: work.give_back(tx, [claim]),
    "hold": hold,
    "skip": skip,
    "park": park,
}
_ANY_TIME = {"copy": copy, "ask again": ask_again}
_IN_A_BURST = {"join": join_burst, "cancel": cancel_session, **_ANY_TIME}
TRANSITIONS = {
    **every_pair("claimed", asking, _ON_A_CLAIM, {"take_over": take_over, **_ANY_TIME}),
    **every_pair("ready", ready, {}, {"claim": take, "cancel": cancel_session, **_ANY_TIME}),
    **every_pair("parked", parked, {}, {"unpark": answer, "cancel": cancel_session, **_ANY_TIME}),
    **every_pair("held", held, {}, {"resume": resume, "cancel": cancel, **_ANY_TIME}),
    **every_pair("blocked", behind, {"unblock": commit}, {"cancel": cancel_session, **_ANY_TIME}),
    **every_pair("burst", burst, {}, {"step_back and promote": form_batch, **_IN_A_BURST}),
    **every_pair("batched", batched, {"commit_with": commit}, _IN_A_BURST),
}


def nothing(tx):
    return None


def both(first, second):
    def run(tx, given):
        first(tx, given)
        second(tx, given)

    return run


def two_claims(tx, **options):
    return admit(tx, **options), admit(tx, key="n", session=SESSION, **options)


def on(number, logic, **options):
    return lambda tx, pair: logic(tx, pair[number], **options)


def one_held_and_one_claimed(tx, how=hold):
    first, second = two_claims(tx)
    how(tx, first)
    return second


def session_held(tx):
    return one_held_and_one_claimed(tx, stop)


def held_apart(tx):
    """The message that may join the incident is in another session."""
    held(tx)
    return admit(tx, key="n")


def held_in_a_sub_task(tx):
    claim = admit(tx)
    claim.envelope.chain = replace(claim.envelope.chain, scopes=(SUB_TASK,))
    block = headers.render(claim.envelope)
    tx.database.run_sql("UPDATE fiamme.work SET headers = :block", {"block": block})
    hold(tx, claim)
    return claim, admit(tx, key="n")


def cancel_sub_task(tx, pair):
    verdicts.cancel_sub_tasks(tx, {SUB_TASK: SUB_TASK}, pair[0].envelope, "no longer needed")


def hear(generation, state="held"):
    verdict = Verdict(
        scope=SESSION, session=SESSION, state=state, generation=generation, time=START
    )
    return lambda tx, _: verdicts.apply(tx, verdict)


def issue(tx, _):
    verdicts.issue(tx, SESSION, SESSION, "held", START)


def begin_effect(tx, claim):
    policy = effects.Policy(idempotent=False, checked=True, settle=0)
    [turn] = effects.begin(tx, [effects.Request(CHARGE, policy, claim, None)])
    return turn and turn[:2]


def lease_of(name, seconds):
    lease = Lease(seconds)
    lease.id = name
    return lease


def renew(tx, _=None):
    lease_of("a", 3600).before_commit(tx)


def lapsed(tx):
    lease_of("a", 0).before_commit(tx)
    tx.database.run_sql("UPDATE fiamme.workers SET expires = expires - 9, seen = seen - 9", {})
    return admit(tx)


def take_over_lapsed(tx, _):
    lease_of("b", 0).take_over(tx)


def effect_of_a_lost_worker(tx):
    pair = two_claims(tx)
    begin_effect(tx, pair[0])
    return pair


def both_alive(tx):
    renew(tx)
    return two_claims(tx)


def send(tx, _):
    outbox.take_due(tx, 10, 1000)
    return [message.subject for event in tx.events for _, message in event.rows]


def unsent(tx):
    outbox.add(tx, Outgoing("out", b"", b"", delay=-1))


def staged(tx):
    tx.database.run_sql("INSERT INTO fiamme.staged VALUES (DEFAULT, 's', 'out', '', '')", {})


def tick(tx, _):
    if due := schedules.last_tick(tx, "agent", "daily") is None:
        schedules.record_tick(tx, "agent", "daily", 1.0)
    return due


def two_runs(tx):
    held(tx)
    admit(tx, key="n", wanted=False)
    tx.database.run_sql("UPDATE fiamme.work SET source = 'schedule'", {})


def start_run(tx, _):
    schedules.take_due(tx, "agent", "in", 10, limit=1)


def prune(tx, _, limit=10):
    pruning._prune_chunk(tx, "default", -10, limit, 0)
    return 0


def session_done(tx):
    done(tx)
    done(tx, agent="other")


def once(tx, _=None, retry=False):
    return runs.begin(tx, "backup", "", 60, retry=retry).action


def once_begun(tx):
    return runs.begin(tx, "backup", "", 60, retry=False).run


def once_abandoned(tx):
    run = once_begun(tx)
    tx.database.run_sql("DELETE FROM fiamme.workers", {})
    return run


def once_in_doubt(tx):
    runs.end(tx, "backup", once_begun(tx), "unknown", None, "it failed")


def once_ends(tx, run):
    runs.end(tx, "backup", run, "done", None, "")


def stall(claim):
    return stalls.Stall.of(claim, "retries", "in", "it retries")


def report(tx, claim):
    stalls.report(tx, stall(claim))


def end_stall(tx, claim):
    stalls.end(tx, [stall(claim).key])


def one_stalled(tx):
    pair = two_claims(tx)
    report(tx, pair[0])
    return pair


def skip_if_ready(tx, _):
    [(seq,)] = tx.database.run_sql("SELECT seq FROM fiamme.work", {})
    if is_ready := (row := work.load(tx, seq)).state == "ready":
        work.skip(tx, row, "ended", whole_session=False)
    return is_ready


def create_notes(tx, _):
    agent_tables._create(tx, "agent", "CREATE TABLE IF NOT EXISTS notes (n int)", "mark")


def wrongly_answered(tx):
    claim = asking(tx)
    answer(tx)
    ask(tx, claim)
    hold(tx, claim)
    return admit(tx, key="n")


def discard(tx, _):
    waits.discard_answer(tx, incident_of(tx).id, QUESTION.id)


def one_idle(tx):
    work.give_back(tx, [claim := admit(tx)])
    return claim


def take_in_order(tx, _=None, handler="in", fair=False, debounce=None, slots=None):
    order = ordering.Order(fair, None, debounce, slots and (lambda tenant: slots))
    return ordering.take_due(tx, "agent", handler, 10, 1000, order)


def counting(take, **options):
    return lambda tx, _: len(take(tx, **options))


def retrying(take, **options):
    def run(tx, _):
        for claim in take(tx, **options):
            work.postpone(tx, work.load(tx, claim.seq), 60)

    return run


def one_tenant_and_two_handlers(tx):
    ready(tx)
    admit(tx, key="n", wanted=False)
    tx.database.run_sql("UPDATE fiamme.work SET tenant = 'acme', handler = key", {})


def both_yielded(tx):
    pair = two_claims(tx)
    tx.database.run_sql("UPDATE fiamme.work SET tenant = 'acme', yielded = 1", {})
    for claim in pair:
        claim.envelope.tenant = "acme"
    return pair


def reserve(tx, claim):
    budgets = [permits.Budget("max_cost", 1.5)]
    ticket = permits.Ticket(claim.envelope.key, claim, None, False, Reservation(1.0, None), budgets)
    return permits.request(tx, [(ticket, None)], [], {}, []).granted


def enter_limit(tx, claim):
    ticket = permits.Ticket(claim.envelope.key, claim, "api", False, Reservation(None, None), [])
    return permits.request(tx, [(ticket, None)], [], {"api": Limit(concurrency=1)}, []).granted


def resumed_but_still_held(tx):
    held(tx)
    incidents.close(tx, id := incident_of(tx).id, "resumed")
    return id


def settle_and_fail_again(tx, id):
    settling.settle(tx, id)
    for claim in take_due(tx):
        hold(tx, claim)


def cancel_as_large(tx, _):
    with patch.object(work, "BATCH", 0):
        hear(1000, "cancelled")(tx, _)


def stop_together(tx, claim):
    [outcome] = attempts.hold(tx, [attempts.Failure(claim, None, TOO_FAR, False, [])])
    return outcome


def pruning_of(table):
    def run(tx, _):
        tx.run(f"prune_{table}", cutoff=tx.now + 60, limit=10)

    return run


def closed_incident(tx):
    incidents.close(tx, id := incidents.open_incident(tx, FAILED, "agent", None), "resumed")
    return id


def reopen(tx, id):
    incidents.open_incident(tx, FAILED, "agent", None, known_as=id)


def unused_question(tx):
    claim = asking(tx)
    tx.batch("delete_waits", [(claim.seq,)])
    return claim


def finish_a_copy(tx, _):
    if claim := admit(tx, copy=1):
        commit(tx, claim)


new = quietly(admit)
serial = partial(quietly, admit, serial="key")
limited = partial(quietly, admit, rate=Rate(1, 60))

OTHERS = {
    "two copies": Race(nothing, new, copy, "admitted_elsewhere"),
    "a copy that finishes at once": Race(nothing, new, finish_a_copy, "admitted_elsewhere"),
    "a copy and a commit": Race(admit, commit, copy, "note_copy_in_work finish_work"),
    "a copy and pruning": Race(
        done, prune, copy, "note_copy_in_inbox expired_inbox", a_may_pass=True
    ),
    "two prunings": Race(
        session_done, partial(prune, limit=1), partial(prune, limit=1), "pruning._prune_chunk"
    ),
    "a failure and a takeover": Race(admit, hold, take_over, "owned_work"),
    "a step and a takeover": Race(admit, store_step, take_over_and_replay, "lock_claims"),
    "two polls, and a retry": Race(ready, take, retrying(take_due), "due_work"),
    "a poll and a cancel": Race(ready, take, cancel_session, "idle_work_of_session"),
    "one serial key": Race(nothing, serial(), serial(key="n"), "claims.receive"),
    "a serial key is freed": Race(
        partial(admit, serial="key"), commit, serial(key="n"), "work.unblock"
    ),
    "a serial key is found late": Race(admit, queue_behind, serial(key="n"), "work.queue_behind"),
    "a rate limit": Race(nothing, limited(), limited(key="n"), "claims._too_fast"),
    "an early request": Race(
        nothing, new, ask_again, "duplicates.early_requests duplicates._answer"
    ),
    "a late request": Race(admit, commit, ask_again),
    "two requests": Race(admit, ask_again, ask_again_inside),
    "one trouble": Race(
        lambda tx: (admit(tx), admit(tx, key="n")),
        on(0, hold),
        on(1, hold),
        "incidents.open_incident",
        "a",
    ),
    "joining and resuming": Race(held_apart, hold, resume, "open_incident_with"),
    "joining and cancelling": Race(held_apart, hold, cancel),
    "joining and cancelling a session": Race(held_apart, hold, cancel_session),
    "joining and hearing of a cancel": Race(held_apart, hold, hear(1000, "cancelled")),
    "reading a row, and a poll": Race(ready, take, skip_if_ready, "work_row", a_may_pass=True),
    "one schema": Race(
        lambda tx: tx.database.script("DROP TABLE IF EXISTS notes"),
        create_notes,
        create_notes,
        "agent_tables._create",
    ),
    "joining and cancelling a sub-task": Race(
        held_in_a_sub_task, on(1, hold), cancel_sub_task, "verdicts._skip_waiting"
    ),
    "failing in a cancelled session": Race(
        admit, hold, cancel_session, "verdicts.hold_unless_cancelled"
    ),
    "two stops": Race(two_claims, on(0, stop), on(1, stop), "verdicts.stop", "a"),
    "a stop and a resume": Race(session_held, stop, resume),
    "a stop and a resume of the session": Race(session_held, stop, resume_session),
    "a stop and a cancel": Race(session_held, stop, cancel),
    "resuming and cancelling a session": Race(session_held, resume_session, cancel_session),
    "two endings": Race(
        two_claims, on(0, commit, ending="x"), on(1, commit, ending="y"), "verdicts.end", "a"
    ),
    "two verdicts issued": Race(nothing, issue, issue, "verdicts._announce"),
    "two verdicts heard": Race(nothing, hear(1), hear(2), "verdicts._write"),
    "two observations": Race(
        two_claims,
        on(0, verdicts.observe, found=TOO_FAR),
        on(1, verdicts.observe, found=TOO_FAR),
        "verdicts.observe",
    ),
    "one effect key": Race(
        both_alive, on(0, begin_effect), on(1, begin_effect), "effects.begin", "a"
    ),
    "a check and a late success": Race(
        effect_of_a_lost_worker,
        on(1, begin_effect),
        lambda tx, _: effects.end(tx, CHARGE, 1, "done"),
        "effects.end_all",
    ),
    "a check and a confirmation": Race(
        effect_of_a_lost_worker,
        on(1, begin_effect),
        lambda tx, pair: (
            effects.confirm(tx, [(CHARGE, 1, pair[0])]) != [None],
            renew(tx),
        ),
        "effects.confirm",
        "a",
    ),
    "a renewal and a takeover": Race(lapsed, renew, take_over_lapsed, "lock_worker"),
    "a claim and a takeover": Race(lapsed, both(quietly(admit, key="n"), renew), take_over_lapsed),
    "two senders": Race(unsent, send, send, "due_outbox"),
    "two senders of staged messages": Race(staged, send, send),
    "parking and an answer": Race(asking, park, answer, "waits.park waits.answer"),
    "asking and an answer": Race(admit, ask, answer),
    "asking and a discard": Race(wrongly_answered, ask, discard),
    "an answer and a discard": Race(wrongly_answered, partial(answer, after=1), discard),
    "a limit and a poll": Race(
        one_idle,
        take,
        lambda tx, claim: blocked.stop(tx, claim, [], TOO_FAR),
        "lock_idle_work",
        a_may_pass=True,
    ),
    "parking and a cancel": Race(asking, park, cancel_session, "waits.park"),
    "two ordered polls, and a retry": Race(
        ready, counting(take_in_order), retrying(take_in_order), "due_work_of_others"
    ),
    "two fair polls, and a retry": Race(
        ready,
        counting(take_in_order, fair=True),
        retrying(take_in_order, fair=True),
        "due_work_of_tenant",
    ),
    "a tenant's last slot": Race(
        one_tenant_and_two_handlers,
        counting(take_in_order, handler="m", slots=1),
        counting(take_in_order, handler="n", slots=1),
        "ordering.take_due",
    ),
    "regaining a tenant's last slot": Race(
        both_yielded,
        on(0, ordering.regain_slot, slots=1),
        on(1, ordering.regain_slot, slots=1),
        "ordering.regain_slot",
    ),
    "a batch and a cancel": Race(
        burst, counting(take_in_order, debounce=1), cancel_session, "batches._leader"
    ),
    "the rest of a budget": Race(
        two_claims, on(0, reserve), on(1, reserve), "permits._accounts", "a"
    ),
    "the last place under a limit": Race(
        two_claims, on(0, enter_limit), on(1, enter_limit), "permits.request", "a"
    ),
    "two decisions": Race(held, resume, cancel, "decisions._concerned lock_incident"),
    "joining and a decision on the only message": Race(
        held_apart, hold, decide_one, "resolution.resolve"
    ),
    "a decision on one message and a resume": Race(held, decide_one, resume),
    "two decisions on one message": Race(held, decide_one, partial(decide_one, action="resumed")),
    "settling twice": Race(
        resumed_but_still_held, settling.settle, settle_and_fail_again, "settling.settle"
    ),
    "joining and cancelling a large incident": Race(
        held_apart, hold, cancel_as_large, "verdicts._cancel_if_large"
    ),
    "two stops in groups": Race(two_claims, on(0, stop_together), on(1, stop_together), b_is="a"),
    "expiry of a verdict": Race(
        partial(hear(1, "resumed"), _=None), pruning_of("verdicts"), hear(2), "prune_verdicts"
    ),
    "expiry of an incident": Race(
        closed_incident, pruning_of("incidents"), reopen, "prune_incidents"
    ),
    "expiry of a question": Race(
        unused_question, pruning_of("questions"), ask, "prune_questions", "a"
    ),
    "two ticks": Race(nothing, tick, tick, "schedules.last_tick"),
    "two runs of a schedule": Race(
        two_runs, start_run, both(resume, start_run), "schedules.take_due"
    ),
    "two runs of once": Race(nothing, once, once, "runs.review"),
    "a review and an ending": Race(once_abandoned, once_ends, once, "runs.end"),
    "a run of once and a resume": Race(
        once_in_doubt, once, partial(resume, happened=False), "once_runs"
    ),
    "a stall joins as another ends": Race(
        one_stalled, on(1, report), on(0, end_stall), "stalls.announce stalls.end"
    ),
}
