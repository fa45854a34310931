-- name: waiting_by_handler
SELECT agent, handler, count(CASE WHEN due <= :now THEN 1 END),
    count(CASE WHEN state <> 'parked' AND due > :now THEN 1 END)
FROM fiamme.work WHERE state IN ('ready', 'blocked', 'parked') GROUP BY agent, handler;

-- name: oldest_unsent
SELECT min(coalesce(first_due, due)) FROM fiamme.outbox WHERE coalesce(first_due, due) <= :now;
