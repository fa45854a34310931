-- A query starts at its `name:` line. One with a `batch:` line reads many rows of parameters from
-- the table `batch`. SQLite takes CROSS JOIN as the order to join in. $LOCK and $SKIP_LOCKED lock
-- the rows that a SELECT gives. $NOW is the time at which the statement runs.

-- name: read_meta
SELECT value FROM fiamme.meta WHERE name = :name;

-- name: write_meta
INSERT INTO fiamme.meta (name, value) VALUES (:name, :value)
ON CONFLICT (name) DO UPDATE SET value = excluded.value;

-- name: allocate
UPDATE fiamme.counter SET next = next + :count RETURNING next;
