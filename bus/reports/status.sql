-- name: report_workers
SELECT host, machine, pid, state, started, seen, expires, agents FROM fiamme.workers
WHERE state <> 'once' ORDER BY started;

-- name: report_work
SELECT agent, state, CASE WHEN due > :now THEN 1 ELSE 0 END AS later, count(*) FROM fiamme.work
GROUP BY agent, state, later;

-- name: report_outbox
SELECT count(*), count(CASE WHEN coalesce(first_due, due) > :now THEN 1 END),
    min(coalesce(first_due, due)), min(refusal),
    (SELECT count(*) FROM fiamme.staged) + (SELECT count(*) FROM fiamme.staged_v2)
FROM fiamme.outbox;

-- name: report_open_incidents
SELECT state, kind, count(*) FROM fiamme.incidents WHERE closed IS NULL GROUP BY state, kind;

-- name: report_duplicates
SELECT rule, layer, count(*) FROM fiamme.duplicates GROUP BY rule, layer;
