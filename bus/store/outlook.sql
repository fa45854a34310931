-- name: next_work
-- batch: agent text, handler text
SELECT agent, handler, due FROM (
    SELECT agent, handler, (
        SELECT min(w.due) FROM fiamme.work w
        WHERE w.state = 'ready' AND w.agent = batch.agent AND w.handler = batch.handler) AS due
    FROM batch) AS queues
WHERE due IS NOT NULL;

-- name: next_outbox
SELECT (SELECT min(due) FROM fiamme.outbox WHERE owner IS NULL),
    EXISTS (SELECT 1 FROM fiamme.staged) OR (EXISTS (SELECT 1 FROM fiamme.staged_v2)
        AND NOT EXISTS (SELECT 1 FROM fiamme.workers WHERE protocol = 1 AND state = 'running'));

-- name: next_due
-- batch: agent text, handler text
SELECT
    EXISTS (
        SELECT 1 FROM fiamme.work w
        WHERE w.state = 'claimed' AND (w.agent, w.handler) IN (SELECT agent, handler FROM batch)),
    EXISTS (SELECT 1 FROM fiamme.staged) OR EXISTS (SELECT 1 FROM fiamme.staged_v2) OR EXISTS (
        SELECT 1 FROM fiamme.outbox o
        WHERE o.owner IS NOT NULL AND (o.agent IS NULL OR o.agent IN (SELECT agent FROM batch))),
    (SELECT o.due FROM fiamme.outbox o
        WHERE o.owner IS NULL AND (o.due <= :now OR o.agent IN (SELECT agent FROM batch))
        ORDER BY o.due LIMIT 1);

-- A caller rests if its sub-task is parked in a wait, is blocked by a parked message, or rests.
-- name: any_claim_not_resting
-- batch: agent text, handler text
SELECT EXISTS (
    SELECT 1 FROM fiamme.work w
    WHERE w.state = 'claimed' AND (w.agent, w.handler) IN (SELECT agent, handler FROM batch)
        AND w.seq NOT IN (
            WITH RECURSIVE resting (seq, parent, source) AS (
                SELECT r.seq, r.parent, r.source FROM fiamme.work r
                WHERE r.session IN (SELECT session FROM fiamme.work WHERE state = 'claimed')
                    AND (r.state = 'parked' AND EXISTS (
                            SELECT 1 FROM fiamme.waits t WHERE t.handling = r.seq AND t.state = 'open')
                        OR r.state = 'blocked' AND EXISTS (
                            SELECT 1 FROM fiamme.work h WHERE h.serial = r.serial AND h.state = 'parked'))
                UNION
                SELECT c.seq, c.parent, c.source FROM resting CROSS JOIN fiamme.work c
                WHERE c.id = resting.parent AND c.agent = resting.source)
            SELECT seq FROM resting));

-- name: hasten_work
UPDATE fiamme.work SET due = due - :seconds WHERE state IN ('ready', 'parked');

-- name: hasten_ranks
UPDATE fiamme.work SET rank = rank - :seconds WHERE rank IS NOT NULL;

-- name: parked_agents
SELECT DISTINCT agent FROM fiamme.work WHERE state = 'parked';

-- name: hasten_outbox
UPDATE fiamme.outbox SET due = due - :seconds WHERE owner IS NULL;

-- name: unfinished_by_subject
SELECT agent, subject, state, count(*) FROM fiamme.work WHERE state NOT IN ('held', 'parked')
GROUP BY agent, subject, state ORDER BY count(*) DESC LIMIT 5;

-- name: busiest_subject
SELECT agent, subject, count(*) FROM fiamme.inbox
GROUP BY agent, subject ORDER BY count(*) DESC LIMIT 1;
