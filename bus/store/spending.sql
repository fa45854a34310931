-- name: add_spending
-- batch: period text, tenant text, agent text, tokens int, cost real, day_ends real
INSERT INTO fiamme.spending AS s (period, tenant, agent, tokens, cost, day_ends, time)
SELECT period, tenant, agent, tokens, cost, day_ends, :now FROM batch WHERE true
ON CONFLICT (period, tenant, agent) DO UPDATE
SET tokens = s.tokens + excluded.tokens, cost = s.cost + excluded.cost, time = excluded.time,
    day_ends = excluded.day_ends;

-- name: tenant_spending
-- batch: period text, tenant text
SELECT s.period, s.tenant, sum(s.cost - s.base_cost) FROM batch CROSS JOIN fiamme.spending s
WHERE s.period = batch.period AND s.tenant = batch.tenant GROUP BY s.period, s.tenant;

-- name: rebase_tenant
UPDATE fiamme.spending SET base_cost = cost WHERE period = :period AND tenant = :tenant;

-- name: set_incident_expiry
UPDATE fiamme.incidents SET expires = :expires WHERE id = :id AND expires IS NULL;

-- name: expired_incidents
SELECT id FROM fiamme.incidents WHERE expires <= :now AND closed IS NULL LIMIT 100;

-- name: prune_spending
DELETE FROM fiamme.spending WHERE time < :cutoff - 8 * 86400;
