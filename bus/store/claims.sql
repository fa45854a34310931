-- name: known_messages
-- batch: id text, agent text
SELECT i.id, i.agent, i.seq, i.session, i.outcome, i.position, i.latest, i.finished, i.trace
FROM batch CROSS JOIN fiamme.inbox i WHERE i.id = batch.id AND i.agent = batch.agent
UNION ALL
SELECT w.id, w.agent, w.seq, w.session, w.state, w.position, w.latest, NULL, w.trace
FROM batch CROSS JOIN fiamme.work w WHERE w.id = batch.id AND w.agent = batch.agent;

-- name: horizon
SELECT time FROM fiamme.horizons WHERE agent = :agent AND rule = :rule;

-- name: taken_serials
-- batch: serial text
SELECT serial FROM batch WHERE EXISTS (SELECT 1 FROM fiamme.work w WHERE w.serial = batch.serial);

-- name: note_copy_in_inbox
UPDATE fiamme.inbox SET latest = greatest(latest, :time), kept_from = greatest(kept_from, :now)
WHERE seq = :seq RETURNING 1;

-- name: note_copy_in_work
UPDATE fiamme.work SET latest = greatest(latest, :time) WHERE seq = :seq RETURNING 1;

-- name: admitted
SELECT count(*) FROM fiamme.admissions WHERE agent = :agent AND subject = :subject AND expires > :time;

-- name: insert_admission
INSERT INTO fiamme.admissions (agent, subject, expires) VALUES (:agent, :subject, :expires);

-- name: forget_admissions
DELETE FROM fiamme.admissions WHERE subject = :subject;

-- name: due_work
SELECT seq, length(body) FROM fiamme.work
WHERE state = 'ready' AND agent = :agent AND handler = :handler AND due <= :now
ORDER BY due, seq LIMIT :limit $SKIP_LOCKED;

-- name: waiting_handlers
SELECT DISTINCT handler FROM fiamme.work WHERE state = 'ready' AND agent = :agent;

-- name: waiting_subjects
SELECT DISTINCT subject FROM fiamme.work
WHERE state = 'ready' AND agent = :agent AND handler = :handler;

-- name: reroute_work
UPDATE fiamme.work SET handler = :new
WHERE state = 'ready' AND agent = :agent AND handler = :handler AND subject = :subject;
