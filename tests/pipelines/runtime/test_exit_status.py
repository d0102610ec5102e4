import errno
import os
import sqlite3
import subprocess
import sys

import pytest

from pipelines.runtime.exit_status import format_failure
from tests.support.servers import build_environment

PROGRAM = """
import os, signal, sys
from pipelines.runtime.exit_status import exit_on_failure
with exit_on_failure():
    exec(sys.argv[1])
"""
CONVERT_INTERRUPT = """
try:
    signal.raise_signal(signal.SIGTERM)
except KeyboardInterrupt:
    raise ImportError
"""


def run_program(code, *arguments):
    command = [sys.executable, "-c", PROGRAM, code, *arguments]
    process = subprocess.run(command, env=build_environment(), capture_output=True, text=True)
    return process.returncode, process.stderr


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/a"), "/a: No space left on device; free some space"),
        (sqlite3.OperationalError("database or disk is full\n[SQL: INSERT]"), "database or disk is full; free"),
        (OSError("AWS Error\nACCESS_DENIED"), "AWS Error ACCESS_DENIED"),
    ],
)
def test_format_failure_returns_one_line(error, expected):
    (line,) = format_failure(error).splitlines()
    assert line.startswith(expected)


def test_os_error_exits_with_one_line():
    assert run_program("os.mkdir('/dev/null/a')") == (1, "failed: /dev/null/a: Not a directory\n")


def test_sigterm_that_a_library_converts_exits_130():
    assert run_program(CONVERT_INTERRUPT) == (130, "interrupted\n")


def test_traceback_of_a_bug_has_no_credentials():
    exit_code, stderr = run_program("raise ValueError(sys.argv[2])", "--tracking-uri=http://user:a hunter2@host")
    assert exit_code == 1
    assert stderr.startswith("Traceback")
    assert stderr.endswith("ValueError: --tracking-uri=http://***@host\n")
