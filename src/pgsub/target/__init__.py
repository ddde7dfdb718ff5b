"""What pgsub reads and keeps on the target: its tables, and the state of each subscription."""
