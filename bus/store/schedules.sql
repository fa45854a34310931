-- name: last_tick
SELECT last_tick FROM fiamme.schedules WHERE agent = :agent AND name = :name;

-- name: record_tick
INSERT INTO fiamme.schedules (agent, name, last_tick) VALUES (:agent, :name, :tick)
ON CONFLICT (agent, name) DO UPDATE SET last_tick = excluded.last_tick;

-- name: first_worker_start
SELECT min(started) FROM fiamme.workers WHERE id <> :owner;

-- name: name_schedule_functions
-- batch: handler text, name text
INSERT INTO fiamme.schedule_functions (agent, handler, name)
SELECT :agent, handler, name FROM batch WHERE true
ON CONFLICT (agent, handler) DO UPDATE SET name = excluded.name;

-- name: schedule_functions
SELECT handler, name FROM fiamme.schedule_functions WHERE agent = :agent;

-- name: unfinished_runs
SELECT seq, state, due FROM fiamme.work
WHERE source = 'schedule' AND agent = :agent AND handler = :handler AND state <> 'held'
ORDER BY seq LIMIT :limit;

-- name: claimed_runs
SELECT count(*) FROM fiamme.work
WHERE source = 'schedule' AND agent = :agent AND handler = :handler AND state = 'claimed';

-- name: unfinished_run
SELECT seq FROM fiamme.work WHERE id = :id AND agent = :agent;

-- The stall of a tick that has no run yet has the schedule's pattern as its item.
-- name: adopt_awaited_tick
UPDATE fiamme.stalls SET item = :item, handling = :handling, session = :session
WHERE cause = 'overdue' AND agent = :agent AND item = :topic AND NOT EXISTS (
    SELECT 1 FROM fiamme.stalls WHERE cause = 'overdue' AND agent = :agent AND item = :item);

-- name: overdue_at
SELECT due FROM fiamme.stalls WHERE cause = 'overdue' AND agent = :agent AND item = :item;

-- name: set_within
UPDATE fiamme.stalls SET due = since + :seconds
WHERE cause = 'overdue' AND agent = :agent AND topic = :topic AND incident IS NULL;
