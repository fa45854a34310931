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

-- name: write_verdict
INSERT INTO fiamme.verdicts (scope, session, state, time, verdict)
VALUES (:scope, :session, :state, :time, :verdict)
ON CONFLICT (scope) DO UPDATE
SET state = excluded.state, time = excluded.time, verdict = excluded.verdict;

-- name: idle_work_of_session
SELECT seq, subject, headers, state FROM fiamme.work
WHERE session = :session AND state IN ('ready', 'held');

-- name: sessions_like
SELECT session FROM (
    SELECT DISTINCT session FROM fiamme.sessions
    WHERE session >= :prefix AND session < :beyond LIMIT 5) AS a
UNION SELECT session FROM (
    SELECT DISTINCT session FROM fiamme.work
    WHERE session >= :prefix AND session < :beyond LIMIT 5) AS b
UNION SELECT session FROM (
    SELECT DISTINCT session FROM fiamme.inbox
    WHERE session >= :prefix AND session < :beyond LIMIT 5) AS c
UNION SELECT scope FROM (
    SELECT scope FROM fiamme.verdicts
    WHERE scope >= :prefix AND scope < :beyond AND scope = session LIMIT 5) AS d;

-- name: ancestor
SELECT parent, source, subject, preview FROM fiamme.inbox WHERE id = :id LIMIT 1;

-- name: messages_by_hop
SELECT hop, count(*) FROM fiamme.inbox WHERE session = :session GROUP BY hop ORDER BY hop;
