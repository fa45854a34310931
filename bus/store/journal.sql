-- name: steps_of
SELECT kind, name, value FROM fiamme.steps WHERE handling = :handling;

-- name: write_steps
-- batch: handling int, kind text, name text, started real, finished real, value bytes
INSERT INTO fiamme.steps (handling, kind, name, started, finished, value)
SELECT handling, kind, name, started, finished, value FROM batch WHERE true
ON CONFLICT (handling, kind, name) DO UPDATE
SET started = excluded.started, finished = excluded.finished, value = excluded.value;

-- name: write_late_step
INSERT INTO fiamme.steps (handling, kind, name, started, finished, value)
SELECT seq, 'step', :name, :started, :now, :value FROM fiamme.work WHERE seq = :handling
ON CONFLICT (handling, kind, name) DO NOTHING;

-- name: insert_events
-- batch: handling int, kind text, time real, detail text
INSERT INTO fiamme.events (handling, kind, time, detail)
SELECT handling, kind, time, detail FROM batch;
