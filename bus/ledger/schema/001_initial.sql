-- Times are seconds since 1970. `fiamme.x` is a table in our schema (PostgreSQL) or with our
-- prefix (SQLite). Words that start with $ are filled in for each database.

-- Numbers for work and outbox rows. Never reused, so a late write cannot hit a newer row.
CREATE TABLE fiamme.counter (next bigint NOT NULL);
INSERT INTO fiamme.counter VALUES (1);

-- One row for each serving process. Its lease covers everything that it has claimed.
CREATE TABLE fiamme.workers (
    id $ID PRIMARY KEY,
    host text NOT NULL,
    machine text NOT NULL,              -- equal where process ids mean the same
    pid bigint NOT NULL,
    state text NOT NULL,                -- running, stopped, lost
    started double precision NOT NULL,
    seen double precision NOT NULL,
    expires double precision NOT NULL,
    agents text NOT NULL                -- JSON: what each of its agents is doing
);

-- Messages that are not finished, whole. The broker's copy is acknowledged once it is here.
CREATE TABLE fiamme.work (
    seq $KEY,
    agent $ID NOT NULL,
    id $ID NOT NULL,
    session $ID NOT NULL,
    begun double precision NOT NULL,    -- when the session started
    parent $ID,
    subject text NOT NULL,
    source text NOT NULL,
    handler $ID NOT NULL,               -- its pattern
    rule $ID NOT NULL,                  -- the class of the stream that it came from
    hop bigint NOT NULL,
    key text,
    named bigint NOT NULL,              -- 1 if publishing it again gives the same id
    trace text,                         -- NULL if the trace id is the session
    time double precision NOT NULL,
    latest double precision NOT NULL,   -- the time of its latest copy
    kept_from double precision NOT NULL,
    position bigint NOT NULL,           -- when the broker stored it, in nanoseconds
    state text NOT NULL,                -- claimed, ready, blocked (by its serial key), held
    owner $ID,
    fence bigint NOT NULL,              -- rises with every claim
    due double precision NOT NULL,
    failures bigint NOT NULL DEFAULT 0,
    crashes bigint NOT NULL DEFAULT 0,
    on_trial bigint NOT NULL DEFAULT 0, -- 1 while it runs as a suspect of killing its process
    serial $ID,
    reply text,                         -- answer tokens, separated by spaces
    incident $ID,
    reason text,
    headers $BYTES NOT NULL,
    body $BYTES NOT NULL
);
CREATE UNIQUE INDEX index.work_id ON fiamme.work (id, agent);
CREATE INDEX index.work_session ON fiamme.work (session);
CREATE INDEX index.work_ready ON fiamme.work (agent, handler, due, seq) WHERE state = 'ready';
CREATE INDEX index.work_serial ON fiamme.work (serial, seq) WHERE serial IS NOT NULL;
CREATE INDEX index.work_incident ON fiamme.work (incident, seq) WHERE incident IS NOT NULL;

-- Finished messages. A row moves here from `work`, and keeps its number.
CREATE TABLE fiamme.inbox (
    seq $KEY,
    agent $ID NOT NULL,
    id $ID NOT NULL,
    session $ID NOT NULL,
    parent $ID,
    subject text NOT NULL,
    source text NOT NULL,
    rule $ID NOT NULL,
    hop bigint NOT NULL,
    key text,
    trace text,
    time double precision NOT NULL,
    latest double precision NOT NULL,
    kept_from double precision NOT NULL, -- retention counts from here
    position bigint NOT NULL,
    started double precision,
    finished double precision NOT NULL,
    attempts bigint NOT NULL,
    outcome text NOT NULL,              -- done, skipped
    reason text,
    sent text,                          -- JSON: [id, subject] of each message that it published
    preview $BYTES NOT NULL,            -- the start of the body
    result_type text,                   -- with `result`: the answer that a duplicate gets
    result $BYTES
);
CREATE UNIQUE INDEX index.inbox_id ON fiamme.inbox (id, agent);
CREATE INDEX index.inbox_session ON fiamme.inbox (session);
CREATE INDEX index.inbox_age ON fiamme.inbox (rule, kept_from);
CREATE INDEX index.inbox_key ON fiamme.inbox (substr(key, 1, 100)) WHERE key IS NOT NULL;

-- The latest message time among the pruned inbox rows. Anything no newer may be a repeat.
CREATE TABLE fiamme.horizons (
    agent $ID NOT NULL,
    rule $ID NOT NULL,
    time double precision NOT NULL,
    PRIMARY KEY (agent, rule)
);

CREATE TABLE fiamme.outbox (
    seq $KEY,
    owner $ID,
    due double precision NOT NULL,
    agent $ID,
    session $ID,
    internal bigint NOT NULL,
    subject text NOT NULL,
    headers $BYTES NOT NULL,
    body $BYTES NOT NULL
);
CREATE INDEX index.outbox_unowned ON fiamme.outbox (due, seq) WHERE owner IS NULL;

