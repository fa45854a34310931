-- Settings last for one transaction, because behind a pooler the session is not ours alone.
-- The server ends a transaction whose client is frozen or cut off, well inside a lease.
-- Every writer shares one lock. A migration, and Fiamme 0.1.0, take that lock for themselves.
-- The second lock excludes nobody. It shows others which worker's transaction this is.
-- name: start_transaction
SELECT set_config('lock_timeout', :lock_wait, true),
    set_config('statement_timeout', :statement_limit, true),
    set_config('idle_in_transaction_session_timeout', '3s', true),
    set_config('jit', 'off', true),
    set_config('extra_float_digits', '3', true),
    CASE WHEN current_setting('synchronous_commit') = 'off'
        THEN set_config('synchronous_commit', 'on', true) END,
    CASE WHEN :shared THEN pg_advisory_xact_lock_shared(:lock) END,
    pg_advisory_xact_lock_shared(1718182253, CAST(:worker AS int)),
    $NOW;

-- No timeout of the server's runs while it waits for the rest of a half-sent pipeline.
-- name: end_transactions_of
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND classid = 1718182253 AND objsubid = 2
    AND CAST(objid AS bigint) = :worker AND usename = current_user AND datname = current_database()
    AND xact_start < clock_timestamp() - interval '3 s';

-- name: set_limits
SELECT set_config('lock_timeout', :lock_wait, true),
    set_config('statement_timeout', :statement_limit, true);

-- name: wait_for_lock
SELECT pg_advisory_xact_lock(:lock);

-- name: wait_for_locks
-- batch: number int, exclusive int
SELECT CASE WHEN exclusive = 1 THEN pg_advisory_xact_lock(number)
    ELSE pg_advisory_xact_lock_shared(number) END
FROM batch;

-- Gives the locks that it could not take.
-- name: try_locks
-- batch: number int, exclusive int
SELECT number FROM batch
WHERE NOT CASE WHEN exclusive = 1 THEN pg_try_advisory_xact_lock(number)
    ELSE pg_try_advisory_xact_lock_shared(number) END;

-- name: next_numbers
SELECT nextval('fiamme.numbers') FROM generate_series(1, CAST(:count AS bigint));

-- If `settle_commit` has given this transaction up, the NULL makes it fail.
-- name: mark_commit
INSERT INTO fiamme.commits AS c VALUES (:connection, :number, $NOW)
ON CONFLICT (connection) DO UPDATE
SET number = CASE WHEN c.number >= 0 THEN excluded.number END, time = excluded.time;

-- Waits for a commit that is under way, and rules out one that has yet to reach the server.
-- name: settle_commit
INSERT INTO fiamme.commits AS c VALUES (:connection, -1, $NOW)
ON CONFLICT (connection) DO UPDATE SET number = CASE WHEN c.number = :number THEN c.number ELSE -1 END
RETURNING number;

-- Logical replication copies rows, but not the sequences that numbered them.
-- name: lagging_sequences
SELECT name, newest FROM (VALUES
    ('fiamme.numbers', greatest(
        (SELECT max(seq) FROM fiamme.work),
        (SELECT max(seq) FROM fiamme.inbox),
        (SELECT max(seq) FROM fiamme.outbox))),
    (pg_get_serial_sequence('fiamme.events', 'seq'), (SELECT max(seq) FROM fiamme.events)),
    (pg_get_serial_sequence('fiamme.staged', 'seq'), (SELECT max(seq) FROM fiamme.staged)),
    (pg_get_serial_sequence('fiamme.staged_v2', 'seq'), (SELECT max(seq) FROM fiamme.staged_v2)),
    (pg_get_serial_sequence('fiamme.admissions', 'seq'), (SELECT max(seq) FROM fiamme.admissions))
) AS sequences (name, newest)
WHERE CASE WHEN has_sequence_privilege(name, 'SELECT') AND has_sequence_privilege(name, 'UPDATE')
    THEN newest > coalesce(pg_sequence_last_value(name::regclass), 0) END;

-- name: advance_sequence
SELECT setval(CAST(:name AS regclass), greatest(nextval(CAST(:name AS regclass)), :newest));

-- An administrator may be the first to open the ledger with a new version.
-- name: become_owner
SELECT set_config('role', pg_get_userbyid(relowner), true) FROM pg_class
WHERE oid = 'fiamme.work'::regclass AND pg_has_role(relowner, 'MEMBER')
    AND has_schema_privilege(relowner, relnamespace, 'CREATE');

-- Statements that give each role the rights on this transaction's new tables that it has on `work`.
-- name: missing_grants
SELECT format('GRANT %s ON %s TO %s', rights.privilege_type, added.oid::regclass,
    CASE WHEN rights.grantee = 0 THEN 'PUBLIC' ELSE rights.grantee::regrole::text END)
FROM pg_class model, aclexplode(model.relacl) rights, pg_class added
WHERE model.oid = 'fiamme.work'::regclass AND added.relnamespace = model.relnamespace
    AND added.relacl IS NULL AND age(added.xmin) <= 0
    AND (added.relkind = 'r'
        OR added.relkind = 'S' AND rights.privilege_type IN ('SELECT', 'UPDATE'));
