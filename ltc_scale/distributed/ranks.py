"""The ranks of a job: their devices, their process group, and the few things that they do together."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object, reduce
from torch import Tensor
from torch.distributed.elastic.utils.store import synchronize

from ltc_scale.distributed.devices import Gpus, devices_for_training, find_gpus
from ltc_scale.distributed.launchers import Place, export_place, find_place
from ltc_scale.errors import ReportedError, SharedError, UserError, note
from ltc_scale.host import usable_cores
from ltc_scale.method.collective import other_ranks_may_be_lost, run_collective

Value = TypeVar("Value")
PASSING_ELEMENTS = 2**22
"""So many at a time pass through the first rank's device, which may have no room for a whole tensor."""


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
        with other_ranks_may_be_lost():
            return gather_object([value])

    def sum(self, tensor: Tensor) -> Tensor:
        with other_ranks_may_be_lost():
            return reduce(tensor, "sum")

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.world > 1 else ():
            buffer = tensor.detach().contiguous()
            run_collective(partial(dist.broadcast, buffer, 0))
            tensor.detach().copy_(buffer)

    def join_on_first(self, part: Tensor) -> Tensor | None:
        """All ranks' parts, which are flat and equally long, end to end in the first rank's host memory."""
        whole = torch.empty(self.world * len(part), dtype=part.dtype) if self.is_first else None
        for own, places in self._pieces(part, whole):
            arrived = [torch.empty_like(own) for _ in places]
            run_collective(partial(dist.gather, own, arrived, 0))
            for place, piece in zip(places, arrived, strict=True):
                place.copy_(piece)
        return whole

    def divide_from_first(self, whole: Tensor | None, part: Tensor) -> None:
        """The reverse of `join_on_first`."""
        for own, places in self._pieces(part, whole):
            run_collective(partial(dist.scatter, own, [place.to(self.device) for place in places], 0))

    def _pieces(self, part: Tensor, whole: Tensor | None) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each piece of `part` and, given `whole`, every rank's place in it for that piece."""
        size = PASSING_ELEMENTS // self.world
        for start in range(0, len(part), size):
            places = [] if whole is None else list(whole.view(self.world, -1)[:, start : start + size])
            yield part[start : start + size], places

    def together(self, action: Callable[[], Value]) -> Value:
        """Every rank acts. If any meets a user's error, all raise it."""
        value: Any = None
        try:
            value, problem = action(), None
        except UserError as error:
            problem = str(error)
        for found in self.gather(problem):
            if found is not None:
                raise SharedError(found)
        return value

    def on_first(self, action: Callable[[], Value]) -> Value:
        """The first rank acts, and all get its result."""
        value: Any = self.together(lambda: action() if self.is_first else None)
        return self.gather(value)[0]


@contextmanager
def joined_ranks(timeout: float) -> Iterator[Ranks]:
    ranks = join_ranks(timeout)
    try:
        yield ranks
    except SharedError as error:
        _report_once(error, ranks.rank, lambda: ranks.gather(None))
    dist.destroy_process_group()


def _report_once(error: UserError, rank: int, meet: Callable[[], object]) -> NoReturn:
    """The first exit makes a launcher end all ranks, so none leaves before the first rank has spoken."""
    if rank == 0:
        note(f"Error: {error}")
    with suppress(dist.DistError):
        meet()
    raise ReportedError(str(error)) from None


def join_ranks(timeout: float) -> Ranks:
    place = find_place()
    export_place(place)
    cores = _cores(place.local_world)
    # torchrun sets one thread whatever the machine, so under it the setting says nothing of the user's wishes.
    wanted = os.environ.get("OMP_NUM_THREADS")
    if wanted is None or (wanted == "1" and "TORCHELASTIC_RUN_ID" in os.environ):
        torch.set_num_threads(cores)
    if not dist.is_initialized():
        try:
            _start_process_group(place, timedelta(seconds=timeout))
        except (dist.DistError, ValueError) as error:
            raise UserError(
                f"Rank {place.rank} could not meet the others ({str(error).splitlines()[0]}). Check that all "
                f"{place.world} ranks start, and that they can reach MASTER_ADDR on a free MASTER_PORT."
            ) from None
    device = torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed and accelerate take their device from this.
    # Or accelerate would choose anew, from all of the machine's cores.
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    PartialState(cpu=device.type == "cpu")
    return Ranks(place.rank, place.world, device, cores)


def _start_process_group(place: Place, timeout: timedelta) -> None:
    """The ranks first tell each other which GPUs they see, since NCCL can start only once each has its own."""
    store = dist.HashStore() if place.world == 1 else next(dist.rendezvous("env://", timeout=timeout))[0]
    own = json.dumps(find_gpus()).encode()
    answers = synchronize(store, own, place.rank, place.world, "gpus/", timeout.total_seconds())
    seen = [Gpus(*json.loads(answer)) for answer in answers]
    try:
        device = devices_for_training(seen)[place.rank]
    except UserError as error:
        _report_once(error, place.rank, lambda: synchronize(store, b"", place.rank, place.world, "told/"))
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if place.rank == 0 and any(gpus.host == seen[0].host and gpus != seen[0] for gpus in seen):
            note(
                f"Warning: the ranks on {seen[0].host} do not see each other's GPUs. If NCCL then fails with 'invalid "
                "device ordinal', give srun --gpus-per-node in place of --gpus-per-task or --gpu-bind."
            )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=place.rank, world_size=place.world, store=store, timeout=timeout)


def _cores(local_world: int) -> int:
    allowed = usable_cores()
    if "SLURM_CPUS_PER_TASK" in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
        return min(allowed, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, allowed // local_world)
