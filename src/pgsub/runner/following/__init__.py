"""The apply worker's part in following schema changes. It alone changes the target's schema, in three ways.

    follower     at its place in the stream, whatever decides whether a row can be written
    reconciler   everything else, from pg_dump's archive, once the stream has passed a moment of quiet
    fallback     a table whose change cannot be placed is emptied or dropped, and waits for the reconciler

The fallback is always right, and the follower only spares its copy. A tablesync worker follows no schema change: it is
cancelled, or it fails when the stream's columns are not those that it has copied.

It runs under --follow-ddl, and for as long as a cutover needs it to carry the remaining changes over.

Five words recur in this package.

A *shape* is the definition of one table, type or schema, as model/objects.py has it. The target stores the shape of
each followed object as it was on the source at the applied position. Those are the `known` shapes.

A *description* is what the stream says about a schema change: an object's new shape, or an event such as a drop or a
rewrite. Event triggers on the source insert descriptions into a published table, so each arrives in order among the
rows. Without triggers, descriptions are inferred from Relation messages and from the catalog.

To *place* a change is to make it on the target at the same point between rows at which the source made it.

A *record* notes that an object of the target has come from the source, so that pgsub may drop it (state/objects.py).

A *queued step* is a DDL statement that is stored on the target to run later (state/step_queue.py).
"""
