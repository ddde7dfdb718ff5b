"""Runs the part of a schema change that decides whether a row can be written, and so has a place in the stream.

That is names, columns, enum labels, composite attributes, the replica identity's index, and the removal of whatever
would reject a row. The archive brings everything else afterwards, and brings back what was dropped as in the way.

model/changes.py gives the statements, and runner/following/ decides when they run.
"""
