"""Tells how much memory the host has, and recognises errors from running out of it."""

import errno
import math
import os
import re
from contextlib import suppress
from pathlib import Path

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Torch and OpenCV have no class for it, and a loader's worker hands on only the text.
_EXHAUSTED = re.compile(
    "DefaultCPUAllocator|Cannot allocate memory|bad_alloc|Insufficient memory|MemoryError"
)


def host_memory_bytes() -> float:
    """Returns the memory of the machine or its container, or infinity if that is unknown."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))
