-- The fence's schema. fence.py explains it. Running this again changes the functions, and keeps the state.
CREATE SCHEMA IF NOT EXISTS {schema};
CREATE SEQUENCE IF NOT EXISTS {schema}.deadline MINVALUE 0 START {start};
CREATE SEQUENCE IF NOT EXISTS {schema}.began MINVALUE 0;  -- when the last pause did, on the same clock
CREATE SEQUENCE IF NOT EXISTS {schema}.read_only MINVALUE 0;  -- the note of read_only.py

-- The deadline that holds for the caller, or zero if it may write.
CREATE OR REPLACE FUNCTION {schema}.standing() RETURNS int8 LANGUAGE plpgsql AS $body$
DECLARE
    ends int8 := (SELECT last_value FROM {schema}.deadline);
BEGIN
    IF ends > 0 AND ends <= {clock} THEN
        -- The lease has run out. No decision is made while this lock is held, and none after the lease is erased.
        PERFORM {shared_lock};
        ends := (SELECT last_value FROM {schema}.deadline);
        IF ends <= {clock} THEN
            ends := setval('{schema}.deadline', 0);
        END IF;
    END IF;
    RETURN coalesce(ends, 0);
END $body$;

CREATE OR REPLACE FUNCTION {schema}.fence() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $body$
BEGIN
    IF current_setting('pgsub.pass', true) OPERATOR(pg_catalog.=) {password} THEN
        IF pg_has_role(session_user, current_user, 'MEMBER') THEN
            RETURN NULL;
        END IF;
    END IF;
    IF {schema}.standing() = 0 THEN
        RETURN NULL;
    END IF;
    RAISE read_only_sql_transaction USING
        MESSAGE = format('cannot write to %I.%I: pgsub has fenced this database', TG_TABLE_SCHEMA, TG_TABLE_NAME),
        HINT = {hint};
END $body$;

-- Whether it refuses the caller a row with one of these keys. row_fences.py makes the function that lists them.
CREATE OR REPLACE FUNCTION {schema}.holds(place text, keys text[]) RETURNS bool LANGUAGE plpgsql AS $body$
BEGIN
    IF current_setting('pgsub.pass', true) = {password} AND pg_has_role(session_user, current_user, 'MEMBER') THEN
        RETURN false;
    END IF;
    RETURN ({schema}.places() -> place ?| keys) IS TRUE AND {schema}.standing() <> 0;
END $body$;

-- Only the end of a command tells which objects it is about, so most commands are refused there.
CREATE OR REPLACE FUNCTION {schema}.fence_ddl() RETURNS event_trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off AS $body$
DECLARE
    temporary CONSTANT text := '^(\S+ on |for )?pg_temp(_\d+)?\.';
    ends int8;
    tables oid[];
    refused bool := false;
