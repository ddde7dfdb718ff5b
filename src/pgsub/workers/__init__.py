"""The processes: a launcher, one apply worker, and tablesync workers."""
