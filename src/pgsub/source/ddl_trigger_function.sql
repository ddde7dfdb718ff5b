CREATE OR REPLACE FUNCTION {name}.record() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET DateStyle = ISO SET IntervalStyle = postgres
SET TimeZone = {utc} SET extra_float_digits = 3 SET bytea_output = hex SET lc_monetary = 'C' {no_jit}
SET standard_conforming_strings = on {generic_plans} SET enable_seqscan = off AS $record$
DECLARE
    touched oid[] := '{{}}';
    notes text[] := '{{}}';
    places tid[];
BEGIN
    IF TG_EVENT = 'table_rewrite' THEN
        notes := ARRAY[json_build_object('class', 'Rewrite', 'oid', pg_event_trigger_table_rewrite_oid()::int8)];
    ELSIF TG_EVENT = 'sql_drop' THEN
        notes := ARRAY(
            SELECT json_build_object('class', 'Drop', 'oid', objid::int8, 'kind', object_type, 'label', object_identity)
            FROM pg_event_trigger_dropped_objects()
            WHERE NOT is_temporary AND object_type IN ('table', 'index', 'type', 'schema')
              AND (object_type = 'table' OR original OR normal)
            ORDER BY object_type IN ('type', 'schema'), object_type = 'schema');
        -- What a CASCADE has taken from a table that stays. ALTER TABLE's own tables are described at its end.
        touched := ARRAY(
            SELECT to_regclass(format('%I.%I', address_names[1], address_names[2]))
            FROM pg_event_trigger_dropped_objects()
            WHERE NOT is_temporary AND TG_TAG <> 'ALTER TABLE'
              AND object_type IN ('table column', 'table constraint'));
    ELSE
        touched := ARRAY(
            SELECT CASE classid::regclass::text
                WHEN 'pg_constraint' THEN (SELECT greatest(conrelid, contypid) FROM pg_constraint WHERE oid = objid)
                ELSE coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = objid),
                              (SELECT reltype FROM pg_class WHERE oid = objid AND relkind = 'c'), objid) END
            FROM pg_event_trigger_ddl_commands()
            WHERE classid::regclass::text IN ('pg_class', 'pg_type', 'pg_namespace', 'pg_constraint')
              AND NOT in_extension AND schema_name IS DISTINCT FROM 'pg_temp'
              AND command_tag !~ '^COMMENT|VIEW$|SEQUENCE$');
        -- Renaming an index does not lock its table. Describing that could wait, or be outdated by the commit.
        IF EXISTS (SELECT FROM pg_event_trigger_ddl_commands() WHERE object_type = 'index' AND TG_TAG LIKE 'ALTER%') THEN
            notes := ARRAY(
                SELECT json_build_object('class', 'IndexRename', 'oid', objid::int8, 'table', indrelid::int8,
                                         'name', relname, 'label', quote_ident(relname))
                FROM pg_event_trigger_ddl_commands() JOIN pg_index ON indexrelid = objid JOIN pg_class i ON i.oid = objid
                WHERE object_type = 'index' AND relpersistence <> 't');
            touched := ARRAY(SELECT unnest(touched) INTERSECT SELECT relation FROM pg_locks WHERE pid = pg_backend_pid());
        END IF;
        -- A command on a parent is reported for the parent alone. Its children's catalog rows tell which have changed.
        IF EXISTS (SELECT FROM pg_class WHERE oid = ANY (touched) AND relkind = 'r' AND relhassubclass) THEN
            touched := touched || ARRAY(
                WITH RECURSIVE below (oid) AS (
                    SELECT unnest(touched) UNION SELECT inhrelid FROM pg_inherits JOIN below ON inhparent = below.oid)
                SELECT oid FROM below b WHERE EXISTS (
                    SELECT FROM pg_attribute WHERE attrelid = b.oid AND age(xmin) <= 0
                    UNION ALL SELECT FROM pg_class WHERE oid = b.oid AND age(xmin) <= 0
                    UNION ALL SELECT FROM pg_constraint WHERE conrelid = b.oid AND age(xmin) <= 0));
        END IF;
        -- Partitions may be thousands, and change as their parent does. Only one that joins or leaves it is described.
        IF TG_TAG = 'ALTER TABLE' AND EXISTS (SELECT FROM pg_class WHERE oid = ANY (touched) AND relkind = 'p') THEN
            touched := touched || ARRAY(
                SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY (touched) AND age(xmin) <= 0
                UNION SELECT oid FROM pg_class WHERE relkind IN ('r', 'p') AND age(xmin) <= 0 AND oid = ANY (ARRAY(
                    SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock'
                    EXCEPT SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY (touched))) AND NOT relispartition);
        END IF;
    END IF;
    IF cardinality(touched) > 0 THEN
        notes := ARRAY(
{descriptions}
        ) || notes;
    END IF;
    -- The rows matter only in the stream.
    IF cardinality(notes) > 0 THEN
        WITH written AS (INSERT INTO {name}.changes (description) SELECT unnest(notes) RETURNING ctid)
        SELECT array_agg(ctid) INTO places FROM written;
        DELETE FROM {name}.changes WHERE ctid = ANY (places);
    END IF;
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'pgsub could not record this schema change: %', SQLERRM;
END
$record$;
