-- name: known_messages
-- batch: id text, agent text
SELECT i.id, i.agent, i.seq, i.session, i.outcome, i.position, i.latest, i.finished, i.trace
FROM batch CROSS JOIN fiamme.inbox i WHERE i.id = batch.id AND i.agent = batch.agent
UNION ALL
SELECT w.id, w.agent, w.seq, w.session, w.state, w.position, w.latest, NULL, w.trace
FROM batch CROSS JOIN fiamme.work w WHERE w.id = batch.id AND w.agent = batch.agent;

-- name: horizon
SELECT time FROM fiamme.horizons WHERE agent = :agent AND rule = :rule;

-- name: taken_serials
-- batch: serial text
SELECT serial FROM batch WHERE EXISTS (SELECT 1 FROM fiamme.work w WHERE w.serial = batch.serial);

-- name: insert_work
-- batch: seq int, agent text, id text, session text, begun real, parent text, subject text, source text, handler text, rule text, hop int, key text, named int, trace text, time real, kept_from real, position int, state text, serial text, reply text, headers bytes, body bytes
INSERT INTO fiamme.work (
    seq, agent, id, session, begun, parent, subject, source, handler, rule, hop, key, named, trace,
    time, latest, kept_from, position, state, owner, fence, due, serial, reply, headers, body)
SELECT seq, agent, id, session, begun, parent, subject, source, handler, rule, hop, key, named, trace,
    time, time, kept_from, position, state, CASE WHEN state = 'claimed' THEN :owner END,
    CASE WHEN state = 'claimed' THEN 1 ELSE 0 END, :now, serial, reply, headers, body
FROM batch;

-- name: work_row
SELECT seq, agent, id, session, subject, named, state, owner, fence, serial, reply, incident, reason
FROM fiamme.work WHERE seq = :seq;

-- name: owned_work
-- batch: seq int
SELECT w.seq, agent, id, session, subject, named, state, owner, fence, serial, reply, incident, reason
FROM batch CROSS JOIN fiamme.work w WHERE w.seq = batch.seq AND w.owner = :owner;

-- Returns nothing for the usual claim: still ours, with no serial key and nobody waiting.
-- name: unusual_claims
-- batch: seq int, fence int
SELECT batch.seq, CASE WHEN w.owner = :owner AND w.fence = batch.fence THEN 1 ELSE 0 END,
    w.serial, w.reply
FROM batch LEFT JOIN fiamme.work w ON w.seq = batch.seq
WHERE w.owner IS NULL OR w.owner <> :owner OR w.fence <> batch.fence
    OR w.serial IS NOT NULL OR w.reply IS NOT NULL;

-- name: insert_inbox
-- batch: seq int, started real, reason text, sent text, result_type text, result bytes
INSERT INTO fiamme.inbox (
    seq, agent, id, session, parent, subject, source, rule, hop, key, trace, time, latest,
    kept_from, position, started, finished, attempts, outcome, reason, sent, preview,
    result_type, result)
SELECT w.seq, w.agent, w.id, w.session, w.parent, w.subject, w.source, w.rule, w.hop, w.key,
    w.trace, w.time, w.latest, greatest(w.kept_from, :now), w.position, batch.started, :now,
    w.failures + w.crashes + CASE WHEN batch.started IS NULL THEN 0 ELSE 1 END,
    :outcome, batch.reason, batch.sent, coalesce(substr(w.body, 1, 160), w.body), batch.result_type, batch.result
FROM batch CROSS JOIN fiamme.work w WHERE w.seq = batch.seq;

-- name: delete_work
-- batch: seq int
DELETE FROM fiamme.work WHERE seq IN (SELECT seq FROM batch);

-- name: unblock_serial
UPDATE fiamme.work SET state = 'ready'
WHERE seq = (SELECT min(seq) FROM fiamme.work WHERE serial = :serial AND state = 'blocked');

-- name: postpone_work
UPDATE fiamme.work
SET state = 'ready', owner = NULL, on_trial = 0, due = :due, failures = failures + :failed,
    reason = :reason
WHERE seq = :seq;

-- name: give_back_work
-- batch: seq int, fence int
UPDATE fiamme.work SET state = 'ready', owner = NULL, on_trial = 0
WHERE seq IN (SELECT seq FROM batch) AND owner = :owner
    AND (seq, fence) IN (SELECT seq, fence FROM batch);

-- name: queue_behind_serial
UPDATE fiamme.work SET state = :state, owner = NULL, on_trial = 0, serial = :serial WHERE seq = :seq;

-- name: set_on_trial
UPDATE fiamme.work SET on_trial = :on WHERE seq = :seq;

-- name: next_work
-- batch: agent text, handler text
SELECT agent, handler, due FROM (
    SELECT agent, handler, (
        SELECT min(w.due) FROM fiamme.work w
        WHERE w.state = 'ready' AND w.agent = batch.agent AND w.handler = batch.handler) AS due
    FROM batch) AS lanes
WHERE due IS NOT NULL;

-- name: due_work
SELECT seq, length(body) FROM fiamme.work
WHERE state = 'ready' AND agent = :agent AND handler = :handler AND due <= :now
ORDER BY due, seq LIMIT :limit;

-- name: take_work
-- batch: seq int
UPDATE fiamme.work SET state = 'claimed', owner = :owner, fence = fence + 1
WHERE seq IN (SELECT seq FROM batch)
RETURNING seq, fence, subject, headers, body, failures, crashes, serial;

-- name: waiting_handlers
SELECT DISTINCT handler FROM fiamme.work WHERE state = 'ready' AND agent = :agent;

-- name: waiting_subjects
SELECT DISTINCT subject FROM fiamme.work
WHERE state = 'ready' AND agent = :agent AND handler = :handler;

-- name: reroute_work
UPDATE fiamme.work SET handler = :new
WHERE state = 'ready' AND agent = :agent AND handler = :handler AND subject = :subject;

-- name: anything_pending
-- batch: agent text, handler text
SELECT 1 WHERE EXISTS (
        SELECT 1 FROM fiamme.work w
        WHERE (w.agent, w.handler) IN (SELECT agent, handler FROM batch)
            AND (w.state = 'claimed' OR (w.state = 'ready' AND w.due <= :soon)))
    OR EXISTS (
        SELECT 1 FROM fiamme.outbox o
        WHERE (o.agent IN (SELECT agent FROM batch) AND o.due <= :soon)
            OR ((o.owner IS NULL OR o.agent IS NULL) AND o.due <= :now))
    OR EXISTS (SELECT 1 FROM fiamme.staged);

-- name: admitted
SELECT count(*) FROM fiamme.admissions WHERE agent = :agent AND subject = :subject AND expires > :time;

-- name: admit
INSERT INTO fiamme.admissions (agent, subject, expires) VALUES (:agent, :subject, :expires);

-- name: forget_admissions
DELETE FROM fiamme.admissions WHERE subject = :subject;

-- name: last_tick
SELECT last_tick FROM fiamme.schedules WHERE agent = :agent AND name = :name;

-- name: record_tick
INSERT INTO fiamme.schedules (agent, name, last_tick) VALUES (:agent, :name, :tick)
ON CONFLICT (agent, name) DO UPDATE SET last_tick = excluded.last_tick;
