-- name: insert_permits
-- batch: id text, seq int, limit_name text, granted int, fair int, cost real, tokens int
INSERT INTO fiamme.permits AS p (
    id, owner, agent, session, handling, tenant, limit_name, granted, fair, rank, cost, tokens,
    since)
SELECT b.id, :owner, w.agent, w.session, w.seq, coalesce(w.tenant, ''), b.limit_name, b.granted,
    b.fair, coalesce(w.rank, w.time), b.cost, b.tokens, :now
FROM batch b CROSS JOIN fiamme.work w WHERE w.seq = b.seq
ON CONFLICT (id) DO UPDATE SET granted = excluded.granted, since = :now WHERE p.granted < 0;

-- A step with no reservation that has run for very long may be waiting for the others.
-- name: permits_of_sessions
-- batch: session text
SELECT p.session, p.cost, p.tokens, p.waiting FROM batch CROSS JOIN fiamme.permits p
WHERE p.session = batch.session AND p.granted >= 0
    AND (p.since > :recent OR p.cost IS NOT NULL OR p.tokens IS NOT NULL);

-- name: permits_of_tenants
-- batch: tenant text
SELECT p.tenant, p.cost, p.waiting FROM batch CROSS JOIN fiamme.permits p
WHERE p.tenant = batch.tenant AND p.granted >= 0
    AND (p.since > :recent OR p.cost IS NOT NULL);

-- name: mark_permit_waiting
UPDATE fiamme.permits SET waiting = :waiting WHERE id = :id;

-- name: estimates_of
-- batch: scope text
SELECT e.scope, e.cost, e.tokens FROM batch CROSS JOIN fiamme.estimates e
WHERE e.scope = batch.scope;

-- name: raise_estimates
-- batch: scope text, cost real, tokens int
INSERT INTO fiamme.estimates AS e (scope, cost, tokens, time)
SELECT scope, cost, tokens, :now FROM batch WHERE true
ON CONFLICT (scope) DO UPDATE
SET cost = greatest(e.cost, excluded.cost), tokens = greatest(e.tokens, excluded.tokens);

-- name: limit_usage
SELECT
    (SELECT count(*) FROM fiamme.permits WHERE limit_name = :name AND granted = 1),
    (SELECT until FROM fiamme.pauses WHERE kind = 'limit' AND name = :name),
    CAST(sum(CASE WHEN started IS NULL OR started > :calls_from THEN calls END) AS bigint),
    CAST(sum(CASE WHEN started IS NULL OR started > :tokens_from THEN tokens END) AS bigint),
    min(CASE WHEN started > :calls_from AND calls > 0 THEN started END),
    min(CASE WHEN started > :tokens_from AND tokens > 0 THEN started END)
FROM fiamme.limit_uses WHERE limit_name = :name;

-- name: limit_queue
SELECT id, owner, coalesce(tokens, 0), tenant, fair FROM fiamme.permits
WHERE limit_name = :name AND granted = 0 ORDER BY rank, id LIMIT :limit;

-- name: limit_queue_in_turns
SELECT p.id, p.owner, coalesce(p.tokens, 0), p.tenant, 1 FROM (
    SELECT id, owner, tokens, tenant, rank,
        row_number() OVER (PARTITION BY tenant ORDER BY rank, id) AS round
    FROM fiamme.permits WHERE limit_name = :name AND granted = 0 AND fair = 1) AS p
LEFT JOIN fiamme.limit_turns t ON t.limit_name = :name AND t.tenant = p.tenant
ORDER BY p.round, coalesce(t.time, 0), p.rank, p.id LIMIT :limit;

-- name: grant_permits
-- batch: id text
UPDATE fiamme.permits SET granted = 1, since = :now WHERE id IN (SELECT id FROM batch);

-- name: record_turns
-- batch: tenant text, time real
INSERT INTO fiamme.limit_turns (limit_name, tenant, time)
SELECT :name, tenant, time FROM batch WHERE true
ON CONFLICT (limit_name, tenant) DO UPDATE SET time = excluded.time;

-- name: insert_uses
-- batch: id text, limit_name text, calls int, tokens int, started real
INSERT INTO fiamme.limit_uses (id, limit_name, owner, calls, tokens, started)
SELECT id, limit_name, :owner, calls, tokens, started FROM batch WHERE true
ON CONFLICT (id) DO NOTHING;

-- name: stamp_uses
-- batch: id text, started real
UPDATE fiamme.limit_uses AS u SET started = b.started FROM batch b
WHERE u.id = b.id AND u.started IS NULL;

-- name: forget_uses
DELETE FROM fiamme.limit_uses WHERE limit_name = :name AND started < :cutoff;

-- name: delete_permits
-- batch: id text
DELETE FROM fiamme.permits WHERE id IN (SELECT id FROM batch);

-- name: delete_permits_of_worker
DELETE FROM fiamme.permits WHERE owner = :owner;

-- name: stamp_uses_of_worker
UPDATE fiamme.limit_uses SET started = :now WHERE owner = :owner AND started IS NULL;

-- name: prune_estimates
DELETE FROM fiamme.estimates WHERE time < :cutoff;

-- name: prune_limit_turns
DELETE FROM fiamme.limit_turns WHERE time < :cutoff;

-- name: holders_calls
SELECT (SELECT count(*) FROM fiamme.steps s
    WHERE s.handling = p.handling AND s.kind = :awaiting AND length(s.value) > 0)
FROM fiamme.permits p WHERE p.limit_name = :limit AND p.granted = 1;
