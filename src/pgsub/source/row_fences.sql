-- What the fences of rows share. row_fences.py explains it. This runs again whenever a fence's rows change.
CREATE SCHEMA IF NOT EXISTS pgsub_fences;

-- Asks each fence that has one of these values. With NULL, it asks about every value.
CREATE OR REPLACE FUNCTION pgsub_fences.is_held(place text, keys text[]) RETURNS bool LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {is_held};

-- This runs for every row that is written, so it is one expression, sets nothing, and takes no snapshot.
CREATE OR REPLACE FUNCTION pgsub_fences.is_fenced(text, text, text) RETURNS bool STABLE LANGUAGE plpgsql
AS {is_fenced};

CREATE OR REPLACE FUNCTION pgsub_fences.refuse() RETURNS trigger LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $body$
BEGIN
    IF TG_OP = 'TRUNCATE' AND NOT pgsub_fences.is_held(TG_ARGV[0], NULL) THEN
        RETURN NULL;
    END IF;
    RAISE read_only_sql_transaction USING
        MESSAGE = format('cannot write to %I.%I: pgsub has fenced these rows', TG_TABLE_SCHEMA, TG_TABLE_NAME),
        HINT = 'They are being moved, or have been. Connect to the database that has taken them over.';
END $body$;

GRANT USAGE ON SCHEMA pgsub_fences TO PUBLIC;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgsub_fences TO PUBLIC;
