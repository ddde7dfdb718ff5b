"""Follows schema changes: from two descriptions of an object to the DDL between them."""
