"""Named points at the durable steps of the workers, where a test can kill or pause the process.

They do nothing unless PGSUB_FAILPOINTS names a folder. A file there, named after a point, arms it: the content `kill`
sends SIGKILL once, and `pause` waits until the file is removed. Either leaves `<name>.hit` behind.
"""

import os
import signal
from enum import StrEnum, auto
from pathlib import Path

from pgsub.core.polling import poll

_FOLDER = os.environ.get("PGSUB_FAILPOINTS")


class Failpoint(StrEnum):
    SUBSCRIPTION_STORED = auto()
    PUBLICATION_CREATED = auto()
    MAIN_SLOT_CREATED = auto()
    SLOT_GIVEN_UP = auto()
    CLONE_CLEARED = auto()
    BUILTIN_DISABLED = auto()
    BUILTIN_ADOPTED = auto()
    DATASYNC_STORED = auto()
    SYNC_SLOT_CREATED = auto()
    CHUNK_WRITTEN = auto()
    CHUNK_COMMITTED = auto()
    REPAIR_WRITTEN = auto()
    REPAIR_COMMITTED = auto()
    FINISHEDCOPY_STORED = auto()
    INDEX_BUILT = auto()
    CATCHUP_WRITTEN = auto()
    CATCHUP_COMMITTED = auto()
    SYNCWAIT = auto()
    POSITION_OFFERED = auto()
    CATCHUP = auto()
    SYNCDONE_STORED = auto()
    SYNC_SLOT_DROPPED = auto()
    READY_STORED = auto()
    APPLY_WRITTEN = auto()
    SHARE_COMMITTED = auto()
    APPLY_COMMITTED = auto()
    APPLY_PAUSED = auto()
    POSITION_FLUSHED = auto()
    SPOOL_WRITTEN = auto()
    SLICE_READ = auto()
    FOREIGN_KEY_ADDED = auto()
    REQUEST_SERVED = auto()
    CUTOVER_PREPARED = auto()
    CUTOVER_FENCED = auto()
    CUTOVER_DRAINED = auto()
    CUTOVER_CLOSED = auto()
    CUTOVER_REVERSED = auto()
    CUTOVER_FINISHING = auto()
    CUTOVER_SWITCHED = auto()
    CUTOVER_DECIDED = auto()
    CUTOVER_FIRST_DONE = auto()
    CUTOVER_DONE = auto()

    def reach(self) -> None:
        if not _FOLDER:
            return
        armed = Path(_FOLDER, self)
        try:
            action = armed.read_text()
            if action == "kill":
                armed.unlink()
        except FileNotFoundError:
            return
        armed.with_suffix(".hit").touch()
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        poll(lambda: action != "pause" or not armed.exists())
