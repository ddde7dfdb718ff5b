-- Keys of a domain over an enum, of an extension's type, and of an array find their rows.
-- schema
CREATE EXTENSION citext;
CREATE TYPE suit AS ENUM ('hearts', 'spades');
CREATE DOMAIN card AS suit NOT NULL;
CREATE DOMAIN short AS varchar(3);
CREATE TABLE hands (c card, who citext, path int[], note short, pad char(4), PRIMARY KEY (c, who, path));
-- source
INSERT INTO hands VALUES ('hearts', 'Ann', '{1,2}', 'a', 'x'), ('spades', 'Bo', '{}', 'b', 'y');
-- start
-- after
UPDATE hands SET note = 'abc';
DELETE FROM hands WHERE who = 'bo';
-- after
UPDATE hands SET who = 'ANN';
-- check
SELECT array_agg(who::text || note) = '{ANNabc}' FROM hands;
