"""Selection, the diffs and the order of steps, on plain values."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from pgsub.schema.archive import privileges, selection, skipping
from pgsub.schema.archive.catalog import Facts
from pgsub.schema.archive.diff import Action, Diff, Knowledge
from pgsub.schema.archive.privileges import OWNER, PUBLIC, Acl, Grant
from pgsub.schema.archive.selection import Scope
from pgsub.schema.archive.steps import Builder, Rights
from pgsub.schema.archive.toc import Archive, TocEntry
from pgsub.state.objects import Record


def entry(number, kind, name, *needs, body="", table=0):
    label = f'"s"."{name}"'
    create, drop = f"CREATE {kind} {label}{body};", f"DROP {kind} {label};"
    return TocEntry(number, kind, "s", name, create, drop, needs=needs, address=(1, number), table=table)


TYPE = entry(1, "TYPE", "mood")
TABLE = entry(2, "TABLE", "t", 1, table=2)
VIEW = entry(3, "VIEW", "v", 2, body=" AS old")
ABOVE = entry(4, "VIEW", "above", 3)
INDEX = entry(5, "INDEX", "i", 2, body=" ON t (a)", table=2)
ALL = [TYPE, TABLE, VIEW, ABOVE, INDEX]


def changes(source, target, recorded=ALL, **known):
    records = {each.key: Record(each.key, *each.address, each.digest) for each in recorded}
    return Diff(Archive(source), Archive(target), source, Knowledge(records, **known)).changes()


def actions(*args, **known):
    return [(change.action.name, change.entry.name) for change in changes(*args, **known)]


def other(entry):
    return replace(entry, create=entry.create.replace(";", " new;"))


def test_what_differs_is_dropped_with_its_dependents_and_created_again():
    assert actions(ALL, ALL) == []
    assert actions([TYPE, TABLE, other(VIEW), ABOVE, INDEX], ALL) == [
        ("DROP", "above"),
        ("DROP", "v"),
        ("CREATE", "v"),
        ("CREATE", "above"),
    ]
    assert actions([TYPE, TABLE, other(VIEW), ABOVE, INDEX], ALL, reprinted={VIEW.key}) == []


def test_nothing_that_only_the_target_has_is_dropped():
    ours = [TYPE, TABLE, VIEW, INDEX]
    assert actions([TYPE, TABLE, other(VIEW), INDEX], ALL, ours) == [("REPLACE", "v"), ("LEAVE", "above")]
    assert actions([TYPE, TABLE, INDEX], ALL, ours) == [("REFUSE", "v"), ("LEAVE", "above")]
    assert actions([TYPE, TABLE, other(VIEW), ABOVE, INDEX], ALL, [TABLE]) == [("REFUSE", "v")]


def test_a_table_with_rows_is_never_dropped_for_another_objects_sake():
    assert actions([other(TYPE), *ALL[1:]], ALL) == [("REFUSE", "mood")]
    assert {action for action, _ in actions([], ALL)} == {"DROP", "REFUSE", "LEAVE"}
    assert [name for action, name in actions([], ALL) if action == "DROP"] == ["above", "v"]


def test_a_rename_is_told_by_the_oid_or_by_an_indexs_definition():
    renamed = [entry(1, "TYPE", "feeling"), TABLE, VIEW, ABOVE, entry(9, "INDEX", "j", 2, body=" ON t (a)", table=2)]
    builder = Builder(Archive(renamed), Scope({2}), Facts(), Rights(), converging=True)
    assert [step.sql for step in builder.build(changes(renamed, ALL))] == [
        'ALTER TYPE "s"."mood" RENAME TO "feeling";',
        'ALTER INDEX "s"."i" RENAME TO "j";',
    ]


@given(st.lists(st.tuples(st.sets(st.integers(0, 7), max_size=2), st.sampled_from("=~+-")), max_size=8))
def test_any_order_of_changes_can_run_and_ends_equal(graph):
    """Each entry is equal, differs, or is only on one side. It may need earlier ones that are on its side too."""
    source, target = [], []
    for number, (needs, how) in enumerate(graph):
        for side, lacking in ((source, "-"), (target, "+")):
            if how != lacking:
                present = sorted(needs & {each.id for each in side})
                shared = [n for n in present if how != "=" or graph[n][1] in "=~"]
                side.append(entry(number, "VIEW", f"v{number}", *shared, body=" new" * (how == "~" and side is source)))
    state = {each.id: each for each in target}
    for change in changes(source, target, target):
        if change.action is Action.DROP:
            del state[change.entry.id]
            assert not any(change.entry.id in each.needs for each in state.values())
        else:
            assert change.action is Action.CREATE and change.entry.id not in state
            assert state.keys() >= set(change.entry.needs)
            state[change.entry.id] = change.entry
    assert {each.create for each in state.values()} == {each.create for each in source}


def test_a_left_out_restrictive_policy_takes_the_permissive_ones_along():
    secret = entry(6, "TABLE", "secret", table=6)
    policies = [
        entry(7, "POLICY", "open", 2, table=2),
        entry(8, "POLICY", "shut", 2, 6, body=" AS RESTRICTIVE x", table=2),
    ]
    archive = Archive([*ALL, secret, *policies])
    assert selection.select(archive, Scope({2}), {secret.address}, ()) == ALL
    assert selection.select(archive, Scope({2}, schemas=set()), (), ()) == [TYPE, TABLE, INDEX, secret, *policies]


def test_patterns_name_an_object_by_its_schema_or_its_table():
    names = ["sales", "order", "Audit"]
    assert all(skipping.matches(each, names) for each in ('"Audit"', 'order."A"*', "sales.?udit", "sales.order.*"))
    assert not any(skipping.matches(each, names) for each in ("Audit", "order", 'public."Audit"', "order.sales.*"))


def test_an_undo_is_not_misled_by_a_name():
    comment = TocEntry(1, "COMMENT", "s", "x", """COMMENT ON TABLE "s"." IS " IS ' IS ';""")
    assert comment.undo == 'COMMENT ON TABLE "s"." IS " IS NULL;'


def test_privileges_are_revoked_whole_and_granted_in_the_grantors_order():
    acl = Acl("TABLE", "t", "boss", frozenset(), frozenset())
    chain = {Grant("a", "SELECT", False, "z"), Grant("z", "SELECT", True, "m"), Grant("m", "SELECT", True)}
    assert privileges.diff(acl, frozenset(), frozenset(chain))[1].count(";") == 7
    order = [word for word in privileges.diff(acl, frozenset(), frozenset(chain))[1].split() if word.startswith('"')]
    assert [word.strip('";') for word in order] == ["m", "m", "z", "z", "a"]
    present = frozenset({Grant(OWNER, "SELECT"), Grant(PUBLIC, "SELECT"), Grant(PUBLIC, "UPDATE", column="c")})
    assert privileges.diff(acl, present, present - {Grant(PUBLIC, "SELECT")}) == (
        "REVOKE ALL ON TABLE t FROM PUBLIC CASCADE;",
        'GRANT UPDATE ("c") ON TABLE t TO PUBLIC;',
    )
