"""Starts a subscription from rows that the target has already, with no copy.

Each way must come up with the same three things: a publication and a slot on the source, a position at or after that
slot's, and the tables that hold exactly the commits before that position. Those tables begin as READY.

    reservation.py   makes the publication and the slot before a physical clone exists
    clone.py         starts from such a clone, at the position that branch_point.py finds
    builtin.py       takes over a built-in subscription, at its own position

The fourth way, from a rollback, is move/reverse/next_attempt.py.
"""
