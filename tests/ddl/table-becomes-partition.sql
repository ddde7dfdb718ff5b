-- A table is renamed and attached to a new partitioned table of its old name, first alone and then beside a new partition.
-- needs: 11
-- flags: --follow-ddl
-- schema
CREATE TABLE rain (id int PRIMARY KEY, mm int);
CREATE TABLE snow (id int PRIMARY KEY, cm int);
-- source
INSERT INTO rain VALUES (1, 10);
INSERT INTO snow VALUES (1, 5);
-- start
-- after
BEGIN;
ALTER TABLE rain RENAME TO rain_old;
ALTER INDEX rain_pkey RENAME TO rain_old_pkey;
CREATE TABLE rain (id int PRIMARY KEY, mm int) PARTITION BY RANGE (id);
ALTER TABLE rain ATTACH PARTITION rain_old DEFAULT;
INSERT INTO rain VALUES (2, 20);
COMMIT;
-- check
SELECT sum(mm) = 30 FROM rain;
-- after
BEGIN;
ALTER TABLE snow RENAME TO snow_old;
ALTER INDEX snow_pkey RENAME TO snow_old_pkey;
CREATE TABLE snow (id int PRIMARY KEY, cm int) PARTITION BY RANGE (id);
ALTER TABLE snow ATTACH PARTITION snow_old FOR VALUES FROM (0) TO (10);
CREATE TABLE snow_new PARTITION OF snow DEFAULT;
INSERT INTO snow VALUES (2, 6), (11, 7);
COMMIT;
-- check
SELECT sum(cm) = 18 FROM snow;
SELECT bool_and(indisvalid) FROM pg_index;
