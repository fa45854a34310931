-- name: renew_lease
INSERT INTO fiamme.workers (id, host, machine, pid, state, started, seen, expires, agents)
VALUES (:id, :host, :machine, :pid, 'running', :now, :now, :expires, :agents)
ON CONFLICT (id) DO UPDATE
SET state = 'running', seen = excluded.seen, expires = excluded.expires, agents = excluded.agents;

-- name: running_workers
SELECT id, machine, pid, expires FROM fiamme.workers WHERE state = 'running';

-- name: end_worker
UPDATE fiamme.workers SET state = :state WHERE id = :id;
