-- name: serial_holders
SELECT serial, session, hop FROM fiamme.work
WHERE serial IS NOT NULL AND state IN ('claimed', 'ready', 'parked');

-- name: blocked_calls
SELECT seq, serial, subject, headers FROM fiamme.work
WHERE serial IS NOT NULL AND state = 'blocked' AND reply IS NOT NULL AND hop > 0 ORDER BY serial, seq;

-- name: lock_idle_work
SELECT seq FROM fiamme.work WHERE seq = :seq AND state IN ('ready', 'blocked', 'parked') $LOCK;

-- name: idle_work_near_limits
SELECT w.seq, w.fence, w.agent, w.handler, w.subject, w.headers,
    w.waited + CASE WHEN w.state = 'parked' THEN :now - w.parked_at ELSE 0 END
FROM fiamme.work w LEFT JOIN fiamme.sessions s ON s.session = w.session AND s.begun = w.begun
WHERE w.seq > :after AND (w.state IN ('blocked', 'parked') OR (w.state = 'ready' AND w.due > :soon))
    AND ((w.begun < :begun AND w.state <> 'parked')
        OR s.tokens - s.base_tokens >= :tokens OR s.cost - s.base_cost >= :cost)
ORDER BY w.seq LIMIT :limit;
