"""How a command-line process ends: the message and the exit code for each kind of failure."""

import contextlib
import errno
import os
import re
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from pipelines.runtime.redaction import RedactingStream, register_uris
from yolo_core.errors import RunError, UserError

_DISK_FULL_MESSAGES = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "database or disk is full")


@contextlib.contextmanager
def exit_on_failure() -> Iterator[None]:
    """Exit with a message if the block fails or is interrupted. Only a bug keeps its traceback.

    This permanently replaces the SIGTERM handler and stderr, so only a program's `main` may call it.
    """
    register_uris(_find_uri_arguments())
    sys.stderr = RedactingStream(sys.stderr)
    received_signals = _interrupt_on_sigterm()
    try:
        yield
    except KeyboardInterrupt:
        _exit_with_message("interrupted", exit_code=130)
    except Exception as error:
        if received_signals:  # an import or a library has converted the KeyboardInterrupt
            _exit_with_message("interrupted", exit_code=130)
        if isinstance(error, UserError):
            _exit_with_message(f"error: {error}", exit_code=2)
        if message := format_failure(error):
            _exit_with_message(f"failed: {message}", exit_code=1)
        raise


def format_failure(error: Exception) -> str | None:
    """Return the message for a failure of the job or of the system, or None if `error` is a bug."""
    if isinstance(error, RunError):
        return str(error)
    error = getattr(error, "cause", None) or error  # a RayTaskError's message contains a traceback
    # SQLite, safetensors and MLflow report a full disk with their own exception types.
    if reason := next((message for message in _DISK_FULL_MESSAGES if message in str(error)), None):
        return f"{_format_file_prefix(error)}{reason}; free some space, then run the command again"
    if isinstance(error, OSError):
        reason = error.strerror or str(error) or type(error).__name__
        return _format_file_prefix(error) + " ".join(reason.split())
    return None


def _format_file_prefix(error: Exception) -> str:
    file_name = getattr(error, "filename", None)
    return f"{file_name}: " if file_name else ""


def _find_uri_arguments() -> list[str]:
    values = [argument.partition("=")[2] if argument.startswith("-") else argument for argument in sys.argv]
    return [value for value in values if re.match(r"[\w+]+://", value)]


def _interrupt_on_sigterm() -> list[int]:
    """Make SIGTERM, which `ray job stop` and Slurm send, act as Ctrl-C. Return the list that records each one."""
    received_signals = []

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> NoReturn:
        received_signals.append(signal_number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, raise_interrupt)
    return received_signals


def _exit_with_message(message: str, exit_code: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(exit_code)
