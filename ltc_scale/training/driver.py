"""The NVIDIA driver, which may be there although torch cannot use it."""

import ctypes
import os
import socket

import torch

from ltc_scale.errors import UserError


def cuda_versions() -> str:
    return f"the driver supports CUDA {_driver_cuda_version()}, and torch is built for CUDA {torch.version.cuda}"


def refuse_unusable_gpu() -> None:
    """For when torch sees no GPU: a job meant for one must not quietly crawl along on the CPU."""
    if _driver_cuda_version() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        raise UserError(
            f"{socket.gethostname()} has an NVIDIA driver, but torch can use no GPU there: {cuda_versions()}. Ask the "
            "scheduler for GPUs, or update the driver. To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )


def _driver_cuda_version() -> str | None:
    """Asked of the driver itself, which answers even when it is too old for torch."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return f"{number.value // 1000}.{number.value % 1000 // 10}"
