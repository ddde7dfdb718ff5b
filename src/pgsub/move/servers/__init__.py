"""--all-databases: one subscription of the same name in each database, under one command.

Nothing is stored for the server as such. Each subscription's definition says that it is a *member* of such a move, and
which databases are left out. So the members are found by looking into each of the target's databases.
"""
