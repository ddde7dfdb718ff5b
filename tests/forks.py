"""Starts pgsub's commands by forking an interpreter that has imported them, which takes most of a command's time.

Each is a real process that runs `main` with its own arguments, variables and files. The fork server's child stays
behind as its parent, to report its pid and then its exit code.
"""

import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module

NUMBER_BYTES = 12


class Forked:
    """The part of Popen that tests use."""

    def __init__(self, args, reports):
        self.args, self._reports = args, reports
        self.returncode = None
        self.pid = int(reports.recv(NUMBER_BYTES))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._reports], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = int(self._reports.recv(NUMBER_BYTES))
            self._reports.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServer:
    def __enter__(self):
        self._sending = threading.Lock()
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen([sys.executable, __file__], stdin=theirs, start_new_session=True)
        return self

    def __exit__(self, *_):
        self._requests.close()
        self._process.wait()

    def spawn(self, args, environment, stdout, stderr):
        ours, theirs = socket.socketpair()
        with theirs, self._sending:
            socket.send_fds(self._requests, [b"."], [theirs.fileno(), stdout.fileno(), stderr.fileno()])
        ours.sendall(json.dumps([list(map(os.fspath, args)), environment]).encode() + b"\n")
        return Forked(args, ours)


def serve():
    for module in ("cli.app", "cli.commands", "cli.migration", "cli.queries", "cli.running", "runner.launcher"):
        import_module(f"pgsub.{module}")
    import_module("setproctitle").getproctitle()  # it finds the room for titles through the variables as they are now
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while files := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            try:
                supervise(*files)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        for number in files:
            os.close(number)


def supervise(channel, stdout, stderr):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for old, new in ((os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (stderr, 2)):
        os.dup2(old, new)
        os.close(old)
    reports = socket.socket(fileno=channel)
    with reports.makefile() as request:
        args, environment = json.loads(request.readline())
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(OSError):
            reports.sendall(b"%*d" % (NUMBER_BYTES, code))
        return
    os.setsid()  # before the pid is known, since tests signal its group
    reports.sendall(b"%*d" % (NUMBER_BYTES, os.getpid()))
    reports.close()
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["pgsub", *args]
    import_module("pgsub.core.failpoints")._FOLDER = environment.get("PGSUB_FAILPOINTS")  # which it reads when imported
    import_module("pgsub.cli").main()


if __name__ == "__main__":
    serve()
