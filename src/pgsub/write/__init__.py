"""The connection that writes rows to the target's tables, and the rules under which it may."""
