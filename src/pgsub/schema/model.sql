-- The attributes of the relations named in $1 and the types named in $2, with the fields of model.Attribute.
-- `holder` is the name as it was given. {former} stands for the value that the target has.
-- No VALUES list holds a subquery: early releases of 10, 11 and 12 crash on that.
WITH relations AS (
    SELECT holder, c.*, 'ALTER TABLE ONLY ' || holder AS alter_it, 'ALTER TABLE ' || holder AS alter_all
    FROM unnest($1::text[]) holder JOIN pg_class c ON c.oid = to_regclass(holder)),
tables AS (SELECT * FROM relations WHERE relkind <> 'S'),
columns AS (
    SELECT holder, alter_all, relispartition, a.*, typstorage, typcollation, d.tableoid AS default_catalog, d.oid AS default_oid,
           pg_get_expr(adbin, adrelid) AS expression, format_type(atttypid, atttypmod) AS type,
           format('%s ALTER COLUMN %I', alter_it, attname) AS alter_it,
           attnotnull AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conrelid, contype, conkey) = (attrelid, 'n', ARRAY[attnum])
                                      AND NOT convalidated) AS is_never_null
    FROM tables t JOIN pg_attribute a ON attrelid = t.oid AND attnum > 0 AND NOT attisdropped
    JOIN pg_type y ON y.oid = atttypid LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum)),
