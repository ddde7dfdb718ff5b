"""The one model of a table, a type, a schema and a sequence, and of the changes between two states of one.

    describe.sql ──▶ objects.py ──▶ changes.py ──▶ `status` and `verify` print a change, and the follower runs it

The same query describes the source's objects, the target's, and those that an event trigger reports. So a new attribute
of a column touches the query, the class and `changes`. Only reading.py does any I/O.
"""
