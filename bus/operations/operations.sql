-- name: ready_by_handler
SELECT agent, handler, count(*) FROM fiamme.work WHERE state = 'ready' GROUP BY agent, handler;

-- name: oldest_unsent
SELECT min(due) FROM fiamme.outbox WHERE due <= :now;

-- The next three are for SQLite alone, and run on a user's connection.
-- name: is_this_file
SELECT 1 FROM pragma_database_list WHERE name = 'main' AND file = :file;

-- name: stage_in_file
INSERT INTO fiamme.staged (session, subject, headers, body)
SELECT :session, :subject, :headers, :body FROM pragma_database_list
WHERE name = 'main' AND file = :file;

-- As in the first migration, which may come before or after it.
-- name: create_staged
CREATE TABLE IF NOT EXISTS fiamme.staged (
    seq $AUTO_KEY,
    session $ID NOT NULL,
    subject text NOT NULL,
    headers $BYTES NOT NULL,
    body $BYTES NOT NULL
);

-- name: sqlite_columns
SELECT name FROM pragma_table_info(:table);

-- name: postgres_columns
SELECT attname FROM pg_attribute
WHERE attrelid = CAST(:table AS regclass) AND attnum > 0 AND NOT attisdropped;

-- name: postgres_durability
SELECT current_setting('server_version'), current_setting('fsync'),
    current_setting('max_connections'), (SELECT count(*) FROM pg_stat_activity WHERE datid > 0);

-- name: next_number
SELECT next FROM fiamme.counter;

-- name: leased_workers
SELECT host, machine, pid, expires, agents FROM fiamme.workers WHERE state IN ('running', 'once');

-- name: agents_with_tables
SELECT value FROM fiamme.meta WHERE substr(name, 1, 7) = 'schema ';

-- name: agents_with_unfinished
SELECT agent FROM fiamme.work UNION SELECT agent FROM fiamme.outbox
UNION SELECT agent FROM fiamme.incidents WHERE closed IS NULL;

-- name: waiting_by_subject
SELECT agent, subject, count(*) FROM fiamme.work
WHERE state IN ('ready', 'blocked') AND source <> 'schedule' GROUP BY agent, subject;

-- name: may_set_up
SELECT coalesce(
    (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = :schema),
    has_database_privilege(current_database(), 'CREATE'));
