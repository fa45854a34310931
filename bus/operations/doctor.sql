-- name: postgres_server
SELECT $NOW, current_setting('server_version'), current_setting('fsync'),
    current_setting('max_connections'), (SELECT count(*) FROM pg_stat_activity WHERE datid > 0),
    current_setting('server_encoding'), pg_backend_pid();

-- Run outside a transaction, where Fiamme's own settings would hide these.
-- name: postgres_session
SELECT current_setting('extra_float_digits'), current_setting('transaction_read_only');

-- name: postgres_publications
SELECT pubname FROM pg_publication WHERE puballtables
UNION SELECT pubname FROM pg_publication_tables WHERE schemaname = :schema;

-- name: waiting_by_subject
SELECT agent, subject, count(*) FROM fiamme.work
WHERE state IN ('ready', 'blocked') AND source <> 'schedule' GROUP BY agent, subject;

-- name: may_set_up
SELECT coalesce(
    (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = :schema),
    has_database_privilege(current_database(), 'CREATE'));
