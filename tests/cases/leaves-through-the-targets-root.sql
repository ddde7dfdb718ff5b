-- Leaves that the target lacks go through its root, where a leaf's TRUNCATE takes only that leaf's rows.
-- needs: 11
-- compare: no
-- source
CREATE TABLE sales (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
CREATE TABLE sales_low PARTITION OF sales FOR VALUES FROM (0) TO (10);
CREATE TABLE sales_high PARTITION OF sales FOR VALUES FROM (10) TO (20);
INSERT INTO sales VALUES (1, 0), (2, 0), (11, 0), (12, 0);
-- target
CREATE TABLE sales (id int PRIMARY KEY, n int);
-- start
-- after
UPDATE sales SET id = 13 WHERE id = 1;
TRUNCATE sales_low;
UPDATE sales SET n = 1 WHERE id = 11;
-- check
SELECT array_agg(id || ':' || n ORDER BY id) = '{11:1,12:0,13:0}' FROM sales;
