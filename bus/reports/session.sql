-- name: report_first_headers
SELECT subject, headers FROM fiamme.work WHERE session = :session LIMIT 1;

-- name: report_usage
SELECT intent, messages, reentries - depth, depth, tokens, cost
FROM fiamme.sessions WHERE session = :session ORDER BY begun DESC LIMIT 1;

-- name: report_session_incidents
SELECT id FROM fiamme.incidents WHERE session = :session
UNION SELECT incident FROM fiamme.work WHERE session = :session AND incident IS NOT NULL
UNION SELECT id FROM fiamme.incidents WHERE id IN (
    SELECT incident FROM fiamme.stalls WHERE session = :session
    UNION SELECT s.incident FROM fiamme.work w CROSS JOIN fiamme.stalls s
    WHERE w.session = :session AND s.cause = 'no_handler' AND s.agent = w.agent
        AND s.item = w.handler);

-- name: report_since_resume
SELECT messages - base_messages, reentries - depth - base_reentries, tokens - base_tokens,
    cost - base_cost
FROM (SELECT * FROM fiamme.sessions WHERE session = :session ORDER BY begun DESC LIMIT 1) AS latest
WHERE base_messages > 0 OR base_tokens > 0 OR base_cost > 0;
