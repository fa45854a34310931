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
