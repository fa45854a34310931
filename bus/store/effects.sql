-- name: effect_states
-- batch: agent text, name text, keyed int, key text
SELECT e.agent, e.name, e.keyed, e.key,
    e.state, e.turn, e.started, e.finished, e.result, w.state, w.seen
FROM batch CROSS JOIN fiamme.effects e LEFT JOIN fiamme.workers w ON w.id = e.owner
WHERE e.agent = batch.agent AND e.name = batch.name AND e.keyed = batch.keyed AND e.key = batch.key;

-- name: take_effects
-- batch: agent text, name text, keyed int, key text, turn int, handling int, session text
INSERT INTO fiamme.effects (agent, name, keyed, key, state, turn, owner, handling, session, started)
SELECT agent, name, keyed, key, 'running', turn, :owner, handling, session, :now FROM batch WHERE true
ON CONFLICT (agent, name, keyed, key) DO UPDATE
SET state = 'running', turn = excluded.turn, owner = excluded.owner, handling = excluded.handling,
    session = excluded.session, started = excluded.started, finished = NULL;

-- Any worker may record a success. Only the owner of the turn may record anything else.
-- name: end_effects
-- batch: agent text, name text, keyed int, key text, turn int, state text, finished real, result bytes
UPDATE fiamme.effects AS e SET state = b.state, finished = b.finished, result = b.result
FROM batch b
WHERE e.agent = b.agent AND e.name = b.name AND e.keyed = b.keyed AND e.key = b.key
    AND e.state <> 'done' AND (b.turn IS NULL OR e.turn = b.turn OR b.state = 'done');
