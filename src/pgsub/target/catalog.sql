-- The target's tables of the schemas $1 and names $2, with the fields of catalog.TargetTable. $3 is whether the
-- session is in replica mode.
WITH RECURSIVE domains (oid, base, typmod) AS (
    SELECT oid, typbasetype, typtypmod FROM pg_type WHERE typtype = 'd'
    UNION ALL SELECT d.oid, t.typbasetype, greatest(d.typmod, t.typtypmod)
    FROM domains d JOIN pg_type t ON t.oid = d.base AND t.typtype = 'd'),
tables AS {materialized} (
    SELECT c.oid, c.relname, c.relnamespace, c.relkind, c.relispartition, c.relowner, c.relrowsecurity,
           c.relforcerowsecurity, n.nspname, members, ARRAY(
        WITH RECURSIVE used (oid) AS (
            SELECT atttypid FROM pg_attribute WHERE attrelid = c.oid AND atttypid >= 16384
            UNION SELECT part FROM used, LATERAL (
                SELECT refobjid FROM pg_depend
                WHERE (classid, objid, refclassid) = ('pg_type'::regclass, used.oid, 'pg_type'::regclass)
                UNION ALL SELECT atttypid FROM pg_type t JOIN pg_attribute ON attrelid = typrelid WHERE t.oid = used.oid
            ) parts (part) WHERE part >= 16384)
        TABLE used) AS types
    FROM (SELECT DISTINCT * FROM unnest($1::name[], $2::name[])) wanted (schema, name)
    JOIN pg_namespace n ON n.nspname = wanted.schema
    JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, wanted.name) AND c.relkind IN ('r', 'p'),
    LATERAL (WITH RECURSIVE tree (oid) AS (
                 SELECT c.oid UNION ALL
                 SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid WHERE c.relkind = 'p')
             SELECT array_agg(oid) AS members FROM tree) tree),
equality AS {materialized} (
    SELECT c.oid AS class, opcdefault, opcintype AS type, format('%I.%s', nspname, oprname) AS operator
    FROM pg_opclass c JOIN pg_am am ON am.oid = opcmethod AND amname = 'btree'
    JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
    JOIN pg_operator o ON o.oid = amopopr JOIN pg_namespace n ON n.oid = oprnamespace),
columns AS {materialized} (
    SELECT a.attrelid, json_agg(row ORDER BY a.attnum) AS list
    FROM tables c JOIN pg_attribute a ON a.attrelid = c.oid
    LEFT JOIN domains d ON d.oid = a.atttypid AND d.base NOT IN (SELECT oid FROM domains)
    JOIN pg_type b ON b.oid = coalesce(d.base, a.atttypid)
    LEFT JOIN equality e ON e.type = b.oid AND e.opcdefault,
    LATERAL (SELECT a.attname AS name, quote_ident(a.attname) AS label, format_type(a.atttypid, a.atttypmod) AS type,
             a.atttypid::int8 AS type_oid, b.oid::int8 AS base_oid, coalesce(d.typmod, a.atttypmod) AS typmod,
             b.typtype = 'e' AS is_enum, {generated} AS generated, a.attnotnull AS not_null,
             format_type(b.oid, -1) AS base_type, a.attidentity = 'a' AS always_identity,
             CASE WHEN a.attinhcount > 0 AND NOT c.relispartition THEN (
                 WITH RECURSIVE above (oid) AS (
                     SELECT a.attrelid UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = above.oid)
                 SELECT min(above.oid::regclass::text) FROM above JOIN pg_attribute p ON p.attrelid = above.oid
                 WHERE p.attname = a.attname AND p.attinhcount = 0) END AS origin,
             a.atthasdef OR a.attidentity <> '' AS has_default,
             (a.atthasdef OR a.atttypid >= 16384) AND EXISTS (
                 SELECT FROM (SELECT adbin FROM pg_attrdef WHERE (adrelid, adnum) = (a.attrelid, a.attnum)
                              UNION ALL SELECT typdefaultbin FROM pg_type WHERE oid = a.atttypid) defaults (tree)
                 WHERE {calls_code}) AS default_has_code,
             coalesce(e.operator, CASE WHEN b.typtype = 'e' OR b.oid = 'varchar'::regtype THEN 'pg_catalog.=' END)
                 AS equality,
             (b.oid >= 16384 AND b.typtype <> 'e') OR EXISTS (
                 SELECT FROM pg_collation WHERE oid = a.attcollation AND NOT {deterministic}) AS loose_equality,
             CASE WHEN b.oid < 16384 AND b.oid <> 'regclass'::regtype THEN 'text' ELSE (
                 SELECT max(string) FROM unnest(ARRAY['bpchar', 'text', 'varchar']) string
                 WHERE NOT EXISTS (SELECT FROM pg_cast WHERE (castsource, casttarget, castmethod) = (string::regtype, b.oid, 'f'))
             ) END AS read_from) row
    WHERE a.attnum > 0 AND NOT a.attisdropped GROUP BY a.attrelid)
