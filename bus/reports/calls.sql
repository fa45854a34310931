-- name: open_calls
-- batch: session text
SELECT w.session, w.seq, a.value, a.started, c.value
FROM batch CROSS JOIN fiamme.work w CROSS JOIN fiamme.steps a CROSS JOIN fiamme.steps c
WHERE w.session = batch.session AND a.handling = w.seq AND a.kind = :awaiting
    AND length(a.value) > 0 AND c.handling = w.seq AND c.kind = :calls AND c.name = a.name;
