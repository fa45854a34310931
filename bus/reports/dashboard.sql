-- Every index on the inbox slows deliveries. So apart from `inbox_key`, these queries go by an
-- index that deliveries need anyway, or read a bounded run of rows.

-- name: newest_finished
SELECT source, subject, agent, time, CASE WHEN length(sent) <= :longest THEN sent END
FROM fiamme.inbox ORDER BY seq DESC LIMIT :limit;

-- name: newest_unfinished
SELECT source, subject, agent, time, NULL FROM fiamme.work ORDER BY seq DESC LIMIT :limit;

-- name: stopped_cycles
SELECT session, evidence FROM fiamme.incidents
WHERE closed IS NULL AND state = 'open' AND kind = 'loop' ORDER BY opened DESC LIMIT :limit;

-- name: flows_of_session
SELECT source, subject, agent FROM (
    SELECT source, subject, agent FROM fiamme.work WHERE session = :session LIMIT :limit) AS held
UNION SELECT source, subject, agent FROM (
    SELECT source, subject, agent FROM fiamme.inbox WHERE seq IN (
        SELECT seq FROM fiamme.inbox WHERE session = :session ORDER BY seq DESC LIMIT :limit)
) AS finished;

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

-- Given a plain `key = :key`, SQLite puts the value into substr() too, and misses the index.
-- name: sessions_with_key
SELECT session, seq FROM fiamme.inbox
WHERE key IS NOT NULL AND substr(key, 1, 100) = :start AND key || '' = :key
UNION ALL SELECT session, seq FROM fiamme.work WHERE key = :key
LIMIT :limit;

-- name: first_messages
-- batch: session text
SELECT i.session, i.subject, i.key, i.time, i.preview, i.outcome
FROM batch CROSS JOIN fiamme.inbox i WHERE i.id = batch.session
UNION ALL
SELECT w.session, w.subject, w.key, w.time, coalesce(substr(w.body, 1, 160), w.body), w.state
FROM batch CROSS JOIN fiamme.work w WHERE w.id = batch.session;

-- For a session whose first message was pruned, or went to another ledger.
-- name: some_message_of
SELECT * FROM (
    SELECT session, subject, key, time, preview, outcome FROM fiamme.inbox
    WHERE session = :session LIMIT 1) AS finished
UNION ALL SELECT * FROM (
    SELECT session, subject, key, time, coalesce(substr(body, 1, 160), body), state FROM fiamme.work
    WHERE session = :session LIMIT 1) AS unfinished;

-- name: finished_counts
-- batch: session text
SELECT session, (SELECT count(*) FROM fiamme.inbox i WHERE i.session = batch.session) FROM batch;

-- name: unfinished_counts
-- batch: session text
SELECT w.session, w.state, count(*) FROM batch CROSS JOIN fiamme.work w
WHERE w.session = batch.session GROUP BY w.session, w.state;

-- name: open_incident_count
SELECT count(*) FROM fiamme.incidents WHERE closed IS NULL AND state = 'open';

-- name: page_of_open_incidents
SELECT id FROM fiamme.incidents WHERE closed IS NULL
ORDER BY state DESC, opened DESC, id LIMIT :limit OFFSET :offset;

-- name: latest_settled_incidents
SELECT id FROM fiamme.incidents WHERE closed IS NOT NULL ORDER BY closed DESC LIMIT :limit;

-- name: stopped_by_rule
SELECT count(*) FROM fiamme.duplicates WHERE rule = :rule AND layer = :layer;

-- name: latest_stopped_by_rule
SELECT time, layer, subject, source, session FROM fiamme.duplicates
WHERE rule = :rule AND layer = :layer ORDER BY time DESC LIMIT :limit;

-- name: running_sessions
SELECT session FROM fiamme.work WHERE state = 'claimed'
GROUP BY session ORDER BY min(seq) LIMIT :limit;
