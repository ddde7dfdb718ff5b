-- All that dropping the objects in $1, $2 and $3 would take along, as edges from each object to its dependents.
WITH RECURSIVE seeds (classid, objid, subid) AS (SELECT * FROM unnest($1::oid[], $2::oid[], $3::int4[])),
edges (origin, classid, objid, subid, is_last) AS (
    SELECT ARRAY[]::int8[], *, false FROM seeds
    UNION SELECT ARRAY[e.classid::int8, e.objid::int8, e.subid], next.* FROM edges e, LATERAL (
        SELECT d.classid, d.objid, d.objsubid, false FROM pg_depend d
        WHERE (refclassid, refobjid) = (e.classid, e.objid) AND e.subid IN (0, refobjsubid)
        -- A part cannot go alone, such as a view's rule.
        UNION ALL SELECT refclassid, refobjid, refobjsubid, true FROM pg_depend d
        WHERE (d.classid, d.objid, d.objsubid) = (e.classid, e.objid, e.subid) AND deptype IN ('i', 'e')
        -- Nor can a column, unless it is the one that is meant.
        UNION ALL SELECT e.classid, e.objid, 0, true
        WHERE e.subid <> 0 AND (e.classid, e.objid, e.subid) NOT IN (TABLE seeds)
        -- Without a restrictive policy, the permissive ones would open rows.
        UNION ALL SELECT p.tableoid, p.oid, 0, false FROM pg_policy r JOIN pg_policy p USING (polrelid)
        WHERE (r.tableoid, r.oid) = (e.classid, e.objid) AND NOT r.polpermissive AND p.polpermissive) next)
SELECT origin, classid, objid, subid, o.type AS kind, o.identity, k.conname AS check_name,
    subid <> 0 OR (o.schema = 'pg_toast' OR k.contype = 'n' OR k.coninhcount > 0 OR {generated} <> '') IS TRUE OR EXISTS (
        SELECT FROM pg_depend d WHERE (d.classid, d.objid, d.objsubid) = (e.classid, e.objid, 0)
          AND deptype IN ('i', 'P', 'S')) AS is_part,
    coalesce(c.relkind = 'r' AND c.relpersistence = 'p', false) AS holds_rows,
    CASE WHEN k.contypid <> 0 THEN ARRAY['pg_type'::regclass::int8, k.contypid::int8]
         WHEN f.oid IS NOT NULL THEN ARRAY['pg_class'::regclass::int8, adrelid::int8] END AS holder,
    CASE WHEN k.contypid <> 0 THEN 'type ' || k.contypid::regtype ELSE 'table ' || adrelid::regclass END AS holder_identity,
    CASE o.type
        WHEN 'table constraint' THEN format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I', conrelid::regclass, conname)
        WHEN 'domain constraint' THEN format('ALTER DOMAIN %s DROP CONSTRAINT IF EXISTS %I', contypid::regtype, conname)
        WHEN 'default value' THEN format('ALTER TABLE ONLY %s ALTER COLUMN %I DROP DEFAULT', adrelid::regclass, attname)
        WHEN 'publication relation' THEN (
            SELECT format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, prrelid::regclass)
            FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE r.oid = objid)
        WHEN 'statistics object' THEN 'DROP STATISTICS IF EXISTS ' || o.identity
        WHEN 'composite type' THEN 'DROP TYPE IF EXISTS ' || o.identity
        WHEN 'default acl' THEN NULL
        WHEN 'publication namespace' THEN NULL
        ELSE format('DROP %s IF EXISTS %s', upper(o.type), o.identity) END AS statement
FROM edges e CROSS JOIN pg_identify_object(classid, objid, subid) o
LEFT JOIN pg_class c ON (c.tableoid, c.oid) = (classid, objid)
LEFT JOIN pg_constraint k ON (k.tableoid, k.oid) = (classid, objid)
LEFT JOIN pg_attrdef f ON (f.tableoid, f.oid) = (classid, objid)
LEFT JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
ORDER BY is_last
