"""Exclusive locks on disk or S3 that are freed when their owner is killed.

On disk, the operating system releases the lock. On S3, the lock is a lease: an object that its owner keeps rewriting.
Each write is conditional on the object's ETag, so only one process can create it or take over an expired one.
"""

import _thread
import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import filelock

from pipelines.storage import filesystem
from yolo_core.errors import RunError, UserError

LEASE_SECONDS = 20.0
"""A lease that was not renewed for this long has expired."""
_RENEWALS_PER_LEASE = 10
_POLL_INTERVAL_SECONDS = 0.1
_CONFLICT_ERROR_CODES = ("404", "NoSuchKey", "ConditionalRequestConflict", "PreconditionFailed")


class LockHeldError(UserError):
    """A live process holds the lock."""


@contextlib.contextmanager
def hold_lock(
    uri: str, description: str, timeout_seconds: float = 600, on_wait: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """Hold the lock file at `uri`, which guards `description`. The lock also excludes threads, and is not reentrant.

    Raises `LockHeldError` if a live owner keeps it for `timeout_seconds`. `on_wait` is called once if it is not free.
    """
    lock = _S3Lease(uri) if filesystem.is_remote(uri) else _DiskLock(uri)
    deadline = time.monotonic() + timeout_seconds
    is_waiting = False
    while not lock.try_acquire():
        if lock.is_owner_alive and time.monotonic() >= deadline:
            raise LockHeldError(f"{description} is in use by another process; wait for it to end, or stop it")
        if not is_waiting:
            is_waiting = True
            on_wait()
        time.sleep(lock.poll_interval_seconds)
    try:
        yield
    finally:
        lock.release()
        if lock.is_lost:
            raise RunError(f"another process took over {description} while this one was suspended or offline")


class _DiskLock:
    is_owner_alive = True
    is_lost = False
    poll_interval_seconds = _POLL_INTERVAL_SECONDS

    def __init__(self, path: str) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(path)

    def try_acquire(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        return True

    def release(self) -> None:
        self._lock.release()


class _S3Lease:
    """Uses boto3, because pyarrow has no conditional writes. Ages come from the server's clock alone."""

    def __init__(self, uri: str) -> None:
        import boto3

        self._uri = uri
        self._client = boto3.Session().client("s3")
        bucket_name, _, key = uri.removeprefix("s3://").partition("/")
        self._location = {"Bucket": bucket_name, "Key": key}
        self._owner_id = uuid.uuid4().hex
        self._observed_etags: set[str] = set()
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)
        self._is_held_by_main_thread = threading.current_thread() is threading.main_thread()
        self.poll_interval_seconds = LEASE_SECONDS / _RENEWALS_PER_LEASE / 4
        self.is_lost = False

    @property
    def is_owner_alive(self) -> bool:
        """Whether the lease was renewed while this process waited."""
        return len(self._observed_etags) > 1

    def try_acquire(self) -> bool:
        lease = self._read_lease()
        if lease and not self._is_own(lease) and not _has_expired(lease):
            self._observed_etags.add(lease["ETag"])
            return False
        if not self._replace_lease(lease):
            return False
        self._renewal_thread.start()
        return True

    def release(self) -> None:
        self._released.set()
        self._renewal_thread.join()
        with contextlib.suppress(OSError):  # the lease expires anyway
            if (lease := self._read_lease()) and self._is_own(lease):
                self._send_request("delete_object", IfMatch=lease["ETag"])

    def _renew_until_released(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with contextlib.suppress(OSError):  # during an outage, no other process can take over either
                lease = self._read_lease()
                if lease and self._is_own(lease):
                    self._replace_lease(lease)
                    continue
                self.is_lost = True
                if self._is_held_by_main_thread and not self._released.is_set():
                    _thread.interrupt_main()  # stop the owner, as Ctrl-C does, before it writes more
                return

    def _is_own(self, lease: dict[str, Any]) -> bool:
        """The ETag cannot tell: a write can succeed although its response is lost."""
        return bool(lease["Metadata"].get("owner") == self._owner_id)

    def _read_lease(self) -> dict[str, Any] | None:
        return self._send_request("head_object")

    def _replace_lease(self, lease: dict[str, Any] | None) -> bool:
        """Write this process's lease, unless the object has changed since it was read as `lease`."""
        condition = {"IfMatch": lease["ETag"]} if lease else {"IfNoneMatch": "*"}
        unique_body = uuid.uuid4().bytes  # gives a new ETag
        return bool(self._send_request("put_object", Body=unique_body, Metadata={"owner": self._owner_id}, **condition))

    def _send_request(self, operation: str, **parameters: object) -> dict[str, Any] | None:
        """Return the response, or None if the object is missing or the request's condition is false."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return dict(getattr(self._client, operation)(**self._location, **parameters))
        except (BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and error.response["Error"]["Code"] in _CONFLICT_ERROR_CODES:
                return None
            raise OSError(f"cannot lock {self._uri}: {error}") from None


def _has_expired(lease: dict[str, Any]) -> bool:
    server_time = parsedate_to_datetime(lease["ResponseMetadata"]["HTTPHeaders"]["date"])
    return bool((server_time - lease["LastModified"]).total_seconds() > LEASE_SECONDS)
