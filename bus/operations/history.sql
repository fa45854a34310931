-- name: sqlite_columns
SELECT name FROM pragma_table_info(:table);

-- name: postgres_columns
SELECT attname FROM pg_attribute
WHERE attrelid = CAST(:table AS regclass) AND attnum > 0 AND NOT attisdropped;
