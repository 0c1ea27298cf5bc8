"""Telling a lack of memory from other errors. torch and DALI raise a plain RuntimeError, so only its words tell."""

import re
import resource
import socket

_HOST = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|Can't allocate \d+ bytes on host")
_GPU = re.compile(r"CUDA.*out of memory|Can't allocate \d+ bytes on device")
_ADDRESS_SPACE = re.compile(r"failed to map segment|can't start new thread")
"""These have other causes too, so they count only under `ulimit -v`."""

_TO_NEED_LESS = {
    **dict.fromkeys(["shard", "predict"], "Give fewer --workers"),
    **dict.fromkeys(["train", "check", "demo"], "Lower train.batch_per_domain or data.image_size"),
    "report": "Give fewer --images",
}


def explain_lack_of_memory(error: BaseException | None, command: str) -> str | None:
    """The message, if a lack of memory is behind `error`. Loaders tend to raise another error in its place."""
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
