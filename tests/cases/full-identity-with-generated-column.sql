-- Publishing a FULL table with a generated column does not fail the application's updates.
-- needs: 12
-- schema
CREATE TABLE boxes (w int, area int GENERATED ALWAYS AS (w * w) STORED, body text);
ALTER TABLE boxes REPLICA IDENTITY FULL, ALTER body SET STORAGE EXTERNAL;
-- source
INSERT INTO boxes (w, body) VALUES (2, repeat('b', 9000)), (2, repeat('b', 9000)), (3, NULL);
-- start
-- after
UPDATE boxes SET w = 4 WHERE w = 2;
DELETE FROM boxes WHERE w = 3;
-- check
SELECT array_agg(area + length(body)) = '{9016,9016}' FROM boxes;
