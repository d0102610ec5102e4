"""A process that kills what remains of an embedded Ray when its driver ends, even by SIGKILL.

The kernel kills only the driver's own children. The raylet's agents would keep retrying their connection to the GCS.
This file also runs as a script, so it imports nothing from the project.
"""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator

import psutil

_MARKER_VARIABLE = "YOLO_RAY_REAPER_ID"


@contextlib.contextmanager
def run_reaper() -> Iterator[dict[str, str]]:
    """Yield environment variables. Each process that has them is killed when the block or this process ends."""
    reaper_id = secrets.token_hex(16)
    command = [sys.executable, "-P", __file__, reaper_id]
    # In its own session, the reaper survives a signal to the driver's process group.
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield {_MARKER_VARIABLE: reaper_id, "SPT_NOENV": "1"}  # otherwise setproctitle overwrites /proc/PID/environ
    finally:
        reaper.communicate(b"\n")  # closing the pipe is not enough if a forked child has a copy of it


def _kill_marked_processes(reaper_id: str) -> int:
    killed_count = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(_MARKER_VARIABLE) == reaper_id:
                process.kill()
                killed_count += 1
    return killed_count


if __name__ == "__main__":
    os.read(sys.stdin.fileno(), 1)
    while _kill_marked_processes(sys.argv[1]):  # a process may have started another during the scan
        pass
