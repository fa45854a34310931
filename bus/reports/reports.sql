-- name: report_finished
SELECT seq, id, parent, subject, source, agent, hop, key, time, preview, outcome, reason, attempts,
    started, finished, sent, trace
FROM fiamme.inbox WHERE session = :session;

-- name: report_unfinished
SELECT seq, id, parent, subject, source, agent, hop, key, time, coalesce(substr(body, 1, 160), body), state, reason,
    failures + crashes, due, incident, trace
FROM fiamme.work WHERE session = :session;

-- name: report_first_headers
SELECT subject, headers FROM fiamme.work WHERE session = :session LIMIT 1;

-- name: report_unsent
SELECT subject, headers, coalesce(substr(body, 1, 160), body), due FROM fiamme.outbox
WHERE session = :session AND internal = 0;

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

-- name: report_usage
SELECT intent, messages, reentries - depth, depth, tokens, cost
FROM fiamme.sessions WHERE session = :session ORDER BY begun DESC LIMIT 1;

-- name: report_session_incidents
SELECT id FROM fiamme.incidents WHERE session = :session
UNION SELECT incident FROM fiamme.work WHERE session = :session AND incident IS NOT NULL;

-- name: report_workers
SELECT host, machine, pid, state, started, seen, expires, agents FROM fiamme.workers
WHERE state <> 'once' ORDER BY started;

-- name: report_work
SELECT agent, state, CASE WHEN due > :now THEN 1 ELSE 0 END AS later, count(*) FROM fiamme.work
GROUP BY agent, state, later;

-- name: report_outbox
SELECT count(*), count(CASE WHEN due > :now THEN 1 END), min(due),
    (SELECT count(*) FROM fiamme.staged)
FROM fiamme.outbox;

-- name: report_open_incidents
SELECT state, kind, count(*) FROM fiamme.incidents WHERE closed IS NULL GROUP BY state, kind;

-- name: report_duplicates
SELECT rule, layer, count(*) FROM fiamme.duplicates GROUP BY rule, layer;
