-- A question that a handler has waited on. Its id is a fingerprint of its tenant, name and key.
CREATE TABLE fiamme.questions (
    id $ID PRIMARY KEY,
    tenant text,
    name text NOT NULL,
    key text NOT NULL,
    ask $BYTES NOT NULL,                -- JSON
    since double precision NOT NULL,    -- signals that the broker stored before this do not count
    used double precision NOT NULL,     -- when a wait last looked at it
    answered double precision,          -- when the broker stored the answer
    content_type text,
    answer $BYTES
);

-- One `ctx.wait` or `ctx.sleep` of one message. It keeps its own copy of the answer.
CREATE TABLE fiamme.waits (
    handling bigint NOT NULL,
    name $ID NOT NULL,                  -- of its record in `steps`
    question $ID,                       -- NULL for a sleep
    state text NOT NULL,                -- open, cancelled, dropped, answered, timeout
    opened double precision NOT NULL,
    due double precision,
    content_type text,
    answer $BYTES,
    PRIMARY KEY (handling, name)
);
CREATE INDEX index.waits_question ON fiamme.waits (question) WHERE question IS NOT NULL;
CREATE INDEX index.waits_open ON fiamme.waits (opened) WHERE state = 'open';

-- The seconds that a message has spent in waits, which do not count against `max_age`.
ALTER TABLE fiamme.work ADD COLUMN waited double precision NOT NULL DEFAULT 0;
ALTER TABLE fiamme.work ADD COLUMN parked_at double precision;
CREATE INDEX index.work_parked ON fiamme.work (agent, due) WHERE state = 'parked';
