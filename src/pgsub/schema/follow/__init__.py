"""The part of a schema change that must come at its place in the stream, as it decides whether a row can be written.

That is names, columns, enum labels, composite attributes, the replica identity's index, and the removal of whatever
would reject a row. The archive brings everything else afterwards, and brings back what was dropped as in the way.

This package works on shapes. A shape is the definition of one table, type or schema, as JSON (source/shapes.py). `old`
and `new` are the source's shapes before and after a change, and `there` is the shape of the target's object of the same
name. workers/following/ decides when these changes are made.
"""
