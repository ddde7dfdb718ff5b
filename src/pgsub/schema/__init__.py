"""All that knows about schemas, apart from the model of a table (model/).

archive/   from both sides' dumps to the steps that make the target the same
follow/    runs the changes that have a place in the stream
roles/     the server's roles
gate.py    closes a table before the rows that the source has hidden from a role
"""
