"""A cutover stops writes on the source, lets the target catch up, and makes the target ready for the application.

Two servers must agree on which of them takes writes, and no transaction spans both. The rule that keeps this right is
that the source is fenced for good before the target says `done`. So at no time do both count as the live database.

The fence is a set of triggers on the source that refuse writes. At first it is a lease: it holds until a deadline on
the source's own clock, and then lets writes through again without anyone's help. The target stores how far the cutover
has come, as a phase. phases.py has the table of phases.

While the application still writes:

1. Prepare. Schema changes are carried over and both schemas are compared. The fence's triggers are installed, and let
   every write pass. Whatever the stream does not carry, such as large objects and sequences, is copied a first time.

During the pause, which is given up after --max-pause, unless one of several databases is done already:

2. Fence. The lease begins, and the cutover waits for the transactions that were already writing.
3. Drain. The apply worker applies the source's last commits.
4. Close. The apply worker stops for good.
5. With --reverse, the slot of the reverse subscription is created on the target. Any earlier, it would send the
   forward stream's rows back.
6. Finish. One transaction on the target brings over what has changed since step 1, creates the objects that were held
   back, and stores the phase `done`. It stays open. The source's schema must still be the one that step 1 compared,
   or the cutover starts over.
7. Decide. One commit on the source makes the fence permanent, provided that the lease has not run out.
8. Commit. The target commits the transaction of step 6, and the application may move.

Afterwards the forward slot is dropped, and the foreign keys that were held back are validated.

An error before step 8 undoes the cutover, and the stream goes on. If the process is killed instead:

- Before step 7, the lease runs out and the source takes writes again. The next cutover or rollback clears up.
- Between steps 7 and 8, the source stays fenced and the target is unfinished. Unless a pooler's watchdog undoes that,
  the application waits for a person. The next cutover repeats the steps behind the fence, and a rollback lifts it.
- During step 8, with some databases committed, it waits too, and its pools stay paused. Only a cutover can finish that.
- After step 8, the cutover is done, and running it again only tidies up.

A rollback of a finished cutover is the cutover of the reverse subscription, and runs this same code.

Several databases go through each step together. They cannot commit as one, so the first commit of step 8 binds them
all: every source is fenced for good by then, and once any database is done, no command undoes the others.

A pooler's pools are paused before step 2, pointed at the target before step 7, and resumed after step 8.

coordinator.py takes the databases through the steps, and database.py has each step for one database.
"""
