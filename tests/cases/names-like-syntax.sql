-- Names with quotes, dots, percent signs, braces and the aliases of pgsub's own statements stay names.
-- schema
CREATE SCHEMA "a.b ""%s"" {x}";
CREATE TABLE "a.b ""%s"" {x}"."t'; DROP--$1" ("k%(x)s" int PRIMARY KEY, t text, u text, found int, "{0}" text, "\" int);
CREATE TABLE found (t int, wanted int, place text, "table" text);
ALTER TABLE found REPLICA IDENTITY FULL;
-- source
INSERT INTO "a.b ""%s"" {x}"."t'; DROP--$1" VALUES (1, 'a', 'b', 1, 'c', 1), (2, 'a', 'b', 1, 'c', 1);
INSERT INTO found VALUES (1, 1, 'a', 'b'), (2, 2, 'a', 'b');
-- start
-- after
UPDATE "a.b ""%s"" {x}"."t'; DROP--$1" SET t = 'z';
DELETE FROM "a.b ""%s"" {x}"."t'; DROP--$1" WHERE "k%(x)s" = 1;
INSERT INTO "a.b ""%s"" {x}"."t'; DROP--$1" SELECT generate_series(10, 2000);
UPDATE found SET place = 'c' WHERE t = 1;
-- after
TRUNCATE "a.b ""%s"" {x}"."t'; DROP--$1";
