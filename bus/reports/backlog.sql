-- name: ready_by_handler
SELECT agent, handler, count(*) FROM fiamme.work WHERE state = 'ready' GROUP BY agent, handler;

-- name: oldest_unsent
SELECT min(due) FROM fiamme.outbox WHERE due <= :now;
