"""Runs each case in a process of its own, so that one that fails or times out loses no other."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from benchmarks.gpu.protocol import READY_LINE, ROW_PREFIX
from benchmarks.measuring import Measurements, print_table


class _Case:
    def __init__(self, name: str, command: list[str], log_directory: Path) -> None:
        self.name, self.log_path = name, log_directory / f"{name}.log"
        self.rows: dict[str, Measurements] = {}
        self.is_idle = threading.Event()
        """Set when it waits for its turn, or has ended."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = psutil.Popen(command, **pipes, text=True, errors="replace", bufsize=1)
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def _read_output(self) -> None:
        with self.log_path.open("w", buffering=1) as log_file:
            for line in self._process.stdout:
                log_file.write(line)
                if line.startswith(ROW_PREFIX):
                    self.rows |= (row := json.loads(line.removeprefix(ROW_PREFIX)))
                    print_table([row], sys.stderr)
                elif line.startswith(READY_LINE):
                    self.is_idle.set()
        self.is_idle.set()

    def run_to_end(self, timeout_seconds: float) -> str | None:
        """Give the case its turn. Returns why it is incomplete, if it is."""
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        try:
            exit_code = self._process.wait(max(timeout_seconds, 0))
        except psutil.TimeoutExpired:
            self.kill_processes()
            return "timed out"
        self._reader.join(5)
        return f"failed with exit code {exit_code}, see {self.log_path}" if exit_code else None

    def kill_processes(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self._process.children(recursive=True), self._process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


class Scheduler:
    def __init__(self, log_directory: Path, total_seconds: float) -> None:
        self._log_directory, self._deadline = log_directory, time.monotonic() + total_seconds
        self.rows: dict[str, Measurements] = {}
        self.problems: dict[str, str] = {}
        log_directory.mkdir(parents=True, exist_ok=True)

    @property
    def remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    def run_stage(self, commands: dict[str, list[str]], timeout_seconds: float) -> None:
        """Cases of one stage start and compile at the same time, and are then timed one after another."""
        if self.remaining_seconds <= 0:
            self.problems |= dict.fromkeys(commands, "not started, since --minutes had passed")
            return
        warm_up_deadline = time.monotonic() + min(timeout_seconds, self.remaining_seconds)
        cases = [_Case(name, command, self._log_directory) for name, command in commands.items()]
        try:
            for case in cases:
                if not case.is_idle.wait(max(warm_up_deadline - time.monotonic(), 0)):
                    case.kill_processes()
                    self.problems[case.name] = "timed out while warming up"
            for case in cases:
                if case.name not in self.problems and (
                    problem := case.run_to_end(min(timeout_seconds, self.remaining_seconds))
                ):
                    self.problems[case.name] = problem
                self.rows |= case.rows
        finally:
            for case in cases:
                case.kill_processes()
