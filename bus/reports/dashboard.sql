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
