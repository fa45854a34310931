-- name: bar_first_release
UPDATE fiamme.workers SET protocol = 0 WHERE protocol = 1 AND state IN ('lost', 'stopped');

-- name: first_release_workers
SELECT count(*) FROM fiamme.workers WHERE protocol = 1 AND state <> 'once';

-- name: staged_v2_sizes
SELECT seq, length(body) FROM fiamme.staged_v2 ORDER BY seq LIMIT :limit;

-- name: take_staged_v2
-- batch: seq int
DELETE FROM fiamme.staged_v2 WHERE seq IN (SELECT seq FROM batch)
RETURNING seq, session, subject, headers, body;

-- name: tenant_of_session
SELECT tenant FROM (
    SELECT seq, tenant FROM fiamme.inbox WHERE session = :session
    UNION ALL SELECT seq, tenant FROM fiamme.work WHERE session = :session) AS messages
ORDER BY seq LIMIT 1;
