-- The next three are for SQLite alone, and run on a user's connection.
-- name: is_this_file
SELECT 1 FROM pragma_database_list WHERE name = 'main' AND file = :file;

-- name: stage_in_file
INSERT INTO fiamme.staged (session, subject, headers, body)
SELECT :session, :subject, :headers, :body FROM pragma_database_list
WHERE name = 'main' AND file = :file;

-- As in the first migration, which may come before or after it.
-- name: create_staged
CREATE TABLE IF NOT EXISTS fiamme.staged (
    seq $AUTO_KEY,
    session $ID NOT NULL,
    subject text NOT NULL,
    headers $BYTES NOT NULL,
    body $BYTES NOT NULL
);
