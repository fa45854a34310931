-- name: insert_duplicate
INSERT INTO fiamme.duplicates (
    token, layer, id, session, parent, parent_session, source, agent, subject, rule, time, reply)
VALUES (:token, :layer, :id, :session, :parent, :parent_session, :source, :agent, :subject, :rule,
    :time, :reply)
ON CONFLICT (token) DO NOTHING
RETURNING token;

-- name: finished_handlings
SELECT outcome, reason, result_type, result FROM fiamme.inbox WHERE id = :id
ORDER BY outcome, finished;

-- name: unfinished_handlings
SELECT seq FROM fiamme.work WHERE id = :id;

-- name: set_reply
UPDATE fiamme.work SET reply = :reply WHERE seq = :seq;

-- name: early_requests
-- batch: session text, id text, time real
SELECT DISTINCT d.id, d.reply FROM batch CROSS JOIN fiamme.duplicates d
WHERE d.session = batch.session AND d.id = batch.id AND d.time >= batch.time AND d.reply IS NOT NULL;
