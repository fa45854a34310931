-- name: next_rule
SELECT min(rule) FROM fiamme.inbox WHERE rule > :after;

-- name: newest_in_inbox
SELECT coalesce(max(seq), 0) FROM fiamme.inbox;

-- name: added_to_inbox
SELECT count(*), max(seq) FROM fiamme.inbox WHERE seq > :after;

-- name: expired_inbox
SELECT seq FROM fiamme.inbox WHERE rule = :rule AND kept_from < :cutoff
ORDER BY kept_from LIMIT :limit $SKIP_LOCKED;

-- name: raise_horizons
-- batch: seq int
INSERT INTO fiamme.horizons AS h (agent, rule, time)
SELECT agent, rule, max(latest) FROM fiamme.inbox
WHERE seq IN (SELECT seq FROM batch) GROUP BY agent, rule
ON CONFLICT (agent, rule) DO UPDATE SET time = greatest(h.time, excluded.time);

-- name: delete_sessions_left_empty
-- batch: seq int
DELETE FROM fiamme.sessions AS s
WHERE s.session IN (SELECT session FROM fiamme.inbox WHERE seq IN (SELECT seq FROM batch))
    AND NOT EXISTS (SELECT 1 FROM fiamme.work w WHERE w.session = s.session)
    AND NOT EXISTS (
        SELECT 1 FROM fiamme.inbox i
        WHERE i.session = s.session AND i.seq NOT IN (SELECT seq FROM batch))
    AND NOT EXISTS (SELECT 1 FROM fiamme.outbox o WHERE o.session = s.session AND o.owner IS NULL);

-- name: delete_inbox
-- batch: seq int
DELETE FROM fiamme.inbox WHERE seq IN (SELECT seq FROM batch);

-- name: delete_steps
-- batch: seq int
DELETE FROM fiamme.steps WHERE handling IN (SELECT seq FROM batch);

-- name: delete_events
-- batch: seq int
DELETE FROM fiamme.events WHERE handling IN (SELECT seq FROM batch);

-- name: delete_unkeyed_effects
-- batch: seq int
DELETE FROM fiamme.effects WHERE handling IN (SELECT seq FROM batch) AND keyed = 0;

-- name: prune_duplicates
DELETE FROM fiamme.duplicates WHERE token IN (
    SELECT token FROM fiamme.duplicates
    WHERE rule = :rule AND layer IN ('broker', 'inbox') AND time < :cutoff LIMIT :limit)
RETURNING 1;

-- name: prune_incidents
DELETE FROM fiamme.incidents WHERE id IN (
    SELECT id FROM fiamme.incidents i
    WHERE (closed < :cutoff OR (closed IS NULL AND state = 'observed' AND opened < :cutoff
            AND kind NOT IN ('unattended', 'overdue')))
        AND NOT EXISTS (SELECT 1 FROM fiamme.work w WHERE w.incident = i.id)
    LIMIT :limit $SKIP_LOCKED)
RETURNING 1;

-- name: prune_verdicts
DELETE FROM fiamme.verdicts WHERE scope IN (
    SELECT scope FROM fiamme.verdicts v WHERE v.time < :cutoff AND v.state <> 'held'
        AND NOT EXISTS (SELECT 1 FROM fiamme.inbox i WHERE i.session = v.session)
        AND NOT EXISTS (SELECT 1 FROM fiamme.work w WHERE w.session = v.session)
        AND NOT EXISTS (
            SELECT 1 FROM fiamme.outbox o WHERE o.session = v.session AND o.owner IS NULL)
    LIMIT :limit $SKIP_LOCKED)
RETURNING 1;

-- name: prune_workers
DELETE FROM fiamme.workers WHERE state <> 'running' AND seen < :cutoff;

-- name: prune_admissions
DELETE FROM fiamme.admissions WHERE expires < :cutoff;

-- name: prune_commits
DELETE FROM fiamme.commits WHERE time < :cutoff;

-- name: prune_clocks
DELETE FROM fiamme.clocks WHERE seen < :cutoff;

-- The broker has dropped the message that nobody subscribed to.
-- name: expired_stalls
SELECT cause, agent, item FROM fiamme.stalls WHERE cause = 'unheard_message' AND due < :cutoff;
