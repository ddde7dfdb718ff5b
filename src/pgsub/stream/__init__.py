"""Reads one slot's changes in the order of their commits, through a walsender or as slices of a backlog."""
