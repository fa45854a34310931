-- A step or an effect that has set money aside, or that waits for or holds a place under a limit.
-- The rows of a worker that is gone are deleted, so a crash leaks nothing.
CREATE TABLE fiamme.permits (
    id $ID PRIMARY KEY,
    owner $ID NOT NULL,
    agent $ID NOT NULL,
    session $ID NOT NULL,
    handling bigint NOT NULL,           -- its message's number
    tenant $ID NOT NULL,                -- empty if it has none
    limit_name $ID,
    granted bigint NOT NULL,            -- 0 in its limit's queue; -1 while it waits for a budget
    fair bigint NOT NULL,
    rank double precision NOT NULL,     -- its message's
    cost double precision,              -- NULL if it reserved none
    tokens bigint,
    waiting bigint NOT NULL DEFAULT 0,  -- 1 while its step waits for other steps
    since double precision NOT NULL
);
CREATE INDEX index.permits_queue ON fiamme.permits (limit_name, granted, rank, id);
CREATE INDEX index.permits_session ON fiamme.permits (session);
CREATE INDEX index.permits_tenant ON fiamme.permits (tenant);

-- The calls and tokens in a limit's windows.
CREATE TABLE fiamme.limit_uses (
    id $ID PRIMARY KEY,
    limit_name $ID NOT NULL,
    owner $ID NOT NULL,
    calls bigint NOT NULL,
    tokens bigint NOT NULL,
    started double precision            -- NULL until its worker says when the call began
);
CREATE INDEX index.limit_uses_window ON fiamme.limit_uses (limit_name, started);

-- When each tenant last had a turn under a limit.
CREATE TABLE fiamme.limit_turns (
    limit_name $ID NOT NULL,
    tenant $ID NOT NULL,
    time double precision NOT NULL,
    PRIMARY KEY (limit_name, tenant)
);

-- An agent that is paused, or a limit whose provider has asked for a pause.
CREATE TABLE fiamme.pauses (
    kind $ID NOT NULL,                  -- agent, limit
    name $ID NOT NULL,
    since double precision NOT NULL,
    until double precision,
    PRIMARY KEY (kind, name)
);
ALTER TABLE fiamme.workers ADD COLUMN pauses_seen double precision NOT NULL DEFAULT 0;

-- The most that one step of a session or a tenant has spent.
CREATE TABLE fiamme.estimates (
    scope $ID PRIMARY KEY,
    cost double precision NOT NULL,
    tokens bigint NOT NULL,
    time double precision NOT NULL
);

CREATE TABLE fiamme.spending (
    period $ID NOT NULL,                -- a day, and also the hour or week of a tenant's budget
    tenant $ID NOT NULL,                -- empty if it has none
    agent $ID NOT NULL,
    tokens bigint NOT NULL,
    cost double precision NOT NULL,
    base_cost double precision NOT NULL DEFAULT 0,  -- the cost at the latest resume
    time double precision NOT NULL,
    day_ends double precision,          -- NULL unless the period is a day
    PRIMARY KEY (period, tenant, agent)
);
CREATE INDEX index.spending_days ON fiamme.spending (day_ends);

-- An incident that resumes by itself.
ALTER TABLE fiamme.incidents ADD COLUMN expires double precision;
CREATE INDEX index.incidents_expiring ON fiamme.incidents (expires)
    WHERE expires IS NOT NULL AND closed IS NULL;

-- When a message was admitted, less its head start. NULL unless the ledger orders its handler.
ALTER TABLE fiamme.work ADD COLUMN rank double precision;
-- The number of the message that leads its debounced batch.
ALTER TABLE fiamme.work ADD COLUMN batch_id bigint;
-- Its tenant's slot: 0 has it, 1 has given it up to wait, 2 wants it back.
ALTER TABLE fiamme.work ADD COLUMN yielded bigint NOT NULL DEFAULT 0;
CREATE INDEX index.work_turns ON fiamme.work (agent, handler, coalesce(tenant, ''), due, seq)
    WHERE state = 'ready';
CREATE INDEX index.work_tenant ON fiamme.work (tenant)
    WHERE state = 'claimed' AND tenant IS NOT NULL;
