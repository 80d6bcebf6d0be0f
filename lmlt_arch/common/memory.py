"""Tells how much memory the host has, and recognises the errors of a full host or GPU."""

import errno
import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_STATUS = Path("/proc/self/status")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# Torch and OpenCV have no class for it, and a loader's worker hands on only the text.
_EXHAUSTED = re.compile(
    "DefaultCPUAllocator|Cannot allocate memory|bad_alloc|Insufficient memory|MemoryError"
)
# Outside torch's allocator, a full GPU raises an error of no special class.
_GPU_IS_FULL = re.compile(
    "(CUDA|HIP|MPS).*out of memory|(BLAS|DNN)_STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"
)


def host_memory_bytes() -> float:
    """Returns the memory of the machine, container or Slurm job, or infinity if it is unknown."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _cgroup_limit_files():
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def _cgroup_limit_files() -> list[Path]:
    """Lists them for this process's group and those above it, in both versions of cgroups."""
    groups = {Path()}
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path(path.lstrip("/"))
                groups |= {group, *group.parents}
    newer = [_CGROUPS / group / "memory.max" for group in groups]
    older = [_CGROUPS / "memory" / group / "memory.limit_in_bytes" for group in groups]
    return newer + older


def process_bytes(field: str) -> int:
    """Returns a field of this process's status on Linux, such as VmRSS."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0])


def free_host_bytes() -> float:
    """Returns what is left of the host's memory, and of `ulimit -v` and `ulimit -d`.

    Other programs are left out of account, so that a run gets the same answer when it is resumed.
    """
    if sys.platform != "linux":
        return host_memory_bytes()
    import resource  # Windows lacks it

    free = host_memory_bytes() - process_bytes("VmRSS")
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            free = min(free, limit - process_bytes(field))
    return free


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))


def is_gpu_full(error: BaseException) -> bool:
    # The class is known by its name, since commands that need no torch do not import it.
    return type(error).__name__ == "OutOfMemoryError" or bool(_GPU_IS_FULL.search(str(error)))


def is_out_of_gpu_or_host_memory(error: BaseException) -> bool:
    return is_gpu_full(error) or is_out_of_memory(error)


def explain_lack_of_memory(error: BaseException) -> str | None:
    """Says what ran out of memory. None means that the error has another cause."""
    if is_gpu_full(error):
        return "The GPU ran out of memory."
    return "The machine ran out of memory." if is_out_of_memory(error) else None
