-- name: session_task
SELECT subject, source, position FROM fiamme.inbox WHERE id = :session
UNION ALL
SELECT subject, source, position FROM fiamme.work WHERE id = :session;

-- name: unfinished_task
SELECT headers, body FROM fiamme.work WHERE id = :session AND length(body) > 0 LIMIT 1;

-- name: session_is_unfinished
SELECT 1 FROM fiamme.work WHERE session = :session LIMIT 1;
