"""What pgsub reads and makes on the source: its catalog, publications, slots and the stream."""
