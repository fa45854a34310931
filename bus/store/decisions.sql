-- name: incidents_like
SELECT id FROM fiamme.incidents WHERE id >= :prefix AND id < :beyond LIMIT 5;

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

-- name: held_work
SELECT seq FROM fiamme.work WHERE incident = :id ORDER BY seq;

-- name: session_held_by
SELECT session FROM fiamme.incidents WHERE id = :id AND whole_session = 1 AND session IS NOT NULL;

-- name: set_evidence
UPDATE fiamme.incidents SET evidence = :evidence WHERE id = :id;
