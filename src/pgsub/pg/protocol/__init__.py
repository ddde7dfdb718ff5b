"""Walsender and pgoutput messages, and the loops over them: bytes in, values out."""