SELECT to_json(t)::text FROM (
    SELECT c.oid::int8, c.nspname AS schema, c.relname AS name, format('%I.%I', c.nspname, c.relname) AS label,
        c.relkind = 'p' AS partitioned, c.relispartition AS is_partition,
        (WITH RECURSIVE above (oid, height) AS (
             SELECT c.oid, 0 UNION ALL
             SELECT inhparent, height + 1 FROM above JOIN pg_inherits ON inhrelid = above.oid AND inhseqno = 1)
         SELECT oid::regclass::text FROM above WHERE height > 0 ORDER BY height DESC LIMIT 1) AS top,
        coalesce(columns.list, '[]') AS columns,
        ARRAY(SELECT (SELECT json_object_agg(attname, json_build_array(
                                 operator, CASE WHEN collate_as <> attcollation THEN {collation} END))
                      FROM unnest(indkey::int2[], indclass::oid[], indcollation::oid[]) part (attnum, class, collate_as)
                      JOIN pg_attribute USING (attnum) LEFT JOIN equality USING (class)
                      WHERE attrelid = c.oid AND class IS NOT NULL)
              FROM pg_index i WHERE indrelid = c.oid AND indisunique AND indimmediate AND indisvalid
                AND indpred IS NULL AND indexprs IS NULL
              ORDER BY indisprimary DESC, indisreplident DESC, indexrelid) AS unique_keys,
        ARRAY(SELECT DISTINCT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
              WHERE indrelid = ANY (c.members)) AS indexed,
        ARRAY(WITH exclusive AS (  -- without the partitions of an index that is listed itself
                  SELECT indrelid, indkey, num_nonnulls(indexprs, indpred) > 0 AS computes FROM pg_index
                  WHERE indrelid = ANY (c.members) AND (indisunique OR indisexclusion)
                    AND (indrelid = c.oid OR NOT (SELECT relispartition FROM pg_class WHERE oid = indexrelid)))
              SELECT DISTINCT attname FROM exclusive JOIN pg_attribute ON attrelid = indrelid
              WHERE (SELECT count(*) FROM exclusive) > 1 AND attnum > 0 AND NOT attisdropped
                AND (computes OR attnum = ANY (indkey))) AS contested,
        c.members::int8[], c.types::int8[], {stamp} AS stamp,
        coalesce(fired.firing_triggers, '{{}}') AS firing_triggers, coalesce(fired.unsilenced, '{{}}') AS unsilenced,
        coalesce(fired.deferred, '{{}}') AS deferred,
        coalesce(fired.code, false) OR EXISTS (
            SELECT FROM (
                SELECT conbin::text FROM pg_constraint WHERE conrelid = ANY (c.members) AND contype = 'c'
                UNION ALL SELECT conbin::text FROM pg_constraint WHERE contypid = ANY (c.types) AND c.types <> '{{}}'
                -- As a join, this would scan all of pg_attribute for each table until the catalog has been analyzed.
                UNION ALL SELECT adbin::text FROM pg_attrdef WHERE adrelid = ANY (c.members)
                    AND (SELECT {generated} <> '' FROM pg_attribute WHERE (attrelid, attnum) = (adrelid, adnum))
                UNION ALL SELECT unnest(ARRAY[indexprs::text, indpred::text]) FROM pg_index WHERE indrelid = ANY (c.members)
                UNION ALL SELECT to_jsonb(s) ->> 'stxexprs' FROM pg_statistic_ext s WHERE stxrelid = ANY (c.members)
                UNION ALL SELECT partexprs::text FROM pg_partitioned_table WHERE partrelid = ANY (
                    c.members || {ancestors})
                UNION ALL SELECT ':funcid ' || rngsubdiff::oid FROM pg_range WHERE rngtypid = ANY (c.types)
            ) expressions (tree) WHERE {calls_code}) AS has_code,
        ARRAY(SELECT privilege FROM unnest('{{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}}'::text[]) privilege
              WHERE NOT has_table_privilege(c.oid, privilege) OR NOT has_schema_privilege(c.relnamespace, 'USAGE'))
            AS lacking,
        c.relrowsecurity AND row_security_active(c.oid) AS rows_hidden,
        json_build_object(
            'oid', acting.owner::int8, 'label', acting.owner::regrole::text, 'trusted', {trusted},
            'assumable', pg_has_role(acting.owner, 'USAGE'),
            'lacks_schema', NOT has_schema_privilege(acting.owner, c.relnamespace, 'USAGE'),
            'lacking', ARRAY(SELECT privilege FROM unnest('{{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}}'::text[]) privilege
                             WHERE NOT has_table_privilege(acting.owner, c.oid, privilege)),
            'rows_hidden', c.relrowsecurity AND c.relforcerowsecurity AND acting.owner = c.relowner
                           AND NOT (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE oid = acting.owner)) AS owner
    FROM tables c LEFT JOIN columns ON attrelid = c.oid, LATERAL (
        -- A write through a root runs its partitions' code too. So their owner stands in for one that is trusted.
        SELECT owner FROM (SELECT oid, relowner FROM pg_class WHERE oid = ANY (c.members)) acting (member, owner)
        ORDER BY {trusted}, member <> c.oid, member LIMIT 1) acting, LATERAL (
        SELECT array_agg(DISTINCT name) FILTER (WHERE fires) AS firing_triggers,
               array_agg(DISTINCT deferred) FILTER (WHERE fires AND deferred IS NOT NULL) AS deferred,
               bool_or(fires AND code) AS code,
               array_agg(DISTINCT name) FILTER (WHERE enabled = 'O' AND NOT $3 AND acts) AS unsilenced
        FROM (SELECT coalesce(conname, tgname), tgenabled, coalesce(contype IN ('f', 't'), true),
                     coalesce(contype = 't', true),
                     CASE WHEN tgdeferrable THEN format('%s.%I', connamespace::regnamespace, conname) END
              FROM pg_trigger LEFT JOIN pg_constraint k ON k.oid = tgconstraint
              WHERE tgrelid = ANY (c.members) AND tgname !~ '^pgsub_fence_'
              UNION ALL SELECT rulename, ev_enabled, true, true, NULL FROM pg_rewrite WHERE ev_class = ANY (c.members)
             ) found (name, enabled, acts, code, deferred),
             LATERAL (SELECT enabled IN ('A', CASE WHEN $3 THEN 'R' ELSE 'O' END::"char") AS fires) session) fired) t
