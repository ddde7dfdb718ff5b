-- One of several equal rows changes, though each partition of the target has a row with the same ctid.
-- compare: no
-- source
CREATE TABLE tally (bin int, v text);
ALTER TABLE tally REPLICA IDENTITY FULL;
INSERT INTO tally VALUES (1, 'a'), (2, 'a'), (1, 'a'), (2, 'a');
-- target
CREATE TABLE tally (bin int, v text) PARTITION BY LIST (bin);
CREATE TABLE tally_1 PARTITION OF tally FOR VALUES IN (1);
CREATE TABLE tally_2 PARTITION OF tally FOR VALUES IN (2);
-- start
-- after
DELETE FROM tally WHERE ctid = '(0,1)';
UPDATE tally SET v = 'b' WHERE ctid = '(0,2)';
-- check
SELECT array_agg(bin || v ORDER BY bin, v) = '{1a,2a,2b}' FROM tally;
