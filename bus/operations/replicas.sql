-- name: leased_workers
SELECT host, machine, pid, expires, agents FROM fiamme.workers WHERE state IN ('running', 'once');
