-- A stall that more than one session shares has no session, so cancelling one does not end it.
-- name: insert_stall
INSERT INTO fiamme.stalls AS s (
    cause, agent, item, topic, reason, session, subject, headers, handling, owner, since, due)
VALUES (:cause, :agent, :item, :topic, :reason, :session, :subject, :headers, :handling, :owner,
    :since, :due)
ON CONFLICT (cause, agent, item) DO UPDATE SET session = NULL WHERE s.session <> excluded.session;

-- name: delete_stalls
-- batch: cause text, agent text, item text
DELETE FROM fiamme.stalls WHERE (cause, agent, item) IN (SELECT cause, agent, item FROM batch)
RETURNING incident;

-- name: due_stalls
SELECT cause, agent, item FROM fiamme.stalls WHERE incident IS NULL AND due <= :now
ORDER BY due LIMIT :limit;

-- name: unannounced_stall
SELECT topic, reason, subject, headers, handling FROM fiamme.stalls
WHERE cause = :cause AND agent = :agent AND item = :item AND incident IS NULL;

-- name: mark_stall_announced
UPDATE fiamme.stalls SET incident = :incident
WHERE cause = :cause AND agent = :agent AND item = :item;

-- A held message is in an incident of its own, but a held tick can still be overdue.
-- name: ended_stalls
SELECT s.cause, s.agent, s.item
FROM fiamme.stalls s LEFT JOIN fiamme.work w ON w.seq = s.handling
WHERE CASE
    WHEN s.owner IS NOT NULL THEN NOT EXISTS (
        SELECT 1 FROM fiamme.workers o WHERE o.id = s.owner AND o.state = 'running')
    WHEN s.cause = 'no_handler' THEN NOT EXISTS (
        SELECT 1 FROM fiamme.work o
        WHERE o.state = 'ready' AND o.agent = s.agent AND o.handler = s.topic)
    WHEN s.handling IS NULL THEN false
    ELSE w.seq IS NULL OR (w.state = 'held' AND s.cause <> 'overdue')
        OR (s.cause = 'retries' AND w.retries_in_a_row = 0)
    END
LIMIT :limit;

-- name: stalls_of_session
SELECT cause, agent, item FROM fiamme.stalls
WHERE session = :session AND cause IN ('unheard_call', 'unheard_message', 'retries');

-- name: stalls_with_cause
SELECT item, topic FROM fiamme.stalls WHERE cause = :cause AND agent = :agent;

-- name: incident_has_stalls
SELECT 1 FROM fiamme.stalls WHERE incident = :id LIMIT 1;

-- name: unheard_subjects
SELECT DISTINCT topic FROM fiamme.stalls WHERE cause IN ('unheard_call', 'unheard_message');

-- name: unheard_stalls
SELECT cause, agent, item FROM fiamme.stalls
WHERE cause IN ('unheard_call', 'unheard_message') AND topic = :subject;

-- name: hasten_stalls
UPDATE fiamme.stalls SET due = due - :seconds WHERE incident IS NULL;

-- name: next_stall
SELECT min(due) FROM fiamme.stalls
WHERE incident IS NULL AND cause IN ('unheard_call', 'overdue') AND handling IS NOT NULL;

-- name: any_stall
SELECT 1 FROM fiamme.stalls LIMIT 1;

-- name: open_stall_incidents
SELECT id, kind, agent, reason FROM fiamme.incidents
WHERE closed IS NULL AND kind IN ('unattended', 'overdue') ORDER BY opened LIMIT :limit;

-- name: unannounced_overdue
SELECT agent, min(reason) FROM fiamme.stalls s
WHERE cause = 'overdue' AND incident IS NULL AND due <= :now
    AND (handling IS NULL OR EXISTS (SELECT 1 FROM fiamme.work w WHERE w.seq = s.handling))
GROUP BY agent, topic ORDER BY agent;
