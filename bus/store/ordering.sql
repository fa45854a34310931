-- name: rank_work
-- batch: id text, agent text, rank real
UPDATE fiamme.work AS w SET rank = b.rank, due = b.rank FROM batch b
WHERE w.id = b.id AND w.agent = b.agent AND w.rank IS NULL AND w.fence = 0;

-- Steps through the index from one tenant to the next, so a long backlog costs nothing.
-- name: tenants_with_due_work
WITH RECURSIVE tenants (name) AS (
    SELECT (
        SELECT coalesce(w.tenant, '') FROM fiamme.work w
        WHERE w.state = 'ready' AND w.agent = :agent AND w.handler = :handler
            AND coalesce(w.tenant, '') >= :first
        ORDER BY coalesce(w.tenant, '') LIMIT 1)
    UNION ALL
    SELECT (
        SELECT coalesce(w.tenant, '') FROM fiamme.work w
        WHERE w.state = 'ready' AND w.agent = :agent AND w.handler = :handler
            AND coalesce(w.tenant, '') > tenants.name
        ORDER BY coalesce(w.tenant, '') LIMIT 1)
    FROM tenants WHERE tenants.name IS NOT NULL)
SELECT name FROM tenants WHERE EXISTS (
    SELECT 1 FROM fiamme.work w
    WHERE w.state = 'ready' AND w.agent = :agent AND w.handler = :handler
        AND coalesce(w.tenant, '') = tenants.name AND w.due <= :now)
LIMIT :limit;

-- name: due_work_of_tenant
SELECT seq, length(body), coalesce(tenant, '') FROM fiamme.work
WHERE state = 'ready' AND agent = :agent AND handler = :handler AND coalesce(tenant, '') = :tenant
    AND due <= :now
ORDER BY due, seq LIMIT :limit $SKIP_LOCKED;

-- The batch lists the tenants to pass over.
-- name: due_work_of_others
-- batch: name text
SELECT seq, length(body), coalesce(tenant, '') FROM fiamme.work
WHERE state = 'ready' AND agent = :agent AND handler = :handler AND due <= :now
    AND coalesce(tenant, '') NOT IN (SELECT name FROM batch)
ORDER BY due, seq LIMIT :limit $SKIP_LOCKED;

-- name: slots_of_tenants
SELECT tenant, count(*) FROM fiamme.work
WHERE state = 'claimed' AND tenant IS NOT NULL AND yielded <> 1 GROUP BY tenant;

-- name: running_for_tenant
SELECT count(*) FROM fiamme.work
WHERE state = 'claimed' AND tenant = :tenant AND yielded = 0 AND seq <> :seq;

-- name: set_yielded
UPDATE fiamme.work SET yielded = :yielded WHERE seq = :seq AND fence = :fence AND state = 'claimed'
RETURNING seq;
