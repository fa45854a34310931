-- name: report_finished
SELECT seq, id, parent, subject, source, agent, hop, key, time, preview, outcome, reason, attempts,
    started, finished, sent, trace
FROM fiamme.inbox WHERE session = :session;

-- name: report_unfinished
SELECT seq, id, parent, subject, source, agent, hop, key, time, coalesce(substr(body, 1, 160), body), state, reason,
    failures + crashes, due, incident, trace
FROM fiamme.work WHERE session = :session;

-- name: report_unsent
SELECT subject, headers, coalesce(substr(body, 1, 160), body), coalesce(first_due, due), refusal
FROM fiamme.outbox WHERE session = :session AND internal = 0;

-- name: report_steps
-- batch: seq int
SELECT s.handling, s.kind, s.name, s.started, s.finished
FROM batch CROSS JOIN fiamme.steps s
WHERE s.handling = batch.seq AND s.kind IN ('step', 'call') ORDER BY s.started;

-- name: report_events
-- batch: seq int
SELECT e.handling, e.kind, e.time, e.detail
FROM batch CROSS JOIN fiamme.events e WHERE e.handling = batch.seq ORDER BY e.time, e.seq;

-- name: report_copies
SELECT id, session, parent, subject, agent, layer, source, count(*), min(time), max(time)
FROM fiamme.duplicates WHERE session = :session OR parent_session = :session
GROUP BY id, session, parent, subject, agent, layer, source ORDER BY min(time);
