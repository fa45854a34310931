-- name: steps_of
SELECT kind, name, value FROM fiamme.steps WHERE handling = :handling;

-- name: write_steps
-- batch: handling int, kind text, name text, started real, finished real, value bytes
INSERT INTO fiamme.steps (handling, kind, name, started, finished, value)
SELECT handling, kind, name, started, finished, value FROM batch WHERE true
ON CONFLICT (handling, kind, name) DO UPDATE
SET started = excluded.started, finished = excluded.finished, value = excluded.value;

-- name: insert_events
-- batch: handling int, kind text, time real, detail text
INSERT INTO fiamme.events (handling, kind, time, detail)
SELECT handling, kind, time, detail FROM batch;

-- name: effect
SELECT e.state, e.turn, e.started, e.finished, e.result, w.state, w.seen, w.expires
FROM fiamme.effects e LEFT JOIN fiamme.workers w ON w.id = e.owner
WHERE e.agent = :agent AND e.name = :name AND e.keyed = :keyed AND e.key = :key;

-- name: take_effect
INSERT INTO fiamme.effects (agent, name, keyed, key, state, turn, owner, handling, session, started)
VALUES (:agent, :name, :keyed, :key, 'running', :turn, :owner, :handling, :session, :now)
ON CONFLICT (agent, name, keyed, key) DO UPDATE
SET state = 'running', turn = excluded.turn, owner = excluded.owner, handling = excluded.handling,
    session = excluded.session, started = excluded.started, finished = NULL;

-- A success is news whoever brings it. Anything else counts only from the effect's owner.
-- name: end_effect
UPDATE fiamme.effects SET state = :state, finished = :finished, result = :result
WHERE agent = :agent AND name = :name AND keyed = :keyed AND key = :key AND state <> 'done'
    AND (turn = :turn OR :anyone = 1);
