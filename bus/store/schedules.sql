-- name: last_tick
SELECT last_tick FROM fiamme.schedules WHERE agent = :agent AND name = :name;

-- name: record_tick
INSERT INTO fiamme.schedules (agent, name, last_tick) VALUES (:agent, :name, :tick)
ON CONFLICT (agent, name) DO UPDATE SET last_tick = excluded.last_tick;
