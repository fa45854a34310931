-- What a replay needs to follow the recorded path. All are NULL in rows of the first release.
ALTER TABLE fiamme.steps ADD COLUMN version text;           -- of the code that wrote the row
ALTER TABLE fiamme.steps ADD COLUMN digest text;            -- of a step's arguments
ALTER TABLE fiamme.steps ADD COLUMN position bigint;        -- its place in the order of finishing
ALTER TABLE fiamme.steps ADD COLUMN follows bigint;         -- the last position before it began
ALTER TABLE fiamme.steps ADD COLUMN lead double precision;  -- seconds into its attempt
ALTER TABLE fiamme.steps ADD COLUMN resumed text;           -- the kind of incident resumed since
