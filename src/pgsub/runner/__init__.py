"""The processes of `pgsub run`, which together are called a runner: a launcher, one apply worker, tablesync workers.

They divide the work as PostgreSQL's own do. A tablesync worker copies a table, catches up through a slot of its own,
and hands the table over to the apply worker (see sync.py). The apply worker streams the main slot. With --follow-ddl it
also makes the source's schema changes on the target (see following/).

Any process may be killed at any line. So whatever must outlast it is stored on the target, in the transaction that does
the work, and a new worker starts from what it reads there.
"""
