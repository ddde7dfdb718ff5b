"""The first copy of a table: chunks under one snapshot, which survive a crash."""
