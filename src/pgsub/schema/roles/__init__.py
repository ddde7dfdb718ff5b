"""Brings the source's roles to the target, for --roles and --all-databases: read, diff (pure), run.

A role that pgsub has created follows the source's. One that the target had already is *kept*: nothing of it changes but
its membership in the former kind, and a difference is reported.

A password's hash goes from one catalog into one statement. It is in no stored state, no message and no repr.
"""

from pgsub.schema.roles.bringing import bring, differences, digest, followed, foresee, rehearse, seed, seed_clone

__all__ = ["bring", "differences", "digest", "followed", "foresee", "rehearse", "seed", "seed_clone"]
