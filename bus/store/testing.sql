-- For the test kit, whose clock moves by bringing due times nearer.
-- name: kit_outlook
SELECT (SELECT count(*) FROM fiamme.work WHERE state = 'claimed'),
       (SELECT min(due) FROM fiamme.work WHERE state = 'ready'),
       (SELECT min(due) FROM fiamme.outbox WHERE owner IS NULL),
       (SELECT count(*) FROM fiamme.staged);

-- name: kit_hasten_work
UPDATE fiamme.work SET due = due - :seconds WHERE state = 'ready';

-- name: kit_hasten_outbox
UPDATE fiamme.outbox SET due = due - :seconds WHERE owner IS NULL;

-- name: kit_unfinished
SELECT agent, subject, state, count(*) FROM fiamme.work WHERE state <> 'held'
GROUP BY agent, subject, state ORDER BY count(*) DESC LIMIT 5;

-- name: kit_busiest
SELECT agent, subject, count(*) FROM fiamme.inbox
GROUP BY agent, subject ORDER BY count(*) DESC LIMIT 1;
