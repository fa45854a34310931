-- name: agents_with_tables
SELECT value FROM fiamme.meta WHERE substr(name, 1, 7) = 'schema ';

-- name: agents_with_unfinished
SELECT agent FROM fiamme.work UNION SELECT agent FROM fiamme.outbox
UNION SELECT agent FROM fiamme.incidents WHERE closed IS NULL;
