CREATE SCHEMA {name};
CREATE TABLE {name}.changes (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, description text NOT NULL);
{function}REVOKE ALL ON FUNCTION {name}.record() FROM PUBLIC;
{privileges}
CREATE PUBLICATION {name} FOR TABLE {name}.changes WITH (publish = 'insert');
CREATE EVENT TRIGGER {name}_end ON ddl_command_end EXECUTE PROCEDURE {name}.record();
CREATE EVENT TRIGGER {name}_drop ON sql_drop EXECUTE PROCEDURE {name}.record();
CREATE EVENT TRIGGER {name}_rewrite ON table_rewrite EXECUTE PROCEDURE {name}.record();
ALTER EVENT TRIGGER {name}_end ENABLE ALWAYS;
ALTER EVENT TRIGGER {name}_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER {name}_rewrite ENABLE ALWAYS;
