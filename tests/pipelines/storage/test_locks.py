import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipelines.storage import filesystem, locks
from pipelines.storage.locks import LockHeldError, hold_lock
from yolo_core.errors import RunError

_HOLD_LOCK_UNTIL_KILLED = """
import sys
from pipelines.storage.locks import hold_lock
with hold_lock(sys.argv[1], "the run"):
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def lock_uri(storage_root, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2)
    return f"{storage_root}/a?b %25#/run.lock"


def test_live_owner_excludes_others_until_it_releases(lock_uri):
    with (
        hold_lock(lock_uri, "the run"),
        pytest.raises(LockHeldError, match="the run is in use by another process"),
        hold_lock(lock_uri, "the run", timeout_seconds=0),
    ):
        pass
    waits = []
    with hold_lock(lock_uri, "the run", on_wait=lambda: waits.append(True)):
        assert not waits


def test_waiting_owners_lose_no_update(lock_uri, storage_root):
    counter_uri = f"{storage_root}/counter"
    filesystem.write_bytes(counter_uri, b"0")

    def increment_counter(_):
        with hold_lock(lock_uri, "the counter"):
            count = int(filesystem.read_bytes(counter_uri))
            time.sleep(0.05)
            filesystem.write_bytes(counter_uri, str(count + 1).encode())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(increment_counter, range(4)))
    assert filesystem.read_bytes(counter_uri) == b"4"


def test_killed_owner_frees_the_lock(lock_uri):
    command = [sys.executable, "-c", _HOLD_LOCK_UNTIL_KILLED, lock_uri]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"locked\n"
        owner.kill()
    with hold_lock(lock_uri, "the run", timeout_seconds=0):
        assert filesystem.path_exists(lock_uri)


def test_owner_that_lost_its_lease_is_stopped(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)
    lock_uri = f"{bucket}/run.lock"

    def work_after_takeover():
        filesystem.write_bytes(lock_uri, b"the lease of another process")
        for _ in range(600):
            time.sleep(0.05)

    with pytest.raises(RunError, match="another process took over the run"), hold_lock(lock_uri, "the run"):
        work_after_takeover()
    assert filesystem.read_bytes(lock_uri) == b"the lease of another process"
