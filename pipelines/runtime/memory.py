"""Allocator tuning, and the out-of-memory message.

By default glibc returns each large block to the kernel when it is freed, so every tensor and image
causes new page faults. The settings here keep freed blocks in one heap.
"""

import ctypes
import platform
from typing import Literal, NamedTuple


class _MallocOption(NamedTuple):
    variable: str
    mallopt_parameter: int
    value: int


_MALLOC_OPTIONS = (
    _MallocOption("MALLOC_ARENA_MAX", -8, 1),
    _MallocOption("MALLOC_MMAP_MAX_", -4, 0),
    _MallocOption("MALLOC_TRIM_THRESHOLD_", -1, 2**36),
)
_MAX_C_INT = 2**31 - 1

GLIBC_MALLOC_ENV = {option.variable: str(option.value) for option in _MALLOC_OPTIONS} | {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"  # has no mallopt equivalent
}
"""The environment variables that tune a new process."""

_OUT_OF_MEMORY_FIXES = {
    "--batch-size": "lower --batch-size",
    "--max-device-batch": "set --max-device-batch, which keeps the global batch size unchanged",
}


def configure_glibc_malloc() -> None:
    """Tune the running process. This cannot be undone, so only entry points call it."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for option in _MALLOC_OPTIONS:
        libc.mallopt(option.mallopt_parameter, min(option.value, _MAX_C_INT))


def format_out_of_memory_message(
    flag: Literal["--batch-size", "--max-device-batch"], resource: str = "the device"
) -> str:
    """Return the error message that says `resource` ran out of memory and how `flag` fixes it."""
    return f"{resource} ran out of memory; {_OUT_OF_MEMORY_FIXES[flag]}"
