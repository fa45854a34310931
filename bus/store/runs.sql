-- A run of `once` is an effect, named by the user's key and keyed by its period.
-- name: once_runs
SELECT key, state, turn, owner, started, finished, result FROM fiamme.effects
WHERE agent = :agent AND name = :name AND (key = :period OR state IN ('running', 'unknown'))
ORDER BY started $LOCK;

-- name: once_running
SELECT name, key, turn, owner FROM fiamme.effects WHERE agent = :agent AND state = 'running';

-- Its processes serve no agent and claim no message, so they have a state of their own.
-- name: once_heartbeat
INSERT INTO fiamme.workers (id, host, machine, pid, state, started, seen, expires, agents)
VALUES (:id, :host, :machine, :pid, 'once', :now, :now, :expires, '{}')
ON CONFLICT (id) DO UPDATE SET seen = excluded.seen, expires = excluded.expires;

-- name: once_process
SELECT host, machine, pid, expires FROM fiamme.workers WHERE id = :id;

-- name: once_forget_process
DELETE FROM fiamme.workers WHERE id = :id;
