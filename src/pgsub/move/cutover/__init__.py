"""A cutover stops writes on the source, lets the target catch up, and makes the target ready for the application.

Two servers must agree on which of them takes writes, and no transaction spans both. The rule that keeps this right is
that both are fenced during the pause, and that the source is fenced for good before the target says `done`. So at no
time do both acknowledge writes, wherever a pooler or a DNS change sends a client.

A fence is a set of triggers that refuse writes. The source's is at first a lease: it holds until a deadline on the
source's own clock, and then lets writes through again without anyone's help. The target stores how far the cutover has
come, as a phase. phases.py has the table of phases.

While the application still writes:

1. Prepare. Schema changes are carried over and both schemas are compared. The fences' triggers are installed, and let
   every write pass. Whatever the stream does not carry, such as large objects and sequences, is copied a first time.

During the pause, which is given up after --max-pause:

2. Fence. The target stores the pause's record, and is fenced. The source's lease begins, and the cutover waits for the
   transactions that were already writing.
3. Drain. The apply worker applies the source's last commits.
4. Close. The apply worker stops for good.
5. With --reverse, the slot of the reverse subscription is created on the target. Any earlier, it would send the
   forward stream's rows back.
6. Finish. One transaction on the target lifts its fence, brings over what has changed since step 1, creates the objects
   that were held back, and stores the phase `done`. It stays open. The source's schema must still be the one that
   step 1 compared, or the cutover starts over.
7. Decide. One commit on the source makes its fence permanent, provided that the lease has not run out. A database that
   moves whole also becomes read-only, and its sessions are ended.
8. Commit. The target commits the transaction of step 6, and the application may move.

Afterwards the forward slot and the target's triggers are dropped, and the held-back foreign keys are validated.

A pooler's pools are paused before the lease, pointed at the target before step 7, and resumed after step 8.

If the command fails, is killed or stands still, recovery.py ends the pause: in the command itself, in its watchdog, in
a runner, or in the next command.

- Before step 7, it undoes the cutover, and the stream goes on. With no process left, the lease still runs out.
- After step 7, it repeats step 6 and commits. If that fails and no database is done, it undoes the cutover after all.

Several databases go through each step together. They cannot commit as one, so the first commit of step 8 binds them
all: every source is fenced for good by then, and once any database is done, nothing undoes the others.

A rollback of a finished cutover is the cutover of the reverse subscription, and runs this same code.

coordinator.py takes the databases through the steps, and database.py has each step for one database.
"""
