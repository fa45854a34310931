-- name: records_of
SELECT handling, kind, name, started, finished, value, version, digest, position, follows, lead,
    resumed
FROM fiamme.steps WHERE handling = :seq;

-- name: effects_of_message
SELECT agent, name, keyed, key, started FROM fiamme.effects
WHERE handling = :seq AND state <> 'not_done';

-- name: write_records
-- batch: handling int, kind text, name text, started real, finished real, value bytes, version text, digest text, position int, follows int, lead real, resumed text
INSERT INTO fiamme.steps AS s (
    handling, kind, name, started, finished, value, version, digest, position, follows, lead, resumed)
SELECT handling, kind, name, started, finished, value, version, digest, position, follows, lead, resumed
FROM batch WHERE true
ON CONFLICT (handling, kind, name) DO UPDATE
SET started = excluded.started, finished = excluded.finished, value = excluded.value,
    version = excluded.version, digest = excluded.digest, position = excluded.position,
    follows = excluded.follows, lead = excluded.lead, resumed = excluded.resumed;

-- name: write_late_step
INSERT INTO fiamme.steps (handling, kind, name, started, finished, value, version, digest)
SELECT seq, 'step', :name, :started, :finished, :value, :version, :digest
FROM fiamme.work WHERE seq = :seq
ON CONFLICT (handling, kind, name) DO NOTHING;

-- name: mark_resumed
-- batch: seq int
UPDATE fiamme.steps
SET resumed = :kind, version = CASE WHEN :kind = 'diverged' THEN NULL ELSE version END
WHERE handling IN (SELECT seq FROM batch);

-- name: adopt_records
UPDATE fiamme.steps SET version = :version
WHERE handling = :seq AND resumed = 'diverged' AND version IS NULL;

-- name: forget_failures
-- batch: seq int
DELETE FROM fiamme.steps
WHERE kind IN ('failure', 'under way') AND handling IN (SELECT seq FROM batch);

-- name: forget_record
DELETE FROM fiamme.steps WHERE handling = :seq AND kind = :kind AND name = :name;

-- name: insert_events
-- batch: handling int, kind text, time real, detail text
INSERT INTO fiamme.events (handling, kind, time, detail)
SELECT handling, kind, time, detail FROM batch;
