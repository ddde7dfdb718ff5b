"""The steps of a migration around `run`: check, verify, cutover and rollback."""
