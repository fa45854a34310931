-- name: first_ready
SELECT seq, session, subject, headers FROM fiamme.work
WHERE state = 'ready' AND agent = :agent AND handler = :handler ORDER BY due, seq LIMIT 1;
