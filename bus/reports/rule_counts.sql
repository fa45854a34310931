-- name: stopped_by_rule
SELECT count(*) FROM fiamme.duplicates WHERE rule = :rule AND layer = :layer;

-- name: latest_stopped_by_rule
SELECT time, layer, subject, source, session FROM fiamme.duplicates
WHERE rule = :rule AND layer = :layer ORDER BY time DESC LIMIT :limit;
