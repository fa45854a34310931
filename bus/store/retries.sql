-- name: count_retry
UPDATE fiamme.work SET retries = retries + 1, retries_in_a_row = retries_in_a_row + 1
WHERE seq = :seq AND fence = :fence AND state = 'claimed'
RETURNING retries_in_a_row, handler;
