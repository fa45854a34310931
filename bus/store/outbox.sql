-- name: insert_outbox
-- batch: seq int, owner text, due real, agent text, session text, internal int, subject text, headers bytes, body bytes
INSERT INTO fiamme.outbox (seq, owner, due, agent, session, internal, subject, headers, body)
SELECT seq, owner, due, agent, session, internal, subject, headers, body FROM batch;

-- name: forget_outbox
-- batch: seq int
DELETE FROM fiamme.outbox WHERE seq IN (SELECT seq FROM batch);

-- name: defer_outbox
-- batch: seq int, refusal text
UPDATE fiamme.outbox
SET owner = NULL, first_due = coalesce(first_due, due), due = :due, refusal = b.refusal
FROM (SELECT seq AS number, refusal FROM batch) AS b WHERE seq = b.number
RETURNING seq, session, subject, headers, internal;

-- name: drop_refused
DELETE FROM fiamme.outbox WHERE session = :session AND refusal IS NOT NULL AND internal = 0;

-- name: due_outbox
SELECT seq, length(body) FROM fiamme.outbox
WHERE owner IS NULL AND due <= :now ORDER BY due, seq LIMIT :limit $SKIP_LOCKED;

-- name: take_outbox
-- batch: seq int
UPDATE fiamme.outbox SET owner = :owner WHERE seq IN (SELECT seq FROM batch)
RETURNING seq, subject, headers, body, internal;

-- name: take_back_outbox
UPDATE fiamme.outbox SET owner = NULL WHERE owner = :owner;

-- name: staged_sizes
SELECT seq, length(body) FROM fiamme.staged ORDER BY seq LIMIT :limit;

-- name: take_staged
-- batch: seq int
DELETE FROM fiamme.staged WHERE seq IN (SELECT seq FROM batch)
RETURNING seq, session, subject, headers, body;

-- name: stage
INSERT INTO fiamme.staged (session, subject, headers, body)
SELECT :session, :subject, :headers, :body FROM fiamme.meta WHERE name = 'id' AND value = :ledger;
