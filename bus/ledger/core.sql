-- A query starts at its `name:` line. One with a `batch:` line reads many rows of parameters from
-- the table `batch`. SQLite takes CROSS JOIN as the order to join in.

-- name: read_meta
SELECT value FROM fiamme.meta WHERE name = :name;

-- name: write_meta
INSERT INTO fiamme.meta (name, value) VALUES (:name, :value)
ON CONFLICT (name) DO UPDATE SET value = excluded.value;

-- name: allocate
UPDATE fiamme.counter SET next = next + :count RETURNING next;

-- name: renew_lease
INSERT INTO fiamme.workers (id, host, machine, pid, state, started, seen, expires, agents)
VALUES (:id, :host, :machine, :pid, 'running', :now, :now, :expires, :agents)
ON CONFLICT (id) DO UPDATE
SET state = 'running', seen = excluded.seen, expires = excluded.expires, agents = excluded.agents;

-- name: running_workers
SELECT id, machine, pid, expires FROM fiamme.workers WHERE state = 'running';

-- name: end_worker
UPDATE fiamme.workers SET state = :state WHERE id = :id;

-- A death counts against every claim at first, and then only against one on trial.
-- name: take_back_work
UPDATE fiamme.work
SET state = 'ready', owner = NULL, on_trial = 0,
    crashes = crashes + CASE WHEN crashes < :suspect OR on_trial = 1 THEN :died ELSE 0 END
WHERE owner = :owner
RETURNING seq;

-- name: take_back_outbox
UPDATE fiamme.outbox SET owner = NULL WHERE owner = :owner;
