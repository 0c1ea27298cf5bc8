"""The machine and the process: cores, the C allocator, the garbage collector, and running out of memory."""

import ctypes
import gc
import os
import re
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
_HOST = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|Can't allocate \d+ bytes on host")
_GPU = re.compile(r"CUDA.*out of memory|Can't allocate \d+ bytes on device")
_ADDRESS_SPACE = re.compile(r"failed to map segment|can't start new thread")
"""These have other causes too, so they count only under `ulimit -v`."""

_TO_NEED_LESS = {
    **dict.fromkeys(["shard", "predict"], "Give fewer --workers"),
    **dict.fromkeys(
        ["train", "check", "demo"], "Lower train.batch_per_domain or data.image_size, or set train.recompute=true"
    ),
    "report": "Give fewer --images",
}


def usable_cores() -> int:
    """Those that this process may run on, or fewer under a container's quota."""
    cores, cgroup = len(os.sched_getaffinity(0)), Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No quota is written as "max", or as -1.
            quota, period = map(int, " ".join((cgroup / file).read_text() for file in files).split())
            cores = min(cores, -(-quota // period)) if quota > 0 else cores
    return cores


def keep_freed_memory() -> None:
    """glibc gives large tensors back to the kernel, so a step on a CPU would fault all their pages in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For large imports: the collector would walk their objects again and again, and once more at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def explain_lack_of_memory(error: BaseException | None, command: str) -> str | None:
    """The message, if a lack of memory is behind `error`. Loaders tend to raise another error in its place, and
    torch and DALI a plain RuntimeError, so only its words tell."""
    limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    while error is not None:
        text = str(error)
        if _GPU.search(text):
            remedy = _TO_NEED_LESS["train"] if command in ("train", "check") else "Free it, or give --device cpu"
            return f"The GPU is out of memory. {remedy}."
        if isinstance(error, MemoryError) or _HOST.search(text) or (limited and _ADDRESS_SPACE.search(text)):
            less = _TO_NEED_LESS.get(command, "Close other programs")
            more = "raise `ulimit -v`" if limited else "ask for more memory, as with sbatch --mem"
            return f"{socket.gethostname()} is out of memory. {less}, or {more}."
        error = error.__cause__ or error.__context__
    return None
