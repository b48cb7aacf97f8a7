"""A process that kills what a server started, once that server has gone in any way, SIGKILL included.

Ray's processes end when their parents do, except that one that is still starting waits minutes for them.
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

OWNER = "KVPLUG_SERVER_RUN"


@contextmanager
def reaped() -> Iterator[None]:
    """Kill every process that is started within the block, and their descendants, when it or this process ends."""
    run = secrets.token_hex(16)
    # Its own session keeps a terminal's Ctrl-C from it. With -P, this file's folder cannot shadow a module.
    command = [sys.executable, "-P", __file__, run]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        # Processes are known by what they inherit, since an orphan is no longer a descendant.
        os.environ.update({OWNER: run, "SPT_NOENV": "1"})  # setproctitle would otherwise overwrite the environment
        try:
            yield
        finally:
            del os.environ[OWNER]


def _kill_all(run: str) -> bool:
    """Kill the processes of a run, and tell whether there were any."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(OWNER) == run:
                process.kill()
                found = True
    return found


if __name__ == "__main__":
    sys.stdin.read()  # the pipe closes with the server
    while _kill_all(sys.argv[1]):  # one may have started another meanwhile
        pass
