-- Whose work a message is. NULL if it was published with no tenant.
ALTER TABLE fiamme.work ADD COLUMN tenant $ID;
ALTER TABLE fiamme.inbox ADD COLUMN tenant $ID;
ALTER TABLE fiamme.incidents ADD COLUMN tenant $ID;

-- 1 is a worker of Fiamme 0.1.0, which knows no tenants. At 0 it can no longer renew its lease.
ALTER TABLE fiamme.workers ADD COLUMN protocol bigint NOT NULL DEFAULT 1
    CONSTRAINT upgrade_fiamme_to_rejoin CHECK (protocol > 0 OR state <> 'running');

-- Like `staged`, for the tasks that a worker of 0.1.0 must not send.
CREATE TABLE IF NOT EXISTS fiamme.staged_v2 (
    seq $AUTO_KEY,
    session $ID NOT NULL,
    subject text NOT NULL,
    headers $BYTES NOT NULL,
    body $BYTES NOT NULL
);
