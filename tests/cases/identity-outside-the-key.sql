-- A GENERATED ALWAYS identity that is not the key changes, and the row keeps its TOAST value.
-- schema
CREATE TABLE passes (code text PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, photo text, uses int);
ALTER TABLE passes ALTER photo SET STORAGE EXTERNAL;
CREATE TABLE stubs (n int GENERATED ALWAYS AS IDENTITY);
ALTER TABLE stubs REPLICA IDENTITY FULL;
-- source
INSERT INTO passes (code, photo, uses) VALUES ('a', repeat('x', 9000), 0), ('b', 'y', 0);
INSERT INTO stubs SELECT FROM generate_series(1, 3);
-- start
-- after
UPDATE passes SET uses = 1;
-- after
UPDATE passes SET n = DEFAULT WHERE code = 'a';
UPDATE stubs SET n = DEFAULT WHERE n = 2;
-- check
SELECT array_agg(n || ':' || length(photo) ORDER BY code) = '{3:9000,2:1}' FROM passes;
