-- Through a FULL root, a leaf's old rows have false NULLs outside its key.
-- needs: 13
-- flags: --publication whole
-- schema
CREATE TABLE logs (id int PRIMARY KEY, line text) PARTITION BY RANGE (id);
CREATE TABLE logs_a PARTITION OF logs FOR VALUES FROM (0) TO (10);
CREATE TABLE logs_b PARTITION OF logs DEFAULT;
ALTER TABLE logs REPLICA IDENTITY FULL;
-- source
INSERT INTO logs VALUES (1, 'a'), (2, 'b'), (11, 'c');
CREATE PUBLICATION whole FOR TABLE logs WITH (publish_via_partition_root);
-- start
-- after
UPDATE logs SET line = 'z' WHERE id = 1;
DELETE FROM logs WHERE id = 2;
UPDATE logs SET id = 3 WHERE id = 11;
