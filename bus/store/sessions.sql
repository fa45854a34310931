-- name: charge_sessions
-- batch: session text, begun real, intent text, messages int, reentries int, depth int, tokens int, cost real
INSERT INTO fiamme.sessions AS s (session, begun, intent, messages, reentries, depth, tokens, cost)
SELECT session, begun, intent, messages, reentries, depth, tokens, cost FROM batch WHERE true
ON CONFLICT (session, begun) DO UPDATE SET
    intent = coalesce(s.intent, excluded.intent),
    messages = s.messages + excluded.messages,
    reentries = s.reentries + excluded.reentries,
    depth = greatest(s.depth, excluded.depth),
    tokens = s.tokens + excluded.tokens,
    cost = s.cost + excluded.cost;

-- name: session_usage
-- batch: session text
SELECT s.session, s.begun, s.messages - s.base_messages, s.reentries - s.depth - s.base_reentries,
    s.tokens - s.base_tokens, s.cost - s.base_cost
FROM batch CROSS JOIN fiamme.sessions s WHERE s.session = batch.session;

-- name: rebase_session
UPDATE fiamme.sessions SET base_messages = messages, base_reentries = reentries - depth,
    base_tokens = tokens, base_cost = cost
WHERE session = :session;

-- name: session_start
SELECT max(begun) FROM (
    SELECT begun FROM fiamme.sessions WHERE session = :session
    UNION ALL SELECT begun FROM fiamme.work WHERE session = :session) AS starts;

-- name: verdicts_on
-- batch: scope text
SELECT v.verdict FROM batch CROSS JOIN fiamme.verdicts v WHERE v.scope = batch.scope;

-- name: session_is_over
SELECT 1 WHERE EXISTS (SELECT 1 FROM fiamme.inbox WHERE session = :session)
    AND NOT EXISTS (SELECT 1 FROM fiamme.work WHERE session = :session)
    AND NOT EXISTS (SELECT 1 FROM fiamme.outbox WHERE session = :session AND owner IS NULL);
