-- Every statement that changes a message's state is in this file. Each checks the state that it
-- moves the message from. The fence rises with every claim, so it names one worker's claim.

-- The guard is the unique index on (id, agent), and then `admitted_elsewhere`.
-- name: admit_work
-- batch: seq int, agent text, id text, session text, begun real, parent text, subject text, source text, handler text, rule text, hop int, key text, named int, trace text, time real, kept_from real, position int, state text, serial text, reply text, headers bytes, body bytes, tenant text, due real
INSERT INTO fiamme.work (
    seq, agent, id, session, begun, parent, subject, source, handler, rule, hop, key, named, trace,
    time, latest, kept_from, position, state, owner, fence, due, serial, reply, headers, body,
    tenant)
SELECT seq, agent, id, session, begun, parent, subject, source, handler, rule, hop, key, named, trace,
    time, time, kept_from, position, state, CASE WHEN state = 'claimed' THEN :owner END,
    CASE WHEN state = 'claimed' THEN 1 ELSE 0 END, coalesce(due, :now), serial, reply, headers, body, tenant
FROM batch WHERE true
ON CONFLICT (id, agent) DO NOTHING;

-- The index cannot stop a message that another writer has admitted and finished meanwhile.
-- name: admitted_elsewhere
-- batch: seq int, agent text, id text
SELECT seq FROM batch
WHERE NOT EXISTS (SELECT 1 FROM fiamme.work w WHERE w.seq = batch.seq)
    OR EXISTS (SELECT 1 FROM fiamme.inbox i WHERE i.id = batch.id AND i.agent = batch.agent);

-- name: claim_work
-- batch: seq int
UPDATE fiamme.work SET state = 'claimed', owner = :owner, fence = fence + 1, yielded = 0
WHERE seq IN (SELECT seq FROM batch) AND state = 'ready'
RETURNING seq, fence, agent, subject, headers, body, failures, crashes, serial, retries, waited, batch_id;

-- Copies finished messages to the inbox. `delete_finished` follows, and has the same guard.
-- name: finish_work
-- batch: seq int, fence int, started real, reason text, sent text, result_type text, result bytes
INSERT INTO fiamme.inbox (
    seq, agent, id, session, parent, subject, source, rule, hop, key, trace, time, latest,
    kept_from, position, started, finished, attempts, outcome, reason, sent, preview,
    result_type, result, tenant)
SELECT w.seq, w.agent, w.id, w.session, w.parent, w.subject, w.source, w.rule, w.hop, w.key,
    w.trace, w.time, w.latest, greatest(w.kept_from, :now), w.position, batch.started, :now,
    w.failures + w.crashes + CASE WHEN batch.started IS NULL THEN 0 ELSE 1 END,
    :outcome, batch.reason, batch.sent, coalesce(substr(w.body, 1, 160), w.body),
    batch.result_type, batch.result, w.tenant
FROM batch CROSS JOIN fiamme.work w
WHERE w.seq = batch.seq AND w.fence = batch.fence AND w.state = :state $LOCK;

-- name: delete_finished
-- batch: seq int, fence int
DELETE FROM fiamme.work
WHERE seq IN (SELECT seq FROM batch) AND (seq, fence) IN (SELECT seq, fence FROM batch)
    AND state = :state
RETURNING seq, fence, serial, reply;

-- name: postpone_work
UPDATE fiamme.work
SET state = 'ready', owner = NULL, on_trial = 0, due = :due, failures = failures + :failed,
    reason = :reason, retries_in_a_row = retries_in_a_row * (1 - :failed)
WHERE seq = :seq AND fence = :fence AND state = 'claimed';

-- name: queue_work_behind
UPDATE fiamme.work
SET state = CASE WHEN EXISTS (SELECT 1 FROM fiamme.work o WHERE o.serial = :serial)
        THEN 'blocked' ELSE 'ready' END,
    owner = NULL, on_trial = 0, serial = :serial
WHERE seq = :seq AND fence = :fence AND state = 'claimed';