-- Written by `bus.stage` in a user's transaction, and moved to the outbox by any worker.
-- On SQLite that may have made the table already.
CREATE TABLE IF NOT EXISTS fiamme.staged (
    seq $AUTO_KEY,
    session $ID NOT NULL,
    subject text NOT NULL,
    headers $BYTES NOT NULL,
    body $BYTES NOT NULL
);

-- The `base_` columns are the totals at the latest resume.
CREATE TABLE fiamme.sessions (
    session $ID NOT NULL,
    begun double precision NOT NULL,
    intent text,
    messages bigint NOT NULL,
    reentries bigint NOT NULL,
    depth bigint NOT NULL,
    tokens bigint NOT NULL,
    cost double precision NOT NULL,
    base_messages bigint NOT NULL DEFAULT 0,
    base_reentries bigint NOT NULL DEFAULT 0,
    base_tokens bigint NOT NULL DEFAULT 0,
    base_cost double precision NOT NULL DEFAULT 0,
    PRIMARY KEY (session, begun)
) $CLUSTERED;

CREATE TABLE fiamme.verdicts (
    scope $ID PRIMARY KEY,
    session $ID NOT NULL,
    state text NOT NULL,
    time double precision NOT NULL,
    verdict text NOT NULL               -- JSON
);
CREATE INDEX index.verdicts_session ON fiamme.verdicts (session);

CREATE TABLE fiamme.incidents (
    id $ID PRIMARY KEY,
    signature $ID NOT NULL,             -- messages with the same trouble share an incident
    kind text NOT NULL,
    state text NOT NULL,                -- open, observed, resumed, cancelled
    whole_session bigint NOT NULL,
    session $ID,
    agent $ID,
    subject text,
    reason text NOT NULL,
    evidence text NOT NULL,             -- JSON
    opened double precision NOT NULL,
    closed double precision
);
CREATE UNIQUE INDEX index.incidents_open ON fiamme.incidents (signature) WHERE closed IS NULL;
CREATE INDEX index.incidents_session ON fiamme.incidents (session);

-- What a handling has done and must not do again. `handling` is its work or inbox number.
CREATE TABLE fiamme.steps (
    handling bigint NOT NULL,
    kind $ID NOT NULL,                  -- step, call, spend, drift
    name $ID NOT NULL,
    started double precision NOT NULL,
    finished double precision NOT NULL,
    value $BYTES NOT NULL,
    PRIMARY KEY (handling, kind, name)
);

CREATE TABLE fiamme.effects (
    agent $ID NOT NULL,
    name $ID NOT NULL,
    keyed bigint NOT NULL,              -- 1: the user's key, kept for good; 0: the message's
    key $ID NOT NULL,
    state text NOT NULL,                -- running, unknown, done, not_done
    turn bigint NOT NULL,               -- rises whenever the effect changes hands
    owner $ID,
    handling bigint,
    session $ID,
    started double precision NOT NULL,
    finished double precision,          -- if unknown: when it is safe to ask what happened
    result $BYTES,
    PRIMARY KEY (agent, name, keyed, key)
);
CREATE INDEX index.effects_handling ON fiamme.effects (handling);
CREATE INDEX index.effects_session ON fiamme.effects (session);
CREATE INDEX index.effects_started ON fiamme.effects (started);

-- What else a trace shows: failed attempts, takeovers, holds, resumes, stalls, drift.
CREATE TABLE fiamme.events (
    seq $AUTO_KEY,
    handling bigint NOT NULL,
    kind text NOT NULL,
    time double precision NOT NULL,
    detail text NOT NULL                -- JSON
);
CREATE INDEX index.events_handling ON fiamme.events (handling);

CREATE TABLE fiamme.duplicates (
    token $ID PRIMARY KEY,              -- one row, however often the copy or its notice arrives
    layer text NOT NULL,                -- broker, inbox
    id $ID NOT NULL,                    -- the original's, like `session`
    session $ID NOT NULL,
    parent $ID,                         -- the copy's, like `parent_session` and `source`
    parent_session $ID,
    source text NOT NULL,
    agent $ID,
    subject text NOT NULL,
    rule $ID NOT NULL,
    time double precision NOT NULL,
    reply text                          -- the copy's answer token
);
CREATE INDEX index.duplicates_session ON fiamme.duplicates (session);
CREATE INDEX index.duplicates_parent ON fiamme.duplicates (parent_session)
    WHERE parent_session IS NOT NULL;
CREATE INDEX index.duplicates_rule ON fiamme.duplicates (rule, layer, time);

-- Recent messages on subjects with `hold_above`.
CREATE TABLE fiamme.admissions (
    agent $ID NOT NULL,
    subject $ID NOT NULL,               -- its fingerprint
    expires double precision NOT NULL
);
CREATE INDEX index.admissions_subject ON fiamme.admissions (agent, subject, expires);

CREATE TABLE fiamme.schedules (
    agent $ID NOT NULL,
    name $ID NOT NULL,
    last_tick double precision NOT NULL,
    PRIMARY KEY (agent, name)
);

-- The latest transaction of each PostgreSQL connection, to tell whether a lost commit landed.
CREATE TABLE fiamme.commits (
    connection $ID PRIMARY KEY,
    number bigint NOT NULL,
    time double precision NOT NULL
);
