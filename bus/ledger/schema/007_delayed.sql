-- Pruning keeps a session that has a delayed message. A row that is sent at once is in no index.
CREATE INDEX index.outbox_session ON fiamme.outbox (session) WHERE owner IS NULL;
