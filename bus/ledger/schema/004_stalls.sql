-- Work that is not moving. A row is announced at `due`, and deleted when its work moves.
CREATE TABLE fiamme.stalls (
    cause $ID NOT NULL,
    agent $ID NOT NULL,
    item $ID NOT NULL,                  -- names what waits, among the agent's stalls of this cause
    topic $ID NOT NULL,                 -- stalls with one cause, agent and topic share an incident
    reason text NOT NULL,
    session $ID,
    subject text NOT NULL,              -- with `headers`: the message that the incident names
    headers $BYTES NOT NULL,
    handling bigint,                    -- the stall ends with this message
    owner $ID,                          -- the stall ends with this worker
    since double precision NOT NULL,
    due double precision NOT NULL,
    incident $ID,                       -- NULL until it is announced
    PRIMARY KEY (cause, agent, item)
);
CREATE INDEX index.stalls_incident ON fiamme.stalls (incident);
CREATE INDEX index.stalls_session ON fiamme.stalls (session);

-- How often `Retry` has postponed a message: in all, and since it last failed or was resumed.
ALTER TABLE fiamme.work ADD COLUMN retries bigint NOT NULL DEFAULT 0;
ALTER TABLE fiamme.work ADD COLUMN retries_in_a_row bigint NOT NULL DEFAULT 0;

CREATE INDEX index.work_ticks ON fiamme.work (agent, handler, seq) WHERE source = 'schedule';

-- A function that gets other times keeps the unfinished runs of its old schedule.
CREATE TABLE fiamme.schedule_functions (
    agent $ID NOT NULL,
    handler $ID NOT NULL,
    name text NOT NULL,
    PRIMARY KEY (agent, handler)
);

-- The ledger's clock as each machine has seen it. An offset is that clock less the machine's uptime.
CREATE TABLE fiamme.clocks (
    machine $ID PRIMARY KEY,
    seen double precision NOT NULL,
    trusted_offset double precision,
    latest_offset double precision NOT NULL,
    latest_since double precision NOT NULL  -- the uptime at which `latest_offset` was first seen
);