-- name: give_work_back
-- batch: seq int, fence int
UPDATE fiamme.work SET state = 'ready', owner = NULL, on_trial = 0
WHERE seq IN (SELECT seq FROM batch) AND (seq, fence) IN (SELECT seq, fence FROM batch)
    AND state = 'claimed';

-- A crash counts against every claim at first. Later it counts only against an isolated run.
-- name: take_work_back
UPDATE fiamme.work
SET state = 'ready', owner = NULL, on_trial = 0,
    crashes = crashes + CASE WHEN crashes < :quarantine OR on_trial = 1 THEN :crashed ELSE 0 END
WHERE owner = :owner AND state = 'claimed'
RETURNING seq;

-- name: park_work
UPDATE fiamme.work
SET state = 'parked', owner = NULL, on_trial = 0, crashes = 0, reason = NULL, retries_in_a_row = 0,
    due = :due, waited = :waited, parked_at = :now
WHERE seq = :seq AND fence = :fence AND state = 'claimed';

-- name: unpark_work
-- batch: seq int
UPDATE fiamme.work SET state = 'ready', due = :now, waited = waited + (:now - parked_at)
WHERE seq IN (SELECT seq FROM batch) AND state = 'parked';

-- name: hold_work
-- batch: number int, fence int, state text, incident text, reason text, failed int
UPDATE fiamme.work AS w
SET state = 'held', owner = NULL, on_trial = 0, incident = b.incident, reason = b.reason,
    failures = failures + b.failed
FROM batch b
WHERE w.seq IN (SELECT number FROM batch) AND w.seq = b.number AND w.fence = b.fence
    AND w.state = b.state AND w.state <> 'held'
RETURNING seq;

-- name: resume_work
-- batch: seq int
UPDATE fiamme.work
SET state = CASE WHEN serial IS NULL THEN 'ready' ELSE 'blocked' END,
    incident = NULL, reason = NULL, failures = 0, crashes = 0, retries_in_a_row = 0,
    due = CASE WHEN fence = 0 THEN greatest(due, :now) ELSE :now END -- a task keeps its delay
WHERE seq IN (SELECT seq FROM batch) AND state = 'held'
RETURNING seq, serial;

-- Only a key's oldest message is unblocked, so a held one keeps the later ones waiting.
-- name: unblock_work
UPDATE fiamme.work SET state = 'ready'
WHERE seq = (SELECT min(seq) FROM fiamme.work WHERE serial = :serial) AND state = 'blocked'
    AND (:free = 1 OR NOT EXISTS (
        SELECT 1 FROM fiamme.work WHERE serial = :serial AND state IN ('ready', 'claimed', 'parked')));

-- name: step_work_back
UPDATE fiamme.work SET state = 'blocked' WHERE seq = :seq AND fence = :fence AND state = 'ready';

-- name: promote_work
UPDATE fiamme.work SET state = 'ready' WHERE seq = :seq AND state = 'blocked';

-- name: set_isolated
UPDATE fiamme.work SET on_trial = :isolated
WHERE seq = :seq AND fence = :fence AND state = 'claimed'
RETURNING seq;

-- name: owned_work
-- batch: seq int
SELECT w.seq, fence, state, agent, id, session, named, serial, reply, incident, reason
FROM batch CROSS JOIN fiamme.work w WHERE w.seq = batch.seq AND w.owner = :owner $LOCK;

-- name: claimed_fences
-- batch: seq int, fence int
SELECT w.seq, w.fence FROM batch CROSS JOIN fiamme.work w
WHERE w.seq = batch.seq AND w.fence = batch.fence AND w.state = 'claimed';

-- name: lock_claims
-- batch: seq int, fence int
SELECT w.seq, w.fence FROM batch CROSS JOIN fiamme.work w
WHERE w.seq = batch.seq AND w.fence = batch.fence AND w.state = 'claimed' $LOCK;

-- name: work_row
-- batch: seq int
SELECT seq, fence, state, agent, id, session, named, serial, reply, incident, reason
FROM fiamme.work WHERE seq IN (SELECT seq FROM batch) $LOCK;

-- name: delete_work
-- batch: seq int
DELETE FROM fiamme.work WHERE seq IN (SELECT seq FROM batch);
