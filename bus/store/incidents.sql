-- name: open_incident_with
SELECT id FROM fiamme.incidents WHERE signature = :signature AND closed IS NULL $LOCK;

-- name: lock_incident
SELECT 1 FROM fiamme.incidents WHERE id = :id $LOCK;

-- name: insert_incident
INSERT INTO fiamme.incidents (
    id, signature, kind, state, whole_session, session, agent, subject, reason, evidence, opened,
    tenant)
VALUES (:id, :signature, :kind, :state, :whole_session, :session, :agent, :subject, :reason,
    :evidence, :now, :tenant)
ON CONFLICT (id) DO UPDATE SET state = excluded.state, closed = NULL;

-- name: incident
SELECT id, kind, state, whole_session, session, agent, subject, reason, evidence, opened, closed,
    tenant
FROM fiamme.incidents WHERE id = :id;

-- name: incidents
SELECT id FROM fiamme.incidents WHERE closed IS NULL OR :everything = 1
ORDER BY opened DESC LIMIT :limit;

-- name: incidents_of_session
SELECT id, whole_session FROM fiamme.incidents WHERE session = :session AND closed IS NULL
UNION SELECT i.id, i.whole_session FROM fiamme.work w CROSS JOIN fiamme.incidents i
WHERE w.session = :session AND i.id = w.incident;

-- name: held_count
SELECT count(*) FROM fiamme.work WHERE incident = :id;

-- name: held_messages
SELECT seq, id, session, agent, subject, reason, tenant, key, coalesce(substr(body, 1, 1000), body),
    length(body)
FROM fiamme.work WHERE incident = :id AND seq > :after ORDER BY seq LIMIT :limit OFFSET :offset;

-- name: held_body
SELECT body FROM fiamme.work WHERE seq = :seq;

-- name: close_incident
UPDATE fiamme.incidents SET state = :state, closed = :now WHERE id = :id AND closed IS NULL;

-- name: next_held
SELECT seq FROM fiamme.work WHERE incident = :id ORDER BY seq LIMIT :limit;

-- name: unsettled_incidents
SELECT id FROM fiamme.incidents i
WHERE closed IS NOT NULL AND EXISTS (SELECT 1 FROM fiamme.work w WHERE w.incident = i.id);