types AS (SELECT holder, t.* FROM unnest($2::text[]) holder JOIN pg_type t ON t.oid = to_regtype(holder)),
found (rank, holder, name, "column", value, expression, put, remove, address) AS (
    SELECT 1, holder, 'column ' || attname, attname, concat_ws(' ', type, nullif(attgenerated, '')),
           CASE WHEN attgenerated <> '' THEN expression END, NULL, NULL, NULL::oid[] FROM columns
    UNION ALL SELECT 3, holder, name || ' of column ' || attname, attname, coalesce(value, ''), formula, put, NULL, address
    FROM columns, LATERAL (VALUES
        ('collation', nullif(attcollation, typcollation)::regcollation::text, NULL,
         format('%s ALTER COLUMN %I TYPE %s', alter_all, attname, type)
             || coalesce(' COLLATE ' || nullif(attcollation, 0)::regcollation, ''), NULL::oid[]),
        ('default', NULL, CASE WHEN attgenerated = '' THEN expression END,
         alter_it || coalesce(' SET DEFAULT ' || expression, ' DROP DEFAULT'), ARRAY[default_catalog, default_oid]),
        ('NOT NULL', is_never_null::text, NULL,
         format('%s ALTER COLUMN %I %s NOT NULL', alter_all, attname, CASE WHEN attnotnull THEN 'SET' ELSE 'DROP' END),
         NULL),
        ('storage', attstorage::text, NULL, alter_it || ' SET STORAGE ' || CASE attstorage
             WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END, NULL),
        ('compression', to_jsonb(columns) ->> 'attcompression', NULL,
         alter_it || ' SET COMPRESSION ' || CASE to_jsonb(columns) ->> 'attcompression'
             WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' ELSE 'DEFAULT' END, NULL),
        ('statistics target', nullif(attstattarget, -1)::text, NULL,
         alter_it || ' SET STATISTICS ' || coalesce(attstattarget, -1), NULL),
        ('options', attoptions::text, NULL, alter_it || ' RESET (n_distinct, n_distinct_inherited)'
             || coalesce('; ' || alter_it || ' SET (' || array_to_string(attoptions, ', ') || ')', ''), NULL),
        ('origin', (attislocal OR relispartition)::text, NULL, NULL, NULL),
        ('foreign options', attfdwoptions::text, NULL, NULL, NULL)
    ) each (name, value, formula, put, address)
    -- The parent's statement brings an inherited NOT NULL. One for the child would make it the child's own.
    WHERE name <> 'NOT NULL' OR NOT EXISTS (
        SELECT FROM pg_constraint WHERE (conrelid, contype, conkey) = (attrelid, 'n', ARRAY[attnum]) AND NOT conislocal)
    UNION ALL SELECT 4, holder, 'name of NOT NULL on column ' || attname, attname, quote_ident(conname), NULL,
           format('%s RENAME CONSTRAINT {former} TO %I', alter_all, conname), NULL, NULL
    FROM columns JOIN pg_constraint ON (conrelid, contype, conkey) = (attrelid, 'n', ARRAY[attnum])
    WHERE $3 AND conislocal AND coninhcount = 0
    UNION ALL SELECT 5, holder, 'check ' || conname, NULL, concat_ws(' ', connoinherit, convalidated),
           pg_get_expr(conbin, conrelid), format('%s ADD CONSTRAINT %I %s', alter_all, conname, pg_get_constraintdef(k.oid)),
           format('%s DROP CONSTRAINT IF EXISTS %I', alter_all, conname), ARRAY[k.tableoid, k.oid]
    FROM tables t JOIN pg_constraint k ON conrelid = t.oid AND contype = 'c' AND conislocal
    UNION ALL SELECT 6, holder, 'parent ' || inhparent::regclass, NULL, '', NULL,
           format('%s INHERIT %s', alter_all, inhparent::regclass), format('%s NO INHERIT %s', alter_all, inhparent::regclass), NULL
    FROM tables t JOIN pg_inherits ON inhrelid = t.oid AND NOT relispartition
    UNION ALL SELECT 7, holder, 'option ' || option_name, NULL, option_value, NULL,
           format('%s SET (%s = %L)', alter_it, option_name, option_value), format('%s RESET (%s)', alter_it, option_name), NULL
    FROM tables t, pg_options_to_table(reloptions || ARRAY(
        SELECT 'toast.' || unnest(reloptions) FROM pg_class WHERE oid = t.reltoastrelid))
    UNION ALL SELECT 7, holder, name, NULL, coalesce(value, ''), NULL, put, NULL, NULL
    FROM tables t LEFT JOIN pg_am am ON am.oid = relam LEFT JOIN pg_foreign_table ON ftrelid = t.oid
    LEFT JOIN pg_foreign_server s ON s.oid = ftserver, LATERAL (VALUES
        ('persistence', CASE relkind WHEN 'r' THEN relpersistence::text END, NULL),
        ('partition key', pg_get_partkeydef(t.oid), NULL),
        ('type', nullif(reloftype, 0)::regtype::text,
         alter_all || coalesce(' OF ' || nullif(reloftype, 0)::regtype, ' NOT OF')),
        ('access method', coalesce(amname::text, CASE relkind WHEN 'r' THEN 'heap' END),  -- which is all that 10 and 11 have
         alter_it || ' SET ACCESS METHOD ' || coalesce(quote_ident(amname), CASE relkind WHEN 'r' THEN 'heap' END, 'DEFAULT')),
        ('foreign server', concat(srvname, ftoptions), NULL),
        ('forced row security', relforcerowsecurity::text,
         alter_it || CASE WHEN relforcerowsecurity THEN '' ELSE ' NO' END || ' FORCE ROW LEVEL SECURITY')
    ) each (name, value, put)
    UNION ALL SELECT 7, holder, 'replica identity', NULL, identity, NULL, alter_it || ' REPLICA IDENTITY ' || identity, NULL, NULL
    FROM tables t, coalesce($4::json ->> t.oid::text,  -- an index's entry makes that the identity
                            CASE relreplident WHEN 'f' THEN 'FULL' WHEN 'n' THEN 'NOTHING' ELSE 'DEFAULT' END) identity
    WHERE relkind <> 'f'
    -- A cutover sets the value afterwards.
    UNION ALL SELECT 1, holder, 'options', NULL, options, NULL,  -- it keeps its value, unless that is out of the new bounds
           format('DO %L', format('BEGIN %1$s; EXCEPTION WHEN invalid_parameter_value THEN %1$s RESTART; END',
                                  format('ALTER SEQUENCE %s %s', holder, options))), NULL, NULL
    FROM relations r JOIN pg_sequence ON seqrelid = r.oid, format(
        'AS %s INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', seqtypid::regtype, seqincrement, seqmin, seqmax,
        seqstart, seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END) options
    UNION ALL SELECT 2, holder, 'persistence', NULL, relpersistence::text, NULL,
           format('ALTER SEQUENCE %s SET %s', holder, CASE relpersistence WHEN 'u' THEN 'UNLOGGED' ELSE 'LOGGED' END), NULL, NULL
    FROM relations WHERE relkind = 'S' AND $5
    UNION ALL SELECT 2, holder, 'identity', NULL, attidentity::text, NULL, format('ALTER TABLE %s ALTER COLUMN %I SET GENERATED %s',
           attrelid::regclass, attname, CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END), NULL, NULL
    FROM relations r JOIN pg_depend ON (classid, objid, deptype) = ('pg_class'::regclass, r.oid, 'i') AND relkind = 'S'
    JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
    -- In the order of their making, each beside an older one.
    UNION ALL SELECT e.oid::int8, holder, 'label ' || enumlabel, NULL, '', NULL, format('ALTER TYPE %s ADD VALUE IF NOT EXISTS %L', holder, enumlabel)
           || coalesce((SELECT format(' %s %L', CASE WHEN o.enumsortorder < e.enumsortorder THEN 'AFTER' ELSE 'BEFORE' END, o.enumlabel)
                        FROM pg_enum o WHERE o.enumtypid = t.oid AND o.oid < e.oid
                        ORDER BY o.enumsortorder > e.enumsortorder, abs(o.enumsortorder - e.enumsortorder) LIMIT 1), ''), NULL, NULL
    FROM types t JOIN pg_enum e ON enumtypid = t.oid
    UNION ALL SELECT attnum, holder, 'attribute ' || attname, NULL, definition, NULL,
           format('ALTER TYPE %s ADD ATTRIBUTE %I %s CASCADE', holder, attname, definition), NULL, NULL
    FROM types JOIN pg_attribute ON attrelid = typrelid AND attnum > 0 AND NOT attisdropped,
         concat(format_type(atttypid, atttypmod), ' COLLATE ' || nullif(nullif(attcollation, 0), 100)::regcollation) definition
    UNION ALL SELECT 1, holder, name, NULL, coalesce(value, ''), NULL, put, NULL, NULL
    FROM types t LEFT JOIN pg_range r ON rngtypid = t.oid LEFT JOIN pg_opclass o ON o.oid = rngsubopc, LATERAL (VALUES
        ('definition', concat_ws(' ', typtype, format_type(nullif(typbasetype, 0), typtypmod), nullif(typcollation, 0)::regcollation,
                                 rngsubtype::regtype, rngcanonical, rngsubdiff, rngcollation::regcollation, opcname), NULL),
        ('multirange', CASE WHEN $5 THEN (to_jsonb(r) ->> 'rngmultitypid')::oid::regtype::text END, NULL),
        ('representation', CASE typtype WHEN 'b' THEN concat_ws(' ', typinput, typoutput, typlen, typbyval, typalign, typcategory,
                                                                typdelim, typelem::regtype, typdefault) END, NULL),
        ('default', pg_get_expr(typdefaultbin, 0),
         'ALTER DOMAIN ' || holder || coalesce(' SET DEFAULT ' || pg_get_expr(typdefaultbin, 0), ' DROP DEFAULT')),
        ('NOT NULL', typnotnull::text, 'ALTER DOMAIN ' || holder || CASE WHEN typnotnull THEN ' SET' ELSE ' DROP' END || ' NOT NULL')
    ) each (name, value, put)
    UNION ALL SELECT 2, holder, 'option ' || name, NULL, value, NULL, format('ALTER TYPE %s SET (%s = %s)', holder, name, value), NULL, NULL
    FROM types t, LATERAL (VALUES
        ('receive', typreceive::text), ('send', typsend::text), ('typmod_in', typmodin::text), ('typmod_out', typmodout::text),
        ('analyze', typanalyze::text), ('subscript', to_jsonb(t) ->> 'typsubscript'),
        ('storage', CASE typstorage WHEN 'p' THEN 'plain' WHEN 'e' THEN 'external' WHEN 'm' THEN 'main' ELSE 'extended' END)
    ) each (name, given), coalesce(nullif(given, '-'), 'NONE') value
    WHERE typtype = 'b'
    UNION ALL SELECT 5, holder, 'check ' || conname, NULL, pg_get_constraintdef(k.oid), NULL,
           format('ALTER DOMAIN %s ADD CONSTRAINT %I %s', holder, conname, pg_get_constraintdef(k.oid)),
           format('ALTER DOMAIN %s DROP CONSTRAINT IF EXISTS %I', holder, conname), ARRAY[k.tableoid, k.oid]
    FROM types t JOIN pg_constraint k ON contypid = t.oid AND contype = 'c'
    UNION ALL SELECT 9, holder, 'order', NULL, array_to_json(names)::text, NULL, NULL, NULL, NULL FROM (
        SELECT holder, array_agg(attname::text ORDER BY attnum) FROM columns GROUP BY 1
        UNION ALL SELECT holder, array_agg(enumlabel::text ORDER BY enumsortorder) FROM types t JOIN pg_enum ON enumtypid = t.oid GROUP BY 1
    ) ordered (holder, names))
SELECT holder, name, "column", value, expression, put || ';' AS put, remove || ';' AS remove, address[1] AS catalog,
       address[2] AS oid
FROM found ORDER BY holder, rank, name
