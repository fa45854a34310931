-- name: state_unfinished
-- batch: session text
SELECT w.session, w.id, w.agent, w.subject, w.source, w.time, w.state, w.reason, w.parent, w.due,
    w.fence,
    CASE WHEN w.state IN ('parked', 'blocked') AND EXISTS (
        SELECT 1 FROM fiamme.work l CROSS JOIN fiamme.waits t
        WHERE l.seq = coalesce(w.batch_id, w.seq) AND l.state = 'parked' AND t.handling = l.seq
            AND t.state = 'open') THEN 1 ELSE 0 END
FROM batch CROSS JOIN fiamme.work w WHERE w.session = batch.session;

-- name: state_finished
-- batch: session text
SELECT i.session, i.id, i.agent, i.subject, i.source, i.time, i.outcome, i.reason, NULL, NULL,
    0, 0, i.finished, i.sent
FROM batch CROSS JOIN fiamme.inbox i WHERE i.session = batch.session;

-- The outbox has no index on sessions, so one pass serves them all.
-- name: state_unsent
-- batch: session text
SELECT session, subject, headers, coalesce(first_due, due),
    CASE WHEN first_due IS NULL THEN owner END
FROM fiamme.outbox
WHERE internal = 0 AND session IN (SELECT session FROM batch);

-- name: state_dropped
-- batch: session text
SELECT d.parent_session, d.id FROM batch CROSS JOIN fiamme.duplicates d
WHERE d.parent_session = batch.session;

-- name: recorded_agents
SELECT value FROM fiamme.meta WHERE name LIKE 'agent %';

-- name: task_handlings
SELECT outcome, reason, NULL, result_type, result,
    CASE WHEN key IS NULL AND kept_from <= finished THEN 0 ELSE 1 END, finished, subject, latest
FROM fiamme.inbox WHERE id = :id
UNION ALL
SELECT state, reason, incident, NULL, NULL, named, NULL, subject, latest FROM fiamme.work WHERE id = :id;
