-- Describes each user schema, type, sequence and table in {{oids}}, or all of them if {{every}}, with the fields of the
-- classes in objects.py. What a table may need comes first, and parents come before their children.
--
-- The lines from `--[part` to `--]` are kept only if reading.py is asked for that part:
--     text      definitions as SQL. Printing one takes a lock on its table.
--     settings  what no row depends on
--     source    the further fields of SourceTable
-- No VALUES list holds a subquery, since early releases of 10, 11 and 12 crash on that.
SELECT description::text FROM (
    SELECT 0, oid, json_build_object(
        'class', 'Schema', 'oid', oid::int8, 'name', nspname, 'label', quote_ident(nspname),
        'owner', nspowner::regrole::text)
    FROM pg_namespace n WHERE {user_schema} AND ({every} OR oid = ANY ({oids}))
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (n.tableoid, n.oid, 'e'))

    UNION ALL SELECT 1, t.oid, json_build_object(
        'class', 'Type', 'oid', t.oid::int8, 'schema', nspname, 'name', typname,
        'label', format('%I.%I', nspname, typname), 'not_null', typnotnull,
        'kind', CASE WHEN typtype = 'e' THEN 'enum' WHEN typtype = 'd' THEN 'domain'
                     WHEN rngcanonical::oid = 0 THEN 'range' WHEN relkind = 'c' THEN 'composite'
                     WHEN typtype = 'c' THEN 'row' ELSE 'base' END,
        'in_extension', EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (t.tableoid, t.oid, 'e')),
        'members', ARRAY(
            SELECT json_build_object('id', oid::int8, 'name', enumlabel, 'is_fresh', {in_trigger} AND age(xmin) <= 0)
            FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder
        ) || ARRAY(
            SELECT json_build_object(
                'id', attnum, 'name', attname, 'is_fresh', {in_trigger} AND age(a.xmin) <= 0,
                'definition', concat_ws(' ', format_type(atttypid, atttypmod), 'COLLATE ' || {column_collation}),
                'signature', concat_ws(' ', atttypid, atttypmod, attcollation),
                'needed_type', coalesce(nullif(y.typelem, 0), atttypid)::int8)
            FROM pg_attribute a JOIN pg_type y ON y.oid = atttypid
            WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
        --[text
        , 'needs', ARRAY(SELECT coalesce(nullif(typelem, 0), oid)::int8 FROM pg_type WHERE oid = ANY (ARRAY(
            SELECT unnest(ARRAY[t.typbasetype, rngsubtype])
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid)) ORDER BY 1),
        'constraints', ARRAY(
            SELECT json_build_object(
                'oid', oid::int8, 'name', conname, 'label', quote_ident(conname), 'is_local', true,
                'definition', regexp_replace(pg_get_constraintdef(oid), ' NOT VALID$', ''), 'is_valid', convalidated)
            FROM pg_constraint WHERE contypid = t.oid AND contype = 'c' ORDER BY conname),
        'body', CASE typtype
            WHEN 'd' THEN concat_ws(' ', format_type(typbasetype, typtypmod),
                (SELECT 'COLLATE ' || {type_collation} FROM pg_type b
                 WHERE b.oid = t.typbasetype AND b.typcollation <> t.typcollation),
                'DEFAULT ' || pg_get_expr(typdefaultbin, 0))
            WHEN 'r' THEN concat('RANGE (subtype = ', rngsubtype::regtype, ', collation = ' || {range_collation},
                ', subtype_diff = ' || nullif(rngsubdiff::oid, 0)::regproc,
                (SELECT format(', subtype_opclass = %s.%I', opcnamespace::regnamespace, opcname)
                 FROM pg_opclass WHERE oid = rngsubopc AND NOT opcdefault), ')') END
        --]
        --[settings
        , 'settings', json_build_object(
            'clauses', json_build_object(
                'default', CASE typtype WHEN 'd' THEN
                    coalesce('SET DEFAULT ' || pg_get_expr(typdefaultbin, 0), 'DROP DEFAULT') END),
            'options', CASE typtype WHEN 'b' THEN (
                SELECT json_object_agg(option, coalesce(nullif(given, '-'), 'NONE')) FROM unnest(
                    ARRAY['receive', 'send', 'typmod_in', 'typmod_out', 'analyze', 'subscript', 'storage'],
                    ARRAY[typreceive::text, typsend::text, typmodin::text, typmodout::text, typanalyze::text,
                          to_jsonb(t) ->> 'typsubscript', CASE typstorage WHEN 'p' THEN 'plain' WHEN 'e' THEN 'external'
                                                                          WHEN 'm' THEN 'main' ELSE 'extended' END]
                ) options (option, given)) END,
            'fixed', json_build_object(
                'definition', concat_ws(' ', typtype, format_type(nullif(typbasetype, 0), typtypmod), {type_collation},
                    rngsubtype::regtype, rngcanonical, rngsubdiff, {range_collation},
                    (SELECT opcname FROM pg_opclass WHERE oid = rngsubopc)),
                'multirange', {multirange},
                'representation', CASE typtype WHEN 'b' THEN concat_ws(' ', typinput, typoutput, typlen, typbyval,
                    typalign, typcategory, typdelim, typelem::regtype, typdefault) END))
        --]
        )
    FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace AND {user_schema}
    LEFT JOIN pg_class c ON c.oid = typrelid LEFT JOIN pg_range ON rngtypid = t.oid
    WHERE t.oid = ANY ({oids}) OR {every} AND (typtype IN ('e', 'd', 'r') OR relkind = 'c')

    --[settings
    UNION ALL SELECT 2, c.oid, json_build_object(
        'class', 'NumberSequence', 'oid', c.oid::int8, 'label', c.oid::regclass::text,
        'type', seqtypid::regtype, 'least', seqmin, 'most', seqmax,
        'steps', format('INCREMENT %s START %s CACHE %s %s',
            seqincrement, seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END),
        'identity_clause', (
            SELECT format('%s ALTER COLUMN %I SET GENERATED %s', attrelid::regclass, attname,
                          CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END)
            FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
            WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'i')),
        'settings', json_build_object('clauses', json_build_object('persistence', 'SET ' || {sequence_persistence})))
    FROM pg_class c JOIN pg_sequence ON seqrelid = c.oid WHERE c.oid = ANY ({oids})
    --]

    UNION ALL SELECT 3 + CASE WHEN NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid) THEN 0 ELSE (
        WITH RECURSIVE above (oid) AS (SELECT c.oid UNION SELECT inhparent FROM pg_inherits JOIN above ON inhrelid = oid)
        SELECT count(*)::int FROM above) END, c.oid, json_strip_nulls(json_build_object(
        'class', {table_class}, 'oid', c.oid::int8, 'schema', nspname, 'name', relname,
        'label', format('%I.%I', nspname, relname), 'kind', relkind, 'identity', relreplident,
        'in_extension', EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')),
        'parents', ARRAY(SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
        'identity_index', CASE relreplident WHEN 'i' THEN (
            SELECT i.relname FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            WHERE indrelid = c.oid AND indisreplident) END,
        'dropped', ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = c.oid AND attisdropped ORDER BY 1),
        'columns', ARRAY(
            SELECT json_build_object(
                'attnum', attnum, 'name', attname, 'label', quote_ident(attname), 'version', a.xmin::text::int8,
                'is_fresh', nullif({in_trigger} AND age(a.xmin) <= 0, false),
                'type', format_type(atttypid, atttypmod), 'type_oid', atttypid::int8,
                'base_oid', coalesce(base[1], atttypid::int8), 'typmod', nullif(coalesce(base[2], atttypmod), -1),
                'is_enum', nullif(y.typtype = 'e' OR base[3] = 1, false), 'element_oid', nullif(y.typelem, 0)::int8,
                'collate', 'COLLATE ' || {column_collation}, 'inherited', nullif(attinhcount > 0, false),
                'generated', nullif({generated}, ''), 'identity', nullif(attidentity, ''),
                'not_null', nullif(attnotnull, false), 'default_oid', d.oid::int8,
                -- A partitioned table has no such value of its own. Its partitions are read once for all columns.
                'missing', quote_literal(CASE WHEN relkind <> 'p' THEN array_to_string({missing}, '') ELSE (
                    WITH RECURSIVE below (oid) AS (
                        SELECT c.oid UNION ALL SELECT inhrelid FROM below, LATERAL (
                            SELECT inhrelid FROM pg_inherits WHERE inhparent = below.oid OFFSET 0) children)
                    SELECT jsonb_object_agg(attname, array_to_string({missing}, '')) FROM pg_attribute
                    WHERE attnum > 0 AND {missing} IS NOT NULL AND attrelid = ANY (ARRAY(
                        SELECT oid FROM below WHERE (SELECT relkind FROM pg_class WHERE oid = below.oid) = 'r'
                        LIMIT CASE WHEN {in_trigger} THEN 1 END))
                ) ->> a.attname::text END)
                --[text
                , 'default', pg_get_expr(adbin, adrelid)
                --]
                --[source
                , 'inner_types', CASE WHEN atttypid >= 16384 THEN ARRAY(
                    WITH RECURSIVE inside (part) AS (
                        SELECT a.atttypid UNION SELECT next FROM inside JOIN pg_type t ON t.oid = part, LATERAL (
                            SELECT unnest(ARRAY[t.typelem, t.typbasetype])
                            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
                            UNION ALL SELECT rngsubtype FROM pg_range
                                WHERE t.typtype IN ('r', 'm') AND t.oid IN (rngtypid, {multirange_oid})) parts (next)
                        WHERE next >= 16384)
                    SELECT part::int8 FROM inside
                    WHERE (SELECT typtype FROM pg_type WHERE oid = part) IN ('e', 'c') ORDER BY 1) END
                --]
                --[settings
                , 'not_null_name', CASE WHEN k.conislocal AND k.coninhcount = 0 THEN quote_ident(k.conname) END,
                'settings', json_build_object(
                    'clauses', json_build_object(
                        -- The parent's statement brings an inherited NOT NULL. One for the child would make it its own.
                        'NOT NULL', CASE WHEN NOT k.conislocal THEN NULL
                                         WHEN attnotnull AND k.convalidated IS NOT FALSE THEN 'SET NOT NULL'
                                         ELSE 'DROP NOT NULL' END,
                        'storage', 'SET STORAGE ' || CASE attstorage
                            WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END,
                        'compression', 'SET COMPRESSION ' || CASE {compression}
                            WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' ELSE 'DEFAULT' END,
                        'statistics target', 'SET STATISTICS ' || coalesce(attstattarget, -1)),
                    -- loading.py explains the option that is left out.
                    'options', (SELECT json_object_agg(option_name, option_value) FROM pg_options_to_table(attoptions)
                                WHERE option_name <> 'pg_attver'),
                    'fixed', json_build_object(
                        'origin', (attislocal OR relispartition)::text, 'foreign options', concat(attfdwoptions)))
                --]
                )
            FROM pg_attribute a JOIN pg_type y ON y.oid = atttypid
            LEFT JOIN pg_attrdef d ON atthasdef AND (adrelid, adnum) = (attrelid, attnum)
            --[settings
            LEFT JOIN pg_constraint k ON (conrelid, contype, conkey) = (attrelid, 'n', ARRAY[attnum])
            --]
            , LATERAL (SELECT CASE y.typtype WHEN 'd' THEN (
                WITH RECURSIVE under (oid, typmod) AS (
                    SELECT y.typbasetype, y.typtypmod UNION ALL SELECT t.typbasetype, greatest(typmod, t.typtypmod)
                    FROM under JOIN pg_type t ON t.oid = under.oid AND t.typtype = 'd')
                SELECT ARRAY[t.oid::int8, typmod, (t.typtype = 'e')::int]
                FROM under JOIN pg_type t ON t.oid = under.oid AND t.typtype <> 'd') END OFFSET 0) under_domains (base)
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
        --[text
        , 'bound', pg_get_expr(relpartbound, c.oid),
        'constraints', ARRAY(
            SELECT json_build_object(
                'oid', oid::int8, 'name', conname, 'label', quote_ident(conname), 'kind', contype,
                'index', conindid::int8, 'inherited', coninhcount > 0 OR {parent_constraint} <> 0,
                'definition', regexp_replace(pg_get_constraintdef(oid), ' NOT VALID$', '')
        --]
                --[settings
                , 'is_local', conislocal, 'is_valid', convalidated, 'no_inherit', connoinherit,
                'expression', pg_get_expr(conbin, conrelid)
                --]
        --[text
            )
            FROM pg_constraint WHERE conrelid = c.oid AND contype IN ('c', 'f', 'p', 'u', 'x')
              AND (contype <> 'f' OR {parent_constraint} = 0) ORDER BY contype = 'f', conname),
        'indexes', ARRAY(
            SELECT json_build_object(
                'oid', indexrelid::int8, 'name', i.relname, 'label', quote_ident(i.relname), 'unique', indisunique,
                'inherited', i.relispartition,
                'definition', substr(pg_get_indexdef(indexrelid), 1 + length(format(
                    'CREATE %sINDEX %I ON %s%I.%I ', CASE WHEN indisunique THEN 'UNIQUE ' END, i.relname,
                    CASE c.relkind WHEN 'p' THEN 'ONLY ' END, nspname, c.relname))))
            FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            WHERE indrelid = c.oid AND indisvalid AND NOT EXISTS (
                SELECT FROM pg_constraint WHERE conrelid = c.oid AND conindid = indexrelid AND contype <> 'f')
            ORDER BY i.relname)
        --]
        --[settings
        , 'parent_labels', ARRAY(SELECT inhparent::regclass::text FROM pg_inherits
                                 WHERE inhrelid = c.oid AND NOT relispartition ORDER BY inhseqno),
        'settings', json_build_object(
            'clauses', json_build_object(
                'type', coalesce('OF ' || nullif(reloftype, 0)::regtype, 'NOT OF'),
                'access method', 'SET ACCESS METHOD ' || coalesce(  -- Versions 10 and 11 have only the heap.
                    (SELECT quote_ident(amname) FROM pg_am WHERE oid = relam),
                    CASE relkind WHEN 'r' THEN quote_ident('heap') ELSE 'DEFAULT' END),
                'forced row security', CASE WHEN relforcerowsecurity THEN '' ELSE 'NO ' END || 'FORCE ROW LEVEL SECURITY'),
            'options', (SELECT json_object_agg(option_name, option_value) FROM pg_options_to_table(reloptions || ARRAY(
                SELECT 'toast.' || unnest(t.reloptions) FROM pg_class t WHERE t.oid = c.reltoastrelid))),
            'fixed', json_build_object(
                'persistence', concat(CASE relkind WHEN 'r' THEN relpersistence END),
                'partition key', concat(pg_get_partkeydef(c.oid)),
                'foreign server', concat((SELECT concat(srvname, ftoptions) FROM pg_foreign_table
                                          JOIN pg_foreign_server s ON s.oid = ftserver WHERE ftrelid = c.oid))))
        --]
        --[source
        , 'unlogged', relpersistence = 'u', 'filenode', relfilenode::int8, 'toast', reltoastrelid::int8,
        'horizon', (SELECT txid_snapshot_xmin(txid_current_snapshot())),
        'ancestors', CASE WHEN relispartition THEN ({ancestors})[2:]::int8[] END,
        'links', CASE WHEN EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid) THEN ARRAY(
            WITH RECURSIVE above (child, parent, version) AS (
                SELECT inhrelid, inhparent, xmin::text::int8 FROM pg_inherits WHERE inhrelid = c.oid
                UNION SELECT inhrelid, inhparent, i.xmin::text::int8 FROM above JOIN pg_inherits i ON inhrelid = parent)
            SELECT json_build_array(child::int8, parent::int8, version) FROM above ORDER BY child, parent) END,
        'key', ARRAY(
            SELECT attname FROM pg_index i, unnest(indkey) WITH ORDINALITY k (attnum, n), pg_attribute a
            WHERE indrelid = c.oid AND indisvalid AND indimmediate AND k.n <= {key_columns}
              AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
              AND (attrelid, a.attnum) = (c.oid, k.attnum) ORDER BY k.n),
        'spare_index', spare.name, 'spare_key', spare.key,
        'owner', relowner::regrole::text, 'owned', pg_has_role(relowner, 'USAGE'),
        'readable', has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT'),
        'rows_hidden', relrowsecurity AND row_security_active(c.oid),
        'forces_row_security', relrowsecurity AND relforcerowsecurity
        --]
        ))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace AND {user_schema}
    --[source
    LEFT JOIN LATERAL (
        SELECT i.relname AS name, array_agg(attname ORDER BY array_position(indkey::int2[], attnum)) AS key
        FROM pg_index JOIN pg_class i ON i.oid = indexrelid
        JOIN pg_attribute ON attrelid = c.oid AND attnum = ANY (indkey[:{key_columns} - 1])
        WHERE indrelid = c.oid AND indisunique AND indisvalid AND indimmediate AND indpred IS NULL AND indexprs IS NULL
        GROUP BY i.relname, indisprimary HAVING bool_and(attnotnull AND {generated} = '')
        ORDER BY indisprimary DESC, count(*), i.relname LIMIT 1) spare ON true
    --]
    WHERE relkind IN ('r', 'p', 'f') AND ({every} OR c.oid = ANY ({oids}))
) found (rank, oid, description) ORDER BY rank, oid
