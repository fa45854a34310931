-- name: insert_question
INSERT INTO fiamme.questions (id, tenant, name, key, ask, since, used)
VALUES (:id, :tenant, :name, :key, :ask, :since, :now)
ON CONFLICT (id) DO UPDATE SET used = excluded.used;

-- A wait that is opened again keeps its timeout.
-- name: open_wait
INSERT INTO fiamme.waits AS w (handling, name, question, state, opened, due)
VALUES (:seq, :name, :question, 'open', :now, :due)
ON CONFLICT (handling, name) DO UPDATE SET state = 'open' WHERE w.state = 'cancelled';

-- name: waits_of_message
SELECT w.name, w.question, w.state, w.opened, w.due, q.since, q.answered, q.ask,
    coalesce(w.content_type, q.content_type), coalesce(w.answer, q.answer)
FROM fiamme.waits w LEFT JOIN fiamme.questions q ON q.id = w.question
WHERE w.handling = :seq AND w.name = coalesce(:name, w.name);

-- name: end_wait
UPDATE fiamme.waits SET state = :state, content_type = :content_type, answer = :answer
WHERE handling = :seq AND name = :name AND state = 'open';

-- name: cancel_waits
-- batch: name text
UPDATE fiamme.waits SET state = 'cancelled'
WHERE handling = :seq AND state = 'open' AND name IN (SELECT name FROM batch);

-- name: unanswered_questions
-- batch: id text
SELECT q.id, q.since FROM batch CROSS JOIN fiamme.questions q
WHERE q.id = batch.id AND q.answered IS NULL;

-- name: answer_questions
-- batch: id text, answered real, content_type text, answer bytes
UPDATE fiamme.questions AS q
SET answered = b.answered, content_type = b.content_type, answer = b.answer
FROM batch b WHERE q.id = b.id AND q.answered IS NULL AND b.answered >= q.since;

-- name: waiting_on
-- batch: id text
SELECT DISTINCT w.handling FROM batch CROSS JOIN fiamme.waits w
WHERE w.question = batch.id AND w.state = 'open';

-- name: discard_answer
UPDATE fiamme.questions
SET since = answered + 0.000001, answered = NULL, content_type = NULL, answer = NULL
WHERE id = :question AND answered IS NOT NULL;

-- name: reopen_waits
UPDATE fiamme.waits
SET state = 'open', content_type = NULL, answer = NULL, opened = :now, due = due + (:now - opened)
WHERE question = :question AND state = 'answered'
    AND handling IN (SELECT seq FROM fiamme.work WHERE incident = :incident);

-- name: next_parked
-- batch: agent text
SELECT agent, due FROM (
    SELECT agent, (
        SELECT min(w.due) FROM fiamme.work w
        WHERE w.state = 'parked' AND w.agent = batch.agent) AS due
    FROM batch) AS agents
WHERE due IS NOT NULL;

-- name: parked_and_due
SELECT seq FROM fiamme.work WHERE state = 'parked' AND agent = :agent AND due <= :now
ORDER BY due LIMIT :limit;

-- name: hasten_waits
UPDATE fiamme.waits SET opened = opened - :seconds, due = due - :seconds
WHERE state IN ('open', 'cancelled');

-- name: next_unparked_wait
SELECT min(t.due) FROM fiamme.waits t CROSS JOIN fiamme.work w
WHERE t.state = 'open' AND w.seq = t.handling AND w.state = 'claimed';

-- name: open_waits
SELECT q.name, q.key, q.tenant, q.ask, w.session, w.agent, t.opened, t.due
FROM fiamme.waits t CROSS JOIN fiamme.work w CROSS JOIN fiamme.questions q
WHERE t.state = 'open' AND w.seq = t.handling AND q.id = t.question AND q.answered IS NULL
    AND w.state <> 'held'
ORDER BY t.opened LIMIT :limit OFFSET :offset;

-- name: open_waits_of_session
SELECT q.name, q.key, q.tenant, q.ask, w.session, w.agent, t.opened, t.due
FROM fiamme.work w CROSS JOIN fiamme.waits t CROSS JOIN fiamme.questions q
WHERE w.session = :session AND t.handling = w.seq AND t.state = 'open' AND q.id = t.question
    AND q.answered IS NULL AND w.state <> 'held'
ORDER BY t.opened LIMIT :limit OFFSET :offset;

-- name: drop_waits
-- batch: seq int
UPDATE fiamme.waits SET state = 'dropped' WHERE handling IN (SELECT seq FROM batch) AND state = 'open'
RETURNING handling, name;

-- name: delete_waits
-- batch: seq int
DELETE FROM fiamme.waits WHERE handling IN (SELECT seq FROM batch);

-- name: prune_questions
DELETE FROM fiamme.questions WHERE id IN (
    SELECT id FROM fiamme.questions q
    WHERE q.used < :cutoff AND NOT EXISTS (SELECT 1 FROM fiamme.waits w WHERE w.question = q.id)
    LIMIT :limit $SKIP_LOCKED)
RETURNING 1;
