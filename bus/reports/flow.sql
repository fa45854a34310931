-- A dead worker's permits stay until another worker takes over.
-- name: steps_under_limits
SELECT p.agent, p.limit_name, count(*), min(p.since), max(u.until) FROM fiamme.permits p
JOIN fiamme.workers w ON w.id = p.owner AND w.expires > :now
LEFT JOIN fiamme.pauses u ON u.kind = 'limit' AND u.name = p.limit_name AND u.until > :now
WHERE p.granted = 0 GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2;

-- name: steps_short_of_budget
SELECT agent, count(*), min(since) FROM fiamme.permits WHERE granted < 0
GROUP BY 1 ORDER BY 2 DESC, 1;

-- name: messages_held_by_budgets
SELECT w.agent, CASE WHEN i.expires IS NOT NULL THEN w.tenant END, count(*), min(i.opened),
    min(i.expires)
FROM fiamme.incidents i CROSS JOIN fiamme.work w
WHERE i.closed IS NULL AND i.kind = 'budget' AND w.incident = i.id
GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2;

-- name: messages_awaiting_turns
SELECT agent, tenant, count(*), min(time) FROM fiamme.work
WHERE rank IS NOT NULL AND tenant IS NOT NULL
    AND (state = 'ready' AND due <= :now OR state = 'claimed' AND yielded = 2)
    AND agent NOT IN (SELECT name FROM fiamme.pauses WHERE kind = 'agent')
GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2;

-- name: spent_today
SELECT agent, tenant, CAST(sum(tokens) AS bigint), sum(cost) FROM fiamme.spending
WHERE day_ends > :now GROUP BY 1, 2 ORDER BY 4 DESC, 1, 2;

-- name: session_turns
SELECT w.seq, w.agent, w.tenant, p.name FROM fiamme.work w
LEFT JOIN fiamme.pauses p ON p.kind = 'agent' AND p.name = w.agent AND w.state = 'ready'
WHERE w.session = :session
    AND (w.state = 'ready' AND w.due <= :now OR w.state = 'claimed' AND w.yielded = 2)
    AND (p.name IS NOT NULL OR w.rank IS NOT NULL AND w.tenant IS NOT NULL);

-- name: session_permits
SELECT handling, CASE WHEN granted = 0 THEN limit_name END, count(*) FROM fiamme.permits
WHERE session = :session AND granted < 1 GROUP BY 1, 2 ORDER BY 3 DESC;
