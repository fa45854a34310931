-- name: report_first_headers
SELECT subject, headers FROM fiamme.work WHERE session = :session LIMIT 1;

-- name: report_usage
SELECT intent, messages, reentries - depth, depth, tokens, cost
FROM fiamme.sessions WHERE session = :session ORDER BY begun DESC LIMIT 1;

-- name: report_session_incidents
SELECT id FROM fiamme.incidents WHERE session = :session
UNION SELECT incident FROM fiamme.work WHERE session = :session AND incident IS NOT NULL;
