-- A parent's changes and its TRUNCATE ONLY leave the rows of its inheritance children alone.
-- schema
CREATE TABLE pets (id int PRIMARY KEY, name text);
CREATE TABLE cats (lives int, PRIMARY KEY (id)) INHERITS (pets);
-- source
INSERT INTO pets VALUES (1, 'a'), (2, 'b');
INSERT INTO cats VALUES (1, 'c', 9), (2, 'd', 9);
-- start
-- after
UPDATE ONLY pets SET name = 'x' WHERE id = 1;
DELETE FROM ONLY pets WHERE id = 2;
-- after
TRUNCATE ONLY pets;
-- check
SELECT array_agg(name ORDER BY id) = '{c,d}' FROM pets;
