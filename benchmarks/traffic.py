"""What a DomainNet step sends, counted on real ranks, and a projection to many GPUs: python -m benchmarks.traffic

The ranks run on the CPU with small images and batches, on which the bytes do not depend.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.forked_job import ForkedJob
from benchmarks.speed.results import BENCH_FILE, measured_step_seconds
from benchmarks.speed.workloads import COMMON_SETTINGS, domainnet_shards
from ltc_scale.training.learner import Learner

TARGET_STEP_SECONDS = 112 / 4300
"""6 × 16 images and 16 second views, at the target of 4,300 views a second."""
BACKWARD_SHARE = 2 / 3
PAYLOAD_SHARE = 0.9
HOP_SECONDS = 10e-6


class Transfer(NamedTuple):
    bytes: int
    backward_done: float | None
    """The share of the backbone's backward operations done when it leaves; None in the forward pass."""


class StepWatcher(TorchDispatchMode):
    """Sees every collective, whoever calls it, from the second step's start to the third's. Then it ends the rank."""

    def __init__(self, out: Path) -> None:
        super().__init__()
        self.out, self.steps, self.operations, self.backward_began = out, 0, 0, False
        self.sent: list[tuple[int, int | None]] = []

    def __torch_dispatch__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if str(func).startswith(("c10d.", "_c10d")):
            size = sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
            self.sent.append((size, self.operations if self.backward_began else None))
        elif func is torch.ops.aten.convolution_backward.default:
            gradient, _, weight = args[:3]
            self.operations += gradient.numel() * weight[0].numel()
        self.backward_began |= torch._C._current_graph_task_id() >= 0
        return func(*args, **(kwargs or {}))

    def before_forward(self, module: nn.Module, _: object) -> None:
        self.steps += isinstance(module, Learner)
        if isinstance(module, Learner) and self.steps == 2:
            self.__enter__()
        elif self.steps == 3:
            self.__exit__(None, None, None)
            if dist.get_rank() == 0:
                shares = [(size, None if done is None else done / self.operations) for size, done in self.sent]
                self.out.write_text(json.dumps(shares))
            dist.barrier()
            os._exit(0)


def _watch(out: Path, rank: int) -> None:
    nn.modules.module.register_module_forward_pre_hook(StepWatcher(out).before_forward)


def count_transfers(world: int, settings: Sequence[str], folder: Path) -> list[Transfer]:
    """Of one whole turn of the training loop, with logging."""
    out = folder / f"transfers-{world}.json"
    words = ["train", *settings, "train.steps=10", "train.log_every=1", f"run.dir={folder / f'run-{world}'}"]
    with ForkedJob(world, words, partial(_watch, out)) as job:
        job.wait()
        if not out.exists():
            sys.exit(job.output)
    return [Transfer(*row) for row in json.loads(out.read_text())]


def extrapolated(on_two: Sequence[Transfer], on_four: Sequence[Transfer], world: int) -> list[Transfer]:
    """Some transfers hold a slot for each rank."""
    return [
        four._replace(bytes=four.bytes + (four.bytes - two.bytes) * (world - 4) // 2)
        for two, four in zip(on_two, on_four, strict=True)
    ]


def projected_efficiency(transfers: Sequence[Transfer], step_seconds: float, gpus: int, gigabits: float) -> float:
    """One GPU's step time over that of many. Transfers go round a ring one at a time, every hop at the link's rate."""

    def seconds(transfer: Transfer) -> float:
        on_the_link = 2 * (gpus - 1) / gpus * transfer.bytes * 8
        return on_the_link / (PAYLOAD_SHARE * gigabits * 1e9) + 2 * math.log2(gpus) * HOP_SECONDS

    backward, link_free, exposed = BACKWARD_SHARE * step_seconds, 0.0, 0.0
    for transfer in transfers:
        if transfer.backward_done is None:
            exposed += seconds(transfer)
        else:
            link_free = max(link_free, transfer.backward_done * backward) + seconds(transfer)
    return step_seconds / (step_seconds + exposed + max(0, link_free - backward))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, such as train.precision=float32")
    overrides, counted = parser.parse_args().overrides, {}
    print("| Ranks | Statistics: collectives | MB | Gradients: collectives | MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        domainnet_shards(shards := Path(scratch, "shards"))
        settings = ["--config=domainnet_r101", *COMMON_SETTINGS, f"data.shards={shards}", "data.image_size=32"]
        settings += ["train.batch_per_domain=2", "train.precision=bf16", *overrides]
        for world in (1, 2, 4):
            transfers = counted[world] = count_transfers(world, settings, Path(scratch))
            parts = ([size for size, done in transfers if (done is None) == forward] for forward in (True, False))
            print(f"| {world} |", *(f"{len(part)} | {sum(part) / 1e6:.1f} |" for part in parts), flush=True)

    measured, sizes = measured_step_seconds(BENCH_FILE), (8, 16, 32, 64)
    step_seconds = measured or TARGET_STEP_SECONDS
    origin = f"measured in {BENCH_FILE}" if measured else "the target, as no GPU step has been measured"
    print(f"\nProjected efficiency, not measured, at a step of {1e3 * step_seconds:.1f} ms ({origin})\n")
    print("| Link |", *(f"{gpus} GPUs |" for gpus in sizes))
    print("|---|" + "---|" * len(sizes))
    sent = {gpus: extrapolated(counted[2], counted[4], gpus) for gpus in sizes}
    for gigabits in (100, 400):
        cells = (f"{projected_efficiency(sent[gpus], step_seconds, gpus, gigabits):.1%} |" for gpus in sizes)
        print(f"| {gigabits} Gb/s |", *cells)


if __name__ == "__main__":
    main()
