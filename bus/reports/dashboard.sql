-- name: open_incident_count
SELECT count(*) FROM fiamme.incidents WHERE closed IS NULL AND state = 'open';

-- name: page_of_open_incidents
SELECT id FROM fiamme.incidents WHERE closed IS NULL
ORDER BY state DESC, opened DESC, id LIMIT :limit OFFSET :offset;

-- name: latest_settled_incidents
SELECT id FROM fiamme.incidents WHERE closed IS NOT NULL ORDER BY closed DESC LIMIT :limit;

-- name: running_sessions
SELECT session FROM fiamme.work WHERE state = 'claimed'
GROUP BY session ORDER BY min(seq) LIMIT :limit;

-- name: unclosed_incident_count
SELECT count(*) FROM fiamme.incidents WHERE closed IS NULL;

-- name: held_reasons
SELECT reason, count(*) FROM fiamme.work WHERE incident = :id
GROUP BY reason ORDER BY count(*) DESC, min(seq) LIMIT :limit;

-- name: open_wait_count
SELECT count(*) FROM (
    SELECT 1 FROM fiamme.waits t CROSS JOIN fiamme.questions q
    WHERE t.question IS NOT NULL AND t.state = 'open' AND q.id = t.question AND q.answered IS NULL
    LIMIT :limit) AS counted;

-- name: waits_on_question
SELECT t.name, t.due, q.since, e.detail
FROM fiamme.waits t JOIN fiamme.questions q ON q.id = t.question
    LEFT JOIN fiamme.events e ON e.handling = t.handling AND e.kind = 'waiting'
WHERE t.question = :question AND t.state = 'open';
