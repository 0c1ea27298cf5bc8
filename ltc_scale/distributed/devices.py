"""The one place that tries CUDA, and that decides which GPU a rank or a model gets."""

import ctypes
import os
import re
import socket
import warnings
from typing import NamedTuple

import torch

from ltc_scale.errors import UserError, note

CUDA_12_REMEDY = "install the CUDA 12 builds of torch and DALI, as docs/installing.md shows"


class Gpus(NamedTuple):
    """What one process sees."""

    host: str
    usable: dict[str, int]
    """Each card's index by its UUID. Processes may number the same cards differently."""
    problem: str = ""
    """Why the driver or a card is of no use, with the remedy."""


def find_gpus() -> Gpus:
    """`torch.cuda.is_available` and `device_count` also count the cards that torch cannot run on."""
    host = socket.gethostname()
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return Gpus(host, {})
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own warning about an old card fills a screen.
            torch.cuda.init()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return Gpus(host, {}, _driver_problem(host, error))
    usable, problem = {}, ""
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        if remedy := _remedy_for_card(10 * card.major + card.minor):
            problem = (
                f"torch {torch.__version__} has no code for the {card.name} (sm_{card.major}{card.minor}) of {host}, "
                f"only for {', '.join(torch.cuda.get_arch_list())}. {remedy}"
            )
        else:
            usable[str(card.uuid)] = index
    return Gpus(host, usable, problem)


def device_for_inference(wanted: str | torch.device | None) -> torch.device:
    """Unless a GPU is asked for, one that is of no use costs a line on standard error, and the CPU does the work."""
    if str(wanted) == "cpu":
        return torch.device("cpu")
    _, usable, problem = find_gpus()
    names = {f"cuda:{index}": index for index in usable.values()}
    if str(wanted) in names:
        return torch.device(str(wanted))
    if names and str(wanted or "cuda") == "cuda":
        current = torch.cuda.current_device()
        return torch.device("cuda", current if current in names.values() else min(names.values()))
    if wanted:
        choices = ", ".join(["cpu", *names])
        raise UserError(f"There is no device '{wanted}' to use here. Choose from: {choices}. {problem}".strip())
    if problem:
        note(f"Warning: using the CPU, since {problem}")
    return torch.device("cpu")


def devices_for_training(seen: list[Gpus]) -> list[torch.device]:
    """A device for each rank, from what each sees. A job that is meant for GPUs must not crawl along on the CPU."""
    if not any(gpus.usable or gpus.problem for gpus in seen):
        return [torch.device("cpu")] * len(seen)
    taken: dict[int, str] = {}
    # A scheduler may show a rank only some of its node's cards, so the ranks with the least choice go first.
    for rank, gpus in sorted(enumerate(seen), key=lambda pair: len(pair[1].usable)):
        if not (free := [uuid for uuid in gpus.usable if uuid not in taken.values()]):
            raise UserError(_why_no_gpu(rank, seen))
        taken[rank] = free[0]
    return [torch.device("cuda", gpus.usable[taken[rank]]) for rank, gpus in enumerate(seen)]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def cuda_versions() -> str:
    number = _driver_cuda_version()
    built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"the driver supports CUDA {number // 1000}.{number % 1000 // 10}, and torch is built {built}"


def _why_no_gpu(rank: int, seen: list[Gpus]) -> str:
    host, usable, problem = seen[rank]
    if problem:
        return f"{problem} To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
    if not usable:
        return f"Rank {rank} on {host} sees no GPU, although other ranks have an NVIDIA driver. Give each rank a GPU."
    sharing = sum(not usable.keys().isdisjoint(other.usable) for other in seen)
    return (
        f"{sharing} ranks on {host} would share {len(usable)} GPU{'s' * (len(usable) > 1)}. Start one rank for each "
        "GPU: under SLURM, give --ntasks-per-node and --gpus-per-node the same number."
    )


def _driver_problem(host: str, error: Exception) -> str:
    if not (driver := _driver_cuda_version()):
        return ""
    if not torch.version.cuda:
        remedy = "Install a CUDA build of torch, as docs/installing.md shows."
    elif driver // 1000 < int(torch.version.cuda.partition(".")[0]):
        remedy = f"Update the driver, or {CUDA_12_REMEDY}." if driver >= 12000 else "Update the driver."
    else:
        reason = str(error).strip().partition("\n")[0]
        remedy = f'torch says "{reason}". Ask the scheduler for a GPU, and see that nvidia-smi lists it.'
    return f"{host} has an NVIDIA driver, but torch can use no GPU there: {cuda_versions()}. {remedy}"


def _remedy_for_card(capability: int) -> str:
    """Nothing if torch runs on it. Code for sm_86 runs on later cards of generation 8, and compute_86 on any later."""
    builds = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    older = [(kind, int(number)) for kind, number in builds if int(number) <= capability]
    if not builds or any(kind == "compute" or number // 10 == capability // 10 for kind, number in older):
        return ""
    return "Install a torch that is built for a newer CUDA." if older else f"Use a newer card, or {CUDA_12_REMEDY}."


def _driver_cuda_version() -> int:
    """12020 for CUDA 12.2, and 0 without a driver. The driver answers even when it is too old for torch."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return 0
    return number.value
