-- SQLite has one writer, and a key (the rowid) in every table, so nothing changes there.
$POSTGRES

-- Logical replication refuses to change a table that has no primary key.
ALTER TABLE fiamme.counter ADD COLUMN id bigint PRIMARY KEY DEFAULT 1;
ALTER TABLE fiamme.admissions ADD COLUMN seq $AUTO_KEY;

-- Row numbers come from a sequence, because writers would take turns at the counter's row.
CREATE SEQUENCE fiamme.numbers OWNED BY fiamme.counter.next;
SELECT setval('fiamme.numbers', next) FROM fiamme.counter;

-- Raising the counter still gives consecutive numbers, to a writer that excludes all others.
-- Fiamme 0.1.0 writes that way, so its running replicas work on.
CREATE FUNCTION fiamme.count_from_numbers() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.next := setval('fiamme.numbers', nextval('fiamme.numbers') + NEW.next - OLD.next);
    RETURN NEW;
END $$;
CREATE TRIGGER count_from_numbers BEFORE UPDATE ON fiamme.counter
FOR EACH ROW EXECUTE FUNCTION fiamme.count_from_numbers();

$END
