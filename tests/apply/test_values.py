"""A value means on the target what it meant on the source, whatever the settings, casts and collations."""

import pytest

DAY_OF = "CREATE FUNCTION day_of(timestamptz) RETURNS date IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1::date; END';"


def set_for(db, setting):
    db.sql(f"ALTER DATABASE {db.name} SET {setting}")


def test_expressions_see_the_applications_time_zone(lab):
    set_for(lab.source, "timezone = 'Asia/Tokyo'")
    lab.target.sql(f"ALTER ROLE postgres IN DATABASE {lab.target.name} SET timezone = 'America/Lima'")
    mine = "CREATE TABLE mine (at timestamptz PRIMARY KEY{})"
    lab.both(DAY_OF)
    lab.target.sql(mine.format(", day date GENERATED ALWAYS AS (day_of(at)) STORED"))
    lab.source.sql(
        mine.format(""),
        """CREATE TABLE shift (at timestamptz PRIMARY KEY, day date GENERATED ALWAYS AS (day_of(at)) STORED);
           CREATE TABLE by_day (at timestamptz PRIMARY KEY CHECK (extract(hour FROM at) < 12));
           CREATE INDEX ON by_day (day_of(at))""",
    )
    write = "; ".join(f"INSERT INTO {table} VALUES ('2030-05-0{{0}} 07:00')" for table in ("shift", "by_day", "mine"))
    lab.source.sql(write.format(2))
    lab.start()
    lab.source.sql(write.format(4))
    lab.wait()
    days = "SELECT extract(day FROM day) FROM {} ORDER BY 1"
    assert lab.target.column(days.format("shift")) == [2, 4]
    assert lab.target.column(days.format("mine")) == [1, 3]
    with lab.target.connect() as conn:
        conn.execute("SET timezone = 'Asia/Tokyo'; SET enable_seqscan = off")
        assert len(conn.execute("SELECT FROM by_day WHERE day_of(at) IN ('2030-05-02', '2030-05-04')").fetchall()) == 2
    assert "held back" not in lab.log


def test_a_check_that_only_held_when_the_row_was_written_does_not_stop_the_move(lab):
    lab.source.sql(
        """CREATE TABLE t (id int PRIMARY KEY CHECK (id = current_setting('app.tenant')::int), v int CHECK (v > 0));
           CREATE TABLE u (id int PRIMARY KEY, at timestamptz CHECK (at >= now()))""",
        "SET app.tenant = 1; INSERT INTO t VALUES (1, 1)",
    )
    lab.start()
    lab.source.sql("INSERT INTO u VALUES (1, now())")
    lab.assert_equal()
    checks = "SELECT conname FROM pg_constraint WHERE conname ~ '^[tu]_.*check' ORDER BY 1"
    assert lab.target.column(checks) == ["t_v_check"]
    lab.api.cutover()
    assert lab.target.column(checks) == lab.source.column(checks)


@pytest.mark.parametrize("strings", [["text"], ["text", "varchar", "bpchar"]])
def test_a_users_cast_changes_no_value(lab, strings):
    casts = """CREATE FUNCTION parse({0}) RETURNS person IMMUTABLE LANGUAGE sql AS $$ SELECT 'wrong', 'name' $$;
               CREATE CAST ({0} AS person) WITH FUNCTION parse({0})"""
    lab.source.sql("CREATE TYPE person AS (given text, family text)", *map(casts.format, strings))
    lab.source.sql("CREATE TABLE t (id person PRIMARY KEY, friend person)")
    lab.start()
    lab.source.sql("INSERT INTO t VALUES (ROW('a', 'b '), ROW('c', 'd')), (ROW('e', 'f'), NULL)")
    lab.wait()
    lab.source.sql("UPDATE t SET friend = id")
    lab.assert_equal()
    lab.target.sql("DELETE FROM t WHERE (id).given = 'a'")
    assert lab.api.verify(repair=True).equal


def test_a_change_takes_one_row_where_the_key_is_finer_than_equality(lab):
    columns = {"by_collation": ("text COLLATE any_case", 'COLLATE "C"'), "by_class": ("citext", "text_ops")}
    lab.both(
        "CREATE EXTENSION citext",
        "CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)",
    )
    for table, (column, index) in columns.items():
        lab.source.sql(
            f"""CREATE TABLE {table} (name {column} NOT NULL, v int); CREATE UNIQUE INDEX {table}_exact ON {table} (name {index});
                ALTER TABLE {table} REPLICA IDENTITY USING INDEX {table}_exact"""
        )
    lab.source.sql("CREATE TABLE no_index (name text PRIMARY KEY, v int)")
    lab.target.sql("CREATE TABLE no_index (name text COLLATE any_case, v int)")
    tables = [*columns, "no_index"]
    lab.source.sql(*(f"INSERT INTO {table} VALUES ('polish'), ('Polish'), ('POLISH')" for table in tables))
    lab.start()
    for change in (
        "DELETE FROM {} WHERE {} = 'Polish'",
        "UPDATE {} SET v = 1 WHERE {} = 'POLISH'",
        "UPDATE {} SET name = 'pOLISH' WHERE {} = 'POLISH'",
    ):
        lab.source.sql(*(change.format(table, 'name::text COLLATE "C"') for table in tables))
        lab.assert_equal()


def test_money_keeps_its_amount_and_its_look(make_lab, own_server, locale):
    yen, euros = locale("ja_JP"), locale("de_DE")
    source, target = own_server(), own_server()
    for currency in (yen, euros):
        lab = make_lab(source, target)
        set_for(lab.source, f"lc_monetary = '{currency}'")
        lab.source.sql(
            """CREATE FUNCTION shown(money) RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1; END';
               CREATE TABLE bill (id int PRIMARY KEY, total money DEFAULT '1000' CHECK (total::numeric = 1000),
                                  shown text GENERATED ALWAYS AS (shown(total)) STORED, sent_as_text point);
               INSERT INTO bill VALUES (1)"""
        )
        blockers = [each for each in lab.api.check().findings if each.level == "blocker"]
        assert len(blockers) == (currency == yen)
        lab.target.sql(*(each.sql for each in blockers))
        lab.start()
        lab.source.sql("INSERT INTO bill VALUES (2)")
        assert lab.api.cutover().warnings == []
        lab.target.sql("INSERT INTO bill VALUES (3)")
        expected = lab.source.rows("SELECT DISTINCT total::numeric, shown FROM bill")
        assert lab.target.rows("SELECT total::numeric, shown FROM bill") == expected * 3
        assert "held back" not in lab.log
