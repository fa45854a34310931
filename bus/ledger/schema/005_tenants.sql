-- Whose work a message is. NULL if it was published with no tenant.
ALTER TABLE fiamme.work ADD COLUMN tenant $ID;
ALTER TABLE fiamme.inbox ADD COLUMN tenant $ID;
