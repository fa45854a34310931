-- name: read_clock
SELECT trusted_offset, latest_offset, latest_since FROM fiamme.clocks WHERE machine = :machine;

-- name: other_clocks
SELECT 1 FROM fiamme.clocks WHERE machine <> :machine LIMIT 1;

-- name: write_clock
INSERT INTO fiamme.clocks (machine, seen, trusted_offset, latest_offset, latest_since)
VALUES (:machine, :now, :trusted, :latest, :since)
ON CONFLICT (machine) DO UPDATE SET seen = excluded.seen, trusted_offset = excluded.trusted_offset,
    latest_offset = excluded.latest_offset, latest_since = excluded.latest_since;

-- A short jump cannot cover both now and a reading from well before now.
-- name: clock_seen
SELECT max(seen) FROM fiamme.clocks WHERE seen <= :before;

-- name: last_heartbeat
SELECT max(seen) FROM fiamme.workers;

-- A message's latest event tells when it was postponed.
-- name: undo_jump_for_postponed
UPDATE fiamme.work AS w
SET due = due + :now - (SELECT max(time) FROM fiamme.events WHERE handling = w.seq)
WHERE state = 'ready'
    AND (SELECT max(time) FROM fiamme.events WHERE handling = w.seq) BETWEEN :future AND due + 1;

-- A message that arrived during the jump was due at once, so near the peak.
-- name: undo_jump_for_admitted
UPDATE fiamme.work SET due = :now WHERE due > :future AND due BETWEEN :peak - 60 AND :peak + 5;
