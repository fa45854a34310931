-- name: write_verdict
INSERT INTO fiamme.verdicts (scope, session, state, time, verdict)
VALUES (:scope, :session, :state, :time, :verdict)
ON CONFLICT (scope) DO UPDATE
SET state = excluded.state, time = excluded.time, verdict = excluded.verdict;

-- The messages of a closed incident are left to `settling`.
-- name: idle_work_of_session
SELECT seq, subject, headers, state FROM fiamme.work w
WHERE session = :session AND state <> 'claimed' AND NOT EXISTS (
    SELECT 1 FROM fiamme.incidents i WHERE i.id = w.incident AND i.state = 'cancelled') $LOCK;

-- name: held_beyond
SELECT 1 FROM fiamme.work WHERE incident = :id AND (session <> :session OR begun > :time) LIMIT 1;

-- name: ancestor
SELECT parent, source, subject, preview FROM fiamme.inbox WHERE id = :id LIMIT 1;

-- name: messages_by_hop
SELECT hop, count(*) FROM fiamme.inbox WHERE session = :session GROUP BY hop ORDER BY hop;

-- name: done_messages
-- batch: id text
SELECT i.id FROM batch CROSS JOIN fiamme.inbox i WHERE i.id = batch.id AND i.outcome = 'done';
