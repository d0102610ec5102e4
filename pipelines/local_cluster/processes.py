"""Identifying and terminating processes that outlive the command that started them."""

import contextlib
import time
from collections.abc import Iterable
from typing import NamedTuple

import psutil

_EXIT_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.1
_START_TIME_TOLERANCE_SECONDS = 2  # psutil derives the start time from the system clock, which may be adjusted


class ProcessId(NamedTuple):
    """Identifies a process even after the system has reused its pid."""

    pid: int
    start_time: float

    @classmethod
    def from_process(cls, process: psutil.Process) -> "ProcessId":
        return cls(process.pid, process.create_time())

    def find_process(self) -> psutil.Process | None:
        """Return the process, or None if it has exited."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same_process = abs(process.create_time() - self.start_time) < _START_TIME_TOLERANCE_SECONDS
            if is_same_process and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def find_process_tree(process_ids: Iterable[ProcessId]) -> list[ProcessId]:
    """Return those of `process_ids` that are running, followed by all their descendants."""
    roots = _find_running_processes(process_ids)
    tree = list(map(ProcessId.from_process, roots))
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            tree += map(ProcessId.from_process, root.children(recursive=True))
    return list(dict.fromkeys(tree))


def terminate_process_tree(process_ids: Iterable[ProcessId]) -> None:
    """Send SIGTERM to the processes and their descendants, then SIGKILL to those that remain after a timeout."""
    tree = list(process_ids)
    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        tree = find_process_tree(tree)
        for process in _find_running_processes(tree):
            with contextlib.suppress(psutil.NoSuchProcess):
                send_signal(process)
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while _find_running_processes(tree) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)


def _find_running_processes(process_ids: Iterable[ProcessId]) -> list[psutil.Process]:
    return [process for process_id in process_ids if (process := process_id.find_process())]
