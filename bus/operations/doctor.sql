-- name: postgres_durability
SELECT current_setting('server_version'), current_setting('fsync'),
    current_setting('max_connections'), (SELECT count(*) FROM pg_stat_activity WHERE datid > 0);

-- name: waiting_by_subject
SELECT agent, subject, count(*) FROM fiamme.work
WHERE state IN ('ready', 'blocked') AND source <> 'schedule' GROUP BY agent, subject;

-- name: may_set_up
SELECT coalesce(
    (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = :schema),
    has_database_privilege(current_database(), 'CREATE'));
