"""Runs a statement with no more rights than a table's owner has, since it may call that owner's functions.

SET ROLE is no barrier: the owner's code can reset it. A SECURITY DEFINER function stops that, but the code can still
leave something behind for pgsub's role to run: a search_path, a prepared statement, a deferred trigger. PostgreSQL's
own answer to all of these is the security-restricted operation, in which it evaluates a table's index expressions as
the table's owner. SQL has no direct way into one. So each owner gets a temporary table of one row, with a partial index
whose predicate executes the statement, and ANALYZE of that table evaluates the predicate once.
"""

import re
from collections.abc import Sequence

from psycopg import sql

from pgsub.pg.sessions import Session, commas, set_config
from pgsub.target import settings

# Whether the role with this OID has all the rights of pgsub's role already.
TRUSTED = "pg_catalog.pg_has_role({}, current_user, 'USAGE')"

# The statement goes in through a setting. Its row count comes out through a sequence, since the restricted operation
# ends by undoing every change of a setting.
INSTALL = """DO $install$ BEGIN IF pg_catalog.to_regclass('pg_temp.pgsub_count') IS NULL THEN
    CREATE TEMPORARY SEQUENCE pgsub_count MINVALUE -1;
    CREATE FUNCTION pg_temp.pgsub_execute() RETURNS void LANGUAGE plpgsql AS $$
    DECLARE written pg_catalog.int8;
    BEGIN
        EXECUTE pg_catalog.current_setting('pgsub.statement');
        GET DIAGNOSTICS written = ROW_COUNT;
        PERFORM pg_catalog.setval('pg_temp.pgsub_count', written);
    END $$;
    CREATE FUNCTION pg_temp.pgsub_predicate(bool) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
        IF current_setting('pgsub.statement') <> '' THEN PERFORM pg_temp.pgsub_execute(); END IF;
        RETURN false;
    END $$;
    CREATE FUNCTION pg_temp.pgsub_run_as(owner oid, statement text) RETURNS SETOF int8 LANGUAGE plpgsql AS $$
    DECLARE gate text := 'pg_temp.pgsub_as_' || owner;
    BEGIN
        IF NOT EXISTS (SELECT FROM pg_class WHERE oid = to_regclass(gate) AND relowner = owner) THEN
            PERFORM set_config('pgsub.statement', '', true);
            EXECUTE format('CREATE TABLE %s USING heap AS SELECT true AS one;
                            ALTER TABLE %1$s ALTER one SET STATISTICS 0;
                            CREATE INDEX ON %1$s (one) WHERE pg_temp.pgsub_predicate(one);
                            ALTER TABLE %1$s OWNER TO %s', gate, owner::regrole);
        END IF;
        PERFORM set_config('pgsub.statement', statement, true), setval('pg_temp.pgsub_count', -1);
        EXECUTE 'ANALYZE ' || gate;
        PERFORM set_config('pgsub.statement', '', true);
        IF currval('pg_temp.pgsub_count') < 0 THEN RAISE insufficient_privilege; END IF;
        RETURN QUERY SELECT generate_series(1, currval('pg_temp.pgsub_count'));
    END $$;
    GRANT UPDATE ON pg_temp.pgsub_count TO PUBLIC;
    GRANT EXECUTE ON FUNCTION pg_temp.pgsub_execute, pg_temp.pgsub_predicate TO PUBLIC;
END IF; END $install$"""

_QUOTED_OR_PARAMETER = re.compile(r"""'[^']*'|"[^"]*"|\$(\d+)""")


def call(owner: int, statement: str, types: Sequence[int] = ()) -> sql.Composable:
    """A query that runs a statement as a role, and returns as many rows as that has affected. It needs INSTALL.

    `types` are those of the statement's parameters, which become literals of these types. So a value that is passed as
    text meets its type's input function, and with it a domain's checks, only under the owner's rights.
    """
    pieces: list[sql.Composable] = []
    end = 0
    for found in _QUOTED_OR_PARAMETER.finditer(statement) if types else ():
        if found[1]:
            literal = sql.SQL("format('(%L::%s)', {}, format_type({}, -1))")
            pieces.append(sql.Literal(statement[end : found.start()]))
            pieces.append(literal.format(sql.SQL(found[0]), types[int(found[1]) - 1]))
            end = found.end()
    pieces.append(sql.Literal(statement[end:]))
    query = sql.SQL("SELECT FROM pg_temp.pgsub_run_as({}::oid, array_to_string(ARRAY[{}], ''))")
    return query.format(owner, commas(pieces))


def run_as(target: Session, owner: int | None, statement: str, names: Sequence[str] = settings.FOR_FUNCTIONS) -> None:
    """Run a statement inside a transaction, as a role and under the source's values of the named settings.

    If `owner` is None, it runs with pgsub's own rights.
    """
    if owner:
        wanted = set_config({name: settings.of(target).source[name] for name in names}, local=True)
        target.run(INSTALL)
        target.run(call(owner, f"{wanted.as_string()}; {statement}"))
    else:
        with settings.of_the_source(target, names):
            target.run(statement)


def of_table(target: Session, label: str) -> int | None:
    """A table's owner, unless that role has pgsub's rights anyway."""
    query = f"SELECT relowner FROM pg_class WHERE oid = to_regclass($1::text) AND NOT {TRUSTED.format('relowner')}"
    owner: int | None = target.value(query, label)
    return owner


def of_check(target: Session, identity: str | None) -> int | None:
    """Return the owner of a NOT VALID check's table or domain, unless that role has pgsub's rights anyway."""
    owner: int | None = target.value(
        f"""SELECT owner FROM pg_constraint k, pg_identify_object(k.tableoid, k.oid, 0) i, LATERAL (
                SELECT relowner FROM pg_class WHERE oid = conrelid
                UNION ALL SELECT typowner FROM pg_type WHERE oid = contypid) holder (owner)
            WHERE contype = 'c' AND NOT convalidated AND i.type || ' ' || i.identity = $1
              AND NOT {TRUSTED.format("owner")}""",
        identity,
    )
    return owner
