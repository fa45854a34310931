-- name: newest_finished
SELECT source, subject, agent, time, CASE WHEN length(sent) <= :longest THEN sent END
FROM fiamme.inbox ORDER BY seq DESC LIMIT :limit;

-- name: newest_unfinished
SELECT source, subject, agent, time, NULL FROM fiamme.work ORDER BY seq DESC LIMIT :limit;

-- name: stopped_cycles
SELECT session, evidence FROM fiamme.incidents
WHERE closed IS NULL AND state = 'open' AND kind = 'loop' ORDER BY opened DESC LIMIT :limit;

-- name: flows_of_session
SELECT source, subject, agent FROM (
    SELECT source, subject, agent FROM fiamme.work WHERE session = :session LIMIT :limit) AS held
UNION SELECT source, subject, agent FROM (
    SELECT source, subject, agent FROM fiamme.inbox WHERE seq IN (
        SELECT seq FROM fiamme.inbox WHERE session = :session ORDER BY seq DESC LIMIT :limit)
) AS finished;
