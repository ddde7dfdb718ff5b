-- Every object that can have privileges, with the fields of privileges.Acl. A column's count as its table's.
-- An object of the system or of an extension is listed only if it has an ACL, now or at first.
WITH schemas AS (SELECT oid FROM pg_namespace n WHERE nspname = 'pg_catalog' OR {user_schema}),
objects (catalog, oid, kind, owner, acl, standard) AS (
    SELECT tableoid, oid, 'SCHEMA', nspowner, nspacl, 'n' FROM pg_namespace WHERE oid IN (TABLE schemas)
    UNION ALL SELECT tableoid, oid, CASE relkind WHEN 'S' THEN 'SEQUENCE' WHEN 'g' THEN 'PROPERTY GRAPH' ELSE 'TABLE' END,
                     relowner, relacl, CASE relkind WHEN 'S' THEN 's' ELSE 'r' END
        FROM pg_class WHERE relkind IN ('r', 'p', 'f', 'v', 'm', 'S', 'g') AND relnamespace IN (TABLE schemas)
    UNION ALL SELECT tableoid, oid, 'ROUTINE', proowner, proacl, 'f' FROM pg_proc WHERE pronamespace IN (TABLE schemas)
    UNION ALL SELECT tableoid, oid, 'TYPE', typowner, typacl, 'T' FROM pg_type t
        WHERE typnamespace IN (TABLE schemas) AND typtype <> 'm' AND typarray <> 0
          AND (typrelid = 0 OR (SELECT relkind = 'c' FROM pg_class WHERE oid = typrelid))
    UNION ALL SELECT tableoid, oid, 'LANGUAGE', lanowner, lanacl, 'l' FROM pg_language WHERE lanpltrusted
    UNION ALL SELECT tableoid, oid, 'FOREIGN DATA WRAPPER', fdwowner, fdwacl, 'F' FROM pg_foreign_data_wrapper
    UNION ALL SELECT tableoid, oid, 'FOREIGN SERVER', srvowner, srvacl, 'S' FROM pg_foreign_server
    UNION ALL SELECT tableoid, oid, 'DATABASE', datdba, datacl, 'd' FROM pg_database WHERE datname = current_database()),
of_columns AS (
    SELECT attrelid AS oid, json_agg(json_build_array(attname, attacl::text[], initprivs::text[])) AS acls
    FROM pg_attribute LEFT JOIN pg_init_privs ON (objoid, classoid, objsubid) = (attrelid, 'pg_class'::regclass, attnum)
    WHERE (attacl IS NOT NULL OR initprivs IS NOT NULL) AND NOT attisdropped GROUP BY 1)
SELECT catalog, o.oid, kind, pg_get_userbyid(owner) AS owner, pg_has_role(owner, 'USAGE') AS manageable, given,
       member.refobjid AS extension,
       CASE kind WHEN 'ROUTINE' THEN o.oid::regprocedure::text WHEN 'TYPE' THEN o.oid::regtype::text
                 WHEN 'TABLE' THEN o.oid::regclass::text WHEN 'SEQUENCE' THEN o.oid::regclass::text
                 ELSE (pg_identify_object(catalog, o.oid, 0)).identity END AS label,
       coalesce(acl, standard_acl)::text[] AS acl, coalesce(initprivs, standard_acl)::text[] AS initial,
       coalesce(c.acls, '[]')::text AS columns
FROM objects o
LEFT JOIN pg_init_privs ON (objoid, classoid, objsubid) = (o.oid, catalog, 0)
LEFT JOIN pg_depend member ON (classid, objid, deptype) = (catalog, o.oid, 'e')
LEFT JOIN of_columns c ON c.oid = o.oid AND kind = 'TABLE',
LATERAL (SELECT CASE kind WHEN 'PROPERTY GRAPH' THEN ARRAY[makeaclitem(owner, owner, 'SELECT', false)]
                          ELSE acldefault(standard::"char", owner) END AS standard_acl,
                (o.oid < 16384 AND kind <> 'DATABASE') OR member.objid IS NOT NULL AS given) facts
WHERE NOT given OR acl IS NOT NULL OR initprivs IS NOT NULL OR c.oid IS NOT NULL
ORDER BY o.oid
