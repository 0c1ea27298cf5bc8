"""The ranks of a job: their devices, their process group, and the few things that they do together."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import joblib
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object, reduce
from torch import Tensor

from ltc_scale.errors import ReportedError, UserError
from ltc_scale.training.driver import refuse_unusable_gpu
from ltc_scale.training.launchers import export_place, find_place

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    rank: int
    world: int
    device: torch.device
    cores: int
    """This rank's share of its node's."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def gather(self, value: Value) -> list[Value]:
        return gather_object([value])

    def sum(self, tensor: Tensor) -> Tensor:
        return reduce(tensor, "sum")

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.world > 1 else ():
            buffer = tensor.detach().contiguous()
            dist.broadcast(buffer, 0)
            tensor.detach().copy_(buffer)

    def together(self, action: Callable[[], Value]) -> Value:
        """Every rank acts. If any meets a user's error, all leave, and only the first tells of it."""
        value: Any = None
        try:
            value, problem = action(), None
        except UserError as error:
            problem = str(error)
        for found in self.gather(problem):
            if found is not None:
                raise self.shared_error(found)
        return value

    def on_first(self, action: Callable[[], Value]) -> Value:
        """The first rank acts, and all get its result."""
        value: Any = self.together(lambda: action() if self.is_first else None)
        return self.gather(value)[0]

    def shared_error(self, message: str) -> UserError:
        """For a fault that all ranks have found at once."""
        return UserError(message) if self.is_first else ReportedError(message)


def join_ranks(timeout: float) -> Ranks:
    place = find_place()
    export_place(place)
    device = _device(place.local_rank, place.local_world)
    cores = _cores(place.local_world)
    # torchrun sets one thread whatever the machine, so under it the setting says nothing of the user's wishes.
    wanted = os.environ.get("OMP_NUM_THREADS")
    if wanted is None or (wanted == "1" and "TORCHELASTIC_RUN_ID" in os.environ):
        torch.set_num_threads(cores)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if not dist.is_initialized():
        store = dist.HashStore() if place.world == 1 else None
        try:
            dist.init_process_group(
                backend, rank=place.rank, world_size=place.world, store=store, timeout=timedelta(seconds=timeout)
            )
        except (dist.DistError, ValueError) as error:
            raise UserError(
                f"Rank {place.rank} could not meet the others ({str(error).splitlines()[0]}). Check that all "
                f"{place.world} ranks start, and that they can reach MASTER_ADDR on a free MASTER_PORT."
            ) from None
    # Or accelerate would choose anew, from all of the machine's cores.
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    PartialState(cpu=device.type == "cpu")
    return Ranks(place.rank, place.world, device, cores)


def _device(local_rank: int, local_world: int) -> torch.device:
    if not torch.cuda.is_available():
        refuse_unusable_gpu()
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    # SLURM can show each task its own GPU alone.
    if visible < local_world and not (visible == 1 and "SLURM_PROCID" in os.environ):
        raise UserError(f"This node has {visible} GPUs for {local_world} ranks. Start one rank for each GPU.")
    device = torch.device("cuda", local_rank % visible)
    os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes its device from this.
    torch.cuda.set_device(device)
    return device


def _cores(local_world: int) -> int:
    allowed = joblib.cpu_count()  # It heeds a container's quota as well as the affinity.
    if "SLURM_CPUS_PER_TASK" in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
        return min(allowed, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, allowed // local_world)
