-- name: renew_lease
INSERT INTO fiamme.workers (id, host, machine, pid, state, started, seen, expires, agents, protocol)
VALUES (:id, :host, :machine, :pid, 'running', $NOW, $NOW, $NOW + :length, :agents, 2)
ON CONFLICT (id) DO UPDATE
SET state = 'running', seen = excluded.seen, expires = excluded.expires, agents = excluded.agents;

-- name: running_workers
SELECT id, machine, pid, seen, expires FROM fiamme.workers WHERE state = 'running';

-- A worker whose row is locked is renewing its lease, or is being taken over already.
-- name: lock_worker
SELECT id, machine, pid, seen, expires FROM fiamme.workers
WHERE id = :id AND state = 'running' $SKIP_LOCKED;

-- name: end_worker
UPDATE fiamme.workers SET state = :state WHERE id = :id;

-- name: claims_of
SELECT seq, fence, agent, handler, subject, headers, failures + crashes + 1, due
FROM fiamme.work WHERE owner = :owner AND state = 'claimed';

-- Each call with its sub-tasks' ids, and the names of their stored answers.
-- name: calls_of
SELECT s.handling, s.kind, s.name, s.started, CASE WHEN s.kind = :calls THEN s.value END
FROM fiamme.work w JOIN fiamme.steps s ON s.handling = w.seq
WHERE w.owner = :owner AND w.state = 'claimed' AND s.kind IN (:calls, 'call');
