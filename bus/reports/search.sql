-- Every index on the inbox slows deliveries. So apart from `inbox_key`, the dashboard's queries use
-- an index that deliveries need anyway, or read a bounded range of rows.

-- name: message_numbers
SELECT (SELECT min(seq) FROM fiamme.inbox), (SELECT max(seq) FROM fiamme.inbox),
    (SELECT min(seq) FROM fiamme.work), (SELECT max(seq) FROM fiamme.work);

-- name: messages_like
SELECT seq, session, subject, key FROM fiamme.inbox
WHERE seq >= :low AND seq < :high
    AND (subject LIKE :like ESCAPE '!' OR key LIKE :like ESCAPE '!')
UNION ALL
SELECT seq, session, subject, key FROM fiamme.work
WHERE seq >= :low AND seq < :high
    AND (subject LIKE :like ESCAPE '!' OR key LIKE :like ESCAPE '!')
ORDER BY seq DESC LIMIT :limit;

-- name: sessions_with_id_like
SELECT session FROM (
    SELECT DISTINCT session FROM fiamme.sessions
    WHERE session >= :prefix AND session < :beyond ORDER BY session LIMIT :limit) AS a
UNION SELECT session FROM (
    SELECT DISTINCT session FROM fiamme.work
    WHERE session >= :prefix AND session < :beyond ORDER BY session LIMIT :limit) AS b
UNION SELECT session FROM (
    SELECT session FROM fiamme.inbox WHERE id >= :prefix AND id < :beyond ORDER BY id LIMIT :limit) AS c
UNION SELECT session FROM (
    SELECT session FROM fiamme.work WHERE id >= :prefix AND id < :beyond ORDER BY id LIMIT :limit) AS d
UNION SELECT session FROM (
    SELECT session FROM fiamme.incidents
    WHERE id >= :prefix AND id < :beyond AND session IS NOT NULL LIMIT :limit) AS e;

-- With a plain `key = :key`, SQLite substitutes the value inside substr() and misses the index.
-- name: sessions_with_key
SELECT session, seq FROM fiamme.inbox
WHERE key IS NOT NULL AND substr(key, 1, 100) = :start AND key || '' = :key
UNION ALL SELECT session, seq FROM fiamme.work WHERE key = :key
LIMIT :limit;

-- name: first_messages
-- batch: session text
SELECT i.session, i.subject, i.key, i.time, i.preview
FROM batch CROSS JOIN fiamme.inbox i WHERE i.id = batch.session
UNION ALL
SELECT w.session, w.subject, w.key, w.time, coalesce(substr(w.body, 1, 160), w.body)
FROM batch CROSS JOIN fiamme.work w WHERE w.id = batch.session;

-- For a session whose first message was pruned, or went to another ledger.
-- name: some_message_of
SELECT * FROM (
    SELECT session, subject, key, time, preview FROM fiamme.inbox
    WHERE session = :session LIMIT 1) AS finished
UNION ALL SELECT * FROM (
    SELECT session, subject, key, time, coalesce(substr(body, 1, 160), body) FROM fiamme.work
    WHERE session = :session LIMIT 1) AS unfinished;

-- name: received_messages
-- batch: id text
SELECT id FROM batch
WHERE EXISTS (SELECT 1 FROM fiamme.inbox i WHERE i.id = batch.id)
    OR EXISTS (SELECT 1 FROM fiamme.work w WHERE w.id = batch.id);

-- name: newest_unsent
SELECT subject, headers, coalesce(substr(body, 1, 160), body) FROM fiamme.outbox
WHERE internal = 0 ORDER BY seq DESC LIMIT :limit;
