"""The runner that a cutover starts when none is alive. It ends with the cutover's process, however that ends."""

import os
import signal
import sys

from setproctitle import setproctitle

from pgsub.api import Subscriber
from pgsub.runner.process import ChildStop

if __name__ == "__main__":
    parent, name, database = sys.argv[1:]
    stop = ChildStop(int(parent))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    subscriber = Subscriber(os.environ["PGSUB_SOURCE"], os.environ["PGSUB_TARGET"], name, all_databases=bool(database))
    setproctitle(f"pgsub run {name}")
    subscriber._in_this_process().run(stop=stop)
