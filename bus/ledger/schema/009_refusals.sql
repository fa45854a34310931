-- A row that could not be sent gets a later `due`. Reports must not take that for a delay.
ALTER TABLE fiamme.outbox ADD COLUMN first_due double precision;
ALTER TABLE fiamme.outbox ADD COLUMN refusal text;
CREATE INDEX index.outbox_refused ON fiamme.outbox (session) WHERE refusal IS NOT NULL;