BEGIN
    IF current_setting('application_name') ~ '^pgsub ' AND pg_has_role(session_user, current_user, 'MEMBER')
    THEN
        RETURN;
    END IF;
    ends := {schema}.standing();
    IF ends = 0 THEN
        RETURN;
    ELSIF {whole} OR ends < {forever} THEN
        -- All but temporary objects. What runs CONCURRENTLY commits as it goes, so its end would be too late.
        IF TG_EVENT = 'ddl_command_start' THEN
            refused := TG_TAG ~ 'MATERIALIZED' OR current_query() ~* '\m(INDEX|DETACH\s.*)\s+CONCURRENTLY\M'
                OR TG_TAG !~ 'TABLE|SELECT INTO|INDEX|VIEW|SEQUENCE|TYPE|DOMAIN|FUNCTION|PROCEDURE|TRIGGER|COMMENT';
        ELSIF TG_EVENT = 'sql_drop' THEN
            refused := EXISTS (SELECT FROM pg_event_trigger_dropped_objects()
                               WHERE original AND NOT is_temporary AND object_identity !~ temporary);
        ELSE
            refused := EXISTS (SELECT FROM pg_event_trigger_ddl_commands()
                               WHERE schema_name IS DISTINCT FROM 'pg_temp' AND (object_identity ~ temporary) IS NOT TRUE);
        END IF;
    -- Some tables stay in use here, so only those that have moved are protected.
    ELSIF TG_EVENT = 'sql_drop' THEN
        refused := EXISTS (SELECT FROM pg_event_trigger_dropped_objects()
                           WHERE object_type = 'trigger' AND address_names[3] = '{schema}');
        tables := ARRAY(
            SELECT c.oid FROM pg_event_trigger_dropped_objects(), pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE object_type IN ('table column', 'table constraint', 'default value', 'trigger', 'rule', 'policy')
              AND (nspname, relname) = (address_names[1]::name, address_names[2]::name)
            UNION SELECT relation FROM pg_locks  -- a dropped index no longer names its table
            WHERE TG_TAG = 'DROP INDEX' AND pid = pg_backend_pid() AND mode ~ '^(Access|ShareUpdate)Exclusive');
    ELSIF TG_EVENT = 'ddl_command_end' THEN
        tables := ARRAY(
            SELECT CASE classid
                WHEN 'pg_class'::regclass THEN coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = objid), objid)
                WHEN 'pg_constraint'::regclass THEN (SELECT conrelid FROM pg_constraint WHERE oid = objid)
                WHEN 'pg_trigger'::regclass THEN (SELECT tgrelid FROM pg_trigger WHERE oid = objid)
                WHEN 'pg_rewrite'::regclass THEN (SELECT ev_class FROM pg_rewrite WHERE oid = objid)
                WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = objid) END
            FROM pg_event_trigger_ddl_commands());
        -- A new child would take rows that belong to a moved table, and a new parent would lead past its trigger.
        tables := tables || ARRAY(
            SELECT inhparent FROM pg_inherits i JOIN pg_class c ON c.oid = inhrelid
            WHERE inhrelid = ANY (tables) AND age(i.xmin) <= 0 AND relpersistence <> 't'
            UNION SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY (tables));
    END IF;
    IF refused OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (tables) AND tgfoid = '{schema}.fence'::regproc) THEN
        RAISE read_only_sql_transaction USING
            MESSAGE = format('cannot run %s: pgsub has fenced this database', TG_TAG),
            HINT = {hint};
    END IF;
END $body$;

-- Take back whatever default privileges have granted. Reading the sequences is harmless, and pg_dump needs it.
DO $body$
DECLARE
    object text;
    grantee text;
    path CONSTANT text := current_setting('search_path');  -- which a user's event trigger may need
BEGIN
    SET LOCAL search_path = pg_catalog, pg_temp;
    FOR object, grantee IN
        SELECT DISTINCT label, CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM (SELECT 'SCHEMA {schema}', nspacl, nspowner FROM pg_namespace WHERE nspname = '{schema}'
              UNION ALL SELECT 'SEQUENCE ' || oid::regclass, relacl, relowner
              FROM pg_class WHERE relnamespace = '{schema}'::regnamespace
              UNION ALL SELECT 'FUNCTION ' || oid::regprocedure, coalesce(proacl, acldefault('f', proowner)), proowner
              FROM pg_proc WHERE pronamespace = '{schema}'::regnamespace) objects (label, acl, owner), aclexplode(acl) a
        WHERE a.grantee <> owner
    LOOP
        PERFORM pg_catalog.set_config('search_path', path, true);
        EXECUTE pg_catalog.format('REVOKE ALL ON %s FROM %s CASCADE', object, grantee);
    END LOOP;
    PERFORM pg_catalog.set_config('search_path', path, true);
END $body$;
GRANT USAGE ON SCHEMA {schema} TO PUBLIC;
GRANT SELECT ON ALL SEQUENCES IN SCHEMA {schema} TO PUBLIC;
