"""The model's changes, and what can be proven without event triggers. None of this needs a server."""

from dataclasses import replace

import pytest

from pgsub.model import inference, type_changes, wire
from pgsub.model.changes import Circumstances, affects_rows, changes, kept_columns
from pgsub.model.objects import Column, Constraint, Member, SentColumns, Settings, Table, Type
from pgsub.model.statements import Kind

INT, TEXT = 23, 25


def column(number, name, type_oid=INT, **more):
    kind = {INT: "integer", TEXT: "text"}[type_oid]
    return Column(attnum=number, name=name, label=name, type=kind, type_oid=type_oid, base_oid=type_oid, **more)


def table(*columns, **more):
    return Table(oid=1, schema="s", name="t", label="s.t", columns=columns, **more)


def enum(*labels):
    members = tuple(Member(id=number, name=label) for number, label in enumerate(labels))
    return Type(oid=2, schema="s", name="e", label="e", kind="enum", members=members)


def check(name, **more):
    return Constraint(oid=7, name=name, label=name, definition="CHECK (a)", **more)


def statements(old, new, on_target=None, **given):
    return [change.sql for change in changes(old, new, on_target or old, Circumstances(**given))]


A, B = column(1, "a"), column(2, "b")


def test_older_rows_get_the_value_that_they_have_on_the_source():
    new = table(A, column(2, "b", missing="'1'", default="2"))
    assert statements(table(A), new) == [
        "ALTER TABLE s.t ADD COLUMN IF NOT EXISTS b integer DEFAULT '1'",
        "ALTER TABLE s.t ALTER COLUMN b SET DEFAULT 2",
    ]
    assert statements(table(A), new, on_target=new) == []
    assert [change.kind for change in changes(table(A), new, table(A, B))] == [Kind.ADDED_OTHERWISE]


def test_what_no_row_depends_on_is_left_to_the_archive():
    stricter = table(column(1, "a", not_null=True, default="5"), constraints=[check("k")])
    assert not affects_rows(table(A), stricter)
    assert statements(stricter, table(A)) == [
        "ALTER TABLE s.t DROP CONSTRAINT IF EXISTS k",
        "ALTER TABLE s.t ALTER COLUMN a DROP NOT NULL",
    ]


def test_a_users_table_keeps_a_dropped_column_while_rows_can_do_without_it():
    assert statements(table(A, B), table(A), keeps_columns=True) == []
    assert kept_columns(table(A, B), table(A), table(A, B), Circumstances(keeps_columns=True)) == ["b"]
    required = table(A, column(2, "b", not_null=True))
    assert statements(required, table(A), keeps_columns=True) == ["ALTER TABLE ONLY s.t DROP COLUMN IF EXISTS b"]


def test_a_new_label_may_take_the_name_that_another_gives_up():
    old, new = enum("x"), enum("y", "x")
    between = type_changes.with_new_labels(old, new)
    added = [change.sql for change in type_changes.add_labels(old, new, old)]
    assert added == ["ALTER TYPE e ADD VALUE IF NOT EXISTS 'pgsub_label_1'"]
    renames = [each.split("'")[1::2] for each in "; ".join(statements(between, new)).split(";")]
    labels = between.names
    for was, now in renames:
        assert now not in labels
        labels[labels.index(was)] = now
    assert labels == ["y", "x"]


@pytest.mark.parametrize(
    ("current", "is_proven"),
    [
        (table(A, B, column(3, "c")), True),
        (table(column(1, "b"), column(2, "a")), True),
        (table(A, dropped=[2]), True),
        (table(A, column(3, "b", TEXT), dropped=[2]), True),
        (table(A, column(3, "c"), dropped=[2]), False),  # it may have been called b
        (table(column(1, "b"), dropped=[2]), False),
        (table(A, B, column(4, "c"), dropped=[3]), False),  # the third may have been called c
    ],
)
def test_a_change_is_placed_only_if_no_other_history_looks_the_same(current, is_proven):
    assert (inference.doubt(table(A, B), current, None) is None) == is_proven


def test_a_message_fits_by_order_and_type():
    sent = SentColumns(oid=1, columns=(("a", INT, -1), ("b", INT, -1)))
    assert inference.fits(table(A, B, column(3, "c")), sent)
    assert not inference.fits(table(A, B, column(3, "c")), sent, required=[3])
    assert not inference.fits(table(column(1, "b"), column(2, "a")), sent)
    assert not inference.fits(table(A, column(2, "b", TEXT)), sent)


def test_a_partition_changes_as_its_parent_does_under_numbers_of_its_own():
    partition = table(column(2, "b"), column(4, "a"), dropped=[1, 3])
    parent = table(column(1, "z"), column(4, "d"), dropped=[2, 3])
    found = inference.of_partition(partition, table(A, B), parent)
    assert [(each.attnum, each.name) for each in found.columns] == [(4, "z"), (6, "d")]
    assert found.dropped == (1, 2, 3, 5)


def test_settings_are_altered_and_what_only_the_target_has_is_kept():
    checks = [check(name, is_local=True) for name in ("former", "users")]
    on_target = table(A, column(2, "own"), constraints=checks, settings=Settings(options={"fillfactor": "50"}))
    new = table(replace(A, default="1"), settings=Settings())
    found = changes(new, new, on_target, Circumstances(former_checks=["former"]))
    assert [change.sql for change in found if change.sql] == [
        "ALTER TABLE s.t DROP CONSTRAINT IF EXISTS former",
        "ALTER TABLE ONLY s.t ALTER COLUMN a SET DEFAULT 1",
        "ALTER TABLE s.t RESET (fillfactor)",
    ]
    assert [change.problem for change in found if change.kind is Kind.ONLY_ON_TARGET] == ["check users", "column own"]


def test_a_description_is_stored_whole():
    described = table(A, column(2, "b", default="2", missing="'1'"), constraints=(check("k"),), dropped=(3,))
    assert wire.load(wire.dump(described)) == described
