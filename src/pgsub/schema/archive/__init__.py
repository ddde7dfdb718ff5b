"""Makes the target what a dump and restore of the source would give, and names whatever keeps it from that.

pg_dump's archive creates and judges every object. The model of a table (model/) alters the few that hold rows or cannot
be dropped. Both feed one pipeline:

    read (dumper, loading, catalog, alterations, privileges) -> select -> diff -> steps -> run

Selection, diffs and steps are pure. `check` runs the steps and rolls them back, `verify` prints them, and `run` and
`cutover` commit them. So advice and action are the same SQL.

These words recur in this package.

An *entry* is one object in the table of contents of pg_dump's archive (toc.py). Its *address* is its catalog and OID on
one server. Its *key* is a hash of its kind and name, and so is the same on both servers. Its *digest* is a hash of its
SQL. Its *identity* is its name as pg_identify_object gives it.

A *record* notes on the target that an object has come from the source (state/objects.py). Such an object is called
*ours*, and pgsub may change or drop it.

A *step* is the SQL that removes one difference (steps.py). A step that cannot run yet is stored on the target as a
*queued step* (state/step_queue.py).

Under --map-schema, the source's archive is first given the new names by a scratch database (renaming.py).

To *converge* is to remove every difference between the schemas, as a cutover and --follow-ddl do. A new subscription
only creates what the target lacks.
"""
