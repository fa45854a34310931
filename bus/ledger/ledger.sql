-- A query starts at its `name:` line. One with a `batch:` line reads many rows of parameters from
-- the table `batch`. SQLite takes CROSS JOIN as the order to join in.

-- name: read_meta
SELECT value FROM fiamme.meta WHERE name = :name;

-- name: write_meta
INSERT INTO fiamme.meta (name, value) VALUES (:name, :value)
ON CONFLICT (name) DO UPDATE SET value = excluded.value;

-- name: allocate
UPDATE fiamme.counter SET next = next + :count RETURNING next;
