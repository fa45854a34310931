-- name: write_verdict
INSERT INTO fiamme.verdicts (scope, session, state, time, verdict)
VALUES (:scope, :session, :state, :time, :verdict)
ON CONFLICT (scope) DO UPDATE
SET state = excluded.state, time = excluded.time, verdict = excluded.verdict;

-- name: idle_work_of_session
SELECT seq, subject, headers, state FROM fiamme.work
WHERE session = :session AND state <> 'claimed' $LOCK;

-- name: ancestor
SELECT parent, source, subject, preview FROM fiamme.inbox WHERE id = :id LIMIT 1;

-- name: messages_by_hop
SELECT hop, count(*) FROM fiamme.inbox WHERE session = :session GROUP BY hop ORDER BY hop;

-- name: done_messages
-- batch: id text
SELECT i.id FROM batch CROSS JOIN fiamme.inbox i WHERE i.id = batch.id AND i.outcome = 'done';
