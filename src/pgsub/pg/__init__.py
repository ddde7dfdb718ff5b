"""How to talk to PostgreSQL: sessions, versions, its programs and its replication protocol."""
