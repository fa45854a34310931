-- name: messages_of_key
SELECT w.seq, w.state, w.handler, w.batch_id, coalesce(w.rank, w.time), length(w.body),
    w.position
FROM fiamme.work w WHERE w.serial = (SELECT serial FROM fiamme.work WHERE seq = :seq)
ORDER BY w.seq LIMIT :limit;

-- name: form_batch
-- batch: seq int
UPDATE fiamme.work SET batch_id = :id WHERE seq IN (SELECT seq FROM batch);

-- name: await_quiet
UPDATE fiamme.work SET due = :due WHERE seq = :seq AND state = 'ready';

-- name: earlier_in_batch
SELECT w.seq FROM fiamme.work w
WHERE w.serial = :serial AND w.batch_id = :id AND w.seq <> :seq ORDER BY w.seq;

-- name: earlier_bodies
SELECT w.subject, w.headers, w.body FROM fiamme.work w
WHERE w.serial = :serial AND w.batch_id = :id AND w.seq <> :seq ORDER BY w.position, w.seq;

-- name: batch_headers
SELECT subject, headers FROM fiamme.work WHERE seq = :seq;
