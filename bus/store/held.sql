-- name: held_like
SELECT id, seq FROM fiamme.work WHERE id >= :prefix AND id < :beyond AND incident = :id LIMIT 1000;

-- name: message_states
SELECT * FROM (
    SELECT id, agent, state FROM fiamme.work WHERE id >= :prefix AND id < :beyond LIMIT 100) AS a
UNION ALL SELECT * FROM (
    SELECT id, agent, outcome FROM fiamme.inbox WHERE id >= :prefix AND id < :beyond LIMIT 100) AS b;

-- name: held_in_batch
SELECT o.seq FROM fiamme.work w CROSS JOIN fiamme.work o
WHERE w.seq = :seq AND o.serial = w.serial AND o.batch_id = w.batch_id AND o.incident = w.incident;
