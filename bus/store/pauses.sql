-- name: pause
INSERT INTO fiamme.pauses AS p (kind, name, since, until) VALUES (:kind, :name, :now, :until)
ON CONFLICT (kind, name) DO UPDATE SET until = greatest(p.until, excluded.until)
RETURNING since;

-- name: unpause_agent
DELETE FROM fiamme.pauses WHERE kind = 'agent' AND name = :name RETURNING name;

-- name: paused_agents
SELECT name, since FROM fiamme.pauses WHERE kind = 'agent';

-- name: acknowledge_pauses
UPDATE fiamme.workers SET pauses_seen = :since WHERE id = :owner;

-- name: workers_unaware_of_pause
SELECT machine, pid FROM fiamme.workers
WHERE state = 'running' AND expires > :now AND pauses_seen < :since;

-- name: hasten_limit_pauses
UPDATE fiamme.pauses SET until = until - :seconds WHERE kind = 'limit';
